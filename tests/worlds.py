"""Made-up vectors with a made-up teacher, for tests of how a head is fitted."""

import numpy as np

from toolkit.scoring.embedding import normalise
from toolkit.scoring.head import shortlist_weights
from toolkit.scoring.head_fitting import Sample, fit_single_label

DIMENSIONS = 48


class World:
    """Rows around a centre for each class. A label's vector points only roughly at its centre.

    The teacher knows each row's class, with noise. A class from `labels` on has no label.
    """

    def __init__(self, sizes, labels=None, follows_labels=True, teacher_noise=3.0, seed=0):
        chance = np.random.default_rng(seed)
        self.labels = labels or len(sizes)
        self.classes = chance.permutation(np.repeat(np.arange(len(sizes)), sizes))
        centres = chance.normal(size=(len(sizes), DIMENSIONS))
        places = self.classes if follows_labels else chance.permutation(self.classes)
        self.vectors = normalise(1 + centres[places] + chance.normal(size=(len(places), DIMENSIONS)))
        self.names = normalise(1 + 0.5 * centres + chance.normal(size=centres.shape))[: self.labels]
        is_right = self.classes[:, None] == np.arange(self.labels)
        self.log_odds = np.where(is_right, 5, -5) + teacher_noise * chance.normal(size=is_right.shape)
        self.asked = 0

    def teacher(self, wanted):
        self.asked += wanted.sum()
        return np.where(wanted, self.log_odds[: len(wanted)], 0)

    def sample(self, rows=None, is_random=True):
        return Sample(self.vectors[:rows], self.names, 20.0, is_random)

    def fit(self, rows=None, is_random=True, has_none=False, learns_shares=True):
        sample = self.sample(rows, is_random)
        return fit_single_label(sample, self.teacher, has_none=has_none, learns_shares=learns_shares)

    def logits(self, head, vectors=None):
        vectors = self.vectors if vectors is None else vectors
        logits = head.linear(vectors)
        weights = shortlist_weights(logits, head.band)
        return head.combine(vectors, logits, weights, np.where(head.needs_entailment(weights), self.log_odds, 0))

    def accuracy(self, logits):
        return (logits.argmax(axis=1) == self.classes).mean()
