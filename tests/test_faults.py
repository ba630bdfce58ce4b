"""Faults in every output format, and in exports."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import pytest

from bench import kills
from tests.conftest import cli, texts, write_corpus
from tests.interruptions import Crash, crash_at, interruptible, small_shards  # noqa: F401
from toolkit import Labeler, ToolkitError
from toolkit.corpus.output import OutputFile
from toolkit.storage import cached, new_folder, sole_writer

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture(scope="module")
def labeler(bundle):
    return Labeler.from_bundle(bundle)


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("kind", ["jsonl", "csv", "json", "jsonl.gz", "parquet", "xlsx", "folder"])
def test_a_crash_at_any_step_resumes(labeler, tmp_path, kind, overwrite):
    corpus, name = kills.make_corpus(tmp_path, kind, ["ok", "bad", "ok"])
    labeler.label_file(corpus, whole := tmp_path / name)
    for step in count():
        (folder := tmp_path / str(step)).mkdir()
        output = folder / name
        if overwrite:
            labeler.label_file(corpus, output, prefix="older")
        before = kills.content(output)
        with pytest.MonkeyPatch.context() as patch:
            crash_at(patch, step)
            try:
                labeler.label_file(corpus, output, overwrite=overwrite)
                break
            except Crash:
                assert kills.content(output) in (before, kills.content(whole)) or (overwrite and kind == "folder")
        if Path(f"{output}.checkpoint").exists() or kills.content(output) == before:
            labeler.label_file(corpus, output, overwrite=overwrite)
        assert kills.content(output) == kills.content(whole)
        assert [path.name for path in folder.iterdir() if path.suffix != ".lock"] == [name]
    assert step > 10


@posix
@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize(("kind", "stop"), [("csv.zst", "SIGINT"), ("parquet", "SIGTERM"), ("folder", "SIGKILL")])
def test_real_kills(bundle, tmp_path, kind, stop):
    trials = kills.Trials(str(bundle), tmp_path, kills.Setup(kind), texts(1500))
    assert not trials.run(getattr(signal, stop), random.Random(0)).problem


@posix
@pytest.mark.parametrize("kind", ["jsonl", "csv", "json", "parquet", "xlsx", "folder"])
def test_a_full_disk_loses_nothing(labeler, tmp_path, kind):
    import resource

    chance = random.Random(0)
    corpus, name = kills.make_corpus(tmp_path, kind, [chance.randbytes(500).hex() for _ in range(60)])
    labeler.label_file(corpus, whole := tmp_path / name)
    output, limits = tmp_path / f"again-{name}", resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (100, 2000, 9000):  # too little for the checkpoint, or for the rows
        with pytest.raises(OSError, match="File too large.*again-"):
            try:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
                labeler.label_file(corpus, output)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not output.exists()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space.*again-"):
        patch.setattr(OutputFile, "write", Mock(side_effect=OSError(errno.ENOSPC, "No space")))
        labeler.label_file(corpus, output)
    assert labeler.label_file(corpus, output).resumed_at == 60
    assert kills.content(output) == kills.content(whole)


@pytest.mark.parametrize("kind", ["xlsx", "folder"])
def test_two_runs_cannot_share_an_output(labeler, tmp_path, kind):
    corpus, name = kills.make_corpus(tmp_path, kind, ["ok", "bad", "ok"])
    with sole_writer(tmp_path / name), pytest.raises(ToolkitError, match="Another run is writing"):
        labeler.label_file(corpus, tmp_path / name)


def test_a_damaged_bundle_is_named_before_any_output(bundle, tmp_path):
    copy, corpus = shutil.copytree(bundle, tmp_path / "bundle"), write_corpus(tmp_path / "in.jsonl", ["ok"])
    (copy / "model/weights-fp32.bin").write_bytes(b"")
    assert "weights-fp32.bin is damaged" in cli("label", corpus, "--bundle", copy, "-o", tmp_path / "a.parquet").stderr
    assert sorted(tmp_path.iterdir()) == [copy, corpus]


EXPORTING = """
import sys
from toolkit.storage import cached
def make(folder):
    (folder / "half").touch()
    print("making", flush=True)
    (folder / "made").write_text(input())
print(cached("test", sys.argv[1], make, lambda folder: (folder / "made").read_text()))
"""


def exporting(key):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", EXPORTING, key], text=True, **pipes)


def test_two_exports_into_one_cache_make_one():
    first = exporting("shared")
    assert first.stdout.readline() == "making\n"
    second = exporting("shared")
    with pytest.raises(subprocess.TimeoutExpired):
        second.wait(0.5)
    assert first.communicate("first\n")[0] == second.communicate("second\n")[0] == "first\n"


def test_a_killed_export_leaves_nothing_that_the_next_one_uses():
    with exporting("killed") as run:
        run.stdout.readline()
        run.kill()
    assert cached("test", "killed", lambda folder: (folder / "made").touch(), os.listdir) == ["made"]


def test_a_folder_that_was_being_replaced_is_not_lost(tmp_path):
    (tmp_path / ".bundle.replaced/trained").mkdir(parents=True)
    with pytest.raises(Crash), new_folder(tmp_path / "bundle"):
        raise Crash
    assert (tmp_path / "bundle/trained").exists()
