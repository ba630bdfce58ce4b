"""A head's logits among thousands of labels, of which an HNSW index finds each row's nearest."""

import numpy as np

from toolkit.extras import require_modules
from toolkit.scoring import neighbours
from toolkit.scoring.embedding import on_grid
from toolkit.scoring.scorer import log_sum_exp
from toolkit.tokens import Array

_NEAREST_LABELS = 80  # that get logits of their own; more than the longest shortlist holds
_SAMPLED_LABELS = 256


class LabelSearch:
    """Gives a row's nearest labels their exact logits, and all other labels one lower logit.

    That logit is estimated from a fixed sample of the labels, so that the others together keep about their probability,
    as in sampled softmax. Every worker builds the same index from the same weights.

    Args:
        weights: Of at most unit length, and `on_grid`: [labels, dimensions].
        scale: From their products with a row's vector to logits.

    Raises:
        ToolkitError: hnswlib is not installed.
    """

    def __init__(self, weights: Array, scale: float) -> None:
        require_modules("This plan", "hnsw", ["hnswlib"], ", or fit another plan here")
        self._weights = weights
        self._scale = scale
        rounded = neighbours.rounded(weights, keep_proportions=True)
        self._index = neighbours.Hnsw(rounded, weights.shape[1], neighbours.EF)
        self._sampled = np.linspace(0, len(weights) - 1, _SAMPLED_LABELS).astype(int)
        self._sampled_weights = weights[self._sampled]

    def __call__(self, vectors: Array) -> Array:
        """Map unit vectors, [rows, dimensions], to logits, [rows, labels]. A vector with NaN gives only NaN."""
        nearest = self._index.nearest(neighbours.rounded(np.nan_to_num(vectors)), _NEAREST_LABELS)
        rows = on_grid(vectors)
        products = [self._weights[labels] @ row for labels, row in zip(nearest, rows, strict=True)]
        nearest_logits = self._scale * np.array(products)

        sampled_logits = self._scale * (rows @ self._sampled_weights.T)
        is_far = (self._sampled[:, None] != nearest[:, None, :]).all(axis=2)
        far_logits = log_sum_exp(np.where(is_far, sampled_logits, -np.inf)) - np.log(is_far.sum(axis=1))
        logits = np.repeat(np.minimum(far_logits, nearest_logits.min(axis=1))[:, None], len(self._weights), axis=1)
        np.put_along_axis(logits, nearest, nearest_logits, axis=1)
        return logits
