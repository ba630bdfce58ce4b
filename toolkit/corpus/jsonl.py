"""JSON Lines. A row's own bytes go to the output as they came, so no value can change on the way."""

import io
import json
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from toolkit.corpus.formats import write_pieces
from toolkit.corpus.inputs import Input
from toolkit.corpus.rows import NESTING, ROW_BYTES, Block, Row, to_json, too_large

_decode = msgspec.json.Decoder().decode
_decode_raw = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_READ_BYTES = 1 << 18
_PADDING = b" \t\r\n"
TOO_DEEP = f"nests too deeply (the limit is {NESTING} levels)"


def _whole_lines(binary: Any) -> Iterator[bytes]:
    while start := binary.read1(_READ_BYTES):
        yield start if start.endswith(b"\n") else start + binary.readline(ROW_BYTES + 1)


def read(file: Input, binary: Any) -> Iterator[Block]:
    """The lines that are not blank, still unparsed. Files that were joined may have a BOM on any line."""
    first = 1
    for content in map(str.encode, file.text(binary)) if file.reading.encoding else _whole_lines(binary):
        lines = io.BytesIO(content).readlines()  # five times as fast as `split`
        if len(lines[-1]) > ROW_BYTES:
            raise too_large(file.name, first + len(lines) - 1)
        numbered = enumerate(lines, first)
        yield Block(
            content, [Row(at, raw) for at, line in numbered if (raw := line.removeprefix(BOM_UTF8).strip(_PADDING))]
        )
        first += len(lines)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING):
        children = (child for item in level for child in (item.values() if type(item) is dict else item))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return False
    return True


def parse(row: Row) -> Row:
    """Give a row its fields, or else its problem."""
    if row.fields is not None or row.problem:
        return row
    raw = row.raw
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


def extend(row: Row, added: Mapping[str, Any], keep: Sequence[str] | None = None) -> bytes:
    """The output line: the row's fields, or only those in `keep`, and then the added ones."""
    if not row.fields or keep == []:
        own = b"{}"
    elif keep is None:
        own = row.raw
    else:
        own = _only(row, keep)
    return b"".join((own[:-1], b"" if own == b"{}" else b", ", to_json(added)[1:], b"\n"))


def write(path: Path, as_array: bool, lines: Iterable[bytes]) -> None:
    if as_array:
        values = (b"%b\n%b" % (b"," * bool(at), line[:-1]) for at, line in enumerate(lines))
        lines = chain([b"["], values, [b"\n]\n"])
    write_pieces(path, lines)
