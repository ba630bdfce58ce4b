"""Keep the finished rows of a run whose checkpoint has format 1, as release 0.3 wrote it.

Its rows are in one file, `OUTPUT.partial`, which for any output but a JSON Lines file holds the answers alone.

They are rewritten as parts, and the old files are deleted once the new checkpoint is saved. A run that named no model
goes on with entailment alone. If the model has been exported anew, the first 64 finished rows are scored again, and the
run is refused unless their scores match.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from msgspec import structs

from toolkit.corpus import jsonl
from toolkit.corpus.inputs import FileName, Row, in_groups
from toolkit.corpus.output import write_part
from toolkit.corpus.scan import read_blocks
from toolkit.errors import ToolkitError
from toolkit.pipeline.checkpoint import START_OVER, Checkpoint, CheckpointRecord, RunState
from toolkit.pipeline.shard import Tally, checksum_of
from toolkit.reporting import no_progress
from toolkit.scoring.tiers import Audit, AuditState, Plan
from toolkit.storage import digest, write_record

if TYPE_CHECKING:
    from toolkit.pipeline.run import Run, RunTask

_PART_BYTES = 8_000_000
_COMPARED_ROWS = 64
_SAME_MODEL_DIFFERENCE = 0.02  # the median by which two exports of one model may differ in a row's top score
_EXPORT_KEYS = ("model", "demonstrations")  # A newer exporter changes these digests for the same checkpoint.


class _State(msgspec.Struct):
    plan: Plan
    audit: Audit
    tally: Tally
    checksum: int


def migrate(run: "Run", checkpoint: Checkpoint, earlier: CheckpointRecord) -> RunState:
    """Write an earlier run's rows as parts, and return its state. Its own files stay until the state is saved.

    Raises:
        ToolkitError: The job or its input has changed, or the earlier run's files are damaged.
    """
    [task] = run.tasks
    unchecked = ["input", "kind of output", *_EXPORT_KEYS]
    if earlier.identity.get("task") in task.predictor.assets.task.released_digests():
        unchecked.append("task")
    checkpoint.check_identity({key: value for key, value in run.identity.items() if key not in unchecked})
    partial = checkpoint.beside("partial")
    if not partial.exists() or partial.stat().st_size < earlier.size:
        raise ToolkitError(f"{partial} lacks rows that its checkpoint records. {START_OVER}")
    state = msgspec.convert(earlier.state, _State)
    answers_alone = earlier.identity.get("kind of output") == "assembled"
    rows = run.held_rows or chain.from_iterable(read_blocks(run.scanned.blocks))
    pairs = islice(zip(_lines(checkpoint, answers_alone), map(jsonl.parse, rows), strict=False), state.tally.rows)

    checkpoint.drop_parts_from(0)
    first_pairs: list[tuple[bytes, Row]] = []
    written = checksum = 0
    for group in filter(None, in_groups(pairs, lambda pair: len(pair[0]), _PART_BYTES)):
        lines, group_rows = zip(*group, strict=True)
        content = b"".join(lines)
        if answers_alone:
            content = jsonl.extend_all(
                group_rows, list(map(msgspec.json.decode, lines)), run.shard_settings.copied_fields
            )
        write_part(checkpoint.parts_folder, range(written, written + len(group)), content, run.shard_settings.compress)
        written += len(group)
        checksum = checksum_of(group_rows, checksum)
        state.tally.malformed += sum(row.fields is None for row in group_rows)
        first_pairs = first_pairs or group[:_COMPARED_ROWS]
    if (written, checksum) != (state.tally.rows, state.checksum):
        raise run.input_changed()

    audit = AuditState(structs.replace(state.plan, made_for=""), state.audit, state.tally.audit)
    export_digests = {key: run.identity.get(key) for key in _EXPORT_KEYS}
    if all(earlier.identity.get(key) == value for key, value in export_digests.items()):
        _move_student(run, task, checkpoint, digest(earlier.identity))
    elif _gives_the_same_scores(task, audit.plan, first_pairs):
        plan = task.predictor.refit(task.sample, task.has_more, audit.plan, no_progress)
        audit = AuditState(plan, total=state.tally.audit)
    else:
        checkpoint.check_identity(export_digests)
    return RunState(written, [audit], [state.tally], written, checksum)


def _lines(checkpoint: Checkpoint, answers_alone: bool) -> Iterator[bytes]:
    codec = None if answers_alone else FileName.of(checkpoint.path).codec
    path = checkpoint.beside("partial")
    with codec.open(path) if codec else path.open("rb") as file:
        yield from file


def _gives_the_same_scores(task: "RunTask", plan: Plan, pairs: list[tuple[bytes, Row]]) -> bool:
    """Return whether this export is of the model that wrote the lines, by scoring their rows again."""
    prefix = task.settings.columns.prefix
    predicted = task.predictor.predict([task.settings.texts_of(row) for _, row in pairs], plan.exact(""))
    differences = []
    for (line, _), prediction in zip(pairs, predicted.predictions, strict=True):
        fields: Any = jsonl.parse(Row(0, line)).fields
        before, now = fields[prefix + "score"], prediction.score
        if before is None and isinstance(prediction.label, float):
            before, now = fields[prefix + "label"], prediction.label
        if before is not None and now is not None and fields.get(prefix + "by") != "student":
            differences.append(
                abs(before - now) if fields[prefix + "label"] == prediction.label or prediction.score is None else 1
            )
    return float(np.median(differences or [0])) <= _SAME_MODEL_DIFFERENCE


def _move_student(run: "Run", task: "RunTask", checkpoint: Checkpoint, earlier_digest: str) -> None:
    folder = checkpoint.path.with_name(f".{checkpoint.path.name}.student")
    index_file = folder / "student.json"
    if index_file.is_file():
        index = msgspec.json.decode(index_file.read_bytes())
        if index["made_for"] == earlier_digest:
            write_record(index_file, index | {"made_for": run.student_digest(task)})
        folder.replace(task.student_folder)
