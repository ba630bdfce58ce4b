"""What kind of answers a run gives, and gold values read to match."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.evaluation.cells import decoded, number, printable
from toolkit.evaluation.results import Kind
from toolkit.evaluation.rows import Case
from toolkit.scoring.decisions import Decision, Number, Prediction, Several
from toolkit.scoring.top_answers import TopAnswers
from toolkit.task.answers import Answers
from toolkit.task.spec import Task

_MOST_CLASSES = 2000  # that a file without scores may turn out to have


@dataclass(frozen=True)
class Scheme:
    kind: Kind
    names: Sequence[str] = ()  # the none label among them
    none_label: str | None = None
    bounds: tuple[float, float] | None = None
    guessed: bool = False  # whether the names are only those that the rows happen to have

    @classmethod
    def of_model(cls, decision: Decision, task: Task) -> Self:
        kinds: dict[type, Kind] = {Number: "regression", TopAnswers: "fill", Several: "multi-label"}
        return cls(kinds.get(type(decision), "single-label"), decision.names, task.none_label, task.range)

    @classmethod
    def of_file(cls, cases: Sequence[Case], predictions: Sequence[Prediction]) -> Self:
        """A labelled file does not name its task, but each kind leaves its own traces."""
        labels = [own.label for own in predictions if own.label is not None]
        tables = [own.scores for own in predictions if own.scores]
        if labels and all(own.score is None for own in predictions) and None not in map(number, labels):
            is_whole = all(not isinstance(label, float) and "." not in str(label) for label in labels)
            if not is_whole or (tables and str(labels[0]) not in tables[0]):
                return cls("regression")
        if len({tuple(table) for table in tables}) > 1 and all(map(_is_ranked, tables)):
            return cls("fill")
        names = dict.fromkeys(name for table in tables for name in table)
        listed = any(isinstance(own, list) or (names and "," in str(own) and str(own) not in names) for own in labels)
        scheme = cls("multi-label", [*names], _none_label(tables)) if listed else cls("single-label", [*names])
        return scheme if names else replace(scheme._with([*labels, *(case.gold for case in cases)]), guessed=True)

    @cached_property
    def _answers(self) -> Answers:
        """Even one label is read as a list, so that a row with several gold labels is a mistake and not a fault."""
        names = [name for name in self.names if name != self.none_label]
        return Answers(
            "regression" if self.kind == "regression" else "multi-label", names, self.none_label, self.bounds
        )

    def _with(self, values: Iterable[Any]) -> Self:
        """With a further class for each value that is none yet."""
        scheme = self
        for value in map(decoded, values):
            for item in value if isinstance(value, list) else [value]:
                try:
                    scheme._answers.parse(item)
                except ValueError:
                    scheme = replace(scheme, names=[*scheme.names, printable(item)])
            if len(scheme.names) > max(_MOST_CLASSES, 2 * len(self.names)):
                raise ToolkitError(f"The labels have over {_MOST_CLASSES:,} values. Check --gold and --prefix.")
        return scheme

    def admitting(self, ignored: Sequence[str], cases: Sequence[Case]) -> tuple[Self, list[str]]:
        """Also the classes that `--ignore` names. One that only the gold labels have is added."""
        if ignored and self.kind in ("regression", "fill"):
            raise UsageError(f"--ignore names a class, and a {self.kind} task has none. Leave it out.")
        scheme = self._with(ignored)
        unused = {*scheme.names} - {*self.names}
        for case in cases if unused else ():
            with suppress(ValueError):
                unused -= {*scheme._answers.parse(case.gold)}
        if unused:
            raise UsageError(f"--ignore: {min(unused)!r} is no label. {suggest(min(unused), self.names)}")
        return scheme, [name for given in ignored for name in scheme._answers.parse(given) or ()]

    def read_predictions(self, cases: Sequence[Case], predictions: Sequence[Prediction], source: str) -> list[Any]:
        """Each row's number, its word, or its list of labels."""
        labels = [own.label for own in predictions]
        if self.kind in ("fill", "regression"):
            return labels if self.kind == "fill" else replace(self, bounds=None)._read(cases, labels, source, "")
        return [own or [] for own in self._read(cases, labels, source, " The prediction does not match its scores.")]

    def read_gold(self, cases: Sequence[Case], source: str) -> list[Any]:
        """Each row's number, or its list of labels or of right words."""
        given = [case.gold for case in cases]
        if self.kind == "fill":
            return [list(map(printable, own if isinstance(own, list) else [own])) for own in map(decoded, given)]
        hint = " For a class that the model lacks, use `evaluate --ignore`." * (self.kind != "regression")
        return self._read(cases, given, source, hint)

    def _read(self, cases: Sequence[Case], values: Sequence[Any], source: str, hint: str) -> list[Any]:
        found = []
        for case, value in zip(cases, values, strict=True):
            try:
                found.append(self._answers.parse(value))
                if found[-1] is None and self.kind == "regression":
                    raise ValueError("the predicted number is missing. Label the row again, or remove it.")
            except ValueError as error:
                raise ToolkitError(f"{case.file or source}, line {case.line}: {error}{hint}") from None
        return found


def _scores(table: dict[str, Any]) -> list[float]:
    return [number(score) or 0 for score in table.values()]


def _is_ranked(table: dict[str, Any]) -> bool:
    return all(score >= following for score, following in pairwise(_scores(table)))


def _none_label(tables: Sequence[dict[str, Any]]) -> str | None:
    """A none label comes last, and is as unlikely as the best of the others is likely."""
    if tables and all(len(row) > 1 and abs(max(row[:-1]) + row[-1] - 1) < 1e-6 for row in map(_scores, tables)):
        return list(tables[0])[-1]
    return None
