"""Metrics for labels. One label a row is the special case of several, and an abstention is the empty set."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from toolkit.evaluation.comparison import Assumption
from toolkit.evaluation.design import Design, divide, widened
from toolkit.evaluation.entries import Entries
from toolkit.evaluation.results import NO_LABEL, Breakdown, Confusion, Estimate, Metrics
from toolkit.evaluation.values import WordComparison, WordComparisonBuilder
from toolkit.scoring.decisions import Prediction
from toolkit.task.answers import NONE_OF_THESE, Answers
from toolkit.tokens import Array

# A row has an entry for each label that is gold or predicted. Its code is `OUTCOMES * label + outcome`.
TRUE_POSITIVE, FALSE_POSITIVE, FALSE_NEGATIVE, TRUE_NEGATIVE = range(4)
OUTCOMES = 4

# What a row with each outcome adds to a sum.
_HITS = (1, 0, 0, 0)
_PREDICTED = (1, 1, 0, 0)
_GOLD = (1, 0, 1, 0)
_ALL = (1, 1, 1, 1)
_F1_NUMERATOR = (2, 0, 0, 0)
_F1_DENOMINATOR = (2, 1, 1, 0)

# A skipped row is stored as if its next best label were right. These give each stored outcome under an assumption.
_ASSUMED_OUTCOMES = {
    Assumption.RIGHT: (TRUE_POSITIVE, TRUE_POSITIVE, TRUE_NEGATIVE, TRUE_NEGATIVE),
    Assumption.NO_LABEL_FITS: (TRUE_POSITIVE, FALSE_POSITIVE, TRUE_NEGATIVE, TRUE_NEGATIVE),
    Assumption.ANOTHER_ANSWER: (TRUE_POSITIVE, FALSE_POSITIVE, FALSE_NEGATIVE, TRUE_NEGATIVE),
}
_MOST_COUNTS = 1 << 19  # of [classes, strata, outcomes] at a time
_MOST_CONFUSED_CLASSES = 500
_FEW_ROWS = 5  # of a class, gold or predicted


def assumed_codes(codes: Array, skipped: Array, assumption: Assumption) -> Array:
    """Return [entries] codes, with the outcomes of those that an [entries] mask marks as they are assumed to be."""
    outcomes = codes % OUTCOMES
    assumed = np.array(_ASSUMED_OUTCOMES[assumption], codes.dtype)[outcomes]
    return np.where(skipped, codes - outcomes + assumed, codes)


@dataclass(frozen=True)
class LabelComparison:
    """Each row's gold and predicted labels.

    Attributes:
        entries: Each row's codes.
        names: The labels.
        ignored: The labels that the F1 averages leave out.
        ranking: Where the rows list their best labels in order, the gold labels' places in those lists.
    """

    entries: Entries
    names: Sequence[str]
    ignored: Sequence[str] = ()
    ranking: WordComparison | None = None

    @cached_property
    def right(self) -> Array:
        """[rows], whether the whole set of labels is right."""
        is_error = np.isin(np.arange(OUTCOMES), (FALSE_POSITIVE, FALSE_NEGATIVE))
        return self.entries.row_sums(lambda codes: is_error[codes % OUTCOMES]) == 0

    @property
    def gold_counts(self) -> Array:
        """[rows], the number of gold labels."""
        is_gold = np.array(_GOLD)
        return self.entries.row_sums(lambda codes: is_gold[codes % OUTCOMES])

    def among(self, rows: Array) -> Self:
        """Return the comparison of the rows that a [rows] mask marks."""
        return replace(self, entries=self.entries.among(rows), ranking=self.ranking and self.ranking.among(rows))

    def assuming(self, skipped: Array, assumption: Assumption) -> Self:
        """Return a copy in which the rows that a [rows] mask marks have the gold labels that are assumed."""
        codes = assumed_codes(self.entries.values, self.entries.spread(skipped), assumption)
        ranking = self.ranking and self.ranking.assuming(skipped, assumption)
        return replace(self, entries=replace(self.entries, values=codes), ranking=ranking)

    def metrics(self, design: Design) -> Metrics:
        """Return accuracy, P@k where there is a ranking, and the macro, weighted and micro averages of F1."""
        metrics = {"accuracy": design.share(self.right) or Estimate(0.0)}
        if self.ranking:
            metrics |= self.ranking.precisions_at_depths(design)
        totals = self._totals(design.weights)
        squared_totals = self._totals(design.weights**2)
        denominators = totals @ _F1_DENOMINATOR  # [labels]
        # As in scikit-learn, a class that is neither gold nor predicted in any row does not count.
        counted = (denominators > 0) & np.array([name not in self.ignored for name in self.names], bool)
        if not counted.any():
            return metrics

        scores = divide(totals @ _F1_NUMERATOR, denominators)
        slopes = divide(_F1_NUMERATOR - np.outer(scores, _F1_DENOMINATOR), denominators[:, None])  # [labels, outcomes]
        least_variances = divide(squared_totals @ np.square(_F1_DENOMINATOR), denominators**2)
        allowances = design.missed_row_allowance(scores, denominators, squared_totals @ _F1_DENOMINATOR)

        def average(shares: Array, share_slopes: Array | float = 0.0) -> Estimate:
            influence = self._row_sums(shares[:, None] * slopes + share_slopes)
            return design.estimate(
                float(shares @ scores), influence, float(shares**2 @ least_variances), float(shares @ allowances)
            )

        metrics["macro_f1"] = average(counted / counted.sum())
        support = np.where(counted, totals @ _GOLD, 0)
        if total := support.sum():
            # The classes' shares are estimates too, so a gold label also moves the average towards its class's F1.
            pulls = np.where(counted, scores - support @ scores / total, 0) / total
            metrics["weighted_f1"] = average(support / total, np.outer(pulls, _GOLD))
        metrics["micro_f1"] = self._micro_f1(design, counted, totals[counted].sum(axis=0), squared_totals)

        # The F1 of a class with so few rows is biased, and averaging over many classes narrows the interval around
        # that bias. Micro F1 pools the classes' rows, so the averages' intervals then hold its interval too.
        rows = self._totals(np.broadcast_to(1.0, len(design.strata)))[counted, :TRUE_NEGATIVE].sum(axis=1)
        if np.mean(rows < _FEW_ROWS) > 0.5:
            for name in metrics.keys() & {"macro_f1", "weighted_f1"}:
                metrics[name] = widened(metrics[name], [metrics["micro_f1"]])
        return metrics

    def _micro_f1(self, design: Design, counted: Array, totals: Array, squared_totals: Array) -> Estimate:
        """`totals` are [outcomes] over the counted labels, and `squared_totals` [labels, outcomes]."""
        denominator = totals @ _F1_DENOMINATOR
        value = totals @ _F1_NUMERATOR / denominator
        row_denominators = self._row_sums(np.outer(counted, _F1_DENOMINATOR))
        row_denominators *= design.weights
        least_variance = row_denominators @ row_denominators / denominator**2
        slopes = (_F1_NUMERATOR - value * np.array(_F1_DENOMINATOR)) / denominator
        error_budget = 0.0
        if self.ignored:
            squared_total = squared_totals[counted].sum(axis=0) @ _F1_DENOMINATOR
            error_budget = float(design.missed_row_allowance(value, denominator, squared_total))
        return design.estimate(float(value), self._row_sums(np.outer(counted, slopes)), least_variance, error_budget)

    def classes(self, design: Design) -> dict[str, Breakdown]:
        """Return each label's precision, recall, F1 and shares, where it has them."""
        found = {}
        for names, counts in self._counts_by_stratum(design):
            predicted_rows = (counts @ _PREDICTED) @ design.stratum_weights
            columns: dict[str, Sequence[Estimate | None]] = {
                "precision": design.ratios(counts, _HITS, _PREDICTED),
                "recall": design.ratios(counts, _HITS, _GOLD, can_miss=True),
                "f1": design.ratios(counts, _F1_NUMERATOR, _F1_DENOMINATOR, can_miss=True),
                "share": design.ratios(counts, _GOLD, _ALL),
                "predicted_share": list(map(Estimate, (predicted_rows / design.weights.sum()).tolist())),
            }
            gold_rows = (counts @ _GOLD).sum(axis=1)
            for at, name in enumerate(names):
                metrics = {metric: estimate for metric, column in columns.items() if (estimate := column[at])}
                found[name] = Breakdown(int(gold_rows[at]), metrics)
        return found

    def confusion(self, design: Design, multi_label: bool) -> Confusion:
        """Return the confusion matrix. Of very many labels, it has those that take part in the most mistakes.

        With several labels, each one that a row lacks is shared out among those that it got wrongly.
        """
        totals = self._totals(design.weights)
        mistakes = totals[:, FALSE_POSITIVE] + totals[:, FALSE_NEGATIVE]
        shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CONFUSED_CLASSES])
        indices = np.append(shown, len(self.names))  # The last index stands for no label.
        counts = np.diag(np.append(totals[shown, TRUE_POSITIVE], 0))
        for rows, codes, owners in self.entries.blocks():
            weights = design.weights[rows]
            lacking = self._label_matrix(codes, owners, FALSE_NEGATIVE, len(weights))
            extra = self._label_matrix(codes, owners, FALSE_POSITIVE, len(weights))
            lacks = lacking.sum(axis=1) > 0
            extras = extra.sum(axis=1)
            lacking = sparse.hstack([lacking, sparse.csr_array((~lacks & (extras > 0))[:, None])], format="csr")
            extra = sparse.hstack([extra, sparse.csr_array((lacks & (extras == 0))[:, None])], format="csr")
            # Where nothing is lacking, every extra label counts in full.
            portions = weights / np.where(lacks, np.maximum(extras, 1), 1)
            counts += (lacking[:, indices].T @ sparse.diags_array(portions) @ extra[:, indices]).toarray()

        gold = [self.names[at] for at in shown]
        predicted = list(gold)
        if counts[-1].any():
            gold.append("(nothing lacking)" if multi_label else NONE_OF_THESE)
        if counts[:, -1].any():
            predicted.append(NO_LABEL)
        return Confusion(gold, predicted, counts[: len(gold), : len(predicted)].tolist())

    def _label_matrix(self, codes: Array, owners: Array, outcome: int, rows: int) -> sparse.csr_array:
        """Return a block's [rows, labels] matrix, with ones where an entry has this outcome."""
        chosen = codes % OUTCOMES == outcome
        places = owners[chosen], codes[chosen].astype(np.intp) // OUTCOMES
        return sparse.csr_array((np.ones(chosen.sum()), places), shape=(rows, len(self.names)))

    def _totals(self, weights: Array) -> Array:
        """Return [labels, outcomes] sums of the rows' weights. Those of true negatives mean nothing."""
        totals = self.entries.weighted_counts(lambda codes: codes, weights, OUTCOMES * len(self.names))
        return totals.reshape(-1, OUTCOMES)

    def _row_sums(self, terms: Array) -> Array:
        """Return [rows] sums of the [labels, outcomes] terms that their entries have."""
        return self.entries.row_sums(terms.ravel().__getitem__)

    def _counts_by_stratum(self, design: Design) -> Iterator[tuple[Sequence[str], Array]]:
        """Give a batch of labels at a time, with the [labels, strata, outcomes] counts of rows."""
        strata = len(design.sizes)
        rows_in_strata = np.bincount(design.strata, minlength=strata)
        batch = max(_MOST_COUNTS // (strata * OUTCOMES), 1)
        for first in range(0, len(self.names), batch):
            names = self.names[first : first + batch]
            flat = np.zeros(len(names) * OUTCOMES * strata)
            for rows, codes, owners in self.entries.blocks():
                places = (codes.astype(np.intp) - first * OUTCOMES) * strata + design.strata[rows][owners]
                flat += np.bincount(places[(places >= 0) & (places < len(flat))], minlength=len(flat))
            counts = flat.reshape(len(names), OUTCOMES, strata).transpose(0, 2, 1)
            counts[:, :, TRUE_NEGATIVE] = rows_in_strata - counts[:, :, :TRUE_NEGATIVE].sum(axis=2)
            yield names, counts


class LabelComparisonBuilder:
    """Collects a `LabelComparison`, in two bytes for each label that is gold or predicted."""

    def __init__(self, answers: Answers, ignored: Sequence[str] = (), *, is_ranked: bool = False) -> None:
        self._ranking = WordComparisonBuilder() if is_ranked else None
        self._answers = answers
        self._ignored = ignored
        self._codes_of = {name: OUTCOMES * at for at, name in enumerate(answers.all_names)}
        self._codes = array("H")
        self._lengths = array("H")

    def add(self, gold: list[str] | None, predicted: list[str], prediction: Prediction) -> float | None:
        """Add a row, as `ComparisonBuilder.add` describes."""
        scores = prediction.scores or {}
        if self._ranking:
            self._ranking.add(gold, next(iter(predicted), None), prediction)
        if gold is None:
            others = (name for name in self._codes_of if name not in predicted)
            next_best = max(others, key=lambda name: scores.get(name, 0), default=None)
            self._add_codes([] if next_best is None else [next_best], predicted)
            return None
        self._add_codes(gold, predicted)
        if gold == predicted:
            return None
        if self._answers.task_kind == "single-label":
            return scores.get(predicted[0], prediction.score or 0.0) if predicted else 0.0
        # How sure the model was of a label that it added wrongly, or that a label which it left out did not apply.
        return max(abs((name in gold) - scores.get(name, 0.0)) for name in {*gold} ^ {*predicted})

    def _add_codes(self, gold: list[str], predicted: list[str]) -> None:
        codes = [self._codes_of[name] + (TRUE_POSITIVE if name in gold else FALSE_POSITIVE) for name in predicted]
        codes += [self._codes_of[name] + FALSE_NEGATIVE for name in gold if name not in predicted]
        self._codes.extend(codes)
        self._lengths.append(len(codes))

    def build(self) -> LabelComparison:
        """Return the comparison of the rows added."""
        entries = Entries(np.asarray(self._codes), np.asarray(self._lengths))
        ranking = self._ranking.build() if self._ranking else None
        return LabelComparison(entries, self._answers.all_names, self._ignored, ranking)
