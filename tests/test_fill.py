import json

import numpy as np
import pytest
from msgspec import structs

from tests import oracle, tiny
from tests.conftest import TEXTS, cli, texts
from toolkit import Filler, Task, ToolkitError, export

TEMPLATE = "{text} It was {label}."


@pytest.fixture(scope="module")
def bert(checkpoint):
    return checkpoint("bert")


@pytest.mark.parametrize("max_length", [1, 3])
def test_the_best_answers_match_plain_torch(tmp_path, max_length):
    # A confident model, or else no longer answer would ever be among the best.
    folder = str(
        tiny.save(tmp_path, "bert", change=lambda model: model.cls.predictions.transform.LayerNorm.weight.mul_(8))
    )
    found = list(Filler.from_task(Task(model=folder, template=TEMPLATE), top_k=4, max_length=max_length).fill(TEXTS))
    for prediction, text in zip(found, TEXTS, strict=True):
        expected = oracle.fill(folder, f"{text} It was _.", 4, max_length)
        assert prediction.scores == pytest.approx(expected, abs=1e-4)
        assert (prediction.label, prediction.score) == next(iter(prediction.scores.items()))
        assert list(prediction.scores) == list(expected)
    assert any(" " in answer for prediction in found for answer in prediction.scores) == (max_length > 1)


def test_a_word_list_with_words_of_any_length_and_a_template_for_each_row(mlm):
    words, templates = ["good", "bad", "okay", "good sports"], {"a": TEMPLATE, "b": "{label}: {text}"}
    filler = Filler.from_task(Task(model=mlm, template=templates, template_by="kind"), words=words, top_k=10)
    found = filler.fill([{"text": "ok", "kind": kind} for kind in "ba"])
    for prediction, prompt, space in zip(found, ("_: ok", "ok It was _."), ("", " "), strict=True):
        expected = {word: np.exp(oracle.phrase_score(mlm, prompt, space + word)) for word in words}
        assert prediction.scores == pytest.approx(expected, rel=1e-3, abs=1e-8)


@pytest.mark.parametrize("options", [{}, {"max_length": 2}, {"min_score": 0.03}, {"words": ["good", "bad", "okay"]}])
def test_default_settings_keep_the_top_answer(bert, options):
    rows, task = texts(1500, longest=10), Task(model=bert, template=TEMPLATE)
    default, exact = (Filler.from_task(task, exact=exact, top_k=2, **options) for exact in (False, True))
    plan = default.fit(rows)
    assert plan.precision == "int8"
    found = list(default.fill(rows, plan=plan))
    assert np.mean([a.label == b.label for a, b in zip(found, exact.fill(rows), strict=True)]) >= 0.995
    assert [next(default.fill([row], plan=plan)) for row in rows[:20]] == found[:20]


def test_int8_ranks_its_best_answers_by_their_own_weights_in_fp32(bert):
    filler, rows = Filler.from_task(Task(model=bert, template=TEMPLATE), top_k=10), texts(40, longest=10)
    plans = (structs.replace(filler.fit(rows), precision=own, threshold=0.0) for own in ("int8", "fp32"))
    for fast, exact in zip(*(filler.fill(rows, plan=plan) for plan in plans), strict=True):
        scores, both = list(fast.scores.values()), fast.scores.keys() & exact.scores.keys()
        assert scores == sorted(scores, reverse=True)
        assert len(both) >= 8
        assert [fast.scores[word] for word in both] == pytest.approx([exact.scores[word] for word in both], rel=0.1)


def test_the_command(bert, tmp_path):
    bundle = export(Task(model=bert, template="{subject} is about {label}."), tmp_path / "bundle")
    (tmp_path / "words.txt").write_text("good\nbad\nokay\n")
    rows = '{"subject": "It"}\n{"subject": ""}\n'
    by_file, by_commas = (
        cli("fill", "-", "--bundle", bundle, "--top-k", 2, "--words", words, input=rows)
        for words in (tmp_path / "words.txt", "good,bad,okay")
    )
    assert (by_file.returncode, by_file.stdout) == (3, by_commas.stdout)
    first = json.loads(by_file.stdout.splitlines()[0])
    assert len(first["pred_scores"]) == 2
    assert first["pred_scores"][first["pred_label"]] == first["pred_score"]
    assert "use `toolkit fill`" in cli("label", "-", "--bundle", bundle, input=rows).stderr


def test_tasks_that_cannot_be_filled(bert, nli):
    with pytest.raises(ToolkitError, match="needs a masked LM"):
        Filler.from_task(Task(model=nli, template=TEMPLATE))
    with pytest.raises(ToolkitError, match="`labels` does not apply"):
        Filler.from_task(Task(model=bert, template=TEMPLATE, labels=["good", "bad"]))
    with pytest.raises(ToolkitError, match="must have one {label}"):
        Filler.from_task(Task(model=bert, template="{text}"))
