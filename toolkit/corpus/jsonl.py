"""JSON Lines. A row's own bytes go to the output as they came, so no value can change on the way."""

import io
import json
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import msgspec

from toolkit.corpus.inputs import (
    NESTING,
    ROW_BYTES,
    ROW_CONTAINERS,
    TOO_MANY_CONTAINERS,
    Block,
    Input,
    Row,
    has_too_many_containers,
    to_json,
    too_large,
    write_pieces,
)
from toolkit.storage import will_read

_decode = msgspec.json.Decoder().decode
_decode_raw = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode_lines = msgspec.json.Encoder().encode_lines
_READ_BYTES = 1 << 18
_PADDING = b" \t\r\n"
TOO_DEEP = f"nests too deeply (the limit is {NESTING} levels)"


def split_rows(content: bytes, first_line: int, file: str = "") -> list[Row]:
    """Return the lines that are not blank as rows, still unparsed. Joined files may have a BOM on any line."""
    lines = io.BytesIO(content).readlines()  # This is five times as fast as `split`.
    if BOM_UTF8 in content:
        lines = [line.removeprefix(BOM_UTF8) for line in lines]
    numbered = enumerate(map(bytes.strip, lines, repeat(_PADDING)), first_line)
    return [Row(line, raw, None, "", file) for line, raw in numbered if raw]


def _with_last_line(start: bytes, binary: Any, name: str, first_line: int) -> bytes:
    """Read on to the end of the line in which `start` ends."""
    if start.endswith(b"\n"):
        return start
    rest = binary.readline(ROW_BYTES + 1)
    if len(start) - start.rfind(b"\n") - 1 + len(rest) > ROW_BYTES:
        raise too_large(name, first_line + start.count(b"\n"))
    return start + rest


def read(file: Input, binary: Any) -> Iterator[Block]:
    """Yield the rows in blocks, as soon as they arrive."""
    first_line = 1
    if file.reading.encoding:
        for first_line, line in enumerate(map(str.encode, file.text(binary)), 1):
            yield Block(line, split_rows(line, first_line))
        return
    while start := binary.read1(_READ_BYTES):
        content = _with_last_line(start, binary, file.name, first_line)
        yield Block(content, split_rows(content, first_line))
        first_line += content.count(b"\n")


def read_range(file: Input, byte_range: range, block_bytes: int, first_line: int) -> Iterator[tuple[int, bytes]]:
    """Yield the whole lines that begin in a byte range of an uncompressed file, in blocks with their offsets."""
    with file.open() as binary:
        offset = byte_range.start
        will_read(binary, [range(max(offset - 1, 0), byte_range.stop)])
        if offset:  # The line that holds the byte before the range belongs to an earlier range.
            binary.seek(offset - 1)
            offset += len(binary.readline(len(byte_range) + 1)) - 1
        while offset < byte_range.stop and (start := binary.read(min(block_bytes, byte_range.stop - offset))):
            content = _with_last_line(start, binary, file.name, first_line)
            yield offset, content
            offset += len(content)
            first_line += content.count(b"\n")


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING):
        children = (child for item in level for child in (item.values() if type(item) is dict else item))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return False
    return True


def parse(row: Row, is_output: bool = False) -> Row:
    """Give a row its fields, or else its problem. With its answers, a row of output may be a little over the limits."""
    if row.fields is not None or row.problem:
        return row
    raw = row.raw
    if len(raw) > ROW_CONTAINERS and not is_output and has_too_many_containers(raw):
        row.problem = TOO_MANY_CONTAINERS
        return row
    try:
        try:
            value = _decode(raw)
        except msgspec.DecodeError:
            value = json.loads(raw.decode())  # It also takes NaN and lone surrogates, which Python programs write.
    except UnicodeDecodeError:
        row.problem = "the line is not UTF-8 text"
    except json.JSONDecodeError as error:
        row.problem = f"the line is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    except RecursionError:
        row.problem = f"the line {TOO_DEEP}"
    except ValueError:
        row.problem = "the line holds an enormous number"
    else:
        if type(value) is not dict:
            row.problem = "the line is not a JSON object"
        # The parsers' own limits depend on the caller's stack, which differs between a cluster and one machine.
        elif len(raw) > 2 * NESTING and (b"[" in raw or raw.rfind(b"{")) and _too_deep(value):
            row.problem = f"the line {TOO_DEEP}"
        else:
            row.fields = value
    return row


def _only(row: Row, names: Sequence[str]) -> bytes:
    try:
        values = _decode_raw(row.raw)
        return to_json({name: values[name] for name in names if name in values})
    except msgspec.DecodeError:
        parsed = json.loads(row.raw)
        kept = {name: parsed[name] for name in names if name in parsed}
        return json.dumps(kept, ensure_ascii=False).encode(errors="backslashreplace")


def extend_all(rows: Sequence[Row], added: Sequence[Mapping[str, Any]], keep: Sequence[str] | None = None) -> bytes:
    """Return an output line for each parsed row: its fields, or only those in `keep`, and then its added ones."""
    if keep == []:
        return _encode_lines(added)
    objects = [b"{}" if not row.fields else row.raw if keep is None else _only(row, keep) for row in rows]
    openings = [b"{" if text == b"{}" else text[:-1] + b", " for text in objects]
    # No line of JSON holds a raw line feed, so each line's own opening brace is found after one.
    endings = (b"\n" + _encode_lines(added)).split(b"\n{")[1:]
    return b"\n".join(map(bytes.__add__, openings, endings))


def write(path: Path, as_array: bool, lines: Iterable[bytes]) -> None:
    if as_array:
        values = (b"%b\n%b" % (b"," * bool(at), line[:-1]) for at, line in enumerate(lines))
        lines = chain([b"["], values, [b"\n]\n"])
    write_pieces(path, lines)
