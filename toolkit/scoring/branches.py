"""Score answers of several tokens with a causal LM. All of a query's answers branch off it in one pass."""

import numpy as np

from toolkit.scoring.scorer import Run
from toolkit.tokens import Array, Ragged, Sequences


def score_continuations(queries: Sequences, tokens: Array, run: Run) -> Array:
    """The summed log-probability of each answer in `tokens`: queries by answers by tokens, -1 past an answer's end."""
    count, answers, longest = tokens.shape
    # A branch holds all but its answer's last token, and each of those is asked about the next.
    fed = (tokens[:, :, 1:] >= 0).reshape(count, -1)
    row, flat = np.nonzero(fed)
    answer, depth = np.divmod(flat, max(longest - 1, 1))
    sizes, ends = fed.sum(axis=1), queries.ids.lengths
    place = fed.cumsum(axis=1)[row, flat]

    ids = Ragged.join([queries.ids, Ragged.from_flat(tokens[row, answer, depth], sizes)])
    branches = np.zeros_like(ids.values)
    branches[(ids.starts + ends - 1)[row] + place] = answer + 1
    steps = np.arange(sizes.max() + 1)
    picks = np.where(steps <= sizes[:, None], ends[:, None] - 1 + steps, -1)
    targets = np.zeros((count, len(steps), answers), np.int32)
    targets[:, 0], targets[row, place, 0] = np.maximum(tokens[:, :, 0], 0), tokens[row, answer, depth + 1]

    lines = run(Sequences(ids, ids.lengths, picks, targets, branches))
    firsts = np.cumsum(sizes + 1) - sizes - 1
    totals = lines[firsts, :answers].astype(float)
    np.add.at(totals, (row, answer), lines[firsts[row] + place, 0])
    return totals
