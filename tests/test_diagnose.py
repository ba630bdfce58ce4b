import json

import numpy as np
import pytest

from tests.conftest import SENTIMENT, TOPICS, cli, texts, write_corpus
from toolkit import Labeler, Task, ToolkitError, diagnose, evaluate
from toolkit.evaluation.variants import FACTORS
from toolkit.task.spec import task_from

ROWS = [{"text": text, "label": ["negative", "positive"][at % 2]} for at, text in enumerate(texts(16, longest=8))]


def names(result, factor):
    return [trial.name for trial in result.factors[factor].trials]


def labels(task):
    return np.array([item.label for item in Labeler.from_task(task).label(ROWS)])


def test_each_variant_is_what_labelling_with_it_gives(mlm, tmp_path):
    task = Task(model=mlm, **SENTIMENT)
    tried = {"try_templates": ["{text} Verdict: {label}"], "try_words": [["No", "Yes"]]}
    result = diagnose(ROWS, task, report=tmp_path / "out.html", **tried)
    assert list(result.factors) == ["template", "position", "words", "form", "classes"]
    assert names(result, "words")[:3] == ["No, Yes", "negative, positive", "bad, good"]
    assert "nouns: failure, success" in names(result, "form")
    assert names(result, "classes") == ["3 classes: with okay", "5 classes: with okay, bad, good"]

    trial = result.factors["template"].trials[0]
    assert trial.flips == (labels(trial.task) != labels(task)).mean()
    assert trial.shares["positive"] == (labels(trial.task) == "positive").mean()
    assert trial.figures["accuracy"] == evaluate(ROWS, trial.task).figures["accuracy"]
    moved = result.factors["position"].trials[1]
    assert moved.name == "Verdict: {label} {text}"
    assert moved.flips == (labels(moved.task) != labels(trial.task)).mean()
    offsets = Labeler.from_task(task).fit(ROWS).offsets
    assert list(result.baseline.content_free.values()) == pytest.approx(np.exp(-np.array(offsets)))

    accuracies = [item.figures["accuracy"].value for item in (result.baseline, *result.factors["form"].trials)]
    spread = result.factors["form"].spread["accuracy"]
    assert (spread.mean.value, spread.deviation) == pytest.approx((np.mean(accuracies), np.std(accuracies)))
    three = result.factors["classes"].trials[0].figures
    assert three["above_chance"].value == pytest.approx((three["accuracy"].value - 1 / 3) / (2 / 3))
    assert "Confusion matrix" in (tmp_path / "out.html").read_text(encoding="utf-8")


def test_fewer_classes_are_judged_on_their_own_rows(mlm):
    task = Task(model=mlm, template="{label}: {text}", labels=TOPICS, prior=dict.fromkeys(TOPICS, 1))
    rows = [item | {"label": TOPICS[at % 3]} for at, item in enumerate(ROWS)]
    result = diagnose(rows, task, vary=["form", "classes"])
    assert "a leading space: sports, business, politics" in names(result, "form")
    two = result.factors["classes"].trials[0]
    offered = [item for item in rows if item["label"] != "business"]
    assert two.figures["accuracy"].value == pytest.approx(evaluate(offered, two.task).accuracy)


def test_the_command_without_gold_labels(nli, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", [{"body": text, "label": "unrelated"} for text in texts(30)])
    task = ["--model", nli, "--labels", "sports,business", "--multi-label", "--text-field", "body"]
    result = cli("diagnose", corpus, *task, "--limit", 8, "--vary", "words,position,classes", "--json")
    found = json.loads(result.stdout)
    assert "Going on without gold labels" in result.stderr
    assert (found["rows"], found["evaluation"], list(found["factors"])) == (8, None, ["words"])
    assert list(found["skipped"]) == ["position", "class count"]


@pytest.mark.parametrize("kind", ["number", "fill", "pairs", "ensemble", "demonstrations", "causal", "spans"])
def test_other_kinds_of_task(kind, mlm, checkpoint, tmp_path):
    few = str(write_corpus(tmp_path / "few.jsonl", ROWS[:4]))
    with_words = {"text": "{label}: {text}", "labels": {"negative": "bad"}}
    changes, gold, figure, vary = {
        "number": ({"range": (0, 5)}, [1, 4.5], "pearson", ["words", "classes"]),
        "fill": (
            {"labels": [], "template": {"x": "{text} {label}."}, "template_by": "kind"},
            ["is", "a"],
            "accuracy",
            [],
        ),
        "pairs": ({"template": "{text}? {label}, {kind}."}, None, "accuracy", ["template", "position"]),
        "ensemble": ({"template": ["{text} {label}", with_words]}, None, "macro_f1", ["words", "classes"]),
        "demonstrations": (
            {"demonstrations": {"examples": few, "select": "random"}},
            None,
            "accuracy",
            ["words", "classes"],
        ),
        "causal": ({"model": kind == "causal" and checkpoint("gpt2")}, None, "accuracy", ["template", "position"]),
        "spans": ({"template": None, "spans": ["at", "at"]}, None, "accuracy", ["template", "classes"]),
    }[kind]
    rows = [
        item | {"kind": "x", "at": [0, 1]} | ({"label": gold[at % 2]} if gold else {})
        for at, item in enumerate(ROWS[:6])
    ]
    task = task_from({"model": mlm, **SENTIMENT, **changes})
    result = diagnose(rows, task, vary=vary or FACTORS, report=tmp_path / "out.html")
    assert result.factors
    assert result.baseline.figures[figure] == evaluate(rows, task).figures[figure]
    for factor in result.factors.values():
        values = [trial.figures[figure].value for trial in (result.baseline, *factor.trials)]
        spread = factor.spread[figure]
        assert (spread.mean.value, spread.lowest) == pytest.approx((np.mean(values), min(values)))
    variant = next(iter(result.factors.values())).trials[-1]
    assert variant.figures[figure] == evaluate(rows, variant.task).figures[figure]
    assert json.dumps(result.to_dict(), allow_nan=False)
    assert "flips" in str(result)


def test_faults(bundle, checkpoint):
    for options, message in [
        ({"vary": ["wrods"]}, "Did you mean 'words'"),
        ({"try_words": [["bad"]]}, "one word for each label, in their order: negative, positive"),
        ({"try_words": [["bad", "good"]], "vary": ["form"]}, "Add it to --vary"),
        ({"try_templates": ["{text} only"]}, "has no {label}"),
        ({"gold": "truth"}, "no field 'truth'"),
        ({"gold": "text"}, "is no label"),
        ({"text_field": "body"}, "no row that can be scored"),
    ]:
        with pytest.raises(ToolkitError, match=message):
            diagnose(ROWS, bundle, **options)
    result = diagnose(ROWS[:2], bundle, vary=["words"], try_words=[["good", "good"]])
    assert "same tokens" in result.skipped["'good, good'"]
    with pytest.raises(ToolkitError, match="no wording to vary"):
        diagnose(ROWS, Task(model=checkpoint("roberta", ("negative", "positive"))))
