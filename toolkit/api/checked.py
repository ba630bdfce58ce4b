"""Read the checked rows that `--examples` names, for the adaptive method to learn from.

There may be 10,000 rows, which need not be in the corpus. Where a text has several answers, the last one holds. A label
that only the examples have is added, with a warning, and its name may be a code that means nothing to a model. With a
`none_label`, rows that are answered with it or with `(none of these)` teach where the labels end. Without one, such
rows get a null label and teach nothing.

A row of the corpus whose text is an example's, whatever its letter case and spacing, comes out with the checked answer
and scores of 1 and 0. The options for reading the corpus apply to the examples too, but a file that lacks the named
text field is read as if none were named.
"""

import difflib
import logging
import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from toolkit.api.examples import ExampleFiles, opened
from toolkit.corpus.inputs import Row, numbered
from toolkit.corpus.source import Source, find_text_field
from toolkit.errors import UsageError
from toolkit.evaluation.cases import value_in
from toolkit.evaluation.cells import Fields, cell
from toolkit.evaluation.check_file import is_chosen_for_learning
from toolkit.evaluation.label_space import LabelSpace
from toolkit.examples.gold import LABEL_FIELD, GoldColumn, stored_class_names
from toolkit.examples.labelled import read_examples
from toolkit.scoring.adaptive import why_not_default, why_unsuited
from toolkit.scoring.learned import Answer, CheckedRows, fingerprint
from toolkit.task.answers import Answers, ClassNames, class_codes, has_names, plain
from toolkit.task.spec import Task
from toolkit.task.template import FieldReader, MissingField, Unusable, Values

log = logging.getLogger(__name__)

_MOST_ROWS = 10_000
_NAMES_SHOWN = 20
_MISSPELLING_SIMILARITY = 0.8


class _File(NamedTuple):
    """The rows of one `--examples`, or those that were given in Python."""

    source: Source | None
    rows: list[Row]

    @property
    def name(self) -> str:
        """What messages call the rows."""
        return self.source.name if self.source else "The examples"


class GivenExamples:
    """Files of checked rows. Making one reads them, so that a fault in them does not wait for a model to load.

    Args:
        examples: A file, several files with the newest last, or mappings.
        gold: The answers' field.
        class_names: The names of the gold class numbers, if the user gave them.
        text_field: The text's field, if the user named it. A file that lacks it is read as if it were not named.

    Raises:
        ToolkitError: A file cannot be read, or there are too many rows.
    """

    def __init__(
        self, examples: ExampleFiles, gold: str, class_names: ClassNames | None, text_field: str | None
    ) -> None:
        self._gold = gold
        self._class_names = class_names
        self._text_field = text_field
        self._files: list[_File] = []
        room = _MOST_ROWS
        for source, rows in self._opened(examples):
            self._files.append(_File(source, list(islice(rows, room + 1))))
            room -= len(self._files[-1].rows)
            if room < 0:
                raise UsageError(
                    f"The examples have over {_MOST_ROWS:,} rows, which is the limit. Give fewer, or learn from all "
                    "of them with `toolkit train`."
                )

    def _opened(self, examples: Any) -> Iterator[tuple[Source | None, Iterator[Row]]]:
        given = opened(examples)
        items = iter([given] if isinstance(given, Source) else given or ())
        first = next(items, None)
        if first is None:
            raise UsageError("`examples` is empty. Give checked rows, or leave it out.")
        if not isinstance(first, str | os.PathLike | Source):
            yield None, numbered(chain([first], items), "text")
            return
        for item in chain([first], items):
            source = item if isinstance(item, Source) else Source(item)
            yield source, source.rows()

    def extend(self, task: Task) -> Task:
        """Return the task with the labels that only the examples have, after its own and in alphabetical order."""
        return with_labels_in(self._files, task, self._gold, self._class_names)

    def read(self, given: Task) -> tuple[Task, CheckedRows]:
        """Read the examples for a task whose models are named. Where a text has several answers, the last one holds.

        Returns:
            The task with any new labels, and the examples.

        Raises:
            ToolkitError: The task's method cannot learn from examples, or a row has no usable text or answer.
        """
        task = self.extend(given)
        rows: dict[str, Values] = {}
        answers: dict[str, Answer] = {}
        corrected: set[str] = set()
        chosen: set[str] = set()
        if len(task.labels) > 1:
            _check_learns(task)
        kind = Answers("multi-label" if task.multi_label else "single-label", list(task.labels), task.none_label)
        for file in self._files:
            read = self._reader(file, task)
            found = read_examples(
                file.rows, file.name, read, GoldColumn(self._gold, kind, file.source, self._class_names)
            )
            pairs = [(values, answer) for _, values, answer in found.labelled]
            for values, answer in pairs + [(values, None) for values in found.out_of_scope]:
                key = fingerprint(values)
                if answers.get(key, answer) != answer:
                    corrected.add(key)
                rows[key] = values
                answers[key] = answer
            picked = (read(row.fields) for row in file.rows if _is_no_random_row(row.fields or {}))
            chosen.update(fingerprint(values) for values in picked if not isinstance(values, Unusable))
        _check_learns(task)  # With fewer than two labels, a fault in the rows is the likelier cause, and comes first.
        if corrected:
            log.warning("%s texts have different answers in the examples. The last one holds.", f"{len(corrected):,}")
        added = list(task.labels)[len(given.labels) :]
        _report_added(added, list(given.labels))
        keys = sorted(rows)
        in_order = {key: answers[key] for key in keys}
        return task, CheckedRows([rows[key] for key in keys], in_order, added, len(chosen & answers.keys()))

    def _reader(self, file: _File, task: Task) -> FieldReader:
        named = task.reader(self._text_field)
        has_named = self._text_field and not all(isinstance(named(row.fields), MissingField) for row in file.rows)
        if has_named or file.source is None:
            return named
        return task.reader(find_text_field(file.source, file.rows, task.fields, None, besides=self._gold))


def _is_no_random_row(fields: Fields) -> bool:
    return is_chosen_for_learning(fields) or cell(fields, LABEL_FIELD) is not None


def with_labels_in(
    files: Iterable[tuple[Source | None, list[Row]]], task: Task, gold: str, class_names: ClassNames | None
) -> Task:
    """Return the task with the labels that only these files' rows have, after its own and in alphabetical order."""
    space = LabelSpace(
        Answers("multi-label" if task.multi_label else "single-label", list(task.labels), task.none_label)
    )
    if has_names(class_names):
        space = space.with_names(class_codes(class_names).values())
    for source, rows in () if has_names(class_names) else files:
        stored = [name for file in (source.files if source else ()) for name in stored_class_names(file, gold)]
        space = space.with_names(stored).with_gold(value_in(row.fields or {}, gold) for row in rows)
    return task.with_labels(sorted(space.answers.names[len(task.labels) :]))


def _check_learns(task: Task) -> None:
    """Raise UsageError unless the task has the adaptive method."""
    reason = why_unsuited(task)
    remedy = "Change that"
    if not reason and not task.encoder:
        reason = why_not_default(task, has_examples=True) or f"it names {task.model} and no sentence encoder"
        remedy = "Leave that out, or add an `encoder` (--encoder) beside an NLI model"
    if reason:
        raise UsageError(
            f"Only the adaptive method learns from --examples, and this task cannot use it: {reason}. {remedy}. To "
            "tune a model on the examples, use `toolkit train`."
        )


def _report_added(added: list[str], labels: list[str]) -> None:
    """Say which labels are new, and warn of those that look like another one misspelled."""
    if added:
        more = f" and {len(added) - _NAMES_SHOWN:,} more" if len(added) > _NAMES_SHOWN else ""
        level = logging.WARNING if labels else logging.INFO
        log.log(
            level, "Adding labels that only the examples have: %s%s.", ", ".join(map(repr, added[:_NAMES_SHOWN])), more
        )
    by_spelling = {plain(name): name for name in labels}
    for name in added[:_NAMES_SHOWN]:
        for alike in difflib.get_close_matches(plain(name), by_spelling, 1, _MISSPELLING_SIMILARITY):
            log.warning("If %r is %r misspelled, correct it in the examples.", name, by_spelling[alike])
