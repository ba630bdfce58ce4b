"""What kind of answers a run gives, and gold values read to match."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from toolkit.errors import ToolkitError, UsageError
from toolkit.evaluation.cells import Names, decoded, number, printable
from toolkit.evaluation.results import Kind
from toolkit.evaluation.rows import Case
from toolkit.scoring.decisions import Decision, Number, Prediction, Several
from toolkit.scoring.top_answers import TopAnswers


@dataclass(frozen=True)
class Scheme:
    kind: Kind
    names: Names
    none_label: str | None = None

    @classmethod
    def of_model(cls, decision: Decision, none_label: str | None) -> Self:
        kinds: dict[type, Kind] = {Number: "regression", TopAnswers: "fill", Several: "multi-label"}
        return cls(kinds.get(type(decision), "single-label"), Names(decision.names), none_label)

    @classmethod
    def of_file(cls, predictions: Sequence[Prediction]) -> Self:
        """A labelled file does not name its task, but each kind leaves its own traces."""
        labels = [own.label for own in predictions if own.label is not None]
        tables = [own.scores for own in predictions if own.scores]
        values = [number(label) for label in labels]
        if labels and None not in values and all(own.score is None for own in predictions):
            is_whole = all(not isinstance(label, float) and "." not in str(label) for label in labels)
            if not is_whole or (tables and str(labels[0]) not in tables[0]):
                return cls("regression", Names(()))
        if len({tuple(table) for table in tables}) > 1 and all(map(_is_ranked, tables)):
            return cls("fill", Names(()))
        names = Names((name for table in tables for name in table), complete=bool(tables))
        listed = (
            isinstance(label, list) or (tables and "," in str(label) and not names.find(label)) for label in labels
        )
        if any(listed):
            return cls("multi-label", names, _none_label(tables))
        return cls("single-label", names)

    def read_predictions(self, cases: Sequence[Case], predictions: Sequence[Prediction], source: str) -> list[Any]:
        """Each row's number, its word, or its list of labels."""
        labels = [own.label for own in predictions]
        if self.kind == "fill":
            return labels
        return self._read(cases, labels, source, "the prediction", "Correct it, or label the file again.")

    def read_gold(self, cases: Sequence[Case], source: str) -> list[Any]:
        """Each row's number, or its list of labels or of right words."""
        if self.kind == "fill":
            given = [decoded(case.gold) for case in cases]
            return [list(map(printable, own if isinstance(own, list) else [own])) for own in given]
        remedy = "Correct it, or name another field with --gold."
        if self.kind != "regression":
            remedy += " A class that the model lacks is admitted by `evaluate --ignore`."
        found = self._read(cases, [case.gold for case in cases], source, "the gold value", remedy)
        return [own or [self.none_label] for own in found] if self.none_label else found

    def _read(self, cases: Sequence[Case], values: Sequence[Any], source: str, what: str, remedy: str) -> list[Any]:
        found: list[Any] = []
        for case, value in zip(cases, values, strict=True):
            try:
                if self.kind != "regression":
                    found.append([] if value is None else self.names.read(value))
                elif (amount := number(value)) is not None:
                    found.append(amount)
                else:
                    raise ValueError(f"{printable(value)[:80]!r} is not a number, and the task gives numbers.")
            except ValueError as error:
                raise ToolkitError(f"{source}, line {case.line}: {what} {error} {remedy}") from None
        return found

    def admit(self, ignored: Sequence[str], cases: Sequence[Case]) -> list[str]:
        """The labels that `--ignore` names. One that only the gold labels have becomes a class."""
        if ignored and self.kind in ("regression", "fill"):
            raise UsageError(f"--ignore names a class, and a {self.kind} task has none. Leave it out.")
        written = Names(self.names.places, complete=False)
        for case in cases if ignored else ():
            written.read(case.gold)
        try:
            return [
                self.names.find(name) or (self.names.add(name) if written.find(name) else self.names.one(name))
                for name in ignored
            ]
        except ValueError as error:
            raise UsageError(f"--ignore: {error}") from None


def _scores(table: dict[str, Any]) -> list[float]:
    return [number(score) or 0 for score in table.values()]


def _is_ranked(table: dict[str, Any]) -> bool:
    return all(score >= following for score, following in pairwise(_scores(table)))


def _none_label(tables: Sequence[dict[str, Any]]) -> str | None:
    """A none label comes last, and is as unlikely as the best of the others is likely."""
    if tables and all(len(row) > 1 and abs(max(row[:-1]) + row[-1] - 1) < 1e-6 for row in map(_scores, tables)):
        return list(tables[0])[-1]
    return None
