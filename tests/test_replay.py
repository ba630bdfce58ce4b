"""A run under an agreement that is interrupted before its first row keeps the model's answers."""

import itertools
import logging
import sqlite3
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec import structs

from tests.conftest import write_corpus
from tests.schoolroom import LABELS, corpus, passes  # noqa: F401
from toolkit import Labeler
from toolkit.backends import replay
from toolkit.backends.engine import OnnxBackend
from toolkit.distillation import active_learning, certify, store
from toolkit.storage import cache_folder
from toolkit.tokens import Ragged, Sequences

ROWS = corpus(5000)
STAGES = {
    "planning": (store, "clear"),
    "teaching": (active_learning.ActiveLearningPool, "fit_student"),
    "testing": (certify, "route"),
    "saving": (store, "save"),
}
QUESTIONS = [Sequences(Ragged.from_lists([[5, at, 7], [8]]), np.array([3, 1]), np.zeros((2, 1), int)) for at in (1, 2)]


def labeler(nli, labels=LABELS):
    return Labeler.from_labels(labels, model=nli, agreement=0.95, student="linear")


def interrupt(own, path, stage):
    def stop(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*STAGES[stage], stop)
        own.label_file(path)


@pytest.mark.parametrize("stages", [["planning", "teaching", "testing"], ["saving"]], ids="-".join)
def test_the_same_job_goes_on_to_the_same_bytes_and_pays_once(nli, passes, tmp_path, caplog, stages):  # noqa: F811
    path, own = write_corpus(tmp_path / "in.jsonl", ROWS), labeler(nli)
    own.fit(ROWS[:200])  # The graphs are loaded and checked once.
    passes.clear()
    whole, work = own.label_file(path, tmp_path / "whole.jsonl"), len(passes)
    passes.clear()
    for stage in stages:
        interrupt(own, path, stage)
    with caplog.at_level(logging.INFO, "toolkit"):
        resumed = own.label_file(path)
    assert len(passes) == work
    assert caplog.text.count("before the interruption") == 1
    assert (tmp_path / "in.labeled.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert structs.replace(resumed.certificate, row_seconds=whole.certificate.row_seconds) == whole.certificate
    assert sorted(item.name for item in tmp_path.iterdir()) == ["in.jsonl", "in.labeled.jsonl", "whole.jsonl"]


@pytest.mark.usefixtures("passes")
def test_another_jobs_cache_changes_nothing(nli, tmp_path):
    path, own = write_corpus(tmp_path / "in.jsonl", ROWS), labeler(nli)
    interrupt(labeler(nli, LABELS[::-1]), path, "saving")
    for name in ("in.labeled.jsonl", "whole.jsonl"):
        own.label_file(path, tmp_path / name)
    assert (tmp_path / "in.labeled.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


@pytest.mark.usefixtures("passes")
def test_the_time_saved_counts_kept_answers_at_what_they_took(nli, monkeypatch, tmp_path):
    monkeypatch.setattr(replay, "time", SimpleNamespace(perf_counter=lambda: len(asked)))
    run, asked = OnnxBackend.run, []
    monkeypatch.setattr(OnnxBackend, "run", lambda *a, **k: (asked.append(1), run(*a, **k))[1])
    path, own = write_corpus(tmp_path / "in.jsonl", ROWS), labeler(nli)
    whole = own.label_file(path, tmp_path / "whole.jsonl")
    interrupt(own, path, "teaching")
    assert own.label_file(path).certificate.row_seconds == whole.certificate.row_seconds > 0


def test_an_interrupted_distill_pays_for_no_answer_twice(nli, passes, tmp_path):  # noqa: F811
    teacher = Labeler.from_labels(LABELS, model=nli)
    teacher.fit(ROWS[:200])  # The graphs are loaded and checked once.
    passes.clear()
    whole = teacher.distill(ROWS, tmp_path / "whole", rows=600)
    work = len(passes)
    passes.clear()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(active_learning.ActiveLearningPool, "fit_student", Mock(side_effect=KeyboardInterrupt))
        teacher.distill(ROWS, tmp_path / "resumed", rows=600)
    assert passes
    assert teacher.distill(ROWS, tmp_path / "resumed", rows=600).agreement == whole.agreement
    assert len(passes) == work


class Counting:
    """A backend whose outputs say how many it has given."""

    device = window_tokens = supports = None

    def __init__(self):
        self._given = itertools.count()

    def run(self, sequences, *_, **__):
        return np.full((len(sequences), 3), next(self._given), np.float32)

    def ask(self, job, questions, precision="int8", **options):
        with pytest.raises(KeyboardInterrupt), replay.replaying(self, job) as cache:
            answers = [cache.run(question, precision=precision, **options)[1, 2] for question in questions]
            raise KeyboardInterrupt
        return answers


def test_only_the_very_same_question_is_answered_from_the_file():
    backend, first = Counting(), QUESTIONS[0]
    others = [
        QUESTIONS[1],
        replace(first, input_ids=Ragged.from_lists([[5, 1], [7, 8]])),
        replace(first, segment_start=first.segment_start - 1),
        replace(first, output_positions=first.output_positions + 1),
        replace(first, targets=np.ones((2, 1, 1), int)),
        replace(first, branches=np.ones(4, int)),
    ]
    assert backend.ask("same", [first]) == [0]
    assert backend.ask("same", [*others, first]) == [1, 2, 3, 4, 5, 6, 0]
    changes = [{"model": "encoder"}, {"precision": "fp32"}, {"words": np.array([4])}, {"top": 2}]
    assert [backend.ask("same", [first], **options) for options in changes] == [[7], [8], [9], [10]]
    assert backend.ask("other", [first]) == [11]


def test_a_damaged_output_is_asked_again_and_then_kept():
    backend = Counting()
    backend.ask("damaged", QUESTIONS)
    with closing(sqlite3.connect(cache_folder("replays", "damaged.sqlite"), isolation_level=None)) as database:
        database.execute("UPDATE outputs SET content = zeroblob(24) WHERE rowid = 2")
    assert backend.ask("damaged", QUESTIONS) == backend.ask("damaged", QUESTIONS) == [0, 2]
