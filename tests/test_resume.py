import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.conftest import SENTIMENT, cli, command, read_output, texts, write_corpus
from toolkit import Demonstrations, Filler, Labeler, Task, ToolkitError
from toolkit.corpus import sink
from toolkit.runtime import devices
from toolkit.storage import sole_writer


class Crash(BaseException):
    pass


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(sink, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(devices.Cpu, "window_tokens", 32)


def crash_at(monkeypatch, step):
    """Stop the run at the given one of its steps that change the disk."""
    steps = iter(range(step, -1, -1))

    def guard(original):
        def guarded(*arguments, **options):
            if next(steps, None) == 0:
                raise Crash
            return original(*arguments, **options)

        return guarded

    for owner, name in ((os, "fsync"), (Path, "replace"), (Path, "unlink"), (sink.Sink, "write")):
        monkeypatch.setattr(owner, name, guard(getattr(owner, name)))


@pytest.fixture
def unfinished(bundle, tmp_path, small_windows):
    """A run over `ok, bad, ok, ok` that stopped after two rows."""
    corpus = write_corpus(tmp_path / "in.jsonl", ["ok", "bad", "ok", "ok"])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        crash_at(patch, 6)
        Labeler.from_bundle(bundle).label_file(corpus)
    assert len(read_output(tmp_path / "in.labeled.jsonl.partial")) == 2
    assert not (tmp_path / "in.labeled.jsonl").exists()
    return corpus


@pytest.mark.parametrize("tail", [b"", b'{"text": "caf\xc3', b'{"id": 2, "text": "ok", "pred_label": "x"}'])
def test_repeated_rows_and_a_half_written_line(bundle, unfinished, tmp_path, tail):
    with (tmp_path / "in.labeled.jsonl.partial").open("ab") as file:
        file.write(tail)
    labeler = Labeler.from_bundle(bundle)
    summary = labeler.label_file(unfinished)
    assert (summary.resumed_at, summary.tally.rows) == (2, 4)
    assert summary.tally == labeler.label_file(unfinished, tmp_path / "whole.jsonl").tally
    assert (tmp_path / "in.labeled.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "in.labeled.jsonl", "whole.jsonl"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_crash_at_any_step_resumes(bundle, tmp_path, small_windows, overwrite):
    labeler, corpus = Labeler.from_bundle(bundle), write_corpus(tmp_path / "in.jsonl", ["ok", "bad", "ok", "ok"])
    labeler.label_file(corpus, tmp_path / "whole")
    for step in range(15):
        output = tmp_path / f"{step}.jsonl"
        if overwrite:
            output.write_text("older")
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
            crash_at(patch, step)
            labeler.label_file(corpus, output, overwrite=overwrite)
        labeler.label_file(corpus, output, overwrite=overwrite)
        assert output.read_bytes() == (tmp_path / "whole").read_bytes()


def test_a_changed_job_is_refused_and_nothing_is_lost(bundle, mlm, checkpoint, unfinished, tmp_path):
    before = (tmp_path / "in.labeled.jsonl.partial").read_bytes()
    changed = {
        "task": Labeler.from_task(Task(model=mlm, calibration="none", **SENTIMENT)),
        "model and the task": Labeler.from_task(Task(model=checkpoint("bert"), **SENTIMENT)),
        "minimum score": Labeler.from_bundle(bundle, min_score=0.9),
        "--exact setting": Labeler.from_bundle(bundle, exact=True),
    }
    for what, labeler in changed.items():
        with pytest.raises(ToolkitError, match=f"the {what} changed"):
            labeler.label_file(unfinished)
    write_corpus(unfinished, ["ok", "bad", "ok", "no"])
    with pytest.raises(ToolkitError, match="the input changed"):
        Labeler.from_bundle(bundle).label_file(unfinished)
    assert (tmp_path / "in.labeled.jsonl.partial").read_bytes() == before
    assert Labeler.from_bundle(bundle).label_file(unfinished, overwrite=True).resumed_at == 0
    assert [row["text"] for row in read_output(tmp_path / "in.labeled.jsonl")] == ["ok", "bad", "ok", "no"]


@pytest.mark.parametrize("damaged", ["partial", "checkpoint"])
def test_damaged_leftovers_are_refused(bundle, unfinished, tmp_path, damaged):
    (tmp_path / f"in.labeled.jsonl.{damaged}").write_text("{")
    with pytest.raises(ToolkitError, match="Add --overwrite to start again"):
        Labeler.from_bundle(bundle).label_file(unfinished)


def test_two_runs_cannot_share_an_output(bundle, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", ["ok"])
    with sole_writer(tmp_path / "out.jsonl"):
        assert "Another run is writing" in cli("label", corpus, "--bundle", bundle, "-o", tmp_path / "out.jsonl").stderr


def rows_done(output):
    try:
        return json.loads(Path(f"{output}.checkpoint").read_bytes())["state"]["tally"]["rows"]
    except (FileNotFoundError, TypeError):
        return 0


@pytest.fixture
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored, and children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("piped", [False, True])
def test_real_kills_end_in_the_rows_of_an_unbroken_run(bundle, tmp_path, piped):
    corpus, output = write_corpus(tmp_path / "in.jsonl", texts(40_000)), tmp_path / "out.jsonl"
    arguments = ["label", "-" if piped else corpus, "--bundle", bundle]
    content = corpus.read_text()
    whole = cli(*arguments, "-o", "-", input=content).stdout
    chance = random.Random(0)
    for threads, stop in ((1, signal.SIGKILL), (3, signal.SIGINT), (2, signal.SIGKILL), (2, signal.SIGTERM)):
        done = rows_done(output)
        with corpus.open() as stdin:
            run = subprocess.Popen(
                command(*arguments, "-o", output, "--threads", threads), stdin=stdin, stderr=subprocess.PIPE, text=True
            )
        while rows_done(output) == done and run.poll() is None:
            time.sleep(0.005)
        time.sleep(chance.random() / 10)
        run.send_signal(stop)
        message = run.communicate()[1]
        assert not output.exists()
        assert stop == signal.SIGKILL or "Run the same command to go on" in message
    if piped:
        assert "the input changed" in cli(*arguments, "-o", output, input=content[content.index("\n") :]).stderr
    assert "Resuming after row" in cli(*arguments, "-o", output, input=content).stderr
    assert output.read_text() == whole


def test_resuming_does_not_replace_a_finished_file_unasked(bundle, unfinished, tmp_path):
    (tmp_path / "in.labeled.jsonl").write_text("mine")
    with pytest.raises(ToolkitError, match="already exists"):
        Labeler.from_bundle(bundle).label_file(unfinished)
    assert Labeler.from_bundle(bundle).label_file(unfinished, overwrite=True).resumed_at == 2


@pytest.mark.parametrize("kind", ["fill", "retrieved", "causal"])
def test_other_methods_resume_to_the_same_bytes(checkpoint, tmp_path, monkeypatch, kind):
    shown = [{"text": text, "label": ["negative", "positive"][at % 2]} for at, text in enumerate(texts(12, 1, 5))]
    pool, bert = str(write_corpus(tmp_path / "pool.jsonl", shown)), checkpoint("bert")
    corpus = write_corpus(tmp_path / "in.jsonl", texts(700, longest=6))

    def run(name, threads):
        if kind == "fill":
            filler = Filler.from_task(Task(model=bert, template=SENTIMENT["template"]), max_length=2, threads=threads)
            return filler.fill_file(corpus, tmp_path / name)
        own = Demonstrations(pool, "fixed") if kind == "causal" else Demonstrations(pool, sets=2, encoder=bert)
        task = Task(model=checkpoint("llama") if kind == "causal" else bert, demonstrations=own, **SENTIMENT)
        return Labeler.from_task(task, show_demonstrations=True, threads=threads).label_file(corpus, tmp_path / name)

    run("whole.jsonl", 1)
    monkeypatch.setattr(sink, "_CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(devices.Cpu, "window_tokens", 2000)
        crash_at(patch, 9)
        with pytest.raises(Crash):
            run("resumed.jsonl", 2)
    assert run("resumed.jsonl", 3).resumed_at
    assert (tmp_path / "whole.jsonl").read_bytes() == (tmp_path / "resumed.jsonl").read_bytes()
