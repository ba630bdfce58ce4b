"""Read a labelled file of any size once, and keep its rows on disk for training."""

import logging
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from toolkit.corpus.inputs import Row
from toolkit.distillation.cross_validation import StoredBatch
from toolkit.distillation.models import NgramReader
from toolkit.distillation.spool import Spool
from toolkit.errors import ToolkitError
from toolkit.examples.gold import GoldColumn
from toolkit.examples.labelled import gold_cell
from toolkit.examples.targets import Gold, LabelCounter, read_gold, target_of
from toolkit.reporting import Advance
from toolkit.scoring.learned import fingerprint
from toolkit.task.template import FieldReader, MissingField, Unusable, Values
from toolkit.tokens import Array

log = logging.getLogger(__name__)

_BATCH_ROWS = 8192
_BATCH_CHARACTERS = 1_000_000
_SAMPLE_CHARACTERS = 8_000_000
_SAMPLE_TEXT_CHARACTERS = 20_000  # of each text


class WrittenRow(NamedTuple):
    """A row with its gold cell, whose labels are not checked yet."""

    file: str
    line: int
    values: Values
    gold: Gold


class Encoded(NamedTuple):
    """The rows that teach something, as a linear model reads them."""

    batches: Spool[StoredBatch]
    positions: Array  # of those rows among the spooled ones
    fingerprints: Array  # of their texts, as numbers
    class_totals: Array  # the sum of each class's targets


class SpooledExamples:
    """The rows of a file that have a text and a gold value.

    Args:
        name: What messages call the rows.
        file: An empty temporary file to keep them in.
    """

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self.count = 0
        self._characters = 0
        self._batches = Spool(list[WrittenRow], file)

    def _error(self, row: Row | WrittenRow, cause: object) -> ToolkitError:
        return ToolkitError(f"{row.file or self.name}, line {row.line}: {cause}")

    def read(
        self,
        rows: Iterable[Row],
        read: FieldReader,
        gold: str,
        names: Sequence[str],
        counter: LabelCounter,
        advance: Advance,
    ) -> None:
        """Spool the rows. Those with an empty gold field or no text are passed over, with a warning.

        Args:
            rows: The file's rows.
            read: Takes the texts from a row.
            gold: The answers' field.
            names: The labels, if they are known.
            counter: Is shown each gold cell, and its labels if none are known.
            advance: Hears of the spooled rows.

        Raises:
            ToolkitError: A row is damaged or lacks a field, a gold value is no answer, or no row is labelled.
        """
        known_names = frozenset(names)
        batch: list[WrittenRow] = []
        characters = empty = textless = 0
        first_textless = ""
        for row in rows:
            try:
                if (answer := read_gold(gold_cell(row, gold), known_names)) is None or answer == {}:
                    empty += 1
                    continue
                if isinstance(values := read(row.fields), MissingField):
                    raise ValueError(f"{values}. Correct or remove it.")
                if isinstance(values, Unusable):
                    textless += 1
                    first_textless = first_textless or f"{row.place}: {values}"
                    continue
                counter.add_form(answer)
                if not names:
                    counter.add_names(answer)
            except ValueError as error:
                raise self._error(row, error) from None
            batch.append(WrittenRow(row.file, row.line, values, answer))
            characters += sum(map(len, values))
            if len(batch) == _BATCH_ROWS or characters >= _BATCH_CHARACTERS:
                self._append(batch, advance)
                batch, characters = [], 0
        if batch:
            self._append(batch, advance)
        if textless:
            log.warning(
                "%s: passing over %s rows with no text, such as %s.", self.name, f"{textless:,}", first_textless
            )
        if not self.count:
            raise ToolkitError(f"{self.name} has no labelled rows. Give each a text, and its answer in {gold!r}.")
        if empty:
            log.warning("%s: passing over %s rows whose %r is empty.", self.name, f"{empty:,}", gold)

    def _append(self, batch: list[WrittenRow], advance: Advance) -> None:
        try:
            self._batches.append(batch)
        except UnicodeEncodeError as error:
            raise ToolkitError(f"{self.name}: {error.object[:80]!r} is not Unicode. Correct it.") from None
        self.count += len(batch)
        self._characters += sum(min(len(text), _SAMPLE_TEXT_CHARACTERS) for row in batch for text in row.values)
        advance(len(batch))

    def at(self, positions: Iterable[int]) -> Iterator[tuple[int, WrittenRow]]:
        """Yield the rows at these positions with their positions, in the file's order."""
        wanted = set(positions)
        rows = enumerate(row for batch in self._batches for row in batch)
        return ((position, row) for position, row in rows if position in wanted)

    def sample_texts(self) -> list[str]:
        """Return the texts of all rows, or of a random sample of bounded size."""
        size = min(math.ceil(self.count * _SAMPLE_CHARACTERS / self._characters), self.count, _SAMPLE_CHARACTERS // 40)
        positions = np.random.default_rng(0).choice(self.count, size, replace=False).tolist()
        return [text[:_SAMPLE_TEXT_CHARACTERS] for _, row in self.at(positions) for text in row.values]

    def encode(
        self, reader: NgramReader, gold: GoldColumn, classes: Sequence[str], file: IO[bytes], advance: Advance
    ) -> Encoded:
        """Turn the rows into n-grams and targets.

        Args:
            reader: Gives a row's n-grams.
            gold: Reads the labels.
            classes: The model's classes.
            file: An empty temporary file to keep the result in.
            advance: Hears of the finished rows.

        Raises:
            ToolkitError: A row has an unknown label.
        """
        numbers = {name: number for number, name in enumerate(classes)}
        batches = Spool(StoredBatch, file)
        positions, fingerprints = array("q"), array("Q")
        class_totals = np.zeros(len(classes))
        start = 0
        for batch in self._batches:
            texts, targets = [], []
            for position, row in enumerate(batch, start):
                try:
                    target = target_of(row.gold, gold.answers_for(row.file))
                except ValueError as error:
                    raise self._error(row, error) from None
                if target is not None:
                    texts.append(row.values)
                    targets.append(target)
                    positions.append(position)
                    fingerprints.append(int(fingerprint(row.values), 16))
            if texts:
                ngrams, _ = reader.read(texts)
                probabilities = np.array([share for target in targets for share in target.values()], np.float32)
                columns = np.array([numbers[name] for target in targets for name in target], np.int32)
                bounds = np.cumsum([0, *map(len, targets)], dtype=np.int32)
                batches.append(StoredBatch(ngrams.flat(), ngrams.lengths, probabilities, columns, bounds))
                class_totals += np.bincount(columns, probabilities, len(classes))
            start += len(batch)
            advance(len(batch))
        if passed_over := self.count - len(positions):
            log.warning(
                "%s: passing over %s rows whose label is missing, or that no label fits. With --none-label, the "
                "latter are learned from.",
                self.name,
                f"{passed_over:,}",
            )
        return Encoded(batches, np.asarray(positions), np.asarray(fingerprints), class_totals)
