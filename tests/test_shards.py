"""Splits, shards and worker processes change nothing in the output."""

import gzip
import io
import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import kills
from tests.conftest import cli, command, texts, write_corpus
from tests.interruptions import set_shard_tokens, stopping_after
from toolkit import Labeler, Source, ToolkitError
from toolkit.corpus import scan
from toolkit.pipeline import executors, run, workers
from toolkit.pipeline.checkpoint import Checkpoint
from toolkit.scoring import tiers
from toolkit.scoring.tiers import Audit, AuditedRow, AuditState, Plan

posix = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and /proc")
LINES = st.lists(
    st.sampled_from([b'{"text": "ok"}', b"", b" \r", b"{broken", b'\xef\xbb\xbf{"text": "long %b"}' % (b"x" * 60)])
)


@pytest.fixture
def many_shards(monkeypatch):
    monkeypatch.setattr(executors, "PROCESSES_FROM_BYTES", 0)
    monkeypatch.setattr(scan, "SPLIT_BYTES", 20_000)
    set_shard_tokens(monkeypatch, 4000)


@given(st.lists(LINES, min_size=1, max_size=3), st.integers(1, 200), st.integers(1, 50), st.booleans())
def test_any_splits_and_blocks_give_each_row_once_with_its_line(
    tmp_path_factory, files, split_bytes, block_bytes, copy
):
    folder, temporary = tmp_path_factory.mktemp("corpus"), tmp_path_factory.mktemp("temporary")
    for number, lines in enumerate(files):
        (folder / f"{number}.jsonl").write_bytes(b"\n".join(lines))
    source = Source(folder, format="jsonl")
    expected = [(row.file, row.line, row.raw) for row in source.records()]
    found = scan.scan_corpus(source, scan.ScanSettings(5, block_bytes, temporary, copy), split_bytes=split_bytes)
    assert [(row.file, row.line, row.raw) for rows in scan.read_blocks(found.blocks) for row in rows] == expected
    assert sum(found.file_rows.values()) == found.rows == len(expected)
    positions = found.sampled_positions()
    assert len(positions) == min(5, len(expected))
    for rows in (found.rows_in_sample(source), found.rows_at(positions)):
        assert [(row.file, row.line, row.raw) for row in rows] == [expected[at] for at in positions]


def test_the_sample_is_uniform_over_splits(tmp_path):
    source = Source(write_corpus(tmp_path / "in.jsonl", ["ok"] * 20_000))
    positions = scan.scan_corpus(source, scan.ScanSettings(2000), split_bytes=30_000).sampled_positions()
    assert all(150 < count < 250 for count in Counter(position // 2000 for position in positions).values())


@pytest.mark.usefixtures("many_shards")
@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "csv", "parquet", "folder"])
def test_processes_write_the_bytes_of_one_worker(bundle, tmp_path, kind):
    corpus, name = kills.make_corpus(tmp_path, kind, [*texts(1500), " ", "ok"])
    one = Labeler.from_bundle(bundle, threads=1).label_file(corpus, tmp_path / f"one-{name}")
    several = Labeler.from_bundle(bundle, threads=2).label_file(corpus, tmp_path / f"two-{name}")
    assert (one.device, several.device) == ("cpu (1 thread)", "cpu (2 threads) in 2 processes")
    assert (one.plan, one.tally) == (several.plan, several.tally)
    assert kills.content(tmp_path / f"one-{name}") == kills.content(tmp_path / f"two-{name}")


@pytest.mark.usefixtures("many_shards")
def test_a_refusal_in_a_later_split_names_its_line(bundle, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", [*texts(1000), {"text": "ok", "pred_label": "mine"}])
    with pytest.raises(ToolkitError, match="line 1001: the field 'pred_label' exists"):
        Labeler.from_bundle(bundle, threads=2).label_file(corpus)
    assert list(tmp_path.iterdir()) == [corpus]


@posix
@pytest.mark.usefixtures("many_shards")
def test_a_killed_worker_changes_nothing(bundle, tmp_path, monkeypatch, caplog):
    corpus = write_corpus(tmp_path / "in.jsonl", texts(3000))
    Labeler.from_bundle(bundle, threads=1).label_file(corpus, tmp_path / "whole.jsonl")
    call, calls = workers._WorkerProcess._call, iter(range(10**6))

    def killing(self, process, connection, function, arguments):
        if getattr(function, "func", None) is run.label_shard and next(calls) == 5:
            os.kill(process.pid, signal.SIGKILL)
        return call(self, process, connection, function, arguments)

    monkeypatch.setattr(workers._WorkerProcess, "_call", killing)
    with caplog.at_level(logging.WARNING):
        Labeler.from_bundle(bundle, threads=2).label_file(corpus)
    assert "A worker was lost" in caplog.text
    assert (tmp_path / "in.labeled.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


SCRIPT = """
import sys, time, toolkit
from toolkit.pipeline import executors, run
executors.PROCESSES_FROM_BYTES = 0
print("the script runs", flush=True)
run.Run.write_output = lambda _: print("labelled", flush=True) or time.sleep(60)
toolkit.Labeler.from_bundle(sys.argv[1], threads=2).label_file(sys.argv[2])
"""


@posix
def test_workers_do_not_run_the_users_script_and_end_with_the_driver(bundle, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    corpus = write_corpus(tmp_path / "in.jsonl", texts(300))
    with subprocess.Popen([sys.executable, script, bundle, corpus], stdout=subprocess.PIPE, text=True) as driver:
        assert [driver.stdout.readline() for _ in range(2)] == ["the script runs\n", "labelled\n"]
        children = [
            child for task in Path(f"/proc/{driver.pid}/task").glob("*/children") for child in task.read_text().split()
        ]
        assert len(children) >= 2
        driver.kill()
        assert driver.stdout.read() == ""  # The pipe closes only when every worker has ended.


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("jsonl", "out.jsonl"),
        ("jsonl", "out.parquet"),
        ("csv", "out.csv"),
        ("parquet", "out.parquet"),
        ("folder", "out"),
    ],
)
def test_the_input_is_read_at_most_twice(bundle, tmp_path, monkeypatch, kind, name):
    corpus, _ = kills.make_corpus(tmp_path, kind, texts(20_000))
    inputs = set(corpus.rglob("*.*") if corpus.is_dir() else [corpus])
    labeler, open_file, sizes = Labeler.from_bundle(bundle), Path.open, []

    class Counting(io.FileIO):
        def readinto(self, buffer):
            sizes.append(size := super().readinto(buffer))
            return size

    def open_counting(path, _mode, buffering=io.DEFAULT_BUFFER_SIZE):
        return io.BufferedReader(Counting(path), buffering)

    monkeypatch.setattr(
        Path, "open", lambda path, *a, **k: (open_counting if path in inputs else open_file)(path, *a, **k)
    )
    labeler.label_file(corpus, tmp_path / name)
    total = sum(path.stat().st_size for path in inputs)
    assert total <= sum(sizes) <= 2 * total + 140_000 * len(inputs)  # A file's start or footer is also looked at alone.


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_an_input_replaced_by_one_of_equal_size_and_time_is_refused(bundle, tmp_path, monkeypatch, kind):
    corpus, name = kills.make_corpus(tmp_path, kind, ["good", "slow"])
    begin = Checkpoint.begin

    def replace_input(*arguments):
        status = corpus.stat()
        time.sleep(0.02)  # The clock of a file system may tick this slowly.
        corpus.write_bytes(corpus.read_bytes().replace(b"good", b"okay"))
        os.utime(corpus, ns=(status.st_atime_ns, status.st_mtime_ns))
        begin(*arguments)

    monkeypatch.setattr(Checkpoint, "begin", replace_input)
    with pytest.raises(ToolkitError, match="changed while it was being labelled"):
        Labeler.from_bundle(bundle).label_file(corpus, tmp_path / name)
    assert not (tmp_path / name).exists()


@posix
def test_a_redirected_stream_cannot_make_the_output_the_input(bundle, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", texts(20))
    before = corpus.read_bytes()
    with corpus.open() as stdin:
        refused = cli("label", "-", "-o", corpus, "--overwrite", "--limit", 5, "--bundle", bundle, stdin=stdin)
    with corpus.open("ab") as stdout:
        appending = subprocess.run(
            command("label", corpus, "-o", "-", "--bundle", bundle), stdout=stdout, stderr=subprocess.PIPE, text=True
        )
    assert "The output is the input" in refused.stderr
    assert "The output is the input" in appending.stderr
    assert corpus.read_bytes() == before


def test_a_folder_is_marked_while_its_files_arrive(bundle, tmp_path, monkeypatch):
    corpus, name = kills.make_corpus(tmp_path, "folder", texts(9))
    (output := tmp_path / name).mkdir()
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda path, to: 1 / 0 if to == output / "b.parquet" else replace(path, to))
    with pytest.raises(ZeroDivisionError):
        Labeler.from_bundle(bundle).label_file(corpus, output)
    assert {path.name for path in output.iterdir()} == {"_INCOMPLETE", "a.csv"}
    with pytest.raises(ToolkitError, match="is incomplete"):
        Source(output)
    monkeypatch.undo()
    Labeler.from_bundle(bundle).label_file(corpus, output)
    assert {path.name for path in output.iterdir()} == {"a.csv", "b.parquet", "below"}


def test_the_audit_counts_each_text_once(bundle, tmp_path):
    rows = texts(3000)
    labeler = Labeler.from_bundle(bundle)
    once = labeler.label_file(write_corpus(tmp_path / "once.jsonl", rows)).tally.audit
    corpus = write_corpus(tmp_path / "repeated.jsonl", rows * 5)
    with stopping_after(4000):
        labeler.label_file(corpus)
    assert labeler.label_file(corpus).tally.audit.rows == once.rows > 10
    state, changed_after = AuditState(Plan([0], "int8", 0.1)).review(
        [AuditedRow(at, "same", 1.0) for at in range(99)], 0.005
    )
    assert (state.total, changed_after) == (Audit(1, 1.0), None)


def test_a_plan_that_keeps_passing_is_audited_less_and_a_failing_one_again_in_full():
    state, shares = AuditState(Plan([0], "int8", 0.1)), []
    for test in range(4):
        state, _ = state.review([AuditedRow(at, f"{test} {at}", float(at % 500 == 0)) for at in range(2000)], 0.005)
        shares.append(state.plan.audit_share)
    assert shares == [0.0025, 0.000625, 0.000625, 0.000625]
    state, changed_after = state.review([AuditedRow(at, f"wrong {at}", 1.0) for at in range(9)], 0.005)
    assert (state.plan.audit_share, state.plan.tightened, changed_after) == (0.01, 1, 2)


@pytest.mark.usefixtures("many_shards")
def test_auditing_less_begins_at_the_same_row_for_any_workers(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(tiers, "_ROWS_TO_PASS", 8)
    corpus = write_corpus(tmp_path / "in.jsonl", texts(3000))
    for threads in (1, 2):
        summary = Labeler.from_bundle(bundle, threads=threads).label_file(corpus, tmp_path / f"{threads}.jsonl.gz")
        assert summary.plan.audit_share < 0.01
    assert (tmp_path / "1.jsonl.gz").read_bytes() == (tmp_path / "2.jsonl.gz").read_bytes()
    lines = gzip.decompress((tmp_path / "2.jsonl.gz").read_bytes()).splitlines()
    assert [json.loads(line)["id"] for line in lines] == list(range(3000))
