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


def _render_template(scorer: Scorer, rows: Sequence[Values], template: int) -> Sequences:
    return scorer.render(rows).sequences.take(template * len(rows) + np.arange(len(rows)))


def token_log_probabilities(network: Network, queries: Sequences, tokens: Array) -> Tensor:
    """Score candidates in one pass, in which a query has as many masks as its longest candidate has tokens.

    Args:
        network: A masked LM.
        queries: Prompts with one mask each.
        tokens: The candidates' token ids: [queries, candidates, tokens], padded with -1.

    Returns:
        Each token's log-probability, in the same shape, with 0 for padding.
    """
    asked: Array = np.any(tokens >= 0, axis=1)
    masks = np.where(asked, network.manifest.special_tokens.mask or 0, -1)
    by_mask = network(ask(queries, masks, asked)).log_softmax(-1)
    mask_indices = (asked.cumsum() - 1).reshape(asked.shape)[:, None]
    return by_mask[network.tensor(mask_indices), network.tensor(np.maximum(tokens, 0))] * network.tensor(tokens >= 0)


def _by_words(network: Network, scorer: Cloze | Phrases, rows: Sequence[Values], template: int) -> Tensor:
    verbalizer = scorer.verbalizer
    queries = _render_template(scorer, rows, template)
    tokens = verbalizer.candidates(rows)[template]
    if scorer.logit_kind == "word":
        words, columns = np.unique(tokens[..., 0], return_inverse=True)
        scores = network(queries, words).gather(1, network.tensor(columns.reshape(tokens.shape[:2])))
    else:
        scores = token_log_probabilities(network, queries, tokens).sum(dim=2)
        if verbalizer.per_row:  # The length of a row's own candidate says nothing about whether it is right.
            scores = scores / network.tensor((tokens >= 0).sum(axis=2))
    # The verbalizer's mean is linear, so applying it to the identity gives a matrix that carries gradients.
    return scores @ network.tensor(verbalizer.by_label(template, np.eye(tokens.shape[1])))


def _by_entailment(
    network: Network, scorer: Entailment, rows: Sequence[Values], wanted: Array, template: int, draws: Array
) -> Tensor:
    """Run one hypothesis for each wanted label. `draws` [rows, labels], from 0 to 1, picks among a label's words."""
    row, label = np.nonzero(wanted)
    slot = template * len(scorer.names) + label
    passes = scorer.first_words[slot] + (draws[row, label] * scorer.word_counts[slot]).astype(int)
    support = scorer.support(network(scorer.render(rows).sequences.take(passes * len(rows) + row)))
    return support.new_zeros(wanted.shape).index_put((network.tensor(row), network.tensor(label)), support)


def label_logits(
    network: Network, scorer: Scorer, rows: Sequence[Values], wanted: Array, random: np.random.Generator
) -> Tensor:
    """Return the scorer's logits under one drawn template: [rows, labels], with minus infinity where not `wanted`."""
    template = int(random.integers(len(scorer.prompts.patterns[0])))
    if scorer.logit_kind == "entailment":
        logits = _by_entailment(network, cast(Entailment, scorer), rows, wanted, template, random.random(wanted.shape))
    elif scorer.logit_kind in ("word", "phrase"):
        logits = _by_words(network, cast(Cloze | Phrases, scorer), rows, template)
    else:
        logits = network(_render_template(scorer, rows, template))
    return logits.masked_fill(network.tensor(~wanted), -torch.inf)
