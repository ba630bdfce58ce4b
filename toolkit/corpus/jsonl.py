"""JSON Lines records. A row's own bytes go to the output as they came, so no value can change on the way."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

_decode = msgspec.json.Decoder().decode
_decode_raw = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode = msgspec.json.Encoder().encode
_PADDING = b" \t\r\n"


class Row(msgspec.Struct, gc=False):  # Millions pass through, and the collector would walk each several times.
    line: int
    raw: bytes
    fields: dict[str, Any] | None
    problem: str = ""  # why there are no fields


def records(lines: Iterable[bytes], first_line: int = 1) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers. Files that were joined may have a BOM on any line."""
    for number, line in enumerate(lines, first_line):
        if raw := line.removeprefix(BOM_UTF8).strip(_PADDING):
            yield number, raw


def parse(line: int, raw: bytes) -> Row:
    try:
        try:
            value = _decode(raw)
        except msgspec.DecodeError:
            value = json.loads(raw.decode())  # It also takes NaN and lone surrogates, which Python programs write.
    except UnicodeDecodeError:
        return Row(line, raw, None, "the line is not UTF-8 text")
    except json.JSONDecodeError as error:
        return Row(
            line,
            raw,
            None,
            f"the line is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})",
        )
    except (ValueError, RecursionError):
        return Row(line, raw, None, "the line nests too deeply, or holds an enormous number")
    return Row(line, raw, value) if type(value) is dict else Row(line, raw, None, "the line is not a JSON object")


def _only(row: Row, names: Sequence[str]) -> bytes:
    try:
        values = _decode_raw(row.raw)
        return _encode({name: values[name] for name in names if name in values})
    except msgspec.DecodeError:
        parsed = json.loads(row.raw)
        kept = {name: parsed[name] for name in names if name in parsed}
        return json.dumps(kept, ensure_ascii=False).encode(errors="backslashreplace")


def extend(row: Row, added: Mapping[str, Any], keep: Sequence[str] | None = None) -> bytes:
    """The output line: the row's fields, or only those in `keep`, and then the added ones."""
    if not row.fields:
        own = b"{}"
    elif keep is None:
        own = row.raw
    else:
        own = _only(row, keep)
    return b"%b%b%b\n" % (own[:-1], b"" if own == b"{}" else b", ", _encode(added)[1:])
