"""Score answers of several tokens with a masked LM, a step at a time for all of them together."""

from dataclasses import replace

import numpy as np

from toolkit.scoring.scorer import Logits, RunModel
from toolkit.task.spec import Decoding
from toolkit.tokens import Array, Ragged, Sequences


def ask(queries: Sequences, states: Array, asked: Array) -> Sequences:
    """Put a partly filled answer into each query's slot.

    Args:
        queries: Prompts with one mask each.
        states: The tokens and masks that replace it: [queries, tokens], with -1 for nothing.
        asked: Marks the positions of `states` whose outputs are wanted.

    Returns:
        The sequences to run.
    """
    slots = queries.output_positions[:, 0]
    output_positions = np.where(asked, slots[:, None] + np.arange(states.shape[1]), -1)
    return replace(queries.splice(slots, 1, Ragged.from_padded(states)), output_positions=output_positions)


def most_confident(log_probabilities: Array) -> tuple[Array, Array]:
    """Choose the mask to fill next.

    Args:
        log_probabilities: [answers, positions], with minus infinity where a position is not open.

    Returns:
        Each answer's best position, and its lead over the runner-up.
    """
    ordered = np.sort(log_probabilities, axis=1)
    runner_up = ordered[:, -2] if ordered.shape[1] > 1 else -np.inf
    return log_probabilities.argmax(axis=1), ordered[:, -1] - runner_up


def score_answers(
    queries: Sequences,
    query_indices: Array,
    tokens: Array,
    mask_counts: Array,
    mask_id: int,
    decoding: Decoding,
    run: RunModel,
) -> Logits:
    """Sum the log-probabilities of each answer's tokens, filling one mask at each step.

    Args:
        queries: Prompts with one mask each.
        query_indices: The query that each answer belongs to: [answers].
        tokens: The answers' token ids: [answers, tokens], padded with -1.
        mask_counts: How many masks each answer starts from: [answers].
        mask_id: The mask token.
        decoding: The order in which masks are filled.
        run: Runs sequences through the vocabulary head.

    Returns:
        Each answer's sum, and the smallest lead by which a mask was chosen, both of shape [answers].
    """
    states = np.where(np.arange(tokens.shape[1]) < mask_counts[:, None], mask_id, -1)
    unfilled = tokens >= 0
    totals = np.zeros(len(tokens))
    order_margins = np.full(len(tokens), np.inf)
    while len(active := np.flatnonzero(unfilled.any(axis=1))):
        asked = unfilled[active]
        if decoding == "left-to-right":
            asked &= asked.cumsum(axis=1) == 1
        logs = _token_log_probabilities(queries, query_indices[active], states[active], tokens[active], asked, run)
        if decoding == "one-pass":
            # A running sum adds in order, so padding cannot change the last digits.
            sums = np.where(asked, logs, 0).cumsum(axis=1)[:, -1]
            return Logits(np.bincount(active, sums, len(tokens)))
        # A score that is not finite must still fill its mask, or this loop would never end.
        best, lead = most_confident(np.where(asked, np.nan_to_num(logs), -np.inf))
        totals[active] += logs[np.arange(len(active)), best]
        order_margins[active] = np.minimum(order_margins[active], lead)
        states[active, best] = tokens[active, best]
        unfilled[active, best] = False
    return Logits(totals, order_margins)


def _token_log_probabilities(
    queries: Sequences, query_indices: Array, states: Array, tokens: Array, asked: Array, run: RunModel
) -> Array:
    """Return the log-probability of each asked token as [answers, tokens], with minus infinity for the others.

    Answers of one query that are in the same state form a group, which shares a pass. At first those are all answers
    of one length, and later those that have filled in the same tokens.
    """
    distinct, group = np.unique(np.column_stack([query_indices, states]), axis=0, return_inverse=True)
    order = np.argsort(group, kind="stable")
    sizes = np.bincount(group)
    group_starts = np.cumsum(sizes) - sizes
    member = np.empty_like(group)  # each answer's number within its group
    member[order] = np.arange(len(group)) - np.repeat(group_starts, sizes)

    targets = np.zeros((len(distinct), tokens.shape[1], sizes.max()), np.int32)  # [groups, tokens, members]
    targets[group, :, member] = np.maximum(tokens, 0)
    asked_by_group = np.logical_or.reduceat(asked[order], group_starts)
    sequences = ask(queries.take(distinct[:, 0]), distinct[:, 1:], asked_by_group)
    outputs = np.empty(targets.shape, np.float32)
    outputs[asked_by_group] = run(replace(sequences, targets=targets))[:, : sizes.max()]
    return np.where(asked, outputs[group, :, member], -np.inf).astype(float)
