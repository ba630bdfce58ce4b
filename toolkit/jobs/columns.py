"""The fields that labelling adds to a row."""

from collections.abc import Iterable, Sequence
from typing import Any

from toolkit.corpus import jsonl
from toolkit.corpus.rows import Fields, Row, as_text
from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.scoring.decisions import Prediction


class Columns:
    def __init__(
        self, prefix: str, keep: Sequence[str] | None, source: str, alone: bool = False, tiers: bool = False
    ) -> None:
        """With `alone`, lines hold only the new fields, and the row's own are joined to them later.

        With `tiers`, each row will say which tier answered it.
        """
        if not prefix:
            raise UsageError("The prefix is empty. Give a word, such as `pred`.")
        self.marker, self._keep, self._source = f"{prefix}_".encode(), keep, source
        self._copied = [] if alone else keep
        self._names = [
            f"{prefix}_{name}" for name in ("label", "score", "scores", "error", "raw", "demonstrations", "by")
        ]
        self._reserved = {name for name in self._names[: None if tiers else -1] if keep is None or name in keep}

    @property
    def usual(self) -> Fields:
        """The columns that every table gets, each with a value of its type."""
        return dict(zip(self._names, ("", 0.0, "", ""), strict=False))

    def check(self, row: Row) -> None:
        if row.fields and not self._reserved.isdisjoint(row.fields):
            taken = next(name for name in row.fields if name in self._reserved)
            raise ToolkitError(
                f"{row.file or self._source}, line {row.line}: the field {taken!r} exists and would be overwritten. "
                "Name the new fields otherwise with --prefix."
            )

    def check_kept(self, rows: Iterable[Row]) -> None:
        """Read on until every field to keep has been seen."""
        present: dict[str, None] = {}
        for row in rows if self._keep else ():
            present.update(dict.fromkeys(row.fields or ()))
            if present.keys() >= set(self._keep or ()):
                return
        for name in self._keep or ():
            if present and name not in present:
                raise ToolkitError(
                    f"--keep names {name!r}, a field not seen in {self._source}. {suggest(name, list(present)[:50])}"
                )

    def label_in(self, line: bytes) -> Any:
        return (jsonl.parse(Row(0, line)).fields or {}).get(self._names[0])

    def line(self, row: Row, prediction: Prediction) -> bytes:
        label, score, scores, error, raw, demonstrations, by = self._names
        added: Fields = {label: prediction.label, score: prediction.score, scores: prediction.scores}
        if prediction.by is not None:
            added[by] = prediction.by
        if prediction.demonstrations is not None:
            added[demonstrations] = prediction.demonstrations
        if prediction.error is not None:
            added[error] = describe(row, prediction.error)
            if row.fields is None:
                added[raw] = row.raw.decode(errors="backslashreplace")
        return jsonl.extend(row, added, self._copied)


def describe(row: Row, cause: str) -> str:
    return as_text(f"{row.place}: {cause}")
