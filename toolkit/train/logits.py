"""Each scoring method's logits with their gradients. Of a task's templates and NLI words, a step draws one."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from toolkit.scoring.cloze import Cloze
from toolkit.scoring.entailment import Entailment
from toolkit.scoring.masks import ask
from toolkit.scoring.phrases import Phrases
from toolkit.scoring.scorer import Scorer
from toolkit.task.template import Values
from toolkit.tokens import Array, Sequences
from toolkit.train.network import Network


def one_pass(scorer: Scorer, rows: Sequence[Values], number: int) -> Sequences:
    return scorer.render(rows).sequences.take(number * len(rows) + np.arange(len(rows)))


def masked_logs(network: Network, queries: Sequences, tokens: Array) -> Tensor:
    """The log-probability of each of `tokens` (queries by candidates by tokens, -1 for none, which gives 0).

    A query gets as many masks as its longest candidate has tokens, and one pass.
    """
    asked: Array = np.any(tokens >= 0, axis=1)
    logs = network(ask(queries, np.where(asked, network.manifest.special_tokens.mask or 0, -1), asked)).log_softmax(-1)
    line = (asked.cumsum() - 1).reshape(asked.shape)[:, None]
    return logs[network.tensor(line), network.tensor(np.maximum(tokens, 0))] * network.tensor(tokens >= 0)


def _by_words(network: Network, scorer: Cloze | Phrases, rows: Sequence[Values], template: int) -> Tensor:
    verbalizer, queries = scorer.verbalizer, one_pass(scorer, rows, template)
    tokens = verbalizer.candidates(rows)[template]
    if scorer.logit_kind == "word":
        words, columns = np.unique(tokens[..., 0], return_inverse=True)
        scores = network(queries, words).gather(1, network.tensor(columns.reshape(tokens.shape[:2])))
    else:
        scores = masked_logs(network, queries, tokens).sum(dim=2)
        if verbalizer.per_row:  # Their lengths are chance, and say nothing of the label.
            scores = scores / network.tensor((tokens >= 0).sum(axis=2))
    return scores @ network.tensor(verbalizer.by_label(template, np.eye(tokens.shape[1])))


def _by_entailment(
    network: Network, scorer: Entailment, rows: Sequence[Values], wanted: Array, template: int, draws: Array
) -> Tensor:
    row, label = np.nonzero(wanted)
    slot = template * len(scorer.names) + label
    passes = scorer.first_words[slot] + (draws[row, label] * scorer.word_counts[slot]).astype(int)
    logits = network(scorer.render(rows).sequences.take(passes * len(rows) + row))
    support = logits[:, scorer.yes] - (logits[:, scorer.no] if scorer.independent else 0)
    return support.new_zeros(wanted.shape).index_put((network.tensor(row), network.tensor(label)), support)


def label_logits(
    network: Network, scorer: Scorer, rows: Sequence[Values], wanted: Array, random: np.random.Generator
) -> Tensor:
    """Rows by labels, with minus infinity where they are not wanted."""
    template = int(random.integers(len(scorer.prompts.patterns[0])))
    if scorer.logit_kind == "entailment":
        logits = _by_entailment(network, cast(Entailment, scorer), rows, wanted, template, random.random(wanted.shape))
    elif scorer.logit_kind in ("word", "phrase"):
        logits = _by_words(network, cast(Cloze | Phrases, scorer), rows, template)
    else:
        logits = network(one_pass(scorer, rows, template))
    return logits.masked_fill(network.tensor(~wanted), -torch.inf)
