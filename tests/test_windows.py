"""Long texts, scored whole."""

import numpy as np
import pytest

from tests import oracle
from tests.conftest import SENTIMENT, read_output, texts, write_corpus
from toolkit import Demonstrations, Labeler, Task, ToolkitError
from toolkit.scoring import scorer

LONG = " ".join(texts(12, seed=3))


def labeler(model, **keys):
    return Labeler.from_task(Task(model=model, max_tokens=48, **keys), exact=True)


def windows_of(loaded, *row):
    return list(scorer.split(loaded.predictor.method.scorer, row))


def test_cloze_pools_the_mean_by_tokens(mlm):
    loaded = labeler(mlm, calibration="none", **SENTIMENT)
    rows, tokens = zip(*windows_of(loaded, LONG), strict=True)
    assert len(rows) > 3
    assert "".join(text for (text,) in rows).replace(" ", "") == LONG.replace(" ", "")
    logits = [oracle.cloze_logits(mlm, f"{text} It was _.", [[" terrible"], [" great"]]) for (text,) in rows]
    expected = [
        np.average(logits, axis=0, weights=tokens),
        oracle.cloze_logits(mlm, "ok It was _.", [[" terrible"], [" great"]]),
    ]
    assert oracle.scores(loaded.label([LONG, "ok"])) == pytest.approx(oracle.softmax(np.array(expected)), abs=1e-4)


def test_a_label_judged_on_its_own_takes_its_best_window(nli):
    loaded = labeler(nli, labels=["good", "bad"], multi_label=True)
    logits = np.array(
        [
            [oracle.class_logits(nli, text, f"This example is {word}.") for word in ("good", "bad")]
            for (text,), _ in windows_of(loaded, LONG)
        ]
    )
    expected = 1 / (1 + np.exp(-(logits[..., 0] - logits[..., 2]).max(axis=0)))
    assert oracle.scores(loaded.label([LONG]))[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("labels", [["good", "bad"], ["unhelpfully slow", "great"]])
def test_only_truncation_counts_as_shortened_and_tiers_agree(mlm, tmp_path, monkeypatch, labels):
    monkeypatch.setattr("toolkit.task.render._WINDOW_BLOCK_CHARACTERS", 500)
    monkeypatch.setattr(scorer, "_SEQUENCES_AT_ONCE", 50)
    corpus, found = write_corpus(tmp_path / "in.jsonl", [*texts(200, longest=60), LONG]), {}
    for name, mode, exact in (("cut", "truncate", True), ("exact", "windows", True), ("fast", "windows", False)):
        task = Task(model=mlm, labels=labels, max_tokens=64, long_text=mode)
        summary = Labeler.from_task(task, exact=exact).label_file(corpus, tmp_path / f"{name}.jsonl")
        assert bool(summary.tally.shortened) == (mode == "truncate")
        found[name] = read_output(tmp_path / f"{name}.jsonl")
    assert found["cut"][-1]["pred_scores"] != found["exact"][-1]["pred_scores"]
    assert sum(a["pred_label"] != b["pred_label"] for a, b in zip(found["exact"], found["fast"], strict=True)) <= 1


def test_of_a_pair_the_longer_text_is_split(mlm, tmp_path):
    loaded = labeler(mlm, template="{a} {label}, {b}", labels=["Yes", "No"])
    assert {row[0] for row, _ in windows_of(loaded, "ok", LONG)} == {"ok"}
    corpus = write_corpus(tmp_path / "in.jsonl", [{"a": "ok", "b": LONG}, {"a": LONG, "b": LONG}])
    assert loaded.label_file(corpus).tally.shortened == 1


def test_limits_on_labels_and_templates():
    with pytest.raises(ToolkitError, match="limit is 10,000"):
        Task(labels=list(map(str, range(10_001))))
    with pytest.raises(ToolkitError, match="limit is 100,000"):
        Task(labels=["a", "b"], template="{text} {label}" * 10_000)


@pytest.mark.parametrize("select", ["fixed", "random"])
@pytest.mark.parametrize("long_text", ["windows", "truncate"])
def test_a_row_with_no_room_for_demonstrations_gets_the_bare_prompts_calibration(mlm, tmp_path, select, long_text):
    examples = [{"text": "bad", "label": "negative"}, {"text": "good", "label": "positive"}]
    demonstrations = Demonstrations(str(write_corpus(tmp_path / "few.jsonl", examples)), select=select)
    shown = labeler(mlm, long_text=long_text, demonstrations=demonstrations, **SENTIMENT)
    uncalibrated = labeler(mlm, long_text=long_text, calibration="none", **SENTIMENT)
    words = [oracle.token(mlm, word) for word in (" terrible", " great")]

    def bias(suffix):
        prompts = [f"{text} It was _.{suffix}" for text in ("N/A", "")]
        return np.log(np.mean([oracle.softmax(oracle.vocabulary_logits(mlm, p))[words] for p in prompts], axis=0))

    suffix = "</s>bad It was terrible.</s>good It was great."
    expected = [
        np.log(oracle.scores(uncalibrated.label([LONG]))[0]) - bias(""),
        oracle.vocabulary_logits(mlm, f"ok It was _.{suffix}")[words] - bias(suffix),
    ]
    assert np.ptp(bias("") - bias(suffix)) > 0.01
    rows = slice(2 if select == "fixed" else 1)  # Drawn demonstrations have the mean bias of typical draws.
    found = oracle.scores(shown.label([LONG, "ok"], plan=shown.fit(["ok"])))
    assert found[rows] == pytest.approx(oracle.softmax(np.array(expected))[rows], abs=1e-4)
