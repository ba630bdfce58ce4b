import itertools
import json

import numpy as np
import pytest
import torch

from tests import oracle
from tests.conftest import SENTIMENT, cli, write_corpus
from tests.lessons import examples
from tests.t5 import save_t5, tiny_t5
from toolkit import Labeler, Task, ToolkitError
from toolkit.api import search
from toolkit.api.search import search_prompts
from toolkit.examples.labelled import Labelled
from toolkit.task.spec import read_task
from toolkit.train.options import Options
from toolkit.train.search import assignments, rerank
from toolkit.train.search.beams import Grammar, shared_beam_search
from toolkit.train.search.templates import TemplateGenerator, positions

FEW = examples(24)


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return save_t5(tmp_path_factory.mktemp("t5"))


@pytest.mark.parametrize("settings", [{}, {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}])
@torch.no_grad()
def test_the_shared_beam_search_agrees_with_brute_force(settings):
    model, random = tiny_t5(9, **settings), np.random.default_rng(0)
    inputs = [random.integers(1, 9, random.integers(2, 9)).tolist() for _ in range(19)]
    grammar = Grammar(first=8, second=7, ends=[6, 1], banned=[0, 2], stop=3)
    spans = [span for n in range(3) for span in itertools.product([3, 4, 5], repeat=n) if span != (3, 3)]
    every = [[8, *a, 7, *b, end] for a in spans for b in spans if len(a + b) <= 2 for end in (6, 1)]
    labels = torch.tensor([tokens + [-100] * (5 - len(tokens)) for tokens in every])
    totals = sum(
        -torch.nn.functional.cross_entropy(
            model(torch.tensor([row] * len(every)), labels=labels).logits.mT, labels, reduction="none"
        ).sum(1)
        for row in inputs
    )
    expected = sorted(zip(totals.tolist(), every, strict=True), reverse=True)
    found = shared_beam_search(model, inputs, grammar, beam=1000, longest=5)
    assert [tokens for _, tokens in found] == [tokens for _, tokens in expected]
    assert [score for score, _ in found] == pytest.approx([score for score, _ in expected], abs=1e-2)
    narrow, exact = shared_beam_search(model, inputs, grammar, beam=30, longest=5), {tuple(t): s for s, t in expected}
    assert 0 < len(narrow) <= 30
    assert all(score == pytest.approx(exact[tuple(tokens)], abs=1e-2) for score, tokens in narrow)


def test_what_t5_reads_and_what_becomes_of_its_answer(writer):
    own = TemplateGenerator("t5", writer, torch.device("cpu"))
    single, pair = Task(**SENTIMENT), Task(template="{a} {b} {label}", labels=["x", "y"])
    (after, before), (between,) = positions(single), positions(pair)

    def read(task, values, position):
        return " ".join(map(own.tokenizer.id_to_token, own._input(task, Labelled(1, values, ""), position, "great")))

    assert read(single, ("It",), after) == "▁It <extra_id_0> ▁great <extra_id_1> </s>"
    assert read(single, ("It",), before) == ". <extra_id_0> ▁great <extra_id_1> ▁It </s>"
    assert read(pair, ("It.", "Was"), between) == "▁It <extra_id_0> ▁great <extra_id_1> ▁was </s>"
    tokens = list(map(own.tokenizer.token_to_id, ["<extra_id_0>", "▁It", "▁{", "<extra_id_1>", ".", "</s>"]))
    assert [own._template(tokens, position) for position in (after, before, between)] == [
        "{text} It {{ {label}.",
        "It {{ {label}. {text}",
        "{a|trim_end} It {{ {label}. {b|lower_first}",
    ]


def test_assignments_agree_with_brute_force():
    random = np.random.default_rng(0)
    classes = random.permutation(np.arange(30) % 3)
    logs = np.log(oracle.softmax(random.normal(size=(30, 12)) + np.eye(12)[classes]))
    words = assignments.likeliest(logs, classes, 6)
    assert words[:, 0].tolist() == [logs[classes == own].sum(0).argmax() for own in range(3)]

    def merit(own):
        chances = oracle.softmax(logs[:, own])
        return np.mean(chances.argmax(1) == classes), np.log(chances[np.arange(30), classes]).sum()

    expected = sorted((list(own) for own in itertools.product(*words) if len(set(own)) == 3), key=merit, reverse=True)
    best, accuracies = assignments.by_accuracy(logs, classes, words, 20)
    assert best.tolist() == expected[:20]
    assert accuracies == pytest.approx([merit(own)[0] for own in expected[:20]])

    values = random.random(30)
    best, scores = assignments.by_correlation(logs, values, words[:2], 3)
    pearson = {
        own: np.corrcoef(oracle.softmax(logs[:, own])[:, 1], values)[0, 1]
        for own in itertools.product(*words[:2])
        if own[0] != own[1]
    }
    assert list(map(tuple, best)) == sorted(pearson, key=pearson.get, reverse=True)[:3]
    assert scores[0] == pytest.approx(max(pearson.values()))


def test_the_beam_finds_planted_words_for_77_classes():
    random, classes = np.random.default_rng(0), np.arange(77 * 4) % 77
    common = 3.0 * (np.arange(400) >= 370)
    logs = np.log(oracle.softmax(random.normal(size=(len(classes), 400)) / 2 + common + 3 * np.eye(400)[classes]))
    best, accuracies = assignments.by_accuracy(logs, classes, assignments.likeliest(logs, classes, 77), 5, beam=10)
    assert best[0].tolist() == list(range(77))
    assert accuracies[0] > 0.95


def test_weak_candidates_are_dropped_early():
    assert rerank.rounds(13, 60, halving=True) == [(13, 15), (4, 30), (2, 60)]
    assert rerank.rounds(2, 60, halving=True) == [(2, 60)]
    assert rerank.rounds(100, 1000, halving=False) == [(100, 1000)]


def test_a_verbalizer_search_reports_its_words_own_accuracy(mlm):
    task = Task(model=mlm, template="{label} {text}", labels={"negative": "a", "positive": "b"}, calibration="none")
    found = search_prompts("verbalizer", task, FEW, rerank=False, device="cpu")
    distinct = list({row["text"].lower(): row for row in FEW}.values())
    labels = [p.label for p in Labeler.from_task(found.best, exact=True).label(distinct)]
    assert all(word.startswith(" ") and oracle.token(mlm, word) for word in found.best.labels.values())
    assert found.candidates[0].zero_shot == pytest.approx(
        np.mean([a == r["label"] for a, r in zip(labels, distinct, strict=True)]), abs=0.1
    )
    assert found.candidates[0].zero_shot > next(own.zero_shot for own in found.candidates if own.given)


def test_a_template_search_reranks_and_writes_a_ready_task(mlm, writer, tmp_path):
    options = {"generator": str(writer), "beam": 40, "candidates": 5, "steps": 4, "device": "cpu", "threads": 1}
    found = search_prompts("template", Task(model=mlm, **SENTIMENT), FEW, tmp_path / "better.toml", **options)
    assert [own.steps for own in found.candidates] == [4, 4, 2, 2, 2, 2]
    assert found.candidates[0].dev >= found.candidates[1].dev
    assert read_task(tmp_path / "better.toml").template == found.best.template
    assert next(Labeler.from_task(tmp_path / "better.toml").label(["slow"])).label in SENTIMENT["labels"]
    assert "{text} It was {label}.  (given)" in str(found)
    with pytest.raises(ToolkitError, match="--overwrite"):
        search_prompts("template", Task(model=mlm, **SENTIMENT), FEW, tmp_path / "better.toml", **options)


def test_the_command(mlm, tmp_path):
    (tmp_path / "task.toml").write_text(f"model = {json.dumps(mlm)}\nlabels = {{ negative = 'a', positive = 'b' }}\n")
    write_corpus(tmp_path / "few.jsonl", FEW)
    Labeler.from_task(tmp_path / "task.toml")
    result = cli("search", "verbalizer", "--examples", "few.jsonl", "--candidates", 2, "--steps", 2, cwd=tmp_path)
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 4)
    assert " / ".join(read_task(tmp_path / "better.toml").labels.values()) in result.stdout.splitlines()[1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"multi_label": True}, "multi_label"),
        ({"labels": ["negative", "positive", "odd"]}, "no example of 'odd'"),
        ({}, "masked LM"),
    ],
)
def test_tasks_that_cannot_be_searched(nli, keys, message):
    with pytest.raises(ToolkitError, match=message):
        search_prompts("verbalizer", Task(model=nli, **{"labels": ["negative", "positive"]} | keys), FEW)


def test_a_rare_class_does_not_shrink_the_others():
    known = [Labelled(n, (f"t{n}",), "a" if n < 60 else "b") for n in range(63)]
    data = search._data(known, None, Task(labels=["a", "b"]), Options(), reranks=True)
    assert (len(data.train), len(data.dev)) == (32, 31)
