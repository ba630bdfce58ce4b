"""Label a table in memory, with the sample, the shards and the new columns that its file would get."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

import msgspec
import pyarrow as pa

from toolkit.api.labeler import HeldRows, Runner, characters_in
from toolkit.corpus.frames import TableSource, column_name
from toolkit.corpus.inputs import Row
from toolkit.corpus.parquet import with_answers
from toolkit.corpus.scan import random_positions
from toolkit.corpus.source import find_text_field
from toolkit.pipeline.executors import audited_in_order, held_shards, open_executor
from toolkit.pipeline.predictor import Texts
from toolkit.pipeline.run import check_sample
from toolkit.pipeline.shard import Columns, ShardSettings, Tally, TaskSettings, label_shard
from toolkit.reporting import Progress
from toolkit.scoring.tier_fitting import largest_sample
from toolkit.scoring.tiers import AuditState, Plan
from toolkit.task.template import FieldReader

log = logging.getLogger(__name__)

_ROWS_TO_FIND_TEXT = 500
_decode_lines = msgspec.json.Decoder().decode_lines


class TableTexts:
    """What a task reads of a table.

    Args:
        runner: Has the task.
        source: The table.
        text_field: The text's column, if the user named it.

    Attributes:
        reader: Gives a row's texts.
        held: A random sample, and the other things that fitting needs.

    Raises:
        ToolkitError: The table lacks a column that the task reads.
    """

    def __init__(self, runner: Runner, source: TableSource, text_field: str | None) -> None:
        frame = self._frame = source.frame
        positions = random_positions(len(frame), largest_sample(runner.predictor.method))
        first = positions[:_ROWS_TO_FIND_TEXT]
        whole_rows = [
            Row(at + 1, b"", fields) for at, fields in zip(first, frame.fields(first, frame.names), strict=True)
        ]
        text_field = find_text_field(source, whole_rows, runner.task.fields, column_name(text_field))
        self.reader: FieldReader = runner.task.reader(text_field)
        check_sample(source, whole_rows, [self.reader(row.fields) for row in whole_rows])
        # A field may be spelled in another letter case, or be a path that begins with its column's name.
        paths = [path.casefold() for path in (*runner.task.fields, text_field or "")]
        self._names = [name for name in frame.names if any(path.startswith(name.strip().casefold()) for path in paths)]
        sample, _ = runner.predictor.take_sample(self._texts_at(positions), characters_in)
        self.held = HeldRows(sample, len(frame) > len(sample), len(frame), self._texts_at)

    @property
    def characters(self) -> int:
        """About how long all the texts are."""
        return sum(map(characters_in, self.held.sample)) * len(self._frame) // max(len(self.held.sample), 1)

    def rows(self) -> Iterator[Row]:
        """Yield every row, with just the columns that the task may read."""
        every = self._frame.fields(range(len(self._frame)), self._names)
        return (Row(line, b"", fields) for line, fields in zip(count(1), every))

    def texts_and_size(self, row: Row) -> tuple[list[Texts], int]:
        """Return what `held_shards` needs of a row."""
        texts = self.reader(row.fields)
        return [texts], characters_in(texts)

    def _texts_at(self, positions: Sequence[int]) -> Iterator[Texts]:
        return map(self.reader, self._frame.fields(positions, self._names))


def answer_table(
    runner: Runner,
    table: Any,
    text_field: str | None,
    prefix: str,
    plan: Plan | None,
    progress: bool,
    scores: int | None = None,
) -> Any:
    """Return a table with a runner's answers. The arguments are those of `Labeler.label_table`."""
    source = TableSource(table)
    columns = Columns(runner.predictor, prefix, None, source.name, scores)
    columns.check(Row(1, b"", dict.fromkeys(source.frame.names)))
    texts = TableTexts(runner, source, text_field)
    tally = Tally()
    new_columns = columns.of_table(tally)
    pieces = [with_answers(pa.table({}), [], new_columns)]
    with (
        Progress(len(source.frame), 0, progress) as bar,
        runner.planned(texts.held, plan, bar, partial(open_executor, input_bytes=texts.characters)) as run,
    ):
        shards = held_shards(run.executor.group, texts.rows(), 0, run.shard_tokens, texts.texts_and_size)
        task = TaskSettings(texts.reader, columns, run.student_folder)
        worker_task = partial(label_shard, ShardSettings([task], copied_fields=[], parts_folder=None, compress=False))
        results = audited_in_order(
            run.executor, worker_task, shards, [AuditState(run.plan)], bar.advance, lambda: bar.rewind(tally.rows)
        )
        for _, result, _ in results:
            tally += result.tallies[0]
            pieces.append(with_answers(pa.table({}), _decode_lines(result.lines), new_columns))
    if tally.errors:
        log.warning("%s rows could not be scored; the first is %s.", f"{tally.errors:,}", tally.first_error)
    return source.frame.with_columns(pa.concat_tables(pieces))
