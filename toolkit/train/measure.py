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
    """Rows by labels. A row that does not fit the model gets zeros."""
    found, size = [], int(np.clip(len(rows) // 16, 128, 2048))
    for start in range(0, len(rows), size):
        rendered = scorer.render(rows[start : start + size])
        wanted = np.repeat(~rendered.too_long[:, None], len(scorer.names), axis=1)
        found.append(np.where(wanted, scorer.logits(rendered, wanted, run).values if wanted.any() else 0, 0))
        advance(len(wanted))
    return np.concatenate(found)


def correlation(found: Array, gold: Array) -> Array:
    """Pearson's, along the last axis. It is 0 where either does not vary."""
    found, gold = found - found.mean(axis=-1, keepdims=True), gold - gold.mean()
    return found @ gold / np.maximum(np.linalg.norm(found, axis=-1) * np.linalg.norm(gold), 1e-12)


def score(answers: Answers, decision: Decision, logits: Array, examples: Sequence[Labelled]) -> float:
    """The figure that `NAMES` gives for this kind of answer."""
    pairs = [(p.label, example.answer) for p, example in zip(decision.predictions(logits), examples, strict=True)]
    if answers.task_kind == "regression":
        return float(correlation(*np.transpose(pairs)))
    if answers.task_kind == "multi-label":
        return 2 * sum(len({*a} & {*b}) for a, b in pairs) / max(sum(len(a) + len(b) for a, b in pairs), 1)
    return float(np.mean([a == b or (answers.task_kind == "fill" and a == b.lower()) for a, b in pairs]))


def targets(answers: Answers, examples: Sequence[Labelled]) -> Array:
    """Rows by labels: what the scores should be. For a model that gives a number, that number."""
    if answers.task_kind != "regression":
        return np.array([np.isin(answers.names, answers.classes(example.answer)) for example in examples], float)
    values = np.array([[example.answer] for example in examples])
    if len(answers.names) == 1 or answers.bounds is None:
        return values
    high = (values - answers.bounds[0]) / (answers.bounds[1] - answers.bounds[0])
    return np.hstack([1 - high, high])


def likelihood(answers: Answers, logits: Array, examples: Sequence[Labelled]) -> float:
    """The mean log-probability of the right label, which tells apart what a few examples' accuracy cannot."""
    return float((targets(answers, examples) * log_softmax(logits)).sum(axis=1).mean())
