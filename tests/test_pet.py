import logging
from collections import Counter

import numpy as np
import pytest

from tests import oracle
from tests.conftest import texts, write_corpus
from tests.lessons import accuracy, assert_scores, examples, labelled, train
from toolkit import Task, ToolkitError
from toolkit.distillation.targets import plain_task
from toolkit.tokens import Ragged, Sequences
from toolkit.train import auxiliary, ensemble, loop, pet, routes

TEMPLATES = ["{text} It was {label}.", "It was {label} {text}", "{text} Category {label}"]
LABELS = {"negative": "terrible", "positive": "great"}
FEW, CORPUS, TEST = examples(24), [row["text"] for row in examples(400, 2)], examples(30, 1)


class Stop(Exception):
    pass


@pytest.fixture
def teaching(monkeypatch, tmp_path):
    """Runs as far as distillation, and gives the ensemble's logits."""
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))

    def stop(task, student, rows, logits, *_):
        raise Stop(rows, logits)

    def run(task, rows, **options):
        with monkeypatch.context() as patch, pytest.raises(Stop) as stopped:
            patch.setattr(pet, "distill", stop)
            train(task, rows, tmp_path, **{"unlabeled": CORPUS, "unlabeled_rows": 60, "steps": 2} | options)
        return stopped.value.args

    return run


def test_pet_distils_into_a_smaller_plain_classifier(mlm, checkpoint, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(
        "toolkit.train.options._for_a_laptop", lambda stage, *_: loop.Recipe(100, 8, 3e-3, unlabelled=2)
    )
    corpus, small = write_corpus(tmp_path / "corpus.jsonl", CORPUS), checkpoint("bert", num_hidden_layers=1)
    with caplog.at_level(logging.INFO, "toolkit"):
        task = Task(model=mlm, template=TEMPLATES[:2], labels=LABELS)
        bundle, student = train(task, FEW, tmp_path, method="pet", unlabeled=corpus, student=small)
    assert "Training 3 models" in caplog.text
    found = labelled(bundle, TEST)
    assert accuracy(found, TEST) >= 0.9
    assert_scores(found, [oracle.softmax(oracle.class_logits(student, row["text"])) for row in TEST])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle", "corpus.jsonl"]


def test_weights_are_accuracies_before_training_and_logits_are_averaged(mlm, teaching, monkeypatch):
    by_model, score_rows = [], routes.score_rows
    monkeypatch.setattr(routes, "score_rows", lambda *given: by_model.append(score_rows(*given)) or by_model[-1])
    monkeypatch.setattr("toolkit.train.network.has_bf16", lambda _: False)
    few = [{"text": text, "label": list(LABELS)[at % 3 % 2]} for at, text in enumerate(texts(15))]
    _, logits = teaching(Task(model=mlm, template=TEMPLATES, labels=LABELS), few, method="pet", steps=15)

    def right(template, row):
        prompt = template.format(text=row["text"], label="_")
        return list(LABELS)[oracle.cloze_logits(mlm, prompt, [[" terrible"], [" great"]]).argmax()] == row["label"]

    weights = [np.mean([right(template, row) for row in few]) for template in TEMPLATES]
    assert len(set(weights)) > 1
    assert logits == pytest.approx(sum(w * own for w, own in zip(weights, by_model, strict=True)) / sum(weights))
    assert ensemble.merge([np.ones(2), np.zeros(2)], [0, 0]).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("few", [None, FEW[:2]])
def test_no_ipet_model_labels_its_own_data(mlm, teaching, monkeypatch, few):
    """Model m is sure of class 0 on the rows whose number is m modulo 3, and of class 1 on the others."""
    sets = {}

    def scores(self, generation, model, given):
        sets[generation, model] = [(self.rows.index(e.values), e.answer) for e in given if not e.line]
        mine = np.arange(len(self.rows)) % 3 == model
        return np.column_stack([np.where(mine, 50.0, -50.0), np.zeros(len(mine))])

    monkeypatch.setattr(pet._Ensemble, "scores", scores)
    teaching(Task(model=mlm, template=TEMPLATES, labels=LABELS), few, method="ipet")
    for (generation, model), drawn in sets.items():
        each = ([0, 4, 24] if few else [0, 5, 25])[generation]
        assert Counter(name for _, name in drawn) == Counter(dict.fromkeys(LABELS, each))
        if generation:
            ((teacher, _), *_) = Counter(row % 3 for row, name in drawn if name == "negative").most_common()
            assert teacher != model
    assert len(sets) == 9


def test_teachers_and_draws():
    random = np.random.default_rng(0)
    assert {tuple(ensemble.teachers(1, 3, random)) for _ in range(30)} == {(0,), (2,)}
    assert all(len(set(own := ensemble.teachers(4, 9, random)) - {4}) == len(own) == 2 for _ in range(30))
    logits = np.array([[2.0, 0, -1], [0, 3, 0], [4, 0, 3.9]])
    drawn = ensemble.draw(logits, np.array([2, 3, 1]), False, random)
    assert sorted(drawn)[:2] == [(0, 0), (1, 1)]
    assert Counter(drawn) == {(0, 0): 1, (2, 0): 1, (1, 1): 3, (2, 2): 1}


def test_finished_models_survive_an_interruption(mlm, teaching, monkeypatch, tmp_path):
    task, calls, score_rows = Task(model=mlm, template=TEMPLATES, labels=LABELS), [], routes.score_rows

    def failing(*given):
        calls.append(1)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return score_rows(*given)

    monkeypatch.setattr(routes, "score_rows", failing)
    with pytest.raises(KeyboardInterrupt):
        teaching(task, FEW[:4], method="ipet", generations=2)
    _, resumed = teaching(task, FEW[:4], method="ipet", generations=2)
    assert len(calls) == 7
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 100_000
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "other"))
    assert teaching(task, FEW[:4], method="ipet", generations=2)[1].tolist() == resumed.tolist()


def test_a_large_corpus_is_scored_through_an_export_and_labels_may_be_long(mlm, teaching, monkeypatch, tmp_path):
    task = Task(model=mlm, template=TEMPLATES[0], labels={"negative": "unhelpfully bad", "positive": "great"})
    _, in_torch = teaching(task, FEW, method="pet")
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(routes, "_EXPORT_FROM", {True: 0, False: 0})
    _, exported = teaching(task, FEW, method="pet")
    assert 0 < np.abs(exported - in_torch).max() < 0.5
    with pytest.raises(ToolkitError, match="several templates"):
        teaching(task, FEW, method="ipet")


def test_the_auxiliary_loss_masks_only_ordinary_tokens():
    ids = np.tile([0, *range(10, 110), 4, 1], (200, 1))
    queries = Sequences(Ragged.from_padded(ids), np.full(200, 103), np.full((200, 1), 101))
    corrupted, originals = auxiliary.corrupt(queries, np.arange(5), 4, 1000, np.random.default_rng(0))
    chosen, after = corrupted.output_positions >= 0, corrupted.input_ids.padded(200)
    assert not chosen[:, [0, -2, -1]].any()
    assert (after[~chosen] == ids[~chosen]).all()
    assert originals.tolist() == ids[chosen].tolist()
    shares = [chosen.sum() / 20_000, np.mean(after[chosen] == 4), np.mean(after[chosen] == originals)]
    assert shares == pytest.approx([0.15, 0.8, 0.1], abs=0.02)


def test_the_student_reads_the_rows_fields_without_the_prompt():
    assert plain_task(Task(template="{a}? {label}, {b|lower}", labels=["x", "y"]), "m", 9).template == "{a}{sep}{b}"
    choices = Task(template="{premise} so {label}", labels={"1": "{one|lower}", "2": "{two}"})
    assert plain_task(choices, "m", 9).template == "{premise} so {one|lower}{sep}{premise} so {two}"
    chosen = Task(template={"x": "{a} {label}", "y": "{b}? {label}"}, template_by="kind", labels=["1", "2"])
    assert plain_task(chosen, "m", 9).template == {"x": "{a}{sep}x", "y": "{b}{sep}y"}


@pytest.mark.parametrize("calibration", [None, "content-free", "batch"])
def test_untrained_teachers_do_not_go_by_a_words_length(mlm, teaching, calibration):
    task = Task(model=mlm, labels={"negative": "unhelpfulness", "positive": "great"}, calibration=calibration)
    _, logits = teaching(task, None, method="pet")
    assert abs(np.diff(logits.mean(axis=0))) < 4


def test_templates_may_read_other_fields_in_another_order(mlm, teaching, monkeypatch):
    monkeypatch.setattr("toolkit.train.network.has_bf16", lambda _: False)
    corpus = [{"a": a, "b": b} for a, b in zip(texts(40), texts(40, 1), strict=True)]
    task = Task(model=mlm, template=["{a} {label} {b}", "{b} It was {label}"], labels=LABELS)
    rows, logits = teaching(task, None, method="pet", unlabeled=corpus)
    words = [[" terrible"], [" great"]]
    expected = [
        [oracle.cloze_logits(mlm, prompt, words) for prompt in (f"{a} _ {b}", f"{b} It was _")] for a, b in rows
    ]
    assert logits == pytest.approx(np.mean(expected, axis=1), abs=1e-4)
