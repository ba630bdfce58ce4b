"""Score answers of several tokens with a masked LM, a step at a time for all of them together."""

from dataclasses import replace

import numpy as np

from toolkit.scoring.scorer import Logits, Run
from toolkit.task.spec import Decoding
from toolkit.tokens import Array, Ragged, Sequences


def ask(queries: Sequences, states: Array, asked: Array) -> Sequences:
    """Each query with its one mask replaced by a state (tokens and masks; -1 for nothing), asking at marked places."""
    slots = queries.picks[:, 0]
    picks = np.where(asked, slots[:, None] + np.arange(states.shape[1]), -1)
    return replace(queries.splice(slots, 1, Ragged.from_padded(states)), picks=picks)


def most_confident(logs: Array) -> tuple[Array, Array]:
    """Each line's best place, and by how much it leads. Places that are not open hold minus infinity."""
    ordered = np.sort(logs, axis=1)
    return logs.argmax(axis=1), ordered[:, -1] - (ordered[:, -2] if logs.shape[1] > 1 else -np.inf)


def score_answers(
    queries: Sequences, owners: Array, tokens: Array, masks: Array, mask: int, decoding: Decoding, run: Run
) -> Logits:
    """The summed log-probability of each answer in `tokens`, put into `masks` masks of query number `owners`.

    Answers that are in the same state share a pass: all those of one length at first, and later those that have
    filled in the same tokens.
    """
    states = np.where(np.arange(tokens.shape[1]) < masks[:, None], mask, -1)
    unfilled, totals, margins = tokens >= 0, np.zeros(len(tokens)), np.full(len(tokens), np.inf)
    while len(active := np.flatnonzero(unfilled.any(axis=1))):
        asked = unfilled[active]
        if decoding == "left-to-right":
            asked &= asked.cumsum(axis=1) == 1
        distinct, group = np.unique(np.column_stack([owners[active], states[active]]), axis=0, return_inverse=True)
        order, sizes = np.argsort(group, kind="stable"), np.bincount(group)
        place = np.empty_like(group)
        place[order] = np.arange(len(group)) - np.repeat(np.cumsum(sizes) - sizes, sizes)

        targets = np.zeros((len(distinct), tokens.shape[1], sizes.max()), np.int32)
        targets[group, :, place] = np.maximum(tokens[active], 0)
        shared = np.logical_or.reduceat(asked[order], np.cumsum(sizes) - sizes)
        found = np.empty(targets.shape, np.float32)
        found[shared] = run(replace(ask(queries.take(distinct[:, 0]), distinct[:, 1:], shared), targets=targets))[
            :, : sizes.max()
        ]
        logs = np.where(asked, found[group, :, place], -np.inf).astype(float)

        if decoding == "one-pass":
            return Logits(np.bincount(active, np.where(asked, logs, 0).cumsum(axis=1)[:, -1], len(tokens)))
        # A score that is not finite must still use up its place, or this would never end.
        best, lead = most_confident(np.where(asked, np.nan_to_num(logs), -np.inf))
        totals[active] += logs[np.arange(len(active)), best]
        margins[active] = np.minimum(margins[active], lead)
        states[active, best], unfilled[active, best] = tokens[active, best], False
    return Logits(totals, margins)
