"""Improve a head that was fitted without gold labels, by examples.

Where labels compete, the new head is a weighted sum of linear classifiers: the earlier head, clusters that the examples
hold in place, ridge regression on the examples and the labels' words, and ridge regression on the examples alone. The
weights, and then the say of the NLI model, are fitted to held-out examples (stacking). With few examples they stay near
their priors, which favour the earlier head.

Independent labels, and whether any label applies, are corrected by logistic regression.

The vectors are first whitened by their spread within clusters, as in linear discriminant analysis. The earlier head is
fitted without the teacher where there are 30 labels or more, nine tenths of them have three examples, and the task has
neither `none_label` nor `multi_label`.

The constants were chosen on the training files of hwu64, banking77, clinc150, agnews, trec, atis and sst2.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec import structs
from scipy import linalg, optimize, special

from toolkit.scoring.embedding import normalise
from toolkit.scoring.head import (
    LONGEST_SHORTLIST,
    LinearMap,
    MultiLabelHead,
    Scope,
    SingleLabelHead,
    Validation,
    among_listed,
    highest,
    shortlist_weights,
)
from toolkit.scoring.head_fitting import Clusters, Sample, Teacher, band_within, ramp
from toolkit.tokens import Array

# Takes marks for the examples to learn from and for those to answer, and marks the labels that it gives to the latter.
Answerer = Callable[[Array, Array], Array]

_FOLDS = 5
_FEWEST_VALIDATED = 10
_MOST_VALIDATED = 1000  # The NLI model scores the shortlists of no more examples.

_ROUNDS = 3
_CONCENTRATION = 30.0  # from cosines to logits, in soft k-means
_NAME_SHARE = 0.15
_EXAMPLE_WEIGHT = 3.0  # against a row of the sample, in a cluster's centroid
_RIDGE = 0.5
_RIDGE_SHARE = 0.3  # of the regression's scores, beside the cosines with the clusters
_SHRINKAGE = 3.0  # of the covariance within clusters, in mean variances
_FEWEST_WHITENED_ROWS = 200

# The priors of the weights of the earlier head, the clusters, and the two regressions.
_LEARNED_WEIGHTS = np.array([0, 16, 4.5, 0.5])
_WEIGHT_DEVIATIONS = np.array([0.3, 6, 3, 3])

# Each pair holds a value for clusters that do not follow the labels, and one for clusters that do.
_EARLIER_KEPT = 0.1, 0.5  # This tells the two cases apart.
_HALFWAY_EXAMPLES = 100, 30  # With so many, and one for each label, the priors are halfway to the values below.
_ONE_SIDED_EXAMPLES = 5  # Examples that all have the same label count as no more than this.
_BANDS = 3.5, 2.0
_PASSES = LONGEST_SHORTLIST + 1, 0.6
_ENTAILMENT_WEIGHTS = 0.25, 0.12
_KEPT = 0.9

_KEPT_DEVIATION, _ENTAILMENT_DEVIATION, _OFFSET_DEVIATION = 0.2, 0.08, 0.4

_SLOPE_DEVIATION, _BIAS_DEVIATION, _VECTOR_DEVIATION = 0.3, 2.0, 4.0  # in the correction of independent log-odds
_MOST_REJECTED = 0.1  # of the examples that have a label, where no example says that none applies

# Among so many labels, of which this share have so many examples each, a sample needs no teacher.
_MANY_LABELS, _PLENTY_SHARE, _PLENTY_PER_LABEL = 30, 0.9, 3


class ExampleVectors(NamedTuple):
    """Distinct examples, in random order."""

    vectors: Array  # of unit length: [examples, dimensions]
    targets: Array  # marks each example's labels, of which it may have none: [examples, labels]


class _Linear(NamedTuple):
    """Linear classifiers for the same labels."""

    weights: Array  # [classifiers, labels, dimensions]
    biases: Array  # [classifiers, labels]

    def __call__(self, vectors: Array) -> Array:
        """Return the logits: [classifiers, rows, labels]."""
        return vectors @ self.weights.transpose(0, 2, 1) + self.biases[:, None]

    def mixed(self, mixture: Array) -> LinearMap:
        """Return their sum under these weights."""
        return LinearMap.of(np.tensordot(mixture, self.weights, 1), mixture @ self.biases)


def are_plentiful(targets: Array) -> bool:
    """Return whether examples with these targets can do without the teacher's answers for a sample."""
    counts = targets.sum(axis=0)
    return bool(len(counts) >= _MANY_LABELS and np.mean(counts >= _PLENTY_PER_LABEL) >= _PLENTY_SHARE)


def _folds(targets: Array, count: int) -> Iterator[Array]:
    """Mark the held-out examples of each fold. A label's examples are spread evenly over the folds."""
    order = np.argsort(np.where(targets.any(axis=1), targets.argmax(axis=1), -1), kind="stable")
    numbers = np.argsort(order) % count
    return (numbers == fold for fold in range(min(count, len(targets))))


def _held_out_accuracy(answer: Answerer, targets: Array, allowed: Array) -> float:
    """Cross-validate on all examples, and learn only from those that are marked as allowed."""
    right = [(answer(allowed & ~fold, fold) == targets[fold]).all(axis=1) for fold in _folds(targets, _FOLDS)]
    return float(np.concatenate(right).mean())


def _accuracy_with_half(answer: Answerer, targets: Array) -> float:
    return float(np.mean([_held_out_accuracy(answer, targets, half) for half in _folds(targets, 2)]))


def _most_probable(
    loss_and_gradient: Callable[[Array], tuple[float, Array]], means: Array, deviations: Array, nonnegative: int
) -> Array:
    """Minimise a loss under independent normal priors. So many of the first parameters stay at 0 or above."""

    def objective(standardised: Array) -> tuple[float, Array]:
        loss, gradient = loss_and_gradient(means + deviations * standardised)
        return loss + standardised @ standardised / 2, deviations * gradient + standardised

    lowest = np.where(np.arange(len(means)) < nonnegative, -means / deviations, -np.inf)
    bounds = optimize.Bounds(lowest, np.inf)
    options = {"maxiter": 60, "ftol": 1e-6}
    found = optimize.minimize(
        objective, np.zeros(len(means)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return means + deviations * found.x


def _passed_over(targets: Array) -> Array:
    """Mark the labels that the examples seem to pass over: [labels].

    Where the other labels have plenty of examples, a label's lack of any may be the checker's choice, and so does not
    show that it is rare in the corpus.
    """
    counts = targets.sum(axis=0)
    is_by_choice = counts.sum() >= _PLENTY_PER_LABEL * max(int(np.count_nonzero(counts)), 1)
    return is_by_choice & (counts == 0)


def _cross_entropy(logits: Array, targets: Array) -> tuple[float, Array]:
    """Return the summed loss, and its derivative by each logit. A row with no target counts for nothing."""
    log_probabilities = special.log_softmax(logits, axis=1)
    slopes = np.exp(log_probabilities) * targets.any(axis=1, keepdims=True) - targets
    return -float(log_probabilities[targets].sum()), slopes


def _ridge(rows: Array, targets: Array) -> Array:
    """Return the weights of ridge regression, [labels, dimensions], by the smaller of its two systems."""
    if len(rows) < rows.shape[1]:
        return np.linalg.solve(rows @ rows.T + _RIDGE * np.eye(len(rows), dtype=np.float32), targets).T @ rows
    return np.linalg.solve(rows.T @ rows + _RIDGE * np.eye(rows.shape[1], dtype=np.float32), rows.T @ targets).T


class _Classifiers:
    """Fits the linear classifiers to any part of the examples.

    They work on vectors that are whitened by the spread of the sample's rows within their clusters, as in linear
    discriminant analysis.
    """

    def __init__(self, sample: Sample, examples: ExampleVectors, earlier: SingleLabelHead) -> None:
        self._earlier = earlier.linear
        self._targets = examples.targets.astype(np.float32)
        self._has_label = examples.targets.any(axis=1)
        self._count = len(examples.vectors)
        self._whitening = np.eye(examples.vectors.shape[1], dtype=np.float32)
        vectors = np.concatenate([examples.vectors, sample.vectors])
        self._earlier_logits = vectors @ earlier.linear.matrix.T + np.float32(earlier.linear.biases)
        self._clusters = Clusters(sample._replace(vectors=vectors), _NAME_SHARE)
        if len(sample.vectors) >= _FEWEST_WHITENED_ROWS:
            self._whitening = self._fit_whitening()
            whitened = Sample(vectors @ self._whitening, sample.label_vectors @ self._whitening, sample.cosine_scale)
            self._clusters = Clusters(whitened, _NAME_SHARE)

    def _fit_whitening(self) -> Array:
        memberships = self._memberships(self._has_label, self._with_names(self._has_label))[self._count :]
        rows = self._clusters.rows[self._count :]
        centroids = memberships.T @ rows / (memberships.sum(axis=0)[:, None] + 1e-3)
        residuals = rows - memberships @ centroids
        covariance = residuals.T @ residuals
        identity = np.eye(len(covariance), dtype=np.float32)
        shrunk = covariance / (_SHRINKAGE * covariance.diagonal().mean() + 1e-6) + identity
        return linalg.solve_triangular(np.linalg.cholesky(shrunk), identity, lower=True).T

    def _with_names(self, known: Array) -> Array:
        """Return the weights of a regression in which each label's own vector is one more example."""
        names = self._clusters.names
        rows = np.concatenate([self._clusters.rows[: self._count][known], names])
        weights = _ridge(rows, np.concatenate([self._targets[known], np.eye(len(names), dtype=np.float32)]))
        # Equal lengths keep a label with few examples from losing rows to one with many.
        return normalise(weights) * np.linalg.norm(weights, axis=1).mean()

    def _memberships(self, known: Array, regression: Array) -> Array:
        """Run k-means, in which the known examples stay with their labels and the others count for nothing."""
        clusters = self._clusters
        targets = self._targets * known[:, None]
        prototypes = normalise(targets.T @ clusters.rows[: self._count] + clusters.names)
        evidence = _RIDGE_SHARE * clusters.rows @ regression.T

        def share_out(logits: Array) -> Array:
            memberships = special.softmax(logits + _CONCENTRATION * evidence, axis=1)
            memberships[: self._count] = _EXAMPLE_WEIGHT * targets
            return memberships

        memberships = share_out(_CONCENTRATION / 2 * clusters.rows @ prototypes.T + self._earlier_logits)
        for _ in range(_ROUNDS - 1):
            memberships = share_out(_CONCENTRATION * clusters.similarities(memberships))
        return memberships

    def fit(self, known: Array) -> _Linear:
        """Return the classifiers, for plain vectors, that the marked examples give."""
        known = known & self._has_label
        clusters = self._clusters
        with_names = self._with_names(known)
        shares = self._targets[known].sum(axis=0) / max(int(known.sum()), 1)
        rows = clusters.rows[: self._count][known]
        mean_row = rows.sum(axis=0) / max(len(rows), 1)
        alone = _ridge(rows - mean_row, (self._targets[known] - shares).astype(np.float32))
        alone_weights, alone_biases = clusters.uncentred(alone)
        weights, biases = zip(
            clusters.linear_map(self._memberships(known, with_names)),
            clusters.uncentred(with_names),
            (alone_weights, alone_biases + shares - alone @ mean_row),
            strict=True,
        )
        return _Linear(
            np.array([self._earlier.matrix, *(matrix @ self._whitening.T for matrix in weights)], np.float32),
            np.array([self._earlier.biases, *biases], np.float32),
        )


def _fit_mixture(held_out: Array, targets: Array, prior: Array) -> Array:
    """Weigh the classifiers by their logits for held-out examples: [classifiers, examples, labels]."""

    def loss_and_gradient(mixture: Array) -> tuple[float, Array]:
        loss, slopes = _cross_entropy(np.tensordot(mixture, held_out, 1), targets)
        return loss, np.tensordot(held_out, slopes, 2)

    return _most_probable(loss_and_gradient, prior, _WEIGHT_DEVIATIONS, len(prior))


def _stand_ins(earlier: SingleLabelHead, sample: Sample, targets: Array) -> ExampleVectors:
    """Return rows to which the earlier head gives a label that is passed over, at most as many as there are examples.

    Without them, the classifier that gives every row one of the examples' labels would seem the best.
    """
    answers = highest(earlier.linear(sample.vectors), 1)
    rows = np.flatnonzero(answers[:, _passed_over(targets)].any(axis=1))
    count = len(targets) * len(rows) // max(len(answers) - len(rows), len(rows), 1)
    return ExampleVectors(sample.vectors[rows[:count]], answers[rows[:count]])


class _HeldOut(NamedTuple):
    """The arguments of `SingleLabelHead.combine` for examples, with logits from heads that have not seen them."""

    vectors: Array
    logits: Array
    weights: Array
    log_odds: Array

    def take(self, rows: Array) -> "_HeldOut":
        """Select examples by a mask."""
        return _HeldOut(*(array[rows] for array in self))


def _fit_entailment(prior: SingleLabelHead, held_out: _HeldOut, targets: Array) -> SingleLabelHead:
    """Fit how far entailment corrects the logits on a shortlist."""
    is_contested = (held_out.weights > 0).sum(axis=1) > 1
    _, logits, weights, log_odds = held_out.take(is_contested)
    exclusions = np.where(_passed_over(targets), -np.inf, 0)

    def loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        corrections = (parameters[0] - 1) * logits + parameters[1] * log_odds + parameters[2:]
        loss, slopes = _cross_entropy(logits + among_listed(corrections, weights) + exclusions, targets[is_contested])
        slopes = among_listed(slopes, weights)  # That map is symmetric, so it also carries derivatives back.
        return loss, np.array([(slopes * logits).sum(), (slopes * log_odds).sum(), *slopes.sum(axis=0)])

    if not is_contested.any():
        return prior
    means = np.array([prior.kept, prior.entailment_weight, *prior.offsets])
    deviations = np.array([_KEPT_DEVIATION, _ENTAILMENT_DEVIATION, *[_OFFSET_DEVIATION] * len(prior.offsets)])
    kept, entailment_weight, *offsets = _most_probable(loss_and_gradient, means, deviations, 2).tolist()
    return structs.replace(prior, kept=kept, entailment_weight=entailment_weight, offsets=offsets)


def _fit_correction(vectors: Array, log_odds: Array, targets: Array) -> tuple[float, LinearMap]:
    """Fit `slope * log_odds + correction(vectors)` to marks, [examples, outputs], by logistic regression."""
    outputs = targets.shape[1]
    mean = vectors.mean(axis=0)
    radius = max(float(np.linalg.norm(vectors - mean, axis=1).mean()), 0.1)
    rows = (vectors - mean) / radius

    def unpack(parameters: Array) -> tuple[float, Array, Array]:
        return float(parameters[0]), parameters[1 : 1 + outputs], parameters[1 + outputs :].reshape(outputs, -1)

    def loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        slope, biases, weights = unpack(parameters)
        logits = slope * log_odds + biases + rows @ weights.T
        slopes = special.expit(logits) - targets
        loss = np.logaddexp(0, np.where(targets, -logits, logits)).sum()
        return loss, np.concatenate([[(slopes * log_odds).sum()], slopes.sum(axis=0), (slopes.T @ rows).ravel()])

    counts = [1, outputs, outputs * rows.shape[1]]
    deviations = np.repeat([_SLOPE_DEVIATION, _BIAS_DEVIATION, _VECTOR_DEVIATION], counts)
    slope, biases, weights = unpack(_most_probable(loss_and_gradient, np.repeat([1.0, 0, 0], counts), deviations, 1))
    return slope, LinearMap.of(weights / radius, biases - weights @ mean / radius)


def _rescaled_scope(scope: Scope, earlier_logits: Array, logits: Array) -> Scope:
    """Return the scope that makes of the new head's highest logits what this one made of the earlier head's."""
    before, after = earlier_logits.max(axis=1), logits.max(axis=1)
    head_weight = float(scope.head_weight * before.std() / max(after.std(), 0.1))
    shift = scope.head_weight * before.mean() - head_weight * after.mean()
    names = structs.replace(scope.names, biases=np.add(scope.names.biases, shift).tolist())
    return Scope(names, head_weight, scope.entailment_weight)


def _fit_scope(head: SingleLabelHead, held_out: _HeldOut, targets: Array) -> SingleLabelHead:
    """Correct a head's log-odds that any label applies, if it has a scope."""
    if head.scope is None or not len(targets):
        return head
    logits = head.combine(*held_out)
    has_label = targets.any(axis=1, keepdims=True)
    names = head.scope.names
    if has_label.all():  # The examples do not show where the labels end, but only that they reach this far.
        shift = max(-float(np.quantile(logits.max(axis=1), _MOST_REJECTED)), 0)
        names = structs.replace(names, biases=np.add(names.biases, shift).tolist())
        return structs.replace(head, scope=structs.replace(head.scope, names=names))
    in_scope = special.logsumexp(logits, axis=1, keepdims=True)
    slope, correction = _fit_correction(held_out.vectors, in_scope, has_label)
    names = LinearMap.of(slope * names.matrix + correction.matrix, slope * np.array(names.biases) + correction.biases)
    return structs.replace(
        head, scope=Scope(names, slope * head.scope.head_weight, slope * head.scope.entailment_weight)
    )


def _count_right(head: SingleLabelHead, held_out: _HeldOut, targets: Array) -> int:
    logits = head.combine(*held_out)
    answers = logits == logits.max(axis=1, keepdims=True)
    if head.scope:
        answers &= logits > 0
    return int((answers == targets).all(axis=1).sum())


def improve_single_label(
    earlier: SingleLabelHead, sample: Sample, examples: ExampleVectors, teacher: Teacher
) -> tuple[SingleLabelHead, Validation | None]:
    """Improve a head for labels that compete.

    Args:
        earlier: The head that was fitted without examples.
        sample: Rows of the corpus that are no examples. It may have none.
        examples: At least one. Those that have no label teach only a head with a scope.
        teacher: Gives the NLI model's log-odds for the first examples. It is asked once.

    Returns:
        The head, and what cross-validation says of it if there are enough examples.
    """
    vectors, targets = examples
    classifiers = _Classifiers(sample, examples, earlier)
    by_classifier = np.zeros((len(_LEARNED_WEIGHTS), *targets.shape), np.float32)
    for is_held_out in _folds(targets, _FOLDS):
        by_classifier[:, is_held_out] = classifiers.fit(~is_held_out)(vectors[is_held_out])

    trust = ramp(earlier.kept, _EARLIER_KEPT)

    def by_trust(values: tuple[float, float]) -> float:
        return (1 - trust) * values[0] + trust * values[1]

    # Examples of one label say little about where it ends, so the commonest counts little more than all the others.
    counts = targets.sum(axis=0)
    count = int(min(counts.sum(), 2 * (counts.sum() - counts.max()) + _ONE_SIDED_EXAMPLES))
    learned = 1.0 if are_plentiful(targets) else count / (count + max(by_trust(_HALFWAY_EXAMPLES), targets.shape[1]))
    prior_mixture = learned * _LEARNED_WEIGHTS
    prior_mixture[0] = 1 - learned
    prior_mixture[1] *= trust
    fitted = classifiers.fit(np.ones(len(targets), bool))
    stand_ins = _stand_ins(earlier, sample, targets)
    mixture = _fit_mixture(
        np.concatenate([by_classifier, fitted(stand_ins.vectors)], axis=1),
        np.concatenate([targets, stand_ins.targets]),
        prior_mixture,
    )
    linear = fitted.mixed(mixture)

    def between(before: float, after: float) -> float:
        return (1 - learned) * before + learned * after

    rows = np.concatenate([sample.vectors, vectors])
    logits = linear(rows)
    band, passes = band_within(
        logits, between(earlier.band, by_trust(_BANDS)), between(earlier.passes, by_trust(_PASSES))
    )
    prior = SingleLabelHead(
        linear=linear,
        passes=passes,
        description="",
        band=band,
        kept=between(earlier.kept, _KEPT),
        entailment_weight=between(earlier.entailment_weight, by_trust(_ENTAILMENT_WEIGHTS)),
        offsets=[between(offset, 0) for offset in earlier.offsets],
        scope=earlier.scope and _rescaled_scope(earlier.scope, earlier.linear(rows), logits),
    )

    held_out_logits = np.tensordot(mixture, by_classifier[:, :_MOST_VALIDATED], 1)
    weights = shortlist_weights(held_out_logits, band)
    log_odds = np.nan_to_num(teacher(prior.needs_entailment(weights)))
    held_out = _HeldOut(vectors[:_MOST_VALIDATED], held_out_logits, weights, log_odds)
    validated = targets[:_MOST_VALIDATED]

    def finish(known: Array) -> SingleLabelHead:
        head = _fit_entailment(prior, held_out.take(known), validated[known])
        return _fit_scope(head, held_out.take(known), validated[known])

    head = finish(np.ones(len(validated), bool))
    if len(targets) < _FEWEST_VALIDATED:
        return head, None
    right = sum(_count_right(finish(~fold), held_out.take(fold), validated[fold]) for fold in _folds(validated, _FOLDS))

    def answer(known: Array, asked: Array) -> Array:
        return highest(classifiers.fit(known).mixed(mixture)(vectors[asked]), 1)

    linear_accuracy = (highest(np.tensordot(mixture, by_classifier, 1), 1) & targets).sum() / len(targets)
    gain = linear_accuracy - _accuracy_with_half(answer, targets)
    return head, Validation(len(validated), right / len(validated), float(gain))


def improve_multi_label(
    earlier: MultiLabelHead, examples: ExampleVectors, teacher: Teacher
) -> tuple[MultiLabelHead, Validation | None]:
    """Improve a head for independent labels. Its shortlists stay, and the correction can give a label off them.

    Args:
        earlier: The head that was fitted without examples.
        examples: At least one.
        teacher: Gives the NLI model's log-odds for the examples. It is asked once.

    Returns:
        The head, and what cross-validation says of it if there are enough examples.
    """
    vectors, targets = examples
    logits = earlier.linear(vectors)
    listed = earlier.shortlists(logits)
    log_odds = np.where(listed, np.nan_to_num(teacher(listed)), earlier.unlisted(logits))

    def fit(known: Array) -> MultiLabelHead:
        slope, correction = _fit_correction(vectors[known], log_odds[known], targets[known])
        return structs.replace(earlier, entailment_weight=slope, correction=correction)

    head = fit(np.ones(len(targets), bool))
    if len(targets) < _FEWEST_VALIDATED:
        return head, None

    def answer(known: Array, asked: Array) -> Array:
        return fit(known).corrected(vectors[asked], log_odds[asked]) > 0

    accuracy = _held_out_accuracy(answer, targets, np.ones(len(targets), bool))
    return head, Validation(len(targets), accuracy, accuracy - _accuracy_with_half(answer, targets))
