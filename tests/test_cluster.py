"""Real Ray clusters, on loopback."""

import ipaddress
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from tests import clusters
from tests.conftest import SENTIMENT, texts, write_corpus
from tests.interruptions import set_shard_tokens, stopping_after
from toolkit import Filler, Labeler, Task, ToolkitError
from toolkit.distillation import costs
from toolkit.pipeline import ray_setup
from toolkit.scoring.tiers import Audit, AuditState

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray has clusters only on Linux")


def test_a_killed_node_changes_nothing(bundle, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", [*texts(60_000, longest=15), ""])
    Labeler.from_bundle(bundle).label_file(corpus, whole := tmp_path / "whole.jsonl")
    with clusters.two_nodes() as (address, kill_node):
        job = (corpus, "--bundle", bundle, "--ray", address)
        messages = clusters.label(output := tmp_path / "out.jsonl", *job, midway=kill_node)
    assert output.read_bytes() == whole.read_bytes()
    for expected in ("A worker was lost", "Ray (2 workers on 2 cores)", "60,001/60,001", "first is line 60001"):
        assert expected in messages


def test_a_wrong_address_is_refused_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address, cause in ((f"127.0.0.1:{unused.getsockname()[1]}", "refused"), ("head", "HOST:PORT")):
            with pytest.raises(ToolkitError, match=f"Cannot use Ray at.*{cause}"), ray_setup.connection(address):
                pass


@pytest.fixture(scope="class")
def local():
    with ray_setup.connection("local"):
        yield


def descendants(process):
    for thread in Path(f"/proc/{process}/task").iterdir():
        for child in (thread / "children").read_text().split():
            yield child
            yield from descendants(child)


@pytest.mark.usefixtures("local")
class TestALocalCluster:
    def test_it_stays_on_loopback_without_the_dashboard(self):
        processes = [Path("/proc", str(process)) for process in (os.getpid(), *descendants(os.getpid()))]
        commands = b" ".join((process / "cmdline").read_bytes() for process in processes)
        assert b"raylet" in commands
        assert b"dashboard.py" not in commands
        sockets = {os.path.realpath(link).rpartition("[")[2][:-1] for p in processes for link in (p / "fd").iterdir()}
        lines = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
        bound = {bytes.fromhex(line[1].partition(":")[0]) for line in lines if line[9] in sockets}
        assert bound
        for raw in bound:
            address = ipaddress.ip_address(b"".join(raw[at : at + 4][::-1] for at in range(0, len(raw), 4)))
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback

    def test_it_resumes_a_run_and_tightens_its_plan_at_the_same_row(self, bundle, tmp_path, monkeypatch):
        corpus = tmp_path / "in.csv"
        corpus.write_text("\n".join(["text", *texts(6000, longest=10)]))
        alone, spread = Labeler.from_bundle(bundle), Labeler.from_bundle(bundle, ray="local", threads=1)

        monkeypatch.setattr(Audit, "falls_short", lambda audit, _: audit.rows >= 12)
        review = AuditState.review
        monkeypatch.setattr(
            AuditState,
            "review",
            lambda state, rows, allowed: review(state, [row._replace(difference=1) for row in rows], allowed),
        )
        expected = alone.label_file(corpus, tmp_path / "alone.csv")
        set_shard_tokens(monkeypatch, 10_000)
        with stopping_after(500):
            alone.label_file(corpus, tmp_path / "spread.csv")
        found = spread.label_file(corpus, tmp_path / "spread.csv")
        assert 0 < found.resumed_at < 2500
        assert found.plan.tightened == 3
        assert (found.plan, found.tally) == (expected.plan, expected.tally)
        assert (tmp_path / "alone.csv").read_bytes() == (tmp_path / "spread.csv").read_bytes()

    def test_it_teaches_and_follows_a_student(self, bundle, tmp_path, monkeypatch):
        monkeypatch.setattr(costs, "_weights", lambda export: 1e9)
        corpus = write_corpus(tmp_path / "in.jsonl", texts(3000, longest=6))
        for name, ray in (("alone", None), ("spread", "local")):
            labeler = Labeler.from_bundle(bundle, agreement=0.6, student="linear", ray=ray)
            assert labeler.label_file(corpus, tmp_path / name).tally.tiers["student"]
        assert (tmp_path / "alone").read_bytes() == (tmp_path / "spread").read_bytes()

    def test_workers_get_a_fillers_options(self, mlm, tmp_path):
        corpus, task = write_corpus(tmp_path / "in.jsonl", texts(300)), Task(model=mlm, template=SENTIMENT["template"])
        for name, ray in (("alone", None), ("spread", "local")):
            assert Filler.from_task(task, top_k=2, ray=ray).fill_file(corpus, tmp_path / name).tally.tiers["int8"]
        assert (tmp_path / "alone").read_bytes() == (tmp_path / "spread").read_bytes()

    def test_what_the_cluster_lacks_is_named(self, bundle, tmp_path):
        corpus, copy = write_corpus(tmp_path / "in.jsonl", ["ok"]), shutil.copytree(bundle, tmp_path / "bundle")
        with pytest.raises(ToolkitError, match="no node with 999 CPUs"):
            Labeler.from_bundle(copy, ray="local", threads=999).label_file(corpus)
        labeler = Labeler.from_bundle(copy, ray="local")
        shutil.rmtree(copy)
        with pytest.raises(ToolkitError, match="export.json is missing.*shared filesystem"):
            labeler.label_file(corpus)
