"""Judge how well labels fit each group, and find the labels that are confused with each other.

No label fits a group if the NLI model clearly rejects every label for half of its rows. Where nearly every group has a
label of its own, labels are also matched with groups, and a large, tight group that is left over fits none. Two labels
are confused if they are close calls for a tenth of their rows.

The constants were chosen on the training files of public sets, among them clinc150.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from toolkit.discovery.results import EXAMPLES, Confusion
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.embedding import normalise
from toolkit.scoring.head import highest
from toolkit.scoring.head_fitting import Sample, Teacher, no_label_fits, ramp
from toolkit.tokens import Array

_JUDGED_ROWS = 1200  # over all groups. As many were taught when the head was fitted, so most answers are known.
_JUDGED_ROWS_PER_GROUP = 4, 24
_JUDGED_LABELS = 3
_FEWEST_REJECTED_ROWS = 4  # A smaller group among larger ones is a few stray rows.
_LOG_ODDS_RANGE = -6.0, 8.0
_PRIOR_LOG_ODDS = 2.0  # of one imagined row in each group

_AFFINITY_WEIGHTS = 1.0, 0.03, 0.5  # of a label's cosine with a group, its mean log-odds there, and its spelling
_MATCHING_TEMPERATURE = 0.03
_SINKHORN_ROUNDS = 100
_LABELS_PER_GROUP = 0.6, 0.78  # With fewer, a label has several groups, and one without a label of its own is usual.

# A logistic model of whether a group's label is missing.
_LOG_ODDS_WEIGHT, _UNMATCHED_WEIGHT, _SIZE_WEIGHT, _LOOSENESS_WEIGHT = 0.38, 4.4, 2.3, 18.0
_LARGEST_SIZE = 1.5  # times the median group's
_LOOSE_COHESION = 0.75  # times the median group's
_MISSING_FROM = 3.2

_CLOSE_RATIO = 1 / 3  # of a row's second score to its best
_FEWEST_CLOSE_CALLS = 4
_LEAST_CLOSE_SHARE = 0.1


class LabelFit(NamedTuple):
    """How the labels fit each group. Each array is [groups]."""

    nearest: Array  # the number of the label that most of its rows are nearest to
    fits: Array  # whether a label fits
    misfit: Array  # The higher it is, the likelier that the group is a subject whose label is missing.


def judge_groups(groups: Sequence[Array], sample: Sample, logits: Array, teacher: Teacher, spelling: Array) -> LabelFit:
    """Ask the NLI model about each group's first rows, and match the labels with the groups.

    Args:
        groups: The indices of each group's rows, in ascending order.
        sample: The rows' and the labels' vectors.
        logits: The head's: [rows, labels].
        teacher: Gives the NLI model's log-odds.
        spelling: What `spelling_cosines` gave.
    """
    judged = [members[: np.clip(_JUDGED_ROWS // len(groups), *_JUDGED_ROWS_PER_GROUP)] for members in groups]
    rows = np.concatenate(judged)
    asked = np.zeros(logits.shape, bool)
    name_logits = sample.cosine_scale * sample.vectors[rows] @ sample.label_vectors.T
    asked[rows] = highest(logits[rows] + name_logits, _JUDGED_LABELS)
    log_odds = np.where(asked, np.nan_to_num(teacher(asked)), -np.inf).clip(*_LOG_ODDS_RANGE)
    best = log_odds.max(axis=1)
    sizes = np.array(list(map(len, groups)))
    is_large_enough = sizes >= min(_FEWEST_REJECTED_ROWS, int(sizes.max()))
    rejected = is_large_enough & [no_label_fits(best[members]) for members in judged]
    misfit = -_LOG_ODDS_WEIGHT * np.array([np.mean([*best[members], _PRIOR_LOG_ODDS]) for members in judged])
    is_missing = np.zeros(len(groups), bool)

    labels = logits.shape[1]
    if labels < len(groups) and (weight := ramp(labels / len(groups), _LABELS_PER_GROUP)):
        centred = normalise(sample.vectors - sample.vectors.mean(axis=0))
        centroids = np.array([centred[members].mean(axis=0) for members in groups])
        cosines = normalise(centroids) @ normalise(sample.label_vectors - sample.label_vectors.mean(axis=0)).T
        mean_log_odds = np.array([log_odds[members].mean(axis=0) for members in judged])
        affinities = np.tensordot(_AFFINITY_WEIGHTS, [cosines, mean_log_odds, spelling], 1)
        misfit += weight * (_UNMATCHED_WEIGHT * unmatched_shares(affinities) + _prominence(centroids, sizes))
        is_missing = misfit > _MISSING_FROM

    nearest = np.array([np.bincount(logits[members].argmax(axis=1)).argmax() for members in groups])
    return LabelFit(nearest, ~(rejected | is_missing), misfit)


def spelling_cosines(group_texts: Sequence[str], label_texts: Sequence[str]) -> Array:
    """Return the cosines of TF-IDF vectors of character 4-grams: [groups, labels]."""
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(4, 4), sublinear_tf=True)
    return (vectorizer.fit_transform(group_texts) @ vectorizer.transform(label_texts).T).toarray()


def unmatched_shares(affinities: Array) -> Array:
    """Give each label one group, as a soft assignment by Sinkhorn's algorithm.

    Args:
        affinities: [groups, labels], with more groups than labels.

    Returns:
        How much of each group is left without a label, from 0 to 1.
    """
    groups, labels = affinities.shape
    kernel = np.exp((affinities - affinities.max(axis=0)) / _MATCHING_TEMPERATURE)
    kernel = np.column_stack([kernel, np.ones(groups)])
    totals = np.append(np.ones(labels), groups - labels)
    group_scales = np.ones(groups)
    for _ in range(_SINKHORN_ROUNDS):
        label_scales = totals / (group_scales @ kernel)
        group_scales = 1 / (kernel @ label_scales)
    return group_scales * label_scales[-1]


def _prominence(centroids: Array, sizes: Array) -> Array:
    """A small group is often a splinter of a labelled one, and a loose one holds stray rows of many subjects."""
    pair_cosines = (sizes * np.square(centroids).sum(axis=1) - 1) / np.maximum(sizes - 1, 1)
    cohesions = pair_cosines.clip(0.01)
    looseness = np.log(_LOOSE_COHESION * np.median(cohesions) / cohesions).clip(0)
    return _SIZE_WEIGHT * np.log(np.minimum(sizes / np.median(sizes), _LARGEST_SIZE)) - _LOOSENESS_WEIGHT * looseness


def find_confusions(texts: Sequence[str], predictions: Sequence[Prediction], names: Sequence[str]) -> list[Confusion]:
    """Return the pairs of labels between which many of these rows are close calls, the worst first."""
    rows_of_label = Counter[str]()
    close_calls = defaultdict[tuple[str, str], list[tuple[float, str]]](list)
    for text, prediction in zip(texts, predictions, strict=True):
        if (scores := prediction.scores) and prediction.label in names:
            best, second = sorted(names, key=lambda name: -scores.get(name, 0))[:2]
            rows_of_label[best] += 1
            if (ratio := scores.get(second, 0) / scores[best]) >= _CLOSE_RATIO:
                close_calls[min(best, second), max(best, second)].append((-ratio, text))
    confusions = []
    for pair, calls in close_calls.items():
        share = len(calls) / sum(rows_of_label[name] for name in pair)
        if len(calls) >= _FEWEST_CLOSE_CALLS and share >= _LEAST_CLOSE_SHARE:
            confusions.append(Confusion(pair, share, [text for _, text in sorted(calls)[:EXAMPLES]]))
    return sorted(confusions, key=lambda confusion: -confusion.share)
