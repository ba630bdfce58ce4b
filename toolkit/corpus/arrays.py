"""A JSON array, or objects that span lines, read one value at a time. Each keeps its own text, less the line breaks."""

import json
import re
from collections.abc import Iterator
from typing import Any

from toolkit.corpus.inputs import BLOCK_BYTES, ROW_BYTES, Input, Row, too_large
from toolkit.corpus.jsonl import TOO_DEEP
from toolkit.errors import ToolkitError

# Only a value's end is wanted, so numbers and objects are not built.
_scan = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=len).raw_decode
_BLANK = re.compile(r"[ \t\r\n]*")
_BREAK = re.compile(r"[\r\n]\s*")
_LONGEST_TOKEN = 16  # An error this near the end of what was read may only mean that more is to come.


class _Cursor:
    """A position in a JSON text, of which only the current value is held in memory."""

    def __init__(self, file: Input, binary: Any) -> None:
        self._name = file.name
        self._pieces = file.text(binary, BLOCK_BYTES)
        self._text = ""
        self._at = 0
        self._line = 1

    def _read_on(self) -> bool:
        """Double what is held, up to the limit, so that a long value is scanned only a few times."""
        pieces = [self._text[self._at :]]
        if (wanted := len(pieces[0])) > ROW_BYTES:
            raise too_large(self._name, self._line)
        wanted = max(min(wanted, ROW_BYTES - wanted), BLOCK_BYTES)
        while wanted > 0 and (piece := next(self._pieces, "")):
            pieces.append(piece)
            wanted -= len(piece)
        self._text = "".join(pieces)
        self._at = 0
        return len(pieces) > 1

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def fault(self, cause: str) -> ToolkitError:
        return ToolkitError(
            f"{self._name}, line {self._line}: {cause}. Correct it, or name another format with --format."
        )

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

    def members(self, closing: str) -> Iterator[None]:
        """Stop at each member of the list or object that was just opened. The caller reads the member."""
        while not self.take(closing):
            yield
            if not self.take(",") and self.peek() != closing:
                raise self.fault(f"this is not valid JSON (a comma or the closing {closing} is missing)")

    def rows(self, path: list[str]) -> Iterator[Row]:
        """Yield the rows in the next value, which lie under the keys in `path`."""
        if not path:
            yield from (self.value() for _ in self.members("]")) if self.take("[") else [self.value()]
            return
        keys = []
        for _ in self.members("}") if self.take("{") else ():
            keys.append(json.loads(self.value().raw)["text"] if self.peek() == '"' else None)
            if keys[-1] is None or not self.take(":"):
                raise self.fault("this is not valid JSON (a key or its colon is missing)")
            if keys[-1] == path[0]:
                yield from self.rows(path[1:])
            else:
                self.value()
        if path[0] not in keys:
            raise ToolkitError(f"{self._name}, line {self._line}: there is no key {path[0]!r}. Check --rows-field.")


def read(file: Input, binary: Any) -> Iterator[Row]:
    """Yield the unparsed rows of an opened file. A text in place of an object becomes the field `text`.

    Raises:
        ToolkitError: The file is not JSON, is past a limit, or lacks the field that --rows-field names.
    """
    cursor = _Cursor(file, binary)
    while cursor.peek():
        yield from cursor.rows(file.reading.rows_field.split(".") if file.reading.rows_field else [])
