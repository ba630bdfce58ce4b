import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from tests.conftest import SENTIMENT, TOPICS, cli, read_output, texts, write_corpus
from tests.corpora import fields_in
from tests.predictions import as_cells, noisy, row
from toolkit import Filler, Labeler, Task, ToolkitError, UsageError, evaluate, sample
from toolkit.api.training import train_bundle
from toolkit.config import ModelAssets
from toolkit.corpus.writing import write_rows
from toolkit.scoring.learned import Learned, fingerprints


@pytest.fixture(scope="module")
def trained(mlm, tmp_path_factory):
    """A bundle, and 20 labelled rows, of which it was trained on the first 8."""
    rows = [{"text": f"{text} {at}", "label": ["negative", "positive"][at % 2]} for at, text in enumerate(texts(20))]
    folder = tmp_path_factory.mktemp("trained") / "bundle"
    return train_bundle(Task(model=mlm, **SENTIMENT), rows[:8], folder, steps=1).bundle, rows


def sides(rows):
    return [item["label"] for item in rows], [item["pred_label"] for item in rows]


def test_figures_are_scikit_learns():
    rows = noisy(400)
    result, (gold, given) = evaluate(rows), sides(rows)
    for average in ("macro", "weighted", "micro"):
        assert result.figures[f"{average}_f1"].value == pytest.approx(metrics.f1_score(gold, given, average=average))
    assert result.confusion.counts == metrics.confusion_matrix(gold, given, labels=TOPICS).tolist()
    report = metrics.classification_report(gold, given, output_dict=True)
    for name, part in result.classes.items():
        found = [part.figures[key].value for key in ("precision", "recall", "f1")]
        assert [*found, part.rows] == pytest.approx(list(report[name].values()))
    exact = stats.binomtest(round(400 * report["accuracy"]), 400).proportion_ci()
    assert (result.figures["accuracy"].low, result.figures["accuracy"].high) == pytest.approx(exact)
    assert evaluate(as_cells(rows)) == result

    ignoring = evaluate(rows, ignore=["Sports"])
    micro = metrics.f1_score(gold, given, labels=TOPICS[1:], average="micro")
    assert (ignoring.figures["micro_f1"].value, ignoring.accuracy) == pytest.approx((micro, result.accuracy))


def test_calibration_error_and_the_most_confident_mistakes():
    rows = [row("a", {"a": 0.95, "b": 0.05})] * 3 + [row("b", {"a": 0.95, "b": 0.05}), row("b", {"a": 0.6, "b": 0.4})]
    result = evaluate(rows)
    assert result.figures["calibration_error"].value == pytest.approx((4 * 0.2 + 0.6) / 5)
    assert [(item.line, item.score) for item in result.mistakes] == [(4, 0.95), (5, 0.6)]


def test_the_minimum_score_is_the_lowest_that_reaches_the_precision():
    rows = noisy(600)
    confidence = evaluate(rows, precision=0.8).confidence

    def at(cut):
        kept = [item["label"] == item["pred_label"] for item in rows if item["pred_score"] >= cut]
        return np.mean(kept), len(kept) / len(rows)

    cut = confidence.reached
    assert at(cut.min_score) == pytest.approx((cut.precision.value, cut.kept))
    assert cut.precision.value >= 0.8
    assert all(at(item["pred_score"])[0] < 0.8 for item in rows if item["pred_score"] < cut.min_score)
    assert confidence.assured.precision.low >= 0.8
    assert evaluate([row("b", {"a": 0.9, "b": 0.1})]).confidence.reached is None


def test_abstentions_are_wrong_and_errors_are_left_out():
    scores = {"a": 0.6, "b": 0.4}
    rows = [row("a", scores), row("a", scores, pred_label=None), row("", scores), row(None, scores), 7]
    rows += [{"label": "a", "pred_label": None, "pred_error": "line 9: 'text' holds no text"}]
    result = evaluate(rows)
    assert (result.rows, result.accuracy, result.figures["accuracy_where_answered"].value) == (2, 0.5, 1)
    assert (result.left_out.no_gold, result.left_out.errors) == (2, 2)
    assert result.confusion.predicted == ["a", "b", "(no label)"]
    assert result.confidence.reached.kept == 1


@pytest.mark.parametrize(
    ("gold", "name"),
    [(" SCI/tech ", "Sci/Tech"), ("lost  luggage", "lost_luggage"), (1, "1"), ("1.0", "1"), (0, "0"), (False, "false")],
)
def test_gold_as_people_write_it(gold, name):
    scores = dict.fromkeys(["Sci/Tech", "lost_luggage", "0", "1", "false"], 0.1) | {name: 0.6}
    assert evaluate([row(gold, scores)], gold="LABEL").accuracy == 1


def test_a_class_that_the_model_lacks():
    rows = [row("a", {"a": 0.9, "b": 0.1}), row("Other", {"a": 0.9, "b": 0.1})]
    assert evaluate(rows, ignore=["other"]).classes["a"].figures["precision"].value == 0.5
    bare = evaluate([{"label": item["label"], "pred_label": "a"} for item in rows])
    assert (list(bare.classes), bare.confidence) == (["a", "Other"], None)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (
            [row("Sprots", {"sports": 1, "b": 0})],
            {},
            "line 1: 'Sprots' is no label of the task. Did you mean 'sports'",
        ),
        ([row("['a'", {"a": 1})], {}, "is not a list in JSON"),
        (noisy(2), {"gold": "lable"}, "no field 'lable'.*Did you mean 'label'"),
        ([row("", {"a": 1})], {}, "'label' is empty in every row"),
        ([], {}, "no rows"),
        ([{"text": "t", "label": "a"}], {}, "Give a model"),
        (noisy(2), {"group_by": "txet"}, "Did you mean 'text'"),
        (noisy(1001), {"group_by": "text"}, "limit is 1,000 groups"),
        (noisy(2), {"ignore": ["sprots"]}, "--ignore: 'sprots' is no label"),
        (noisy(2), {"precision": 95}, "such as 0.95"),
        ([row("a", {"a": 1}, pred_score="high")], {}, "not a number from 0 to 1"),
        ([row("a", {"a": 1}, pred_scores="{broken")], {}, "does not map names to scores"),
        ([{"label": "high", "pred_label": 2.5}], {}, "'high' is not a number"),
    ],
)
def test_faults(rows, options, message):
    with pytest.raises(ToolkitError, match=message):
        evaluate(rows, **options)


def test_multi_label():
    def several(gold, a, b):
        scores = {"a": a, "b": b, "neither": 1 - max(a, b)}
        return row(gold, scores, pred_label=[name for name, score in scores.items() if score > 0.5])

    rows = [several("B, a", 0.9, 0.8), several(["a"], 0.7, 0.6), several([], 0.1, 0.2), several('["b"]', 0.95, 0.1)]
    result = evaluate(rows)
    assert (result.kind, result.accuracy) == ("multi-label", 0.5)
    assert result.figures["micro_f1"].value == pytest.approx(8 / 11)
    assert result.confusion.counts == [[2, 0, 0], [1, 1, 0], [0, 0, 1], [0, 1, 0]]
    assert [item.line for item in result.mistakes] == [4, 2]
    assert evaluate(as_cells(rows)) == result
    assert evaluate([item | {"pred_label": ", ".join(item["pred_label"])} for item in rows]) == result


def test_many_rows_and_labels_from_an_iterator_give_scikit_learns_figures():
    names = [f"label{number}" for number in range(600)]
    gold, predicted = np.random.default_rng(0).integers(0, 600, (2, 17_000, 2))
    predicted[::2] = gold[::2]
    rows = (
        {"label": [names[at] for at in one], "pred_label": [names[at] for at in other]}
        for one, other in zip(gold, predicted, strict=True)
    )
    result = evaluate(rows)
    matrices = [
        MultiLabelBinarizer(classes=range(600), sparse_output=True).fit_transform(side) for side in (gold, predicted)
    ]
    for average in ("macro", "weighted", "micro"):
        assert result.figures[f"{average}_f1"].value == pytest.approx(metrics.f1_score(*matrices, average=average))
    recalls = [result.classes[name].figures["recall"].value for name in names]
    assert recalls == pytest.approx(metrics.recall_score(*matrices, average=None))
    assert len(result.confusion.gold) <= 501


def test_a_classifier_names_the_gold_class_numbers(checkpoint):
    labeler = Labeler.from_model(checkpoint("roberta", ("negative", "positive")))
    rows = [{"text": text, "label": at % 3 // 2} for at, text in enumerate(texts(9))]
    named = [item | {"label": labeler.labels[item["label"]]} for item in rows]
    assert evaluate(rows, labeler) == evaluate(named, labeler)
    assert evaluate(rows, labeler, class_names=["positive", "negative"]).classes["positive"].rows == 6


def test_regression():
    gold, noise = np.random.default_rng(0).normal(size=(2, 80))
    rows = [
        {"label": one, "pred_label": one + other, "pred_score": None} for one, other in zip(gold, noise, strict=True)
    ]
    result, reference = evaluate(rows), stats.pearsonr(gold, gold + noise)
    pearson = result.figures["pearson"]
    assert (pearson.value, pearson.low, pearson.high) == pytest.approx((reference[0], *reference.confidence_interval()))
    assert result.figures["spearman"].value == pytest.approx(stats.spearmanr(gold, gold + noise)[0])
    assert evaluate(as_cells(rows)).figures == result.figures
    assert result.to_dict()["accuracy"] is None
    assert "no correlation" in str(evaluate(rows[:1]))


def test_fill_takes_the_unweighted_mean_over_relations():
    rows = [row("paris", {"Paris": 0.5, "Rome": 0.2}, relation="P1")] * 3
    rows += [row(["Oslo", "Bergen"], {"Rome": 0.4, "Bergen": 0.1}, relation="P2")]
    figures = evaluate(rows, group_by="relation").to_dict()
    assert (figures["kind"], figures["p_at_1"], figures["p_at_2"]) == ("fill", 0.75, 1)
    assert (figures["group_mean"]["p_at_1"], figures["groups"]["P2"]["rows"]) == (0.5, 1)


@pytest.mark.parametrize("kind", ["plain", "abstaining", "none", "several", "number", "fill"])
def test_a_model_and_its_labelled_file_agree(kind, mlm, nli, tmp_path):
    golds = {"none": [*TOPICS, "other"], "several": [TOPICS[:2], []], "number": [0, 1.5, 4], "fill": ["good", "is"]}
    make = {
        "plain": lambda: Labeler.from_labels(TOPICS, model=nli),
        "abstaining": lambda: Labeler.from_labels(TOPICS, model=nli, min_score=0.36),
        "none": lambda: Labeler.from_labels(TOPICS, model=nli, none_label="other"),
        "several": lambda: Labeler.from_labels(TOPICS, model=nli, multi_label=True, none_label="other"),
        "number": lambda: Labeler.from_task(Task(model=mlm, range=(0, 5), **SENTIMENT)),
        "fill": lambda: Filler.from_task(Task(model=mlm, template="{text} {label}."), top_k=10),
    }
    model, answers = make[kind](), golds.get(kind, TOPICS)
    rows = [{"text": text, "label": answers[at % len(answers)]} for at, text in enumerate([*texts(24), ""])]
    corpus = write_corpus(tmp_path / "in.jsonl", rows)
    (model.fill_file if kind == "fill" else model.label_file)(corpus)
    direct = evaluate(corpus, model.task if kind == "fill" else model, report=tmp_path / "report.html")
    stored = evaluate(tmp_path / "in.labeled.jsonl")
    assert (direct.rows, direct.left_out.first_error) == (24, "line 25: 'text' holds no text")
    assert direct.to_dict() | {"source": ""} == stored.to_dict() | {"source": ""}


def test_rows_that_were_trained_on_are_left_out(bundle, tmp_path):
    rows = [{"text": text, "label": "positive"} for text in texts(10)]
    seen = fingerprints((item["text"].upper(),) for item in rows[:4])
    parts = ModelAssets.from_bundle(bundle)._replace(
        learned=Learned(method="x", settings={}, source_task="", seen=seen)
    )
    result = evaluate(rows, Labeler(parts))
    assert (result.rows, result.left_out.trained_on) == (6, 4)
    with pytest.raises(ToolkitError, match="trained on all 4 rows"):
        evaluate(rows[:4], Labeler(parts))

    labelled = [item | {"pred_label": "positive"} for item in rows]
    few = write_corpus(tmp_path / "few.jsonl", [*rows[:3], rows[3] | {"label": ""}])
    assert evaluate(labelled, trained_on=few).left_out.trained_on == 3
    with pytest.raises(ToolkitError, match="cannot be compared"):
        evaluate(labelled, trained_on=write_corpus(tmp_path / "other.jsonl", [{"body": "x"}]))
    with pytest.raises(UsageError, match="was not trained"):
        evaluate(labelled, trained_on=bundle)


def test_a_sample_trains_a_bundle_whose_rows_then_stay_out(mlm, bundle, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", texts(40))
    Labeler.from_bundle(bundle).label_file(corpus)
    drawn = read_output(sample(tmp_path / "in.labeled.jsonl", 12).output)
    rows = [item | {"label": ["Negative", "positive"][at % 2]} for at, item in enumerate(drawn)]
    few = write_corpus(tmp_path / "few.jsonl", rows[:8] + drawn[8:])
    trained = train_bundle(Task(model=mlm, **SENTIMENT), few, tmp_path / "trained", steps=1).bundle
    for result in (evaluate(rows, trained), evaluate(rows, trained_on=trained), evaluate(rows, trained_on=few)):
        assert (result.rows, result.left_out.trained_on, result.corpus_rows) == (4, 8, 40)


@pytest.mark.parametrize("name", ["jsonl", "csv", "parquet", "xlsx"])
def test_a_trained_bundle_marks_its_training_rows_and_they_are_left_out_unasked(trained, tmp_path, name):
    bundle, rows = trained
    write_rows(corpus := tmp_path / f"in.{name}", rows)
    output = Labeler.from_bundle(bundle).label_file(corpus).output
    labelled = fields_in(output)
    assert [bool(item.get("pred_trained_on")) for item in labelled] == [True] * 8 + [False] * 12
    result = evaluate(output)
    assert (result.rows, result.left_out.trained_on) == (12, 8)
    assert result.accuracy == pytest.approx(np.mean([item["label"] == item["pred_label"] for item in labelled[8:]]))
    drawn = sample(output, 20)
    assert {item["text"] for item in fields_in(drawn.output)} == {item["text"] for item in rows[8:]}


def test_the_command(bundle, tmp_path):
    corpus = write_corpus(tmp_path / "in.jsonl", [{"text": text, "label": "Positive"} for text in [*texts(5), ""]])
    result = cli("evaluate", corpus, "--bundle", bundle, "--json")
    figures = json.loads(result.stdout)
    assert (result.returncode, figures["rows"], figures["left_out"]["errors"]) == (3, 5, 1)
    assert 0 <= figures["macro_f1"] <= 1
    assert figures["intervals"]["accuracy"][0] <= figures["accuracy"]
    refused = cli("evaluate", "-", "--min-score", 0.5, input=json.dumps(noisy(1)[0]))
    assert (refused.returncode, "use --precision" in refused.stderr) == (2, True)

    timed = [sys.executable, "-X", "importtime", "-m", "toolkit", "label", corpus, "--bundle", bundle, "-q"]
    imports = subprocess.run(timed, capture_output=True, text=True).stderr
    packages = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert packages & {"numpy", "sklearn", "scipy", "jinja2"} == {"numpy"}
