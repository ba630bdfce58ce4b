"""What an unfinished run keeps beside its output, and how that becomes the output.

`OUTPUT.parts/` holds a part for each finished shard. `OUTPUT.checkpoint` says how many of the first rows those parts
hold for certain. At the end the output is written inside the parts' folder, and only then moved to its own name.

    START-STOP-CRC.part  A line of JSON for each of these rows, with their CRC-32 in the name. For a compressed output
                         it is .part.zst. It holds the answers alone where the rows' own values are taken from the input
                         at the end: for CSV, TSV and xlsx, and for Parquet from Parquet or xlsx.
    input/               A compressed copy of the rows, unless they can be read again from plain JSON Lines.
    student/             Under `--agreement`: student.json with the plan, threshold and certificate, known.npy with the
                         model's answers by a hash of each text, and the student as linear.npz or export/.
    output/              At the end, the output's files, until they are moved to their names.

The checkpoint is JSON, and is replaced about once a second. Its `identity` has digests of the input, task and model,
and the options that decide the rows. `state` has the plan, its audit and the summary's counts. `split_bytes` is the
size of the first pass's splits, and `finished` says that only the moves remain.

A new local folder appears in one step. A folder that exists, or one in object storage, gets its files one by one, and
meanwhile holds a file named `_INCOMPLETE`, for which it is refused as an input. In a bucket the move is a copy. A run
stops before that if its input has changed. On another kind of device, a resumed run keeps its calibration and fits its
tiers anew.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from toolkit.corpus.output import Output, PartFile, list_parts
from toolkit.errors import ToolkitError
from toolkit.pipeline.shard import Tally
from toolkit.scoring.tiers import AuditState
from toolkit.storage import (
    INCOMPLETE,
    check_free,
    is_half_moved,
    local_stand_in,
    move_files,
    read_record,
    remote,
    remove_folder,
    sole_writer,
    write_bytes,
    write_record,
)

FORMAT = 2
START_OVER = "To discard its rows and start again, add --restart."
_SAVE_SECONDS = 1.0
_MAY_BE_ADDED = ("--agreement setting", "--student setting")  # The certificate then covers the finished rows too.


class RunState(msgspec.Struct, frozen=True):
    """A run after its first rows."""

    rows: int = 0
    audits: list[AuditState] = []  # for each task, once the plans are fitted
    tallies: list[Tally] = []  # for each task
    matched: int = 0  # the rows that are to be in the output
    checksum: int = 0  # of the rows that the driver read itself, which is all that can identify a pipe


class CheckpointRecord(msgspec.Struct):
    """The content of `OUTPUT.checkpoint`."""

    format: int
    identity: dict[str, Any]  # everything that decides the rows
    state: Any  # a RunState, unless the format is an earlier one
    split_bytes: int = 0  # of the first pass, where that is not the default
    finished: bool = False  # The output is written, and only has to be moved to its name.
    size: int = 0  # in format 1: the bytes of `OUTPUT.partial` that count


def _anchor(output: Output) -> Path:
    """Return the path beside which a run keeps its files: the output's own, unless that is on the Hub."""
    path = output.resolved_path
    return local_stand_in(path) if (url := remote(path)) and not url.is_in_bucket else path


def has_checkpoint(output: Output) -> bool:
    """Return whether a run to this output is unfinished."""
    anchor = _anchor(output)
    return anchor.with_name(f"{anchor.name}.checkpoint").exists()


class Checkpoint:
    """The files of one output's run. Make one with `open_checkpoint`.

    Attributes:
        earlier: What an earlier run left to go on from, if anything.
        input_folder: Holds the blocks that cannot be read from the input itself.
        staging_folder: Holds the output's files until they are moved to their names.
        is_staged: Whether those files are all written, so that only the moves remain.
    """

    def __init__(self, output: Output, overwrite: bool, restart: bool) -> None:
        self.path = output.resolved_path
        self._anchor = _anchor(output)
        self.file = self.beside("checkpoint")
        self.parts_folder = self.beside("parts")
        self.input_folder = self.parts_folder / "input"
        self.staging_folder = self.parts_folder / "output"
        self._output = output
        self._saved_at = -_SAVE_SECONDS
        self._record = CheckpointRecord(FORMAT, {}, None)
        self._had_file = self.file.exists()
        self.earlier = None if restart else self._read()
        moves = self._moves()
        self.is_staged = bool(self.earlier and self.earlier.finished and self.earlier.format == FORMAT) and all(
            staged.exists() or target.exists() for staged, target in moves
        )
        if not overwrite:
            check_free(
                target
                for staged, target in moves
                if not self.is_staged or (staged.exists() and not is_half_moved(staged, target))
            )

    def beside(self, ending: str) -> Path:
        """Return the path of the output's name with a further ending."""
        return self._anchor.with_name(f"{self.path.name}.{ending}")

    def _moves(self) -> list[tuple[Path, Path]]:
        output = self._output
        targets = output.files_in(self.path) if output.is_folder else [self.path]
        return list(zip(output.files_in(self.staging_folder), targets, strict=True))

    def _read(self) -> CheckpointRecord | None:
        if not self._had_file:
            if list_parts(self.parts_folder):
                raise ToolkitError(f"{self.parts_folder} has no checkpoint, so it cannot be resumed. {START_OVER}")
            return None
        record = read_record(self.file, CheckpointRecord, FORMAT, START_OVER)
        try:
            if record.format == FORMAT:
                record.state = msgspec.convert(record.state, RunState)
        except msgspec.ValidationError as error:
            raise ToolkitError(f"{self.file} is damaged ({error}). {START_OVER}") from None
        has_rows = record.state.rows if record.format == FORMAT else record.size
        return record if has_rows or record.finished else None

    def check_identity(self, identity: Mapping[str, Any]) -> None:
        """Raise ToolkitError if the earlier run began with another value for one of these keys."""
        earlier = self.earlier.identity if self.earlier else identity
        changed = [
            key
            for key, value in identity.items()
            if earlier.get(key) != value and not (key in _MAY_BE_ADDED and earlier.get(key) is None)
        ]
        if changed:
            raise ToolkitError(
                f"{self.path} has an unfinished run, and the {' and the '.join(changed)} changed since. "
                f"Put that back to resume, or choose another output. {START_OVER}"
            )

    def begin(self, identity: dict[str, Any], state: RunState, split_bytes: int) -> None:
        """Record the run before any new part is written, and delete the parts that its state does not count."""
        self._record = CheckpointRecord(FORMAT, identity, state, split_bytes, finished=self.is_staged)
        if not self.is_staged:
            self.drop_parts_from(state.rows)
            self.finished_parts(state.rows)
            if self.earlier:  # An agreement that is added now binds the run only once its rows are certified.
                self._record.identity = identity | {key: self.earlier.identity.get(key) for key in _MAY_BE_ADDED}
            self.save(state)
            self._record.identity = identity
        if self._had_file:  # What format 1 left is migrated by now, or is to be discarded.
            self.beside("partial").unlink(missing_ok=True)
            remove_folder(self._anchor.with_name(f".{self.path.name}.student"))
            remove_folder(self._anchor.with_name(f".{self.path.name}.unfinished"))

    def drop_parts_from(self, row: int) -> None:
        """Delete the parts that begin at this row or later."""
        for part in list_parts(self.parts_folder):
            if part.rows.start >= row:
                part.path.unlink()

    def finished_parts(self, rows: int) -> list[PartFile]:
        """Return the parts of the first rows, in order.

        Raises:
            ToolkitError: One is missing.
        """
        by_start = {part.rows.start: part for part in list_parts(self.parts_folder)}
        parts: list[PartFile] = []
        reached = 0
        while reached < rows and reached in by_start:
            parts.append(by_start[reached])
            reached = parts[-1].rows.stop
        if reached != rows:
            raise ToolkitError(f"{self.parts_folder} lacks rows that its checkpoint records. {START_OVER}")
        return parts

    def save(self, state: RunState, only_if_due: bool = False) -> None:
        """Record the state, whose rows are all in parts."""
        if not only_if_due or time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self._record.state = state
            write_record(self.file, self._record, self.parts_folder)
            self._saved_at = time.monotonic()

    def publish(self) -> None:
        """Move the staged output to its name, and delete all else. A new local folder appears in one step."""
        if not self.is_staged:
            self._record.finished = self.is_staged = True
            write_record(self.file, self._record, self.parts_folder)
        if self._output.is_folder and not remote(self.path) and not self.path.exists():
            self.staging_folder.replace(self.path)
        moves = [(staged, target) for staged, target in self._moves() if staged.exists()]
        if self._output.is_folder and moves:
            write_bytes(
                self.path / INCOMPLETE,
                b"Run the command that wrote this folder again, to complete it.\n",
                self.parts_folder,
            )
        move_files(moves)
        if self._output.is_folder:
            (self.path / INCOMPLETE).unlink(missing_ok=True)
        remove_folder(self.parts_folder)
        self.file.unlink()


@contextmanager
def open_checkpoint(output: Output, overwrite: bool, restart: bool) -> Iterator[Checkpoint]:
    """Take an output's lock, and read what an earlier run left.

    Args:
        output: Not a stream.
        overwrite: Whether a finished output may be replaced.
        restart: Whether to ignore an earlier run's rows, which `Checkpoint.begin` then deletes.

    Raises:
        ToolkitError: Another run has the lock, the output exists, or the earlier run cannot be read.
    """
    with sole_writer(output.resolved_path):
        checkpoint = Checkpoint(output, overwrite, restart)
        checkpoint.input_folder.mkdir(parents=True, exist_ok=True)
        try:
            yield checkpoint
        except OSError as error:
            error.filename = error.filename or str(output.path)  # A failed write does not say where.
            raise
        finally:
            remove_folder(checkpoint.input_folder)
            with suppress(OSError):  # It goes only if it is empty, as after a refusal.
                checkpoint.parts_folder.rmdir()
