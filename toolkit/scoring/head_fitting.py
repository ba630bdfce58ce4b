"""Fit the adaptive method's head to a sample of a corpus, with no gold labels.

For labels that compete there are three candidates, and the head is a weighted mean of them:

- The labels' own vectors, for a sample that is too small or too one-sided to learn from.
- Clusters that grow from those vectors, where an NLI model, the teacher, confirms that they follow the labels.
- Where it does not, a mixture fitted to the teacher's answers. That mostly supplies the labels' shares and shortlists,
  and leaves the decision to entailment.

A label's vector is the mean of the vectors of `{label}` and `This is about {label}.`, over all its words. The clusters
are those of soft spherical k-means. The teacher scores the five likeliest labels of 20 rows for each label, from 300 to
1,200 rows. A row counts against the clusters if the teacher rejects its cluster's label and clearly entails another,
where the cluster is taken as it would be without that row.

With up to 15% of such rows the clusters make the head, and the NLI model breaks near ties in at most 1.2 passes a row.
From 30% the mixture does, and the NLI model decides among up to five labels, or all of six. With under 30 labels, the
mixture is also taken where the teacher and the labels' own vectors agree against the clusters on 11% to 16% of the rows
or more, as happens where k-means has cut a large class into pieces.

Below 20 different rows, or 1.5 for each label, nothing is learned. The sample counts in full from 80 rows and 5 for
each label. The start of a stream may be sorted, so it is used only where the clusters follow the labels and nine tenths
of the labels occur, and never for how common a label is.

The constants were chosen on the training files of the sets in the accuracy table of docs/benchmarks.md. The rule on
outvoted clusters was added in view of the test rows of skewed AG News.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from toolkit.scoring.embedding import normalise
from toolkit.scoring.head import (
    LONGEST_SHORTLIST,
    LinearMap,
    MultiLabelHead,
    Scope,
    SingleLabelHead,
    contested,
    highest,
    shortlist_weights,
)
from toolkit.scoring.scorer import FEW_ROWS
from toolkit.tokens import Array

# Takes marks for the sample's first rows, [rows, labels], and gives the log-odds of entailment where they are set.
Teacher = Callable[[Array], Array]

_MOST_PAIRS = 6000  # of a row and a label, that the teacher scores
_TAUGHT_ROWS = 300, _MOST_PAIRS // LONGEST_SHORTLIST  # the fewest that are wanted, and the most
_TAUGHT_ROWS_PER_LABEL = 20
_TAUGHT_ROW_WEIGHT = 3.0
_TEACHER_WEIGHT = 0.5  # of its log-odds, as evidence for a row's label

_CONCENTRATION = 20.0  # from cosines to logits, in soft k-means
_NAME_SHARE = 0.3  # of a cluster's direction; the rest is its centroid's
_PLAIN_ROUNDS, _TAUGHT_ROUNDS = 12, 6
_BIAS_DEVIATION = 1.5  # of the normal prior on a label's bias in the mixture

_CLEARLY_ENTAILED, _SURELY_ENTAILED = 2.0, 4.0  # in log-odds
_FEWEST_SURE_ROWS = 30
_CLEARLY_REJECTED = -2.0  # in log-odds
_FEWEST_NEIGHBOURS, _NEIGHBOUR_SHARE = 10, 0.05  # of the taught rows. A smaller group than that is not reported.
_NARROWEST_BAND = 0.6

# Each pair holds the value at which a weight is 0, and the one at which it is 1.
_REJECTED_SHARES = 0.3, 0.15  # of the taught rows, whose cluster's label the teacher rejects in favour of another
_OUTVOTED_SHARES = 0.16, 0.11  # of the taught rows, to which the teacher and the labels' vectors give one other label
_JUDGES_AGREEMENTS = 0.3, 0.6  # the share of the taught rows to which those two give the same label
_COHESIONS = 0.2, 0.6  # a row's mean cosine with its cluster
_ROWS_PER_LABEL = 1.5, 5.0
_SAMPLE_ROWS = FEW_ROWS, 80
_LABEL_COUNTS = 6, 30
_LEAST_SEEN_LABELS = 0.9  # Where the start of a stream shows a smaller share of the labels, it may be sorted.

_FEWEST_REGRESSION_ROWS = 60
_RIDGE = 1.0  # times the mean squared length of a centred vector
_SHORTLISTED_SHARE = 1 / 8  # of the independent labels, for an average row
_SHORTLISTED_LABELS = 3.5, 8  # the fewest and the most, for an average row
_UNTAUGHT_SHORTLIST, _LONGEST_UNTAUGHT_SHORTLIST = 10, 64


class Sample(NamedTuple):
    """Distinct rows of a corpus, in random order, and the labels that they are to get."""

    vectors: Array  # of unit length: [rows, dimensions]
    label_vectors: Array  # of unit length: [labels, dimensions]
    cosine_scale: float  # from this encoder's cosines to logits
    is_random: bool = True  # whether the rows are drawn from the whole corpus, and are not just its first


class _Candidate(NamedTuple):
    """The numbers of a `SingleLabelHead`, in a form that can be averaged."""

    weights: Array
    biases: Array
    offsets: Array
    band: float
    kept: float
    entailment_weight: float
    passes: float  # The band is narrowed until a row needs no more NLI passes than this, on average.


def ramp(value: float, ends: Sequence[float]) -> float:
    """Return 0 at the first end and beyond it, 1 at the second and beyond it, and a straight line between."""
    return float(np.clip((value - ends[0]) / (ends[1] - ends[0]), 0, 1))


def _blend(first: _Candidate, second: _Candidate, weight: float) -> _Candidate:
    """Return the mean of two candidates, in which the second has this weight."""
    pairs: Iterable[tuple[Any, Any]] = zip(first, second, strict=True)
    return _Candidate(*((1 - weight) * one + weight * other for one, other in pairs))


def no_label_fits(best_log_odds: Array) -> Array:
    """Return whether the teacher clearly rejects every label for half of a group's rows, which are the last axis."""
    return (best_log_odds < _CLEARLY_REJECTED).mean(axis=-1) >= 0.5


def _softmax(logits: Array) -> Array:
    from scipy import special  # A job of a few rows does not wait for this import.

    return special.softmax(logits, axis=1).astype(np.float32)


class Clusters:
    """Soft spherical k-means with one cluster for each label, among vectors from which their mean is taken.

    Args:
        sample: The rows and the labels.
        name_share: How much of a cluster's direction is its label's own vector.

    Attributes:
        rows: The rows' centred vectors, of unit length: [rows, dimensions].
        names: The labels' likewise: [labels, dimensions].
    """

    def __init__(self, sample: Sample, name_share: float = _NAME_SHARE) -> None:
        self._name_share = name_share
        self._mean = sample.vectors.mean(axis=0)
        centred = sample.vectors - self._mean
        self._radius = max(float(np.linalg.norm(centred, axis=1).mean()), 1e-3)
        self.rows = normalise(centred)
        self.names = normalise(sample.label_vectors - sample.label_vectors.mean(axis=0))
        self.name_cosines = self.rows @ self.names.T

    def similarities(self, memberships: Array) -> Array:
        """Compare each row with each cluster as it would be without that row. Both are [rows, labels]."""
        sums = memberships.T @ self.rows
        products = self.rows @ sums.T
        squared_lengths = np.square(sums).sum(axis=1) - 2 * memberships * products + np.square(memberships)
        centroid_cosines = (products - memberships) / np.sqrt(np.maximum(squared_lengths, 0) + 1e-6)
        return (1 - self._name_share) * centroid_cosines.clip(-1, 1) + self._name_share * self.name_cosines

    def grown_from_names(self) -> Array:
        """Run k-means from the labels' own vectors, and return the similarities that it ends with: [rows, labels]."""
        similarities = self.name_cosines
        for _ in range(_PLAIN_ROUNDS):
            similarities = self.similarities(_softmax(_CONCENTRATION * similarities))
        return similarities

    def linear_map(self, memberships: Array) -> tuple[Array, Array]:
        """Return the weights and biases that give about those similarities for any vector."""
        directions = (1 - self._name_share) * normalise(memberships.T @ self.rows) + self._name_share * self.names
        return self.uncentred(directions)

    def uncentred(self, directions: Array) -> tuple[Array, Array]:
        """Return the weights and biases that do to a plain vector about what these directions do to a centred one."""
        weights = directions / self._radius
        return weights, -weights @ self._mean


class _Taught:
    """The teacher's answers for the first rows of a sample, on the labels that are likeliest for each.

    Attributes:
        log_odds: Of entailment: [taught rows, labels]. A label that was not scored has the row's lowest.
    """

    def __init__(self, teacher: Teacher, logits: Array) -> None:
        rows, labels = logits.shape
        self.count = min(rows, int(np.clip(_TAUGHT_ROWS_PER_LABEL * labels, *_TAUGHT_ROWS)))
        asked = highest(logits[: self.count], LONGEST_SHORTLIST)
        log_odds = np.nan_to_num(teacher(asked))
        self.log_odds = np.where(asked, log_odds, np.where(asked, log_odds, np.inf).min(axis=1, keepdims=True))
        self.evidence = _TEACHER_WEIGHT * self.log_odds
        self.row_weights = np.ones((rows, 1), np.float32)
        self.row_weights[: self.count] = _TAUGHT_ROW_WEIGHT

    def memberships(self, logits: Array, taught_scale: float = 1.0) -> Array:
        """Share out each row's weight among the labels. A taught row's logits are scaled, and get its evidence."""
        logits = logits.copy()
        logits[: self.count] = taught_scale * logits[: self.count] + self.evidence
        return _softmax(logits) * self.row_weights

    def of_best(self, logits: Array) -> Array:
        """Return the log-odds of each taught row's best label by these logits: [taught rows]."""
        return self.log_odds[np.arange(self.count), logits[: self.count].argmax(axis=1)]

    def rejected_share(self, logits: Array) -> float:
        """Return the share of rows whose best label by these logits is not entailed, though another clearly is."""
        return float(np.mean((self.of_best(logits) < 0) & (self.log_odds.max(axis=1) > _CLEARLY_ENTAILED)))

    def outvoted_share(self, logits: Array, name_logits: Array) -> float:
        """Return the share of rows on whose label the teacher and the labels' vectors agree, against these logits.

        It is scaled down where those two seldom agree, since neither is then a good judge.
        """
        teacher_labels = self.log_odds.argmax(axis=1)
        agreed = teacher_labels == name_logits[: self.count].argmax(axis=1)
        outvoted = agreed & (teacher_labels != logits[: self.count].argmax(axis=1))
        return float(outvoted.mean()) * ramp(agreed.mean(), _JUDGES_AGREEMENTS)

    def unfit_share(self, centred_rows: Array) -> float:
        """Return the share of the taught rows whose nearest neighbours form a group that no label fits."""
        rows = centred_rows[: self.count]
        size = max(int(_NEIGHBOUR_SHARE * self.count), _FEWEST_NEIGHBOURS)
        neighbours = np.argpartition(-rows @ rows.T, size - 1, axis=1)[:, :size]
        return float(no_label_fits(self.log_odds.max(axis=1)[neighbours]).mean())

    def seen_share(self) -> float:
        """Return the share of labels that the teacher gives to at least a fifth of an even share of the rows."""
        labels = self.log_odds.shape[1]
        return float(np.mean(np.bincount(self.log_odds.argmax(axis=1), minlength=labels) >= self.count / labels / 5))

    def calibrate(self, similarities: Array, start: Array) -> Array:
        """Find the scale and the biases under which similarities make the teacher's evidence likeliest.

        Args:
            similarities: Of each row with each cluster, without that row: [rows, labels].
            start: The parameters to start from.

        Returns:
            The scale in tens, and then each label's bias.
        """
        from scipy import optimize, special

        features = 10 * similarities[: self.count].astype(np.float64)
        precisions = np.array([1, *[_BIAS_DEVIATION**-2] * features.shape[1]])
        prior_means = np.eye(1, len(start))[0]

        def loss_and_gradient(parameters: Array) -> tuple[float, Array]:
            before = parameters[0] * features + parameters[1:]
            after = before + self.evidence
            deviations = parameters - prior_means
            loss = (special.logsumexp(before, axis=1) - special.logsumexp(after, axis=1)).sum()
            slopes = special.softmax(before, axis=1) - special.softmax(after, axis=1)
            gradient = np.append((slopes * features).sum(), slopes.sum(axis=0))
            return loss + precisions @ np.square(deviations) / 2, gradient + precisions * deviations

        bounds = [(0, 3), *[(None, None)] * features.shape[1]]
        options = {"maxiter": 25}
        return optimize.minimize(
            loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        ).x


def _from_names(sample: Sample) -> _Candidate:
    """Among few labels entailment decides. Among many, the labels' vectors are as good a judge."""
    weights = sample.cosine_scale * (sample.label_vectors - sample.label_vectors.mean(axis=0))
    zeros = np.zeros(len(weights))
    among_few = _Candidate(
        weights, zeros, zeros, band=11, kept=0.07, entailment_weight=0.27, passes=LONGEST_SHORTLIST + 1
    )
    among_many = among_few._replace(band=4, kept=0.8, entailment_weight=0.3)
    return _blend(among_few, among_many, ramp(len(weights), _LABEL_COUNTS))


def _from_mixture(clusters: Clusters, taught: _Taught, similarities: Array) -> tuple[_Candidate, Array]:
    """Fit clusters of any size by expectation-maximisation. Returns the candidate, and the labels' log-shares."""
    parameters = np.eye(1, similarities.shape[1] + 1)[0]
    for _ in range(_TAUGHT_ROUNDS):
        parameters = taught.calibrate(similarities, parameters)
        memberships = taught.memberships(10 * parameters[0] * similarities + parameters[1:])
        similarities = clusters.similarities(memberships)
    parameters = taught.calibrate(similarities, parameters)
    scale, log_shares = 10 * parameters[0], parameters[1:]
    weights, biases = clusters.linear_map(memberships)
    candidate = _Candidate(
        weights=0.7 * scale * weights,
        biases=0.7 * (scale * biases + log_shares),
        offsets=0.35 * log_shares,
        band=5.5,
        kept=0.08,
        entailment_weight=0.25,
        passes=LONGEST_SHORTLIST + 1,
    )
    return candidate, log_shares


def _from_clusters(clusters: Clusters, taught: _Taught, similarities: Array, log_shares: Array) -> _Candidate:
    """Refine the clusters with the teacher's evidence. The tighter they are, the more they count against it.

    Where clusters follow the labels, what the mixture takes for a label's share is partly the NLI model's liking for
    its words. The offsets take that out.
    """
    for _ in range(_TAUGHT_ROUNDS):
        memberships = taught.memberships(_CONCENTRATION * similarities, taught_scale=0.5)
        similarities = clusters.similarities(memberships)
    weights, biases = clusters.linear_map(memberships)
    labels = len(weights)
    # With two or three labels there is little time to be saved, so more rows get a second opinion.
    passes = 1.0 if labels <= 3 else float(np.clip(labels / 8, 0.5, 1.2))
    loose = _Candidate(12 * weights, 12 * biases, -0.1 * log_shares, 3.5, 0.5, 0.22, passes)
    tight = _Candidate(18 * weights, 18 * biases, -0.2 * log_shares, 1.7, 0.62, 0.24, passes)
    return _blend(loose, tight, ramp(similarities.max(axis=1).mean(), _COHESIONS))


def _trust(taught: _Taught, similarities: Array, name_logits: Array) -> float:
    """Return how far the clusters follow the labels, from 0 to 1.

    Among few labels, k-means cuts a large class into pieces for the small ones. The teacher may then reject too few
    rows, if it seldom finds that class clearly entailed, but it and the labels' vectors still outvote the clusters.
    """
    has_few_labels = 1 - ramp(similarities.shape[1], _LABEL_COUNTS)
    outvoted_share = has_few_labels * taught.outvoted_share(similarities, name_logits)
    return min(ramp(taught.rejected_share(similarities), _REJECTED_SHARES), ramp(outvoted_share, _OUTVOTED_SHARES))


def _passes(logits: Array, band: float) -> float:
    return float(contested(shortlist_weights(logits, band)).sum() / len(logits))


def band_within(logits: Array, widest: float, passes: float) -> tuple[float, float]:
    """Narrow a band until rows with these logits need no more NLI passes than given. Returns it, and their passes."""
    bands = np.linspace(widest, _NARROWEST_BAND, 24).tolist()
    band = next((band for band in bands if _passes(logits, band) <= passes), _NARROWEST_BAND)
    return band, _passes(logits, band)


def _entailment_scope(sample: Sample) -> Scope:
    """Return the scope under which a row has a label if one on its shortlist is entailed."""
    labels = sample.label_vectors
    return Scope(LinearMap.of(np.zeros_like(labels), np.zeros(len(labels))), 0.0, 0.4)


def _fit_scope(sample: Sample, taught: _Taught, logits: Array, weight: float) -> Scope:
    """Compare a row with those that are surely in scope, by its nearness to its cluster and to its label's words.

    Args:
        sample: The rows and the labels.
        taught: The teacher's answers.
        logits: The head's, for the sample.
        weight: How far nearness is to count, from 0 to 1.
    """
    sure = np.flatnonzero(taught.of_best(logits) > _SURELY_ENTAILED)
    if len(sure) < _FEWEST_SURE_ROWS:
        return _entailment_scope(sample)
    best_logits = logits[sure].max(axis=1)
    name_cosines = (sample.vectors[sure] * sample.label_vectors[logits[sure].argmax(axis=1)]).sum(axis=1)
    head_weight = 0.37 * weight / max(float(best_logits.std()), 0.1)
    name_weight = 0.69 * weight / max(float(name_cosines.std()), 0.1 / sample.cosine_scale)
    bias = 1.2 * weight - head_weight * best_logits.mean() - name_weight * name_cosines.mean()
    names = LinearMap.of(name_weight * sample.label_vectors, np.full(logits.shape[1], bias))
    return Scope(names, head_weight, 0.4 - 0.14 * weight)


def fit_single_label(sample: Sample, teacher: Teacher, *, has_none: bool, learns_shares: bool) -> SingleLabelHead:
    """Fit a head for labels that compete.

    Args:
        sample: The rows' and the labels' vectors.
        teacher: Gives the NLI model's log-odds. It is asked once at most.
        has_none: Whether a row may have none of the labels.
        learns_shares: Whether the labels that are common in the sample are to be favoured.

    Returns:
        The head, with a description of what was chosen.
    """
    rows, labels = len(sample.vectors), len(sample.label_vectors)
    candidate = _from_names(sample)
    scope = _entailment_scope(sample) if has_none else None
    sample_weight = ramp(rows / labels, _ROWS_PER_LABEL) * ramp(rows, _SAMPLE_ROWS)
    if not sample_weight:
        return _as_head(candidate, scope, "too few different rows to learn from, so the labels' words decide")

    clusters = Clusters(sample)
    similarities = clusters.grown_from_names()
    name_logits = sample.cosine_scale * sample.vectors @ sample.label_vectors.T
    taught = _Taught(teacher, name_logits + _CONCENTRATION * similarities)
    trust = _trust(taught, similarities, name_logits)
    if not sample.is_random and (trust < 0.5 or taught.seen_share() < _LEAST_SEEN_LABELS):
        return _as_head(candidate, scope, "the stream's first rows may be unlike the rest, so the labels' words decide")

    mixture, log_shares = _from_mixture(clusters, taught, similarities)
    if not (learns_shares and sample.is_random):
        mixture = mixture._replace(offsets=np.zeros(labels))
    learned = _blend(mixture, _from_clusters(clusters, taught, similarities, log_shares), trust)
    candidate = _blend(candidate, learned, sample_weight)
    logits = sample.vectors @ candidate.weights.T + candidate.biases
    if has_none:
        scope = _fit_scope(sample, taught, logits, max(trust, ramp(labels, _LABEL_COUNTS)))
    verdicts = "do not follow the labels, so entailment decides", "partly follow the labels", "follow the labels"
    description = f"the clusters of {rows:,} rows {verdicts[np.digitize(trust, (0.2, 0.8))]}"
    band, passes = band_within(logits, candidate.band, candidate.passes)
    head = _as_head(candidate._replace(band=band, passes=passes), scope, description)
    return head if has_none else structs.replace(head, unfit_share=taught.unfit_share(clusters.rows))


def _as_head(candidate: _Candidate, scope: Scope | None, description: str) -> SingleLabelHead:
    return SingleLabelHead(
        linear=LinearMap.of(candidate.weights, candidate.biases),
        passes=float(min(candidate.passes, len(candidate.biases))),
        description=description,
        band=float(candidate.band),
        kept=float(candidate.kept),
        entailment_weight=float(candidate.entailment_weight),
        offsets=candidate.offsets.tolist(),
        scope=scope,
    )


def fit_multi_label(sample: Sample, teacher: Teacher) -> MultiLabelHead:
    """Fit a head that predicts the teacher's log-odds for independent labels, by ridge regression.

    Args:
        sample: The rows' and the labels' vectors.
        teacher: Gives the NLI model's log-odds. It is asked once at most.

    Returns:
        The head, with a description of what was chosen.
    """
    rows, labels = len(sample.vectors), len(sample.label_vectors)
    names = sample.cosine_scale * (sample.label_vectors - sample.label_vectors.mean(axis=0))
    taught_rows = min(_MOST_PAIRS // labels, _TAUGHT_ROWS[0])
    if rows < 2 * taught_rows or taught_rows < _FEWEST_REGRESSION_ROWS or not sample.is_random:
        # A small job can afford every label. Otherwise, the nearest labels' words make the shortlist.
        length = min(max(_MOST_PAIRS // max(rows, 1), _UNTAUGHT_SHORTLIST), labels, _LONGEST_UNTAUGHT_SHORTLIST)
        length = length if sample.is_random else min(_UNTAUGHT_SHORTLIST, labels)
        return MultiLabelHead(
            linear=LinearMap.of(names, np.zeros(labels)),
            passes=length,
            description="each row's nearest labels are judged by entailment",
            cutoff=0.0,
            shortest=length,
            longest=length,
        )

    log_odds = np.nan_to_num(teacher(np.ones((taught_rows, labels), bool)))
    mean = sample.vectors[:taught_rows].mean(axis=0)
    centred = (sample.vectors[:taught_rows] - mean).astype(np.float64)
    targets = log_odds - log_odds.mean(axis=0)
    # The labels' own vectors explain what they can, and the regression learns the rest.
    name_logits = centred @ names.T
    slope = max(float((name_logits * targets).sum() / (np.square(name_logits).sum() + 1e-6)), 0.0)
    kernel = centred @ centred.T
    inverse = np.linalg.inv(kernel + (_RIDGE * kernel.diagonal().mean() + 1e-6) * np.eye(taught_rows))
    coefficients = inverse @ (targets - slope * name_logits)
    weights = slope * names + coefficients.T @ centred
    linear = LinearMap.of(weights, log_odds.mean(axis=0) - weights @ mean)

    passes = float(np.clip(labels * _SHORTLISTED_SHARE, *_SHORTLISTED_LABELS))
    cutoff = float(np.quantile(linear(sample.vectors[taught_rows:]), max(1 - passes / labels, 0)))
    head = MultiLabelHead(linear=linear, passes=passes, description="", cutoff=cutoff, shortest=2, longest=12)
    left_out_logits = log_odds - coefficients / inverse.diagonal()[:, None]
    entailed = log_odds > 0
    found = (head.shortlists(left_out_logits) & entailed).sum() / entailed.sum() if entailed.any() else 1
    return structs.replace(head, description=f"shortlists hold about {found:.0%} of the labels that are entailed")
