"""The cells of a workbook's sheets, streamed from its XML exactly as they are stored.

openpyxl unescapes text twice and turns numbers into dates with loss. python-calamine gives no number formats, and
holds a whole sheet in memory. Only openpyxl's small helpers are used here.
"""

import posixpath
import sqlite3
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.parsers import expat
from zipfile import ZipFile

from openpyxl.utils.cell import coordinate_to_tuple
from openpyxl.utils.datetime import from_ISO8601
from openpyxl.utils.escape import unescape

from toolkit.corpus.inputs import NESTING, ROW_BYTES
from toolkit.corpus.tables import MOST_COLUMNS

MOST_ROWS = 1 << 20
_ELEMENT_BYTES = 4 << 20  # Excel's longest cell takes under 256 kB.
_INDEX_BYTES = 32 << 20  # for the parts that list sheets and styles, which are held in memory


class Cell(NamedTuple):
    """A stored value with its number format, which is all that tells 7 from 007, or a number from a date."""

    value: Any = None
    number_format: str | int = 0  # a format's code, or the id of a built-in one


class Workbook:
    """An opened xlsx file.

    Attributes:
        parts: The name within the archive of each sheet's XML, by the sheet's name.
        visible: The names of the sheets that are not hidden.
        from_1904: Whether dates count from 1904, and not from 1900.
    """

    def __init__(self, archive: ZipFile, strings: sqlite3.Connection) -> None:
        """Read the list of sheets and the styles, and put the shared strings into the empty database `strings`."""
        self._archive = archive
        self._strings = strings
        workbook = dict(self._related("").values())["officeDocument"]
        related = self._related(workbook)
        elements = self._index(workbook)
        sheets = [
            sheet for sheet in elements.get("sheets/sheet", []) if related.get(sheet["id"], " ")[0] == "worksheet"
        ]
        self.parts = {sheet["name"]: related[sheet["id"]][1] for sheet in sheets}
        self.visible = [sheet["name"] for sheet in sheets if sheet.get("state", "visible") == "visible"]
        self.from_1904 = elements.get("workbook/workbookPr", [{}])[0].get("date1904") in ("1", "true")
        self._uncalculated = elements.get("workbook/calcPr", [{}])[0].get("fullCalcOnLoad") in ("1", "true")
        parts = {kind: part for kind, part in related.values() if part in archive.NameToInfo}
        styles = self._index(parts["styles"]) if "styles" in parts else {}
        codes = {int(code["numFmtId"]): code["formatCode"] for code in styles.get("numFmts/numFmt", [])}
        ids = [int(style.get("numFmtId", 0)) for style in styles.get("cellXfs/xf", [])]
        self._formats = [codes.get(number, number) for number in ids]
        strings.execute("CREATE TABLE strings (text)")
        if "sharedStrings" in parts:
            texts = ((found.get("t", ""),) for _, _, found in self._values(parts["sharedStrings"], {"sst/si"}))
            strings.executemany("INSERT INTO strings VALUES (?)", texts)

    def _elements(self, part: str) -> Iterator[tuple[str, dict[str, str], str]]:
        """Yield each element as it ends: `parent/name` without namespaces, its attributes, and a leaf's text."""
        opened: list[tuple[str, dict[str, str]]] = [("", {})]
        ended: list[tuple[str, dict[str, str], str]] = []
        pieces: list[str] = []

        def start(name: str, attributes: dict[str, str]) -> None:
            opened.append((name.rpartition(":")[2], attributes))
            pieces.clear()

        def end(_: str) -> None:
            name, attributes = opened.pop()
            ended.append((f"{opened[-1][0]}/{name}", attributes, "".join(pieces)))

        def refuse_entities(*_: object) -> None:
            raise ValueError(f"{part} declares a document type")

        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler = start
        parser.EndElementHandler = end
        parser.CharacterDataHandler = pieces.append
        parser.StartDoctypeDeclHandler = refuse_entities
        with self._archive.open(part) as binary:
            last_end = 0
            while chunk := binary.read(1 << 16):
                parser.Parse(chunk)
                last_end = binary.tell() if ended else last_end
                if binary.tell() - last_end > _ELEMENT_BYTES or len(opened) > NESTING:
                    raise ValueError(f"a cell is over the limit of {_ELEMENT_BYTES >> 20} MiB")
                yield from ended
                ended.clear()
            parser.Parse(b"", True)

    def _index(self, part: str) -> dict[str, list[dict[str, str]]]:
        """Return the attributes of a small part's elements, by `parent/name`."""
        if self._archive.getinfo(part).file_size > _INDEX_BYTES:
            raise ValueError(f"{part} is over the limit of {_INDEX_BYTES >> 20} MiB")
        elements: dict[str, list[dict[str, str]]] = {}
        for path, attributes, _ in self._elements(part):
            elements.setdefault(path, []).append({key.rpartition(":")[2]: value for key, value in attributes.items()})
        return elements

    def _related(self, part: str) -> dict[str, tuple[str, str]]:
        """Return the kind and the name of each part that `part` refers to, by the reference's id."""
        folder, name = posixpath.split(part)
        related = {}
        for link in self._index(posixpath.join(folder, "_rels", f"{name}.rels"))["Relationships/Relationship"]:
            target = posixpath.normpath(posixpath.join("/", folder, link["Target"]))
            related[link["Id"]] = (posixpath.basename(link["Type"]), target.lstrip("/"))
        return related

    def _values(self, part: str, wanted: set[str]) -> Iterator[tuple[str, dict[str, str], dict[str, str]]]:
        """Yield the `wanted` elements, each with the text (t), value (v) and formula (f) found in it."""
        found: dict[str, str] = {}
        for path, attributes, text in self._elements(part):
            if path in wanted:
                yield path, attributes, found
                found = {}
            elif path in ("si/t", "is/t", "r/t", "c/v", "c/f"):  # The `t` of a phonetic guide is left out.
                if "_x" in text:  # A character beyond 16 bits is escaped as two surrogates.
                    text = unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
                found[path[-1]] = found.get(path[-1], "") + text
                if len(found[path[-1]]) > _ELEMENT_BYTES:
                    raise ValueError(f"a cell is over the limit of {_ELEMENT_BYTES >> 20} MiB")

    def _value(self, kind: str, found: dict[str, str]) -> Any:
        saved = found.get("v", "")
        # pandas saves any text that starts with = as a formula, with no result or with 0 in its place.
        if found.get("f") and kind != "str" and (not saved or (saved == "0" and self._uncalculated)):
            return f"={found['f']}"
        if not saved or kind in ("str", "e", "inlineStr"):
            return found.get("t") or saved or None
        if kind == "s":
            return self._strings.execute("SELECT text FROM strings WHERE rowid = ?", (int(saved) + 1,)).fetchone()[0]
        if kind == "b":
            return saved in ("1", "true")
        if kind == "d":
            return from_ISO8601(saved)
        return int(saved) if saved.lstrip("-").isdigit() else float(saved)

    def rows(self, sheet: str) -> Iterator[tuple[int, list[Cell]]]:
        """Yield each row's number and its cells up to the last that has a value. Rows that are not stored are empty."""
        cells: list[Cell] = []
        number = column = size = 0
        for path, attributes, found in self._values(self.parts[sheet], {"row/c", "sheetData/row"}):
            if path == "row/c":
                column = coordinate_to_tuple(attributes["r"])[1] if "r" in attributes else column + 1
                value = self._value(attributes.get("t", "n"), found)
                size += len(str(value))
                if not len(cells) < column <= MOST_COLUMNS or size > ROW_BYTES:
                    raise ValueError(f"the row after row {number} is out of order, or over the limits of a row")
                if value not in (None, ""):
                    cells += [Cell()] * (column - 1 - len(cells))
                    style = int(attributes.get("s", 0))
                    cells.append(Cell(value, self._formats[style] if style < len(self._formats) else 0))
                continue
            previous = number
            number = int(attributes.get("r", previous + 1))
            if number > MOST_ROWS:
                raise ValueError("it has more rows than a sheet can")
            yield from ((skipped, []) for skipped in range(previous + 1, number))
            yield number, cells
            cells = []
            column = size = 0
