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

ALPHA = 1e-4  # the auxiliary loss's share of the total


def corrupt(
    queries: Sequences, special_ids: Array, mask_id: int, vocabulary_size: int, random: np.random.Generator
) -> tuple[Sequences, Array]:
    """Choose 15% of the ordinary tokens, as BERT does. Of those, 80% are masked and 10% replaced at random.

    Returns:
        The sequences with an output position at each chosen token, and the ids that those tokens had.
    """
    ids = queries.input_ids.padded(int(queries.input_ids.lengths.max()))
    chosen = (ids >= 0) & ~np.isin(ids, special_ids) & (random.random(ids.shape) < 0.15)
    draws = random.random(ids.shape)
    unmasked = np.where(draws < 0.9, random.integers(vocabulary_size, size=ids.shape), ids)
    changed = np.where(draws < 0.8, mask_id, unmasked)
    input_ids = Ragged.from_padded(np.where(chosen, changed, ids))
    output_positions = np.where(chosen, np.arange(ids.shape[1]), -1)
    return replace(queries, input_ids=input_ids, output_positions=output_positions), ids[chosen]


def with_language_modelling(loss: loop.Loss, learner: Learner, rows: Sequence[Values], per_step: int) -> loop.Loss:
    """Return the loss with the auxiliary one on `per_step` of the rows added. It needs a masked LM."""
    network = learner.network
    mask_id = network.manifest.special_tokens.mask
    if network.manifest.head != "masked-lm" or mask_id is None:
        return loss
    special_ids = np.array(network.checkpoint.tokenizer.all_special_ids)

    def combined(batch: Array, random: np.random.Generator) -> Iterator[Tensor]:
        yield from ((1 - ALPHA) * term for term in loss(batch, random))
        drawn = [rows[index] for index in random.integers(len(rows), size=per_step).tolist()]
        for part in learner.micro_batches(drawn):
            queries = learner.scorer.render([drawn[index] for index in part]).sequences
            corrupted, originals = corrupt(queries, special_ids, mask_id, network.tokenizer.get_vocab_size(), random)
            if len(originals):
                mean = functional.cross_entropy(network(corrupted), network.tensor(originals))
                yield ALPHA * mean * len(part) / per_step

    return combined
