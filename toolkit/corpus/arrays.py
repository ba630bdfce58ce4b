"""A JSON array, or objects that span lines, read one value at a time. Each keeps its own text, less the line breaks."""

import json
import re
from collections.abc import Iterator
from typing import Any

from toolkit.corpus.inputs import Input
from toolkit.corpus.jsonl import TOO_DEEP
from toolkit.corpus.rows import BLOCK_BYTES, ROW_BYTES, Row, too_large
from toolkit.errors import ToolkitError

_scan = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode  # Only a value's end is wanted.
_BLANK, _BREAK = re.compile(r"[ \t\r\n]*"), re.compile(r"[\r\n]\s*")
_LONGEST_TOKEN = 16  # An error this near the end of what was read may only mean that more is to come.


class _Cursor:
    def __init__(self, file: Input, binary: Any) -> None:
        self._name, self._pieces = file.name, file.text(binary, BLOCK_BYTES)
        self._text, self._at, self._line = "", 0, 1

    def _read_on(self) -> bool:
        """At least double what is held, so that a long value is scanned only a few times."""
        pieces = [self._text[self._at :]]
        if (wanted := len(pieces[0])) > ROW_BYTES:
            raise too_large(self._name, self._line)
        wanted = max(wanted, BLOCK_BYTES)
        while wanted > 0 and (piece := next(self._pieces, "")):
            pieces.append(piece)
            wanted -= len(piece)
        self._text, self._at = "".join(pieces), 0
        return len(pieces) > 1

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def fault(self, cause: str) -> ToolkitError:
        return ToolkitError(f"{self._name}, line {self._line}: {cause}. Correct it, or copy the file again.")

    def peek(self) -> str:
        """The next character that is not blank."""
        while True:
            self._move(blank.end() if (blank := _BLANK.match(self._text, self._at)) else self._at)
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Row:
        self.peek()
        while True:
            try:
                end = _scan(self._text, self._at)[1]
                if end < len(self._text) or not self._read_on():
                    break
            except json.JSONDecodeError as error:
                offset = error.pos - self._at
                cut_off = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_TOKEN
                if not (cut_off and self._read_on()):
                    self._move(self._at + offset)
                    raise self.fault(f"this is not valid JSON ({error.msg.removesuffix(' at')})") from None
            except RecursionError:
                raise self.fault(f"the row {TOO_DEEP}") from None
        text = self._text[self._at : end]
        row = Row(self._line, (f'{{"text": {text}}}' if text[0] == '"' else _BREAK.sub("", text)).encode())
        self._move(min(end, len(self._text)))
        return row


def read(file: Input, binary: Any) -> Iterator[Row]:
    cursor = _Cursor(file, binary)
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.value()
            continue
        while not cursor.take("]"):
            yield cursor.value()
            if not cursor.take(",") and cursor.peek() != "]":
                raise cursor.fault("this is not valid JSON (a comma or the closing ] is missing)")
