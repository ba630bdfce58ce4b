"""Choosing devices, and keeping several of them fed."""

import shutil
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.shared.standin import StandInGpus, StandInSession
from tests.conftest import SENTIMENT, cli, read_output, texts, write_corpus
from tests.interruptions import stopping_after
from toolkit import Labeler, Task, ToolkitError
from toolkit.backends import devices
from toolkit.task.render import Renderer
from toolkit.tokens import Ragged, Sequences, batches, graph_inputs
from toolkit_export.cache import cached_export

without_gpu = pytest.mark.skipif(devices.visible_gpus() > 0, reason="there is a GPU")


@pytest.fixture
def on_stand_ins(mlm, monkeypatch):
    monkeypatch.setattr(StandInGpus, "batch_tokens", 512)

    def make(count, **options):
        gpus = StandInGpus(tuple(range(count)), export=cached_export(mlm), **options)
        monkeypatch.setattr(devices, "gpus_named", lambda name: gpus)
        return Labeler.from_task(Task(model=mlm, calibration="none", **SENTIMENT), device="cuda"), gpus

    return make


@pytest.mark.parametrize("layout", ["equal", "padded", "packed"])
@given(lengths=st.lists(st.integers(1, 300), max_size=200), budget=st.integers(1, 20_000))
def test_batches_hold_each_row_once_within_the_budget(layout, lengths, budget):
    lengths = np.array(lengths, int)
    found = list(batches(lengths, layout, budget))
    assert sorted(row for rows in found for row in rows) == list(range(len(lengths)))
    for rows in found:
        cost = lengths[rows].sum() if layout == "packed" else lengths[rows].max() * len(rows)
        assert cost <= budget or len(rows) == 1
        assert layout != "equal" or len(set(lengths[rows])) == 1


def test_packed_inputs():
    batch = Sequences(Ragged.from_lists([[5, 6], [7, 8, 9]]), np.array([2, 1]), np.array([[1], [2]]))
    expected = {
        "ids": [[5, 6, 7, 8, 9]],
        "types": [[0, 0, 0, 1, 1]],
        "places": [[0, 1, 0, 1, 2]],
        "picks": [1, 4],
        "token_offset": [[0, 1, 3], [4, 5, 2]],
        "cumulative_lengths": [0, 2, 5],
    }
    assert {name: value.tolist() for name, value in graph_inputs(batch, "packed", 512, expected).items()} == expected


def test_eight_uneven_devices_give_complete_ordered_output(on_stand_ins, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", texts(10_000))
    on_stand_ins(1)[0].label_file(corpus, tmp_path / "one")
    labeler, gpus = on_stand_ins(8, seconds_per_token={unit: 4e-6 * (1 + unit) ** 2 for unit in range(8)})
    assert labeler.label_file(corpus, tmp_path / "eight").device == "cuda:0,1,2,3,4,5,6,7"
    assert [row["id"] for row in read_output(tmp_path / "eight")] == list(range(10_000))
    assert (tmp_path / "eight").read_bytes() == (tmp_path / "one").read_bytes()
    shares = np.bincount([unit for unit, *_ in gpus.calls])
    assert shares[0] > shares[7] > 0


def test_later_rows_are_read_and_tokenised_while_the_device_is_busy(on_stand_ins, monkeypatch):
    labeler, _ = on_stand_ins(1)
    rows = texts(3000)
    plan, renders, ahead = labeler.fit(rows), [], threading.Event()
    render, run = Renderer.render, StandInSession.run

    def counted(self, values, reserve):
        renders.append(len(values))
        if len(renders) == 3:
            ahead.set()
        return render(self, values, reserve)

    def held(self, inputs):
        assert ahead.wait(30)
        return run(self, inputs)

    monkeypatch.setattr(Renderer, "render", counted)
    monkeypatch.setattr(StandInSession, "run", held)
    assert len(list(labeler.label(iter(rows), plan=plan))) == 3000


def test_a_run_resumes_on_another_number_of_gpus_or_on_the_cpu(on_stand_ins, tmp_path, monkeypatch):
    corpus = write_corpus(tmp_path / "in.jsonl", texts(3000))
    labeler = on_stand_ins(1)[0]
    labeler.label_file(corpus, tmp_path / "whole")
    with stopping_after(1000):
        labeler.label_file(corpus)
    shutil.copy(tmp_path / "in.labeled.jsonl.checkpoint", tmp_path / "moved.checkpoint")
    shutil.copytree(tmp_path / "in.labeled.jsonl.parts", tmp_path / "moved.parts")
    moved = Labeler.from_task(labeler.task, device="cpu").label_file(corpus, tmp_path / "moved")
    assert moved.resumed_at > 0
    assert (moved.tally.rows, set(moved.tally.tiers)) == (3000, {"fp16", "int8", "fp32"})
    assert on_stand_ins(3)[0].label_file(corpus).resumed_at > 0
    assert (tmp_path / "in.labeled.jsonl").read_bytes() == (tmp_path / "whole").read_bytes()


def test_out_of_memory_halves_the_budget_and_goes_on(on_stand_ins):
    rows = texts(6000, longest=10)  # well beyond the plan's sample
    expected = list(on_stand_ins(1)[0].label(rows))
    labeler, gpus = on_stand_ins(2, memory_tokens=150)
    assert list(labeler.label(rows)) == expected
    assert 64 < np.median([tokens for _, tokens, *_ in gpus.calls[len(gpus.calls) // 2 :]]) <= 128
    with pytest.raises(ToolkitError, match="Out of memory on cuda:0,1 with one row.*max_tokens"):
        list(labeler.label(["slow " * 200]))


def test_each_gpu_has_a_budget_of_its_own_which_grows_back(on_stand_ins):
    rows = texts(6000, longest=10)
    expected = list(on_stand_ins(1)[0].label(rows))
    labeler, gpus = on_stand_ins(2, memory_by_unit={1: 150}, seconds_per_token={0: 4e-6, 1: 4e-6})

    def later_batches(unit):
        gpus.calls.clear()
        assert list(labeler.label(rows)) == expected
        return [tokens for worker, tokens, *_ in gpus.calls[len(gpus.calls) // 2 :] if worker == unit]

    assert max(later_batches(0)) > 256
    assert max(later_batches(1)) <= 150
    gpus.memory_by_unit.clear()
    # After failed attempts, the budget waits for up to 256 batches, and a busy host gives that GPU fewer of them.
    assert any(max(later_batches(1), default=0) > 256 for _ in range(8))


def test_gpus_are_chosen_by_number(monkeypatch):
    monkeypatch.setattr(devices, "visible_gpus", lambda: 4)
    assert devices.gpus_named("cuda").units == (0, 1, 2, 3)
    assert devices.gpus_named("cuda:3,1").units == (3, 1)
    with pytest.raises(ToolkitError, match="no GPU 4"):
        devices.gpus_named("cuda:4")


@without_gpu
def test_asking_for_cuda_without_a_gpu_fails(bundle):
    result = cli("label", "-", "--bundle", bundle, "--device", "cuda", input='{"text": "ok"}')
    assert (result.returncode, result.stdout) == (1, "")
    assert "No NVIDIA GPU is visible" in result.stderr


@without_gpu
def test_a_gpu_whose_libraries_do_not_load_is_never_used_silently(bundle, monkeypatch, caplog, capfd):
    monkeypatch.setattr(devices, "visible_gpus", lambda: 1)
    with pytest.raises(ToolkitError, match="`gpu` extra: run `pip install"):
        Labeler.from_bundle(bundle, device="cuda")
    assert Labeler.from_bundle(bundle).device.startswith("cpu")
    assert "Using the CPU, because the GPU cannot be used" in caplog.text
    assert capfd.readouterr().out == ""
