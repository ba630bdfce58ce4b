"""The fields that labelling adds to a row."""

from collections.abc import Iterable, Sequence
from typing import Any

from toolkit.corpus import jsonl
from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.scoring.decisions import Prediction


class Columns:
    def __init__(self, prefix: str, keep: Sequence[str] | None, source: str) -> None:
        if not prefix:
            raise UsageError("The prefix is empty. Give a word, such as `pred`.")
        self.marker, self._keep, self._source = f"{prefix}_".encode(), keep, source
        self._names = [f"{prefix}_{name}" for name in ("label", "score", "scores", "error", "raw", "demonstrations")]
        self._reserved = {name for name in self._names if keep is None or name in keep}

    def check(self, row: jsonl.Row) -> None:
        if row.fields and not self._reserved.isdisjoint(row.fields):
            taken = next(name for name in row.fields if name in self._reserved)
            raise ToolkitError(
                f"{self._source}, line {row.line}: the field {taken!r} exists and would be overwritten. "
                "Name the new fields otherwise with --prefix."
            )

    def check_kept(self, rows: Iterable[jsonl.Row]) -> None:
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

    def line(self, row: jsonl.Row, prediction: Prediction) -> bytes:
        label, score, scores, error, raw, demonstrations = self._names
        added: dict[str, Any] = {label: prediction.label, score: prediction.score, scores: prediction.scores}
        if prediction.demonstrations is not None:
            added[demonstrations] = prediction.demonstrations
        if prediction.error is not None:
            added[error] = describe(row, prediction.error)
            if row.fields is None:
                added[raw] = row.raw.decode(errors="backslashreplace")
        return jsonl.extend(row, added, self._keep)


def describe(row: jsonl.Row, cause: str) -> str:
    return f"line {row.line}: {cause}"
