"""From examples to a bundle, whose exact scores are those of its checkpoint in plain torch."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests import oracle, tiny
from tests.conftest import SENTIMENT, texts
from tests.lessons import CUES, QUICK, accuracy, assert_scores, examples, labelled, sentence, train
from toolkit import Demonstrations, Filler, Labeler, Task, diagnose
from toolkit.api.training import train_bundle
from toolkit.config import ModelAssets

FEW, TEST = examples(80), examples(30, seed=1)
WORDS = [[" terrible"], [" great"]]


def offsets(bundle):
    return np.array(ModelAssets.from_bundle(bundle).learned.offsets)


def sigmoid(logits):
    return torch.tensor(logits).sigmoid().numpy()


def test_cloze(mlm, tmp_path):
    bundle, tuned = train(Task(model=mlm, **SENTIMENT), FEW, tmp_path)
    found = labelled(bundle, TEST)
    assert accuracy(found, TEST) >= 0.9
    assert_scores(
        found,
        [oracle.softmax(oracle.cloze_logits(tuned, r["text"] + " It was _.", WORDS)) for r in TEST],
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle"]
    assert FEW[0]["text"] not in (bundle / "training" / "training.json").read_text()


def test_a_trained_bundle_can_be_diagnosed(mlm, tmp_path):
    task = Task(
        model=mlm, template="{text} It was {label}.", labels=dict(zip(CUES, ["bad", "good", "so so"], strict=True))
    )
    bundle, _ = train(task, examples(30, names=list(CUES)), tmp_path, steps=2, method="soft")
    rows = [{"text": text, "label": "neutral"} for text in texts(8)]
    assert {"template", "words", "classes"} <= set(diagnose(rows, bundle).factors)


def test_the_same_seed_gives_the_same_model(checkpoint, tmp_path, monkeypatch):
    weights, mlm = [], checkpoint("roberta", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    monkeypatch.setattr(
        "toolkit_export.cache.run_exporter",
        lambda _, saved, *__: weights.append(load_file(saved / "model.safetensors")),
    )
    for at, seed in enumerate((1, 1, 2)):
        with pytest.raises(Exception, match="export.json"):
            train(
                Task(model=mlm, **SENTIMENT),
                FEW,
                tmp_path / str(at),
                seed=seed,
                steps=4,
                method="soft",
                random_vectors=2,
                tune_model=True,
            )
    assert [all(torch.equal(weights[0][name], own[name]) for name in own) for own in weights] == [True, True, False]


def test_an_nli_model_from_names_alone(nli, tmp_path):
    rows, test = examples(45, names=list(CUES)), examples(12, 1, list(CUES))
    names = {"negative": ["bad", "terrible"], "positive": ["good"], "neutral": ["No"]}
    bundle, tuned = train(Task(model=nli, labels=names), rows, tmp_path, steps=300)
    found = labelled(bundle, test)
    assert accuracy(found, test) >= 0.9

    def logit(text, words):
        return max(oracle.class_logits(tuned, text, f"This example is {word}.")[0] for word in words)

    assert_scores(found, [oracle.softmax([logit(row["text"], words) for words in names.values()]) for row in test])


def test_regression_on_pairs(mlm, tmp_path):
    def pairs(seed):
        rows = examples(45, seed, list(CUES))
        return [
            {"a": "This", "b": r["text"], "label": {"negative": 1, "neutral": 3, "positive": 4.5}[r["label"]]}
            for r in rows
        ]

    task = Task(model=mlm, template="{a} {label},{sep}{b}", labels=["No", "Yes"], range=(0, 5))
    bundle, tuned = train(task, pairs(0), tmp_path, steps=150)
    test = pairs(1)
    found = [p.label for p in labelled(bundle, test)]
    assert np.abs(np.subtract(found, [row["label"] for row in test])).mean() < 0.5
    logits = [oracle.cloze_logits(tuned, f"This _,</s></s>{row['b']}", [[" No"], [" Yes"]]) for row in test]
    assert found == pytest.approx([5 * oracle.softmax(own)[1] for own in logits], abs=1e-3)


def test_a_masked_lm_learns_to_give_several_labels_or_none(mlm, tmp_path):
    def rows(seed):
        chance = random.Random(seed)
        sets = [[], ["negative"], ["positive"], ["negative", "positive"]] * 15
        return [{"text": sentence(chance, *map(CUES.get, own)), "label": own or ["other"]} for own in sets]

    bundle, tuned = train(
        Task(model=mlm, multi_label=True, none_label="other", **SENTIMENT),
        rows(0) + rows(2) + rows(3),
        tmp_path,
        steps=400,
    )
    found = labelled(bundle, test := rows(1))
    assert accuracy(found, test) >= 0.9
    expected = [
        sigmoid(oracle.cloze_logits(tuned, row["text"] + " It was _.", WORDS) + offsets(bundle)) for row in test
    ]
    assert oracle.scores(found)[:, :2] == pytest.approx(np.array(expected), abs=1e-3)


def test_words_of_several_tokens(mlm, tmp_path):
    labels = {"negative": "unhelpfully bad", "positive": "great"}
    bundle, tuned = train(Task(model=mlm, template="{text} It was {label}.", labels=labels), FEW, tmp_path, steps=300)
    found, masks = labelled(bundle, TEST), len(oracle.masked(tuned)[0].tokenize(" unhelpfully bad"))
    assert accuracy(found, TEST) >= 0.9
    scores = [
        [
            oracle.phrase_score(tuned, row["text"] + " It was _.", f" {word}", "one-pass", masks)
            for word in labels.values()
        ]
        for row in TEST
    ]
    assert_scores(found, oracle.softmax(scores + offsets(bundle)))


def test_a_classifier_keeps_its_own_labels(checkpoint, tmp_path):
    bundle, tuned = train(Task(model=checkpoint("bert", ("negative", "positive"))), FEW, tmp_path)
    found = labelled(bundle, TEST)
    assert accuracy(found, TEST) >= 0.9
    assert_scores(found, [oracle.softmax(oracle.class_logits(tuned, row["text"])) for row in TEST])


def test_demonstrations_come_from_the_drawn_split_and_change_with_each_use(mlm, checkpoint, tmp_path, monkeypatch):
    from toolkit.scoring.demonstrations import Demonstrator

    (file := tmp_path / "few.jsonl").write_text("\n".join(map(json.dumps, FEW)))
    shown, choose = {}, Demonstrator.choose

    def spy(self, rows):
        chosen = choose(self, rows)
        for row, own in zip(rows, chosen[0].tolist(), strict=True):
            shown.setdefault(row, set()).add(tuple(own))
            assert row not in [self._pool.examples[at].values for at in own]
        return chosen

    monkeypatch.setattr(Demonstrator, "choose", spy)
    settings = Demonstrations(str(file), sets=2, encoder=checkpoint("bert"))
    bundle, tuned = train(Task(model=mlm, demonstrations=settings, **SENTIMENT), file, tmp_path, shots=6, steps=10)
    assert max(map(len, shown.values())) > 1
    assert Counter(example.label for example in ModelAssets.from_bundle(bundle).pool.examples) == {0: 6, 1: 6}

    (found,) = Labeler.from_bundle(bundle, exact=True, show_demonstrations=True).label(["slow Yes"])
    prompts = [
        "slow Yes It was _."
        + "".join(f"</s>{FEW[n - 1]['text']} It was {SENTIMENT['labels'][FEW[n - 1]['label']]}." for n in lines)
        for lines in found.demonstrations
    ]
    assert len(prompts) == 2
    assert_scores(
        [found],
        [oracle.softmax(np.mean([oracle.cloze_logits(tuned, p, WORDS) for p in prompts], axis=0))],
    )


def changed_weights(before, after):
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (before, after))
    return [name for name in before if not torch.equal(before[name], after[name][: len(before[name])])]


@pytest.mark.parametrize("tune_model", [False, True])
def test_soft_prompts_for_classes(mlm, tmp_path, tune_model):
    options = {"method": "soft", "random_vectors": 3, "tune_model": tune_model}
    bundle, tuned = train(Task(model=mlm, **SENTIMENT), FEW, tmp_path, **options)
    assert bool(changed_weights(mlm, tuned)) == tune_model
    prompt = "<soft:0.1.0><soft:0.2.0><soft:0.3.0> _."
    expected = [oracle.softmax(oracle.cloze_logits(tuned, row["text"] + prompt, WORDS)) for row in TEST]
    assert_scores(labelled(bundle, TEST), expected)
    spelled = Labeler.from_bundle(bundle).predictor.method.scorer.render([("<soft:0.1.0>",)]).sequences.input_ids.flat()
    assert (spelled == oracle.token(tuned, "<soft:0.1.0>")).sum() == 1


def test_soft_prompts_for_filling_learn_each_relation(checkpoint, tmp_path, caplog):
    model, templates = checkpoint("bert"), dict.fromkeys("ABC", "{subject} It was {label} .")
    answers = {"A": "sports", "B": "politics"}
    rows = [{"subject": r["text"], "kind": kind, "object": answers[kind]} for r in FEW for kind in answers]
    task = Task(model=model, template=templates, template_by="kind")
    run = train_bundle(
        task, rows, tmp_path / "b", **QUICK | {"rate": 0.1, "steps": 400}, method="soft", gold="object", shots=12
    )
    tuned, test = str(run.bundle / "training" / "checkpoint"), rows[:6]
    assert "template of C" in caplog.text
    assert (run.examples, changed_weights(model, tuned)) == (24, [])
    found = list(Filler.from_bundle(run.bundle, exact=True, top_k=3).fill(test))
    assert accuracy(found, test, "object") > 0.8
    assert accuracy(Filler.from_task(task).fill(test), test, "object") < 0.2
    for prediction, row in zip(found, test, strict=True):
        n = "AB".index(row["kind"])
        expected = oracle.fill(tuned, f"{row['subject']} <soft:{n}.2.0> <soft:{n}.2.1> _ <soft:{n}.6.0>", 3)
        assert prediction.scores == pytest.approx(expected, abs=1e-3)


def test_candidates_from_the_row(mlm, tmp_path):
    chance, task = random.Random(0), Task(model=mlm, template="{text} It was {label}.", labels={"a": "{a}", "b": "{b}"})
    rows = []
    for row in examples(200):
        right, wrong = ["very bad", "very good"][:: 1 if row["label"] == "negative" else -1]
        first = chance.random() < 0.5
        rows.append(
            {"text": row["text"], "a": right if first else wrong, "b": wrong if first else right, "label": "ba"[first]}
        )
    bundle, tuned = train(task, rows[:180], tmp_path, steps=300)
    found = labelled(bundle, test := rows[180:])
    assert accuracy(found, test) >= 0.85
    scores = [[oracle.phrase_score(tuned, row["text"] + " It was _.", " " + row[key]) for key in "ab"] for row in test]
    assert_scores(found, oracle.softmax(scores))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")
@pytest.mark.parametrize("family", ["roberta", "deberta-v3"])
def test_training_on_a_gpu_learns_and_repeats(checkpoint, tmp_path, family):
    task = (
        Task(model=checkpoint(family), **SENTIMENT)
        if family == "roberta"
        else Task(model=checkpoint(family, tiny.NLI), labels=SENTIMENT["labels"])
    )
    (bundle, first), (_, second) = (train(task, FEW, tmp_path / name, device="cuda", steps=150) for name in "ab")
    assert accuracy(labelled(bundle, TEST), TEST) >= 0.9
    assert changed_weights(first, second) == []
