"""How well logits answer labelled examples, as one number to choose by."""

from collections.abc import Sequence

import numpy as np

from toolkit.examples.labelled import Labelled
from toolkit.reporting import Advance, no_progress
from toolkit.scoring.decisions import Decision
from toolkit.scoring.scorer import RunModel, Scorer, log_softmax
from toolkit.task.answers import Answers
from toolkit.task.template import Values
from toolkit.tokens import Array

NAMES = {"single-label": "accuracy", "multi-label": "micro-F1", "regression": "Pearson", "fill": "P@1"}


def raw_logits(scorer: Scorer, rows: Sequence[Values], run: RunModel, advance: Advance = no_progress) -> Array:
    """Return the scorer's logits as [rows, labels]. A row that does not fit the model gets zeros."""
    chunks = []
    size = int(np.clip(len(rows) // 16, 128, 2048))
    for start in range(0, len(rows), size):
        rendered = scorer.render(rows[start : start + size])
        wanted = np.repeat(~rendered.too_long[:, None], len(scorer.names), axis=1)
        logits = scorer.logits(rendered, wanted, run).values if wanted.any() else 0
        chunks.append(np.where(wanted, logits, 0))
        advance(len(wanted))
    return np.concatenate(chunks)


def correlation(predicted: Array, gold: Array) -> Array:
    """Return Pearson's correlation along the last axis. It is 0 where either does not vary."""
    predicted = predicted - predicted.mean(axis=-1, keepdims=True)
    gold = gold - gold.mean()
    return predicted @ gold / np.maximum(np.linalg.norm(predicted, axis=-1) * np.linalg.norm(gold), 1e-12)


def score(answers: Answers, decision: Decision, logits: Array, examples: Sequence[Labelled]) -> float:
    """Return the metric that `NAMES` gives for this kind of task, from the examples' logits [rows, labels]."""
    labels = [prediction.label for prediction in decision.predictions(logits)]
    pairs = list(zip(labels, (example.answer for example in examples), strict=True))
    if answers.task_kind == "regression":
        return float(correlation(*np.transpose(pairs)))
    if answers.task_kind == "multi-label":
        hits = sum(len({*predicted} & {*gold}) for predicted, gold in pairs)
        return 2 * hits / max(sum(len(predicted) + len(gold) for predicted, gold in pairs), 1)
    if answers.task_kind == "fill":  # An uncased model can give only lower case.
        return float(np.mean([predicted in (gold, gold.lower()) for predicted, gold in pairs]))
    return float(np.mean([predicted == gold for predicted, gold in pairs]))


def targets(answers: Answers, examples: Sequence[Labelled]) -> Array:
    """Return what the scores should be: [rows, labels]. For a model that gives a number, return that number."""
    if answers.task_kind != "regression":
        return np.array([np.isin(answers.names, answers.classes(example.answer)) for example in examples], float)
    values = np.array([[example.answer] for example in examples])
    if len(answers.names) == 1 or answers.bounds is None:
        return values
    high = (values - answers.bounds[0]) / (answers.bounds[1] - answers.bounds[0])
    return np.hstack([1 - high, high])


def likelihood(answers: Answers, logits: Array, examples: Sequence[Labelled]) -> float:
    """Return the mean log-probability of the right label, which tells apart what a few examples' accuracy cannot."""
    return float((targets(answers, examples) * log_softmax(logits)).sum(axis=1).mean())
