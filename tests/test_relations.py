"""Entities given by spans, and KnowPrompt."""

import random

import numpy as np
import pytest
import torch

from tests import oracle
from tests.lessons import CUES, accuracy, assert_scores, labelled, network_of, sentence, train
from toolkit import Labeler, Task
from toolkit.train import knowprompt
from toolkit.train.vectors import vectors_of

SPANS = ("head_span", "tail_span")
NAMES = {"negative": "good-bad(e1,e2)", "positive": "good-bad(e2,e1)", "neutral": "Other"}


def row_of(before, head, between, tail, after=""):
    start = len(before + head + between)
    spans = [len(before), len(before + head)], [start, start + len(tail)]
    return {"text": before + head + between + tail + after, **dict(zip(SPANS, spans, strict=True))}


def relations(count, seed):
    chance, kinds = random.Random(seed), [list(CUES)[at % 3] for at in range(count)]
    return [row_of("It ", "sports", f" {sentence(chance, CUES[k])} ", "business") | {"label": NAMES[k]} for k in kinds]


def prompt_of(mlm, row, **keys):
    task = Task(model=mlm, labels=["good", "bad"], spans=SPANS, **keys)
    scorer = Labeler.from_task(task).predictor.method.scorer
    ids = scorer.render([task.reader()(row)]).sequences.input_ids.flat().tolist()
    return scorer.prompts.tokenizer.decode(ids, skip_special_tokens=False), len(ids)


def test_entities_are_marked_in_either_order(mlm):
    row = row_of("The ", "dog", " bit a ", "man", ".")
    assert prompt_of(mlm, row)[0] == "<s>The @ dog @ bit a # man #.</s></s>dog<mask> man.</s>"
    turned = row | {"head_span": str(row["tail_span"]), "tail_span": "4, 7"}
    assert prompt_of(mlm, turned)[0] == "<s>The # dog # bit a @ man @.</s></s>man<mask> dog.</s>"


def test_truncation_keeps_both_entities_and_what_is_next_to_them(mlm):
    row = row_of(
        "It " * 9000 + "good ", "sports", " bad" + " was" * 9000 + " slow ", "business", " great" + " is" * 9000
    )
    text, length = prompt_of(mlm, row, max_tokens=48)
    assert length == 48
    assert "It good @ sports @ bad was" in text
    assert "was slow # business # great is" in text


@pytest.mark.parametrize("span", [[5, 2], [0, 99], [-1, 2], None, "x", [1], [0.5, 2]])
def test_a_wrong_span_is_an_error_row(mlm, span):
    rows = [row_of("", "dog", " bit ", "man") | {"head_span": span}, row_of("", "dog", " bit ", "man")]
    wrong, right = Labeler.from_task(Task(model=mlm, labels=["good", "bad"], spans=SPANS)).label(rows)
    assert "'head_span'" in wrong.error
    assert right.label


def test_answer_words_start_from_the_relations_name(mlm):
    assert knowprompt.relation_words("per:city_of_birth") == "person city of birth"
    assert knowprompt.relation_words("Other") == knowprompt.relation_words("no_relation") == "no relation"
    network, task = network_of(mlm), knowprompt.with_virtual_words(Task(labels=list(NAMES.values()), spans=SPANS))
    network.add_vectors([vector for vector in vectors_of(task, network.tokenizer) if vector.is_answer])
    mean = network.model.get_input_embeddings().weight[[oracle.token(mlm, word) for word in (" good", " bad")]].mean(0)
    assert torch.allclose(network.vectors[:2], mean)


def test_the_loss_is_the_papers(checkpoint, tmp_path, monkeypatch):
    """Taken from a real run's learner, against the saved model in plain torch."""
    folder, row = checkpoint("roberta"), relations(3, 0)

    def check(job, learner, stage):
        learner.network.bf16 = False
        learner.network.save(tmp_path / "start")
        (found,) = learner.loss(train := job.data.rearranged(job.task, learner.task).train)(
            np.array([1]), np.random.default_rng(0)
        )
        queries = learner.scorer.render([train[1].values]).sequences
        false = torch.tensor(learner._spans(queries, np.random.default_rng(0))[0, 3:]).float()
        assert all(1 <= count <= 5 for count in (false > 0).sum(1))

        (tokenizer, model), ids = oracle.masked(str(tmp_path / "start")), queries.input_ids.flat().tolist()
        assert tokenizer.convert_ids_to_tokens(ids[2:7:4]) == ["Ġsports", "Ġbusiness"]
        output = model(torch.tensor([ids]), output_hidden_states=True)
        states, words = (
            output.hidden_states[-1][0],
            [oracle.token(str(tmp_path / "start"), f"<soft:label{n}.0.0.0>") for n in range(3)],
        )
        true_distance = (states[2] + states[4] - states[6]).norm()
        false_distance = (false[0] @ states + model.get_input_embeddings().weight[words[1]] - false[1] @ states).norm()
        structure = -torch.sigmoid(0.3 - true_distance).log() - torch.sigmoid(false_distance - 0.3).log()
        assert found.item() == pytest.approx(
            (0.001 * structure - output.logits[0, 4, words].log_softmax(0)[1]).item(), abs=1e-4
        )
        raise StopIteration

    monkeypatch.setattr(knowprompt, "train_learner", check)
    with pytest.raises(StopIteration):
        train(
            Task(model=folder, labels=list(NAMES.values()), spans=SPANS),
            row,
            tmp_path,
            method="knowprompt",
            preset="paper",
        )


def test_knowprompt(mlm, tmp_path):
    task, test = Task(model=mlm, labels=list(NAMES.values()), spans=SPANS), relations(15, 1)
    bundle, tuned = train(task, relations(60, 0), tmp_path, method="knowprompt", steps=500)
    found = labelled(bundle, test)
    assert accuracy(found, test) >= 0.9
    types = [f"<soft:0.{at}.0>" for at in (0, 4, 8, 12)]
    table = oracle.masked(tuned)[1].get_input_embeddings().weight[[oracle.token(tuned, name) for name in types]]
    assert [torch.equal(table[at], table[at + 1]) for at in range(3)] == [True, False, True]

    def logits(row):
        marked = row["text"].replace("sports", "@ sports @").replace("business", "# business #")
        prompt = "{} sports{} _{} business{}.</s></s>".format(*types) + marked
        return oracle.cloze_logits(tuned, prompt, [[f"<soft:label{n}.0.0.0>"] for n in range(3)])

    assert_scores(found, [oracle.softmax(logits(row)) for row in test])
