"""The adaptive method as a user meets it, on tiny models that stand in for the default ones."""

import logging
from itertools import product

import msgspec
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

from tests import oracle, tiny
from tests.conftest import TOPICS, cli, read_output, texts, write_corpus
from tests.default_models import GERMAN
from tests.interruptions import set_shard_tokens, stopping_after
from toolkit import Labeler, Plan, Task, ToolkitError, UsageError, diagnose, evaluate, export
from toolkit.backends.engine import OnnxBackend
from toolkit.pipeline import executors
from toolkit.reporting import Progress
from toolkit.scoring import adaptive, languages
from toolkit.task.spec import DEFAULT_MODEL

ROWS = texts(300, longest=8)
MANY = [*TOPICS, "great", "terrible", "good", "bad", "film", "order", "twice"]

pytestmark = pytest.mark.usefixtures("default_stand_ins")


def labels_of(predictions):
    return [prediction.label for prediction in predictions]


def plain_log_odds(default_models, text, words, templates=("This example is {}.",)):
    def log_odds(hypothesis):
        logits = dict(zip(tiny.NLI, oracle.class_logits(default_models[DEFAULT_MODEL], text, hypothesis), strict=True))
        return logits["entailment"] - logits["contradiction"]

    return np.mean([max(log_odds(template.format(word)) for word in words) for template in templates])


def plain_map(linear, vector):
    return np.frombuffer(linear.weights, "<f2").reshape(len(linear.biases), -1).astype(float) @ vector + linear.biases


@pytest.mark.parametrize("none_label", [None, "other"])
def test_scores_are_the_heads_logits_corrected_by_entailment(default_models, none_label):
    words = {name: [name] for name in MANY} | {"sports": ["sports", "a slow film"]}
    templates = ["This example is {}.", "It was {}!"]
    task = Task(
        encoder=languages.ENGLISH_ENCODER,
        labels=words,
        template=["{text}{sep}" + template.format("{label}") for template in templates],
        none_label=none_label,
    )
    labeler = Labeler.from_task(task, device="cpu", exact=True)
    plan = labeler.fit(ROWS)
    head, rows = plan.head, ROWS[:6]
    expected = []
    for text, vector in zip(rows, oracle.sentence_vectors(default_models[task.encoder], rows), strict=True):
        logits = plain_map(head.linear, vector)
        gaps = logits.max() - logits
        weights = np.clip((min(head.band, sorted(gaps)[5]) - gaps) / 0.5, 0, 1)
        log_odds = np.array([plain_log_odds(default_models, text, words[name], templates) for name in words])
        changes = head.kept * logits + head.entailment_weight * log_odds + head.offsets - logits
        shares = softmax(logits + weights * (changes - np.average(changes, weights=weights)))
        if none_label:
            best = max(log_odds[weights > 0] - 16 * (1 - weights / weights.max())[weights > 0])
            nearness = shares @ plain_map(head.scope.names, vector) + head.scope.head_weight * logits.max()
            in_scope = expit(nearness + head.scope.entailment_weight * best)
            shares = [*(in_scope * shares), 1 - in_scope]
        expected.append(shares)
    assert_allclose(oracle.scores(labeler.label(rows, plan=plan)), expected, atol=2e-3)


def test_independent_labels_on_a_shortlist_get_the_scores_of_entailment(default_models):
    labeler = Labeler.from_labels(MANY, multi_label=True, device="cpu", exact=True)
    plan = labeler.fit(texts(700, longest=6))
    assert "shortlists hold" in plan.head.description
    found = oracle.scores(labeler.label(ROWS[:4], plan=plan))
    expected = expit([[plain_log_odds(default_models, text, [name]) for name in MANY] for text in ROWS[:4]])
    listed = found > expit(-4)
    assert 8 <= listed.sum() < listed.size
    assert_allclose(found[listed], expected[listed], atol=1e-3)


def test_under_a_plan_a_rows_scores_depend_on_it_alone():
    labeler = Labeler.from_labels(MANY, device="cpu")
    plan = msgspec.json.decode(msgspec.json.encode(labeler.fit(ROWS)), type=Plan)
    plan = msgspec.structs.replace(plan, precision="int8", threshold=0.05)
    together = list(labeler.label(ROWS, plan=plan))
    assert [next(labeler.label([row], plan=plan)) for row in ROWS[:5]] == together[:5]


def test_the_head_depends_neither_on_order_nor_on_repeats_nor_on_exact():
    head = Labeler.from_labels(MANY, device="cpu").fit(ROWS).head
    assert "clusters of" in head.description
    assert Labeler.from_labels(MANY, device="cpu", exact=True).fit(sorted(ROWS + ROWS[:3] * 200)).head == head


def test_fitting_costs_no_second_pass_and_nli_sees_few_labels(monkeypatch):
    sequences = {"main": [], "encoder": []}
    run = OnnxBackend.run

    def counting(self, given, *arguments, model="main", precision, **options):
        sequences[model] += [(precision, ids.tobytes()) for ids in given.input_ids.padded(64)]
        return run(self, given, *arguments, model=model, precision=precision, **options)

    monkeypatch.setattr(OnnxBackend, "run", counting)
    rows = list(dict.fromkeys(ROWS))
    list(Labeler.from_labels([f"{a} {b}" for a in MANY for b in TOPICS], device="cpu").label(rows))
    assert sum(precision == "int8" for precision, _ in sequences["encoder"]) == len(rows)
    assert sum(precision == "int8" for precision, _ in sequences["main"]) <= 10 * len(rows)


@pytest.mark.parametrize("rows", [[], ["ok"], ["ok"] * 500, ["ok", "", None, "film " * 600]], ids=len)
@pytest.mark.parametrize("keys", [{}, {"none_label": "other"}, {"multi_label": True}], ids=str)
def test_any_corpus_is_labelled(rows, keys):
    labeler = Labeler.from_labels(MANY, device="cpu", **keys)
    predictions = list(labeler.label(iter([{"text": row} for row in rows])))
    assert [prediction.error is None for prediction in predictions] == [bool(row) for row in rows]
    assert all(list(prediction.scores) == labeler.labels for prediction in predictions if not prediction.error)


@pytest.mark.parametrize("keys", [{}, {"none_label": "other"}, {"multi_label": True}], ids=str)
def test_hnsw_finds_the_labels_of_exact_search(monkeypatch, keys):
    names = [" ".join(words) for words in product(MANY, MANY, TOPICS)]
    labeler = Labeler.from_labels(names, device="cpu", **keys)
    expected = list(labeler.label(ROWS[:3]))
    monkeypatch.setattr(adaptive, "HNSW_FROM_LABELS", len(names))
    labeler = Labeler.from_labels(names, device="cpu", **keys)
    plan = labeler.fit(ROWS[:3])
    found = list(labeler.label(ROWS[:3], plan=plan))
    assert plan.head.uses_hnsw
    for approximate, exact in zip(labels_of(found), labels_of(expected), strict=True):
        assert np.isin(exact, approximate).mean() > 0.95  # The search may miss the far end of a long shortlist.
    assert list(found[0].scores) == labeler.labels
    assert len(set(found[0].scores.values())) <= 82


def test_a_prior_and_a_minimum_score():
    prior = dict.fromkeys(MANY, 1.0) | {"twice": 1e9}
    assert set(labels_of(Labeler.from_task(Task(labels=MANY, prior=prior)).label(ROWS[:20]))) == {"twice"}
    for keys in ({}, {"none_label": "other"}):
        scores = [found.score for found in Labeler.from_labels(MANY, **keys).label(ROWS[:20])]
        cut = float(np.median(scores))
        found = labels_of(Labeler.from_labels(MANY, min_score=cut, **keys).label(ROWS[:20]))
        assert [label is None for label in found] == [score < cut for score in scores]


@pytest.mark.parametrize(
    "keys",
    [
        {"template": "{text}{sep}It is not {label}."},
        {"template": "{text} {title}{sep}{label}"},
        {"calibration": "content-free"},
        {"multi_label": True},
        {"labels": ["sports"], "none_label": "other"},
        {"labels": {"first": "{text}", "second": "{title}"}},
    ],
    ids=str,
)
def test_a_task_that_is_written_for_entailment_gets_that(keys):
    rows = [{"text": text, "title": "good"} for text in ROWS[:3]]
    unnamed, named = (
        Labeler.from_task(Task(**{"labels": TOPICS} | keys | model)) for model in ({}, {"model": DEFAULT_MODEL})
    )
    assert list(unnamed.label(rows)) == list(named.label(rows))


def test_an_encoder_is_never_ignored(mlm):
    encoder = languages.ENGLISH_ENCODER
    with pytest.raises(ToolkitError, match="cannot follow this task: it sets `calibration`"):
        Labeler.from_task(Task(labels=TOPICS, encoder=encoder, calibration="batch"))
    with pytest.raises(ToolkitError, match="`encoder` does not apply"):
        Labeler.from_labels(TOPICS, model=mlm, encoder=encoder)
    with pytest.raises(UsageError, match="another model"):
        list(Labeler.from_labels(TOPICS).label(ROWS, plan=Plan([0, 0, 0])))


def test_a_bundle_adapts_unless_it_was_fitted_to_a_corpus(tmp_path):
    task = tmp_path / "task.toml"
    task.write_text(f"labels = {MANY}")
    corpus = write_corpus(tmp_path / "corpus.jsonl", ROWS)
    plan = Labeler.from_task(task).fit(ROWS)
    adapting = Labeler.from_bundle(export(task, tmp_path / "adapting"), check_task_file=True)
    frozen = Labeler.from_bundle(export(task, tmp_path / "frozen", corpus=corpus), check_task_file=True)
    assert adapting.fit(ROWS).head == frozen.fit(ROWS[:2]).head == plan.head != adapting.fit(ROWS[:2]).head

    result = cli("label", corpus, "--bundle", tmp_path / "frozen", "--device", "cpu")
    assert f"adaptive: {plan.head.description}" in result.stderr

    (tmp_path / "frozen" / "head.json").write_text("{}")
    with pytest.raises(ToolkitError, match=r"head\.json"):
        Labeler.from_bundle(tmp_path / "frozen")
    task.write_text(f'model = "{DEFAULT_MODEL}"\nlabels = {MANY}')
    with pytest.raises(ToolkitError, match="has changed since"):
        Labeler.from_bundle(tmp_path / "adapting", check_task_file=True)
    with pytest.raises(UsageError, match="Only the adaptive method"):
        export(task, tmp_path / "other", corpus=corpus)


@pytest.mark.parametrize("rows", [ROWS, GERMAN], ids=["English", "German"])
def test_a_resumed_run_writes_the_same_bytes(tmp_path, monkeypatch, rows):
    set_shard_tokens(monkeypatch, 500)
    monkeypatch.setattr("toolkit.pipeline.run._LEAST_BLOCK_BYTES", 1)
    corpus = write_corpus(tmp_path / "corpus.jsonl", rows)
    labeler = Labeler.from_labels(MANY, device="cpu")
    labeler.label_file(corpus, tmp_path / "whole.jsonl")
    with stopping_after(20):
        labeler.label_file(corpus, tmp_path / "resumed.jsonl")
    monkeypatch.setattr(adaptive.Adaptive, "fit_head", None)
    assert 0 < labeler.label_file(corpus, tmp_path / "resumed.jsonl").resumed_at < len(rows)
    assert (tmp_path / "resumed.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_worker_processes_write_the_same_bytes(tmp_path, monkeypatch):
    corpus = write_corpus(tmp_path / "corpus.jsonl", ROWS)
    labeler = Labeler.from_labels(MANY, device="cpu", threads=2)
    labeler.label_file(corpus, tmp_path / "threads.jsonl")
    monkeypatch.setattr(executors, "PROCESSES_FROM_BYTES", 0)
    labeler.label_file(corpus, tmp_path / "processes.jsonl")
    assert (tmp_path / "processes.jsonl").read_bytes() == (tmp_path / "threads.jsonl").read_bytes()


def test_another_language_gets_the_multilingual_models(tmp_path, caplog):
    caplog.set_level(logging.INFO, "toolkit")
    models = {"model": languages.MULTILINGUAL_NLI, "encoder": languages.MULTILINGUAL_ENCODER}
    expected = list(Labeler.from_labels(TOPICS, **models).label(GERMAN))
    labeler = Labeler.from_labels(TOPICS)
    summary = labeler.label_file(write_corpus(tmp_path / "corpus.jsonl", GERMAN))
    assert [row["pred_scores"] for row in read_output(tmp_path / "corpus.labeled.jsonl")] == [
        prediction.scores for prediction in expected
    ]
    assert "languages are de 100%" in caplog.text
    assert languages.MULTILINGUAL_ENCODER in str(summary)
    assert list(labeler.label(GERMAN)) == expected
    assert list(labeler.label(GERMAN[:1], plan=summary.plan)) == expected[:1]
    assert labeler.fit(ROWS[:5]).models == (DEFAULT_MODEL, languages.ENGLISH_ENCODER)
    bundle = export(Task(labels=TOPICS), tmp_path / "bundle", corpus=GERMAN)
    assert Labeler.from_bundle(bundle).task.encoder == languages.MULTILINGUAL_ENCODER


def test_a_run_that_began_with_entailment_goes_on_with_it(tmp_path, monkeypatch):
    set_shard_tokens(monkeypatch, 500)
    corpus = write_corpus(tmp_path / "corpus.jsonl", ROWS)
    earlier = Labeler.from_labels(TOPICS, model=DEFAULT_MODEL, device="cpu")
    earlier.label_file(corpus, tmp_path / "whole.jsonl")
    with stopping_after(20):
        earlier.label_file(corpus, tmp_path / "resumed.jsonl")
    assert Labeler.from_labels(TOPICS, device="cpu").label_file(corpus, tmp_path / "resumed.jsonl").resumed_at
    assert (tmp_path / "resumed.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


@pytest.mark.parametrize("keys", [{}, {"none_label": "other"}], ids=str)
def test_students_learn_from_it(tmp_path, keys):
    rows = texts(1500, longest=6)
    labeler = Labeler.from_labels(TOPICS, device="cpu", **keys)
    assert labeler.distill(rows, tmp_path / "student", rows=300).taught
    assert Labeler.from_bundle(tmp_path / "student").labels == labeler.labels
    exact = labels_of(Labeler.from_labels(TOPICS, device="cpu", exact=True, **keys).label(rows))
    certified = Labeler.from_labels(TOPICS, device="cpu", agreement=0.9, student="linear", **keys)
    assert np.mean(np.equal(labels_of(certified.label(rows)), exact)) >= 0.9


def test_evaluate_and_diagnose(tmp_path):
    labeler = Labeler.from_labels(TOPICS, device="cpu")
    rows = [
        {"text": text, "label": label} for text, label in zip(ROWS, labels_of(labeler.label(ROWS[:40])), strict=False)
    ]
    gold = write_corpus(tmp_path / "gold.jsonl", rows)
    assert evaluate(gold, labeler).accuracy == 1
    assert "sports" in str(diagnose(gold, labeler.task))


def test_rewordings_of_a_bundle_keep_its_frozen_head(tmp_path, monkeypatch):
    bundle = export(Task(labels=TOPICS), tmp_path / "frozen", corpus=ROWS)
    monkeypatch.setattr(adaptive.Adaptive, "fit_head", None)
    diagnosis = diagnose(ROWS[:5], bundle, vary=["template", "classes"])
    assert list(diagnosis.factors) == ["template"]
    assert "frozen head knows only its own labels" in str(diagnosis)


def test_the_bar_shows_how_far_fitting_has_come(tmp_path, monkeypatch):
    steps = []
    monkeypatch.setattr(Progress, "show_step", lambda _, step: steps.append(step))
    Labeler.from_labels(MANY, device="cpu").label_file(write_corpus(tmp_path / "corpus.jsonl", ROWS))
    finished = [step for step in dict.fromkeys(steps) if step.endswith("100%")]
    assert finished == ["embedding rows 100%", "embedding labels 100%", "asking the NLI model 100%"]
    assert steps.count("asking the NLI model 100%") < 3 < len(set(steps))
    assert steps[-1] == ""


def test_a_benchmark_times_adapting_apart_and_estimates_the_quicker_ways(tmp_path):
    corpus = write_corpus(tmp_path / "corpus.jsonl", ROWS * 200)
    measured = Labeler.from_labels(TOPICS, device="cpu").bench(corpus, rows=60)
    assert measured.corpus_seconds > measured.adapting_seconds + 60_000 / measured.rows_per_second
    assert all(seconds < measured.corpus_seconds for seconds in measured.quicker_seconds.values())
    assert "the encoder alone" in str(measured)
