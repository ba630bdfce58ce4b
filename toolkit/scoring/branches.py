"""Score answers of several tokens with a causal LM. All of a query's answers branch off it in one pass."""

import numpy as np

from toolkit.scoring.scorer import RunModel
from toolkit.tokens import Array, Ragged, Sequences


def score_continuations(queries: Sequences, tokens: Array, run: RunModel) -> Array:
    """Sum the log-probabilities of each answer's tokens.

    The query's last token predicts every answer's first. After the query comes one branch for each answer, which holds
    all but the answer's last token, and each token of a branch predicts the next.

    Args:
        queries: Prompts that end where the answer begins.
        tokens: The answers' token ids: [queries, answers, tokens], padded with -1.
        run: Runs sequences through the vocabulary head.

    Returns:
        The sums: [queries, answers].
    """
    query_count, answer_count, longest = tokens.shape
    in_branch = (tokens[:, :, 1:] >= 0).reshape(query_count, -1)
    # These four arrays have an entry for each token of each branch. Its offset counts from the query's last token.
    query, flat_index = np.nonzero(in_branch)
    answer, depth = np.divmod(flat_index, max(longest - 1, 1))
    offset = in_branch.cumsum(axis=1)[query, flat_index]
    added_lengths = in_branch.sum(axis=1)
    last_positions = queries.input_ids.lengths - 1

    input_ids = Ragged.join([queries.input_ids, Ragged.from_flat(tokens[query, answer, depth], added_lengths)])
    branches = np.zeros_like(input_ids.values)
    branches[(input_ids.starts + last_positions)[query] + offset] = answer + 1
    offsets = np.arange(added_lengths.max() + 1)
    output_positions = np.where(offsets <= added_lengths[:, None], last_positions[:, None] + offsets, -1)
    targets = np.zeros((query_count, len(offsets), answer_count), np.int32)
    targets[:, 0] = np.maximum(tokens[:, :, 0], 0)
    targets[query, offset, 0] = tokens[query, answer, depth + 1]

    outputs = run(Sequences(input_ids, input_ids.lengths, output_positions, targets, branches))
    first_outputs = np.cumsum(added_lengths + 1) - added_lengths - 1
    totals = outputs[first_outputs, :answer_count].astype(float)
    np.add.at(totals, (query, answer), outputs[first_outputs[query] + offset, 0])
    return totals
