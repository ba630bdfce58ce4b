"""PET's auxiliary loss: masked language modelling on unlabelled rows inside the prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn import functional

from toolkit.task.template import Values
from toolkit.tokens import Array, Ragged, Sequences
from toolkit.train import loop
from toolkit.train.learner import Learner

ALPHA = 1e-4


def corrupt(
    queries: Sequences, special: Array, mask: int, vocabulary: int, random: np.random.Generator
) -> tuple[Sequences, Array]:
    """Choose 15% of the ordinary tokens; mask 80% of them, and replace 10% at random. Also returns what they were."""
    ids = queries.input_ids.padded(int(queries.input_ids.lengths.max()))
    chosen = (ids >= 0) & ~np.isin(ids, special) & (random.random(ids.shape) < 0.15)
    fate = random.random(ids.shape)
    changed = np.where(fate < 0.8, mask, np.where(fate < 0.9, random.integers(vocabulary, size=ids.shape), ids))
    picks = np.where(chosen, np.arange(ids.shape[1]), -1)
    return replace(queries, input_ids=Ragged.from_padded(np.where(chosen, changed, ids)), output_positions=picks), ids[
        chosen
    ]


def with_language_modelling(loss: loop.Loss, learner: Learner, rows: Sequence[Values], each_step: int) -> loop.Loss:
    network = learner.network
    mask, special = network.manifest.special_tokens.mask, np.array(network.checkpoint.tokenizer.all_special_ids)
    if network.manifest.head != "masked-lm" or mask is None:
        return loss

    def combined(batch: Array, random: np.random.Generator) -> Iterator[Tensor]:
        yield from ((1 - ALPHA) * term for term in loss(batch, random))
        some = [rows[at] for at in random.integers(len(rows), size=each_step)]
        for part in learner.parts(some):
            queries = learner.scorer.render([some[at] for at in part]).sequences
            corrupted, originals = corrupt(queries, special, mask, network.tokenizer.get_vocab_size(), random)
            if len(originals):
                mean = functional.cross_entropy(network(corrupted), network.tensor(originals))
                yield ALPHA * mean * len(part) / each_step

    return combined
