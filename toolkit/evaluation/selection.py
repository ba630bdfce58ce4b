"""Choose the rows that count: read their gold labels, leave out those that were trained on, and find the skipped."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.evaluation.cases import Case, GoldRows, error_at
from toolkit.evaluation.cells import Fields, one_line
from toolkit.evaluation.check_file import row_number_of
from toolkit.evaluation.label_space import LabelSpace
from toolkit.evaluation.results import LeftOut
from toolkit.examples.gold import GoldColumn, stored_class_names
from toolkit.task.answers import NONE_OF_THESE, ClassNames, UnknownLabel, class_codes, has_names
from toolkit.task.cell_values import as_list

WasTrainedOn = Callable[[Fields], bool]


class GoldReader:
    """Reads gold values in a label space, which it extends by the classes that only the gold labels have.

    Args:
        rows: The rows.
        label_space: The model's labels, or those of the stored predictions.
        gold: The gold labels' field.
        source: The rows' files, if they have any.
        class_names: The user's names for the gold class numbers.
        ignore: The classes that the F1 averages leave out, as the user spelled them.

    Attributes:
        label_space: The extended label space.
        ignored: The ignored classes, as the label space spells them.

    Raises:
        UsageError: `ignore` or `class_names` names no label.
    """

    def __init__(
        self,
        rows: GoldRows,
        label_space: LabelSpace,
        gold: str,
        source: Source | None = None,
        class_names: ClassNames | None = None,
        ignore: Sequence[str] = (),
    ) -> None:
        self._source = rows.source
        if ignore and not label_space.has_classes:
            kind = label_space.answers.task_kind
            raise UsageError(f"--ignore names a class, and a {kind} task has none. Leave it out.")
        if label_space.is_open and has_names(class_names):
            label_space = label_space.with_names(class_codes(class_names).values())
        elif label_space.is_open:
            stored = (name for file in (source.files if source else ()) for name in stored_class_names(file, gold))
            label_space = label_space.with_names(stored).with_gold(case.gold for case in rows.cases())
        self.label_space = label_space.with_names(ignore)
        self._column = GoldColumn(gold, self.label_space.answers, source, class_names)
        self.ignored = [name for given in ignore for name in self.label_space.answers.labels(given) or ()]
        self._check_used(rows, {*self.ignored} - {*label_space.answers.all_names}, label_space.answers.all_names)

    def read(self, case: Case) -> Any:
        """Return a case's gold number, or its list of labels or of right words; or None if it has no answer.

        Even one label is read as a list, so that a row with several gold labels is a mistake and not a fault.

        Raises:
            ToolkitError: The gold value is no answer.
        """
        answers = self._column.answers_for(case.file)
        try:
            if self.label_space.has_classes:
                return answers.labels(case.gold)
            if answers.task_kind == "regression":
                number = answers.parse(case.gold)
                return None if number == NONE_OF_THESE else number
        except ValueError as error:
            hint = " For a class that the model lacks, use `evaluate --ignore`." if type(error) is UnknownLabel else ""
            raise error_at(case, self._source, f"{error}{hint}") from None
        if case.gold is None:
            return None
        is_list = not isinstance(case.gold, str) or case.gold.lstrip().startswith("[")
        items = as_list(case.gold) if is_list else None
        words = map(answers.parse, [case.gold] if items is None else items)
        return [one_line(word) for word in words if word not in (None, NONE_OF_THESE)]

    def _check_used(self, rows: GoldRows, added: set[str], labels: Sequence[str]) -> None:
        """Refuse an ignored class that neither the model nor any gold label has, since it is mistyped."""
        for case in rows.cases() if added else ():
            with suppress(ToolkitError):
                added -= {*(self.read(case) or ())}
            if not added:
                return
        if added:
            raise UsageError(f"--ignore: {min(added)!r} is no label. {suggest(min(added), labels)}")


class Selection:
    """The rows that count, which can be read any number of times.

    A check file is filled in from the top. So its empty rows after the last checked one are a random rest, while those
    before it were skipped, perhaps because no label fitted. A row that several sheets have counts once, with the last
    answer that it was given.

    Args:
        rows: The rows.
        reader: Reads their gold values.
        trained_on: Tests for the rows that a model was trained on.

    Attributes:
        deleted: The number of rows that are missing from among a check file's checked ones.
        present: The share of the rows in that stretch that are not missing.
    """

    def __init__(self, rows: GoldRows, reader: GoldReader, trained_on: Sequence[WasTrainedOn] = ()) -> None:
        self._rows = rows
        self._reader = reader
        self._trained_on = trained_on
        self._last_checked: dict[str, int] = {}  # in each file
        self._last_answers: dict[int, tuple[str, int]] = {}  # the file and line, under each checked row's number
        self.deleted = 0
        self.present = 1.0
        if rows.is_sample:
            self._find_last_checked()

    def _find_last_checked(self) -> None:
        orders: dict[str, list[int]] = defaultdict(list)  # of each file's rows
        last_checked: dict[str, int] = defaultdict(int)
        for case in self._rows.cases():
            if case.stratum:
                orders[case.file].append(case.order)
            if self._reader.read(case) is not None:
                last_checked[case.file] = max(last_checked[case.file], case.order)
                if number := row_number_of(case.fields):
                    self._last_answers[number] = case.file, case.line
        # Files whose rows all have different places in the order are the parts of one sheet.
        every = list(chain.from_iterable(orders.values()))
        is_one_sheet = self._rows.has_order and len({*every}) == len(every)
        drawn = 0
        for files in [list(orders)] if is_one_sheet else [[file] for file in orders]:
            last = max(last_checked[file] for file in files)
            self._last_checked |= dict.fromkeys(files, last)
            reached = {order for file in files for order in orders[file] if order <= last}
            if self._rows.has_order and reached:
                stretch = last - min(reached) + 1
                drawn += stretch
                self.deleted += stretch - len(reached)
        self.present = 1 - self.deleted / max(drawn, 1)

    def _is_repeat(self, case: Case) -> bool:
        """Return whether another line has the answer that counts for this case's row."""
        place = case.file, case.line
        return bool(self._last_answers) and self._last_answers.get(row_number_of(case.fields) or 0, place) != place

    def is_skipped(self, case: Case) -> bool:
        """Return whether a case whose gold value has been read was passed over by the checker."""
        return case.answer is None and case.stratum is not None and case.order < self._last_checked[case.file]

    def cases(self, left_out: LeftOut | None = None, *, with_unlabelled: bool = False) -> Iterator[Case]:
        """Read the checked and the skipped cases from the start, each with its `answer`.

        Args:
            left_out: Counts the rows that give no figure. The skipped ones are among those with no gold label.
            with_unlabelled: Whether to give all the other cases without an answer too, and not count them.

        Raises:
            ToolkitError: A gold value is no answer, or no case is left.
        """
        left_out = left_out or LeftOut()
        found = False
        for case in self._rows.cases(left_out):
            case.answer = self._reader.read(case)
            if self._is_repeat(case):
                left_out.repeated += case.answer is not None
                continue
            counts = case.answer is not None or with_unlabelled
            if not counts:
                left_out.no_gold += 1
            if not counts and not self.is_skipped(case):
                continue
            if any(was_trained_on(case.fields) for was_trained_on in self._trained_on):
                left_out.trained_on += counts
            else:
                found |= counts
                yield case
        if not found:
            raise all_trained_on(self._rows.source, left_out) if left_out.trained_on else self._rows.no_gold_error()


def all_trained_on(source: str, left_out: LeftOut) -> ToolkitError:
    """Return the error for rows that are all training rows."""
    return ToolkitError(
        f"The model was trained on all {left_out.trained_on:,} rows that {source} offers, so they say nothing about "
        "other rows. Check some that it has not seen: label the corpus with it, and draw from that with "
        "`toolkit sample`."
    )
