import random
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.conftest import SENTIMENT, cli, command, read_output, texts, write_corpus
from tests.interruptions import (  # noqa: F401
    Crash,
    crash_at,
    finished_lines,
    finished_parts,
    interruptible,
    rows_done,
    set_shard_tokens,
    small_shards,
    stopping_after,
)
from toolkit import Demonstrations, Filler, Labeler, Task, ToolkitError
from toolkit.corpus.output import write_part
from toolkit.storage import sole_writer


@pytest.fixture
def unfinished(bundle, tmp_path, small_shards):  # noqa: F811
    """A run over `ok, bad, ok, ok` that stopped after two rows."""
    corpus = write_corpus(tmp_path / "in.jsonl", ["ok", "bad", "ok", "ok"])
    with stopping_after(2):
        Labeler.from_bundle(bundle).label_file(corpus)
    assert finished_lines(tmp_path / "in.labeled.jsonl").count(b"\n") == 2
    assert not (tmp_path / "in.labeled.jsonl").exists()
    return corpus


def test_repeated_rows_and_parts_that_no_checkpoint_counts(bundle, unfinished, tmp_path):
    write_part(tmp_path / "in.labeled.jsonl.parts", range(2, 4), b'{"id": 2, "pred_label": "x"}\n{"text": "caf', False)
    labeler = Labeler.from_bundle(bundle)
    summary = labeler.label_file(unfinished)
    assert (summary.resumed_at, summary.tally.rows) == (2, 4)
    assert summary.tally == labeler.label_file(unfinished, tmp_path / "whole.jsonl").tally
    assert (tmp_path / "in.labeled.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "in.labeled.jsonl", "whole.jsonl"]


def test_a_changed_job_is_refused_and_nothing_is_lost(bundle, mlm, checkpoint, unfinished, tmp_path):
    before = finished_lines(tmp_path / "in.labeled.jsonl")
    changed = {
        "task": Labeler.from_task(Task(model=mlm, calibration="none", **SENTIMENT)),
        "model and the task": Labeler.from_task(Task(model=checkpoint("bert"), **SENTIMENT)),
        "minimum score": Labeler.from_bundle(bundle, min_score=0.9),
        "--exact setting": Labeler.from_bundle(bundle, exact=True),
    }
    for what, labeler in changed.items():
        with pytest.raises(ToolkitError, match=f"the {what} changed"):
            labeler.label_file(unfinished, overwrite=True)
    write_corpus(unfinished, ["ok", "bad", "ok", "no"])
    with pytest.raises(ToolkitError, match="the input changed"):
        Labeler.from_bundle(bundle).label_file(unfinished)
    assert finished_lines(tmp_path / "in.labeled.jsonl") == before
    assert Labeler.from_bundle(bundle).label_file(unfinished, restart=True).resumed_at == 0
    assert [row["text"] for row in read_output(tmp_path / "in.labeled.jsonl")] == ["ok", "bad", "ok", "no"]


@pytest.mark.parametrize("damage", ["a changed part", "a lost part", "a torn checkpoint", "a lost checkpoint"])
def test_damaged_leftovers_are_refused_until_they_are_discarded(bundle, unfinished, tmp_path, damage):
    output = tmp_path / "in.labeled.jsonl"
    path = finished_parts(output)[0].path if "part" in damage else Path(f"{output}.checkpoint")
    if "lost" in damage:
        path.unlink()
    else:
        path.write_text("{")
    with pytest.raises(ToolkitError, match="start again, add --restart"):
        Labeler.from_bundle(bundle).label_file(unfinished, overwrite=True)
    assert Labeler.from_bundle(bundle).label_file(unfinished, restart=True).tally.rows == len(read_output(output)) == 4


def test_a_restart_that_is_refused_discards_nothing(bundle, unfinished):
    with pytest.raises(ToolkitError, match="no field 'body'"):
        Labeler.from_bundle(bundle).label_file(unfinished, restart=True, text_field="body")
    assert Labeler.from_bundle(bundle).label_file(unfinished).resumed_at == 2


def test_a_trial_leaves_the_full_runs_name_and_work_alone(bundle, unfinished, tmp_path):
    labeler = Labeler.from_bundle(bundle)
    assert labeler.label_file(unfinished, limit=3).output == str(tmp_path / "in.trial.jsonl")
    assert labeler.label_file(unfinished).resumed_at == 2
    assert len(read_output(tmp_path / "in.trial.jsonl")) == 3


def test_two_runs_cannot_share_an_output(bundle, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", ["ok"])
    with sole_writer(tmp_path / "out.jsonl"):
        assert "Another run is writing" in cli("label", corpus, "--bundle", bundle, "-o", tmp_path / "out.jsonl").stderr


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
    with monkeypatch.context() as patch, stopping_after(200):
        set_shard_tokens(patch, 2000)
        run("resumed.jsonl", 2)
    assert run("resumed.jsonl", 3).resumed_at
    assert (tmp_path / "whole.jsonl").read_bytes() == (tmp_path / "resumed.jsonl").read_bytes()
