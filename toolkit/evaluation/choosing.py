"""Choose the rows that teach most: typical ones among those that the model is least sure of (active learning).

It needs no model. Two rows are alike as far as they have the same likely labels and the same words.

Of up to 20,000 different texts that are drawn at random, the 2,000 to 5,000 with the smallest margins are candidates.
Each next row is the one that is most like the candidates which no earlier one is like (facility location).
"""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.preprocessing import normalize

from toolkit.scoring.decisions import Prediction
from toolkit.scoring.learned import fingerprint
from toolkit.storage import digest
from toolkit.tokens import Array

_POOL_ROWS = 20_000  # Among more rows, the least sure would be ever stranger ones.
_CANDIDATES = 2000, 5000  # the fewest that are wanted, and the most
_CANDIDATES_PER_ROW = 20
_LIKELY_LABELS = 16
_LOGIT_RANGE = 8.0  # A label that lies further behind a row's best says nothing about the row.
_TEXT_CHARACTERS = 1000
_WORD_FEATURES = 2**18


class Candidate(NamedTuple):
    """What the choice needs of a row."""

    position: int
    uncertainty: float  # from 0 to 1
    likely_labels: dict[str, float]  # each with its distance from the end of `_LOGIT_RANGE`
    text: str


def _candidate(position: int, text: str, prediction: Prediction) -> Candidate:
    table = prediction.scores or {}
    names = heapq.nlargest(_LIKELY_LABELS, table, key=table.__getitem__)
    scores = np.nan_to_num([table[name] for name in names]).clip(1e-9, 1)
    if isinstance(prediction.label, list) or (len(scores) == 1 and prediction.label is None):
        uncertainty = 1 - 2 * np.abs(scores - 0.5).min()
    else:
        # Where only the best score was kept, the second is taken to be as high as it could be.
        second = scores[1] if len(scores) > 1 else min(scores[0], 1 - scores[0])
        uncertainty = 1 - (scores[0] - second)
    nearness = np.maximum(np.log(scores / scores[0]) + _LOGIT_RANGE, 0)
    likely_labels = dict(zip(map(str, names), nearness.tolist(), strict=True))
    return Candidate(position, float(uncertainty), likely_labels, text[:_TEXT_CHARACTERS])


def draw_pool(rows: Iterable[tuple[int, str, Prediction]], seed: int) -> list[Candidate]:
    """Draw a random sample of distinct texts, in bounded memory.

    Args:
        rows: Each row's position, its text, and its prediction, which has scores.
        seed: Decides which texts are drawn, where there are too many.
    """
    pool: dict[str, Candidate] = {}  # by a hash of the text, of which the lowest are kept
    too_high = "g"
    for position, text, prediction in rows:
        key = digest([seed, fingerprint((text,)) if text else position])
        if key < too_high and key not in pool:
            pool[key] = _candidate(position, text, prediction)
        if len(pool) == 2 * _POOL_ROWS:
            too_high = sorted(pool)[_POOL_ROWS]
            pool = {key: candidate for key, candidate in pool.items() if key < too_high}
    return [pool[key] for key in sorted(pool)[:_POOL_ROWS]]


def _similarities(candidates: list[Candidate]) -> Array:
    """Return the squared cosines of the rows' likely labels and TF-IDF vectors, which count alike: [rows, rows]."""
    labels = DictVectorizer(dtype=np.float32).fit_transform([candidate.likely_labels for candidate in candidates])
    words = HashingVectorizer(n_features=_WORD_FEATURES, alternate_sign=False, norm=None, dtype=np.float32)
    counts = words.transform([candidate.text for candidate in candidates])
    features = normalize(sparse.hstack([normalize(labels), TfidfTransformer(sublinear_tf=True).fit_transform(counts)]))
    return np.square((features @ features.T).toarray())


def choose(pool: list[Candidate], size: int, seed: int) -> list[int]:
    """Choose rows one by one, each as the one that best stands for the uncertain rows that no earlier one stands for.

    That is the greedy solution of facility location, with rows weighted by their uncertainty.

    Args:
        pool: What `draw_pool` gave. It must not be empty.
        size: How many rows to choose, if there are so many.
        seed: Varies the rows' weights a little, so that another seed chooses other rows.

    Returns:
        The rows' positions, the most useful first.
    """
    count = int(np.clip(_CANDIDATES_PER_ROW * size, *_CANDIDATES))
    candidates = heapq.nlargest(count, pool, key=lambda candidate: candidate.uncertainty)
    similarities = _similarities(candidates)
    jitter = np.random.default_rng(seed).uniform(0.8, 1.2, len(candidates))
    weights = jitter * [candidate.uncertainty + 1e-6 for candidate in candidates]
    covered = np.zeros(len(candidates))  # each row's similarity with the nearest chosen one
    gains = weights @ similarities
    chosen = []
    for _ in range(min(size, len(candidates))):
        best = int(gains.argmax())
        chosen.append(candidates[best].position)
        nearer = np.flatnonzero(similarities[best] > covered)
        before, after = covered[nearer, None], similarities[best, nearer, None]
        gains -= weights[nearer] @ (similarities[nearer].clip(before, after) - before)
        gains[best] = -np.inf
        covered[nearer] = similarities[best, nearer]
    return chosen
