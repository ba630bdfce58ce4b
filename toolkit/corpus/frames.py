"""Tables in memory: a pandas or polars DataFrame, an Arrow table, or a Hugging Face `Dataset`.

Only the columns that are read become Python values, and no column of the given table is converted or copied back.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import narwhals.stable.v2 as nw

from toolkit.corpus.inputs import Fields, FileName, Input, Reading, Row, as_text
from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError, UsageError

_ROWS_AT_ONCE = 4096
_USUAL_ROW_BYTES = 300
_PLAIN_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


class Frame:
    """A table of any library that narwhals knows.

    Attributes:
        names: The columns' names, as text.
        metadata: That of its Arrow schema, if it has any.

    Raises:
        ToolkitError: The value is no table in memory, or two columns have one name.
    """

    def __init__(self, table: Any) -> None:
        try:
            self._frame = nw.from_native(table, eager_only=True)
        except TypeError:
            raise UsageError(
                "Give a pandas or polars DataFrame, an Arrow table or a Hugging Face Dataset, "
                f"not a {type(table).__name__}. Collect a lazy table, or choose a dataset's split."
            ) from None
        except nw.exceptions.DuplicateError:
            raise _duplicate_names() from None
        self._columns = {str(name): name for name in self._frame.columns}
        if len(self._columns) < len(self._frame.columns):
            raise _duplicate_names()
        self.names = list(self._columns)
        self.metadata = table.schema.metadata if self._frame.implementation.is_pyarrow() else None

    def __len__(self) -> int:
        return len(self._frame)

    def _part(self, positions: Sequence[int]) -> Any:
        """Return some rows as a narwhals frame."""
        index = _as_index(positions)
        if isinstance(index, list) and self._frame.implementation.is_pyarrow():  # Arrow cannot `take` view types.
            return nw.concat([self._frame[position : position + 1] for position in index])
        return self._frame[index]

    def with_named_index(self) -> "Frame":
        """Return the table with the named levels of a pandas index as further columns."""
        if not self._frame.implementation.is_pandas():
            return self
        table = self._frame.to_native()
        levels = [name for name in table.index.names if name is not None and name not in table.columns]
        return Frame(table.reset_index(levels)) if levels else self

    def fields(self, positions: Sequence[int], names: Sequence[str]) -> Iterator[Fields]:
        """Yield some columns of the rows at these positions. An empty cell is None, and a time is text."""
        for start in range(0, len(positions), _ROWS_AT_ONCE):
            wanted = positions[start : start + _ROWS_AT_ONCE]
            part = self._part(wanted)
            rows: list[Fields] = [{} for _ in wanted]
            for name in names:
                for row, value in zip(rows, _values(part.get_column(self._columns[name])), strict=True):
                    row[name] = value
            yield from rows

    def with_columns(self, added: Any) -> Any:
        """Return a table of the given kind, with the columns of an Arrow table after its own."""
        columns = nw.from_arrow(added, backend=self._frame.implementation).iter_columns()
        table = self._frame.with_columns(*columns).to_native()
        if self._frame.implementation.is_pandas():
            given = self._frame.to_native()
            table.attrs = given.attrs  # narwhals drops these, and flattens headings of several levels.
            if blanks := ("",) * (given.columns.nlevels - 1):
                headings = [*given.columns, *((name, *blanks) for name in added.column_names)]
                table.columns = given.columns.from_tuples(headings, names=given.columns.names)
        return table


class DatasetFrame(Frame):
    """A Hugging Face `Dataset`, which narwhals does not know. It is read in pieces, as it may not fit in memory."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._as_arrow = dataset.with_format("arrow")
        super().__init__(dataset.features.arrow_schema.empty_table())

    def __len__(self) -> int:
        return len(self._dataset)

    def _part(self, positions: Sequence[int]) -> Any:
        return nw.from_native(self._as_arrow[_as_index(positions)], eager_only=True)

    def with_columns(self, added: Any) -> Any:
        """See `Frame.with_columns`."""
        dataset = self._dataset
        for name in added.column_names:
            dataset = dataset.add_column(name, added[name])
        return dataset


def frame_of(table: Any) -> Frame:
    """Wrap a table of any kind. The errors are those of `Frame`."""
    datasets = sys.modules.get("datasets")
    return DatasetFrame(table) if isinstance(table, getattr(datasets, "Dataset", ())) else Frame(table)


def column_name(name: object) -> str | None:
    """Return a column's name as `Frame.names` has it. The names that pandas gives by default are numbers."""
    return None if name is None else str(name)


def _duplicate_names() -> ToolkitError:
    return ToolkitError("The table has two columns of one name. Rename one.")


def _as_index(positions: Sequence[int]) -> slice | list[int]:
    return slice(positions.start, positions.stop) if isinstance(positions, range) else list(map(int, positions))


def _values(column: Any) -> list[Any]:
    """Return a column's cells as the values that JSON has. pandas marks an empty cell in several ways."""
    values = column.to_list()
    for position in column.is_null().to_numpy().nonzero()[0].tolist():
        values[position] = None
    if _PLAIN_TYPES.issuperset(map(type, values)):
        return values
    return [msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=_as_builtin) for value in values]


def _as_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class TableInput(Input):
    """A table in the place of a file. `open` gives its `Frame`."""

    format = "table"

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.name = "the table"
        self.path = Path("table.arrow")  # A default output is named after it, in the working folder.
        self.parts = FileName.of(self.path)
        self.reading = Reading()
        self.is_file = True  # It can be read more than once.
        self.doubtful_headings = set()

    @property
    def size(self) -> int:
        """About how many bytes the table would take as a file."""
        return len(self.frame) * _USUAL_ROW_BYTES

    @contextmanager
    def open(self) -> Iterator[Frame]:
        """Yield the table."""
        yield self.frame


class TableSource(Source):
    """A table as a corpus, for whatever reads files. The errors are those of `Frame`."""

    def __init__(self, table: Any) -> None:
        self.frame = frame_of(table)
        self.files = [TableInput(self.frame)]
        self.folders = []
        self.path = self.root = None
        self.is_file = True


def read(file: Input, frame: Frame) -> Iterator[Row]:
    """Yield a table's rows. `Row.line` is the row's number, from 1."""
    frame = frame.with_named_index()
    for line, fields in zip(count(1), frame.fields(range(len(frame)), frame.names)):
        yield Row(line, as_text(fields).encode(), fields)
