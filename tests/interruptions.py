"""Ways to stop a run part way."""

import json
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from toolkit.backends import devices
from toolkit.corpus.output import list_parts
from toolkit.pipeline import checkpoint, run, workers


class Crash(BaseException):
    pass


@pytest.fixture
def small_shards(monkeypatch):
    """Put each short row in a shard of its own, and save a checkpoint after each."""
    monkeypatch.setattr(checkpoint, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(run, "_LEAST_BLOCK_BYTES", 1)
    monkeypatch.setattr(devices.Cpu, "window_tokens", 2)


def set_shard_tokens(monkeypatch, tokens):
    monkeypatch.setattr(devices.Cpu, "window_tokens", tokens)
    monkeypatch.setattr(workers, "_QUICK_SHARD_TOKENS", tokens)


@pytest.fixture
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored, and children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def crash_at(monkeypatch, step):
    """Stop the run at the given one of its steps that change the disk. As after a kill, no later step is taken."""
    steps = iter(range(step))

    def guard(original):
        def guarded(*arguments, **options):
            if not str(arguments[0]).endswith(".lock") and next(steps, None) is None:
                raise Crash
            return original(*arguments, **options)

        return guarded

    for owner, name in ((os, "fsync"), (Path, "replace"), (Path, "unlink"), (shutil, "rmtree")):
        monkeypatch.setattr(owner, name, guard(getattr(owner, name)))


@contextmanager
def stopping_after(rows):
    """Stop the run in the block at the first checkpoint that counts so many rows."""
    save = checkpoint.Checkpoint.save

    def save_and_stop(self, state, only_if_due=False):
        save(self, state)
        if only_if_due and state.rows >= rows:
            raise Crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(checkpoint.Checkpoint, "save", save_and_stop)
        yield


def rows_done(output):
    try:
        return json.loads(Path(f"{output}.checkpoint").read_bytes())["state"]["rows"]
    except FileNotFoundError:
        return 0


def finished_parts(output):
    parts = sorted(list_parts(Path(f"{output}.parts")), key=lambda part: part.rows.start)
    return [part for part in parts if part.rows.stop <= rows_done(output)]


def finished_lines(output):
    return b"".join(part.read() for part in finished_parts(output))
