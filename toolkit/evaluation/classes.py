"""Figures for labels. One label a row is the special case of several, and an abstention is the empty set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support

from toolkit.evaluation.design import Design, Ratio
from toolkit.evaluation.pairs import Pairs
from toolkit.evaluation.results import NO_LABEL, Confusion, Estimate, Figures, Part
from toolkit.tokens import Array


@dataclass(frozen=True)
class Labelled(Pairs):
    """Rows by labels, with a last column that is never set: scikit-learn takes a lone column for two classes."""

    names: list[str]
    ignored: Sequence[str]

    @classmethod
    def of(
        cls, names: list[str], gold: Sequence[list[str]], predicted: Sequence[list[str]], ignored: Sequence[str] = ()
    ) -> Self:
        places = {name: at for at, name in enumerate(names)}
        grids = np.zeros((2, len(gold), max(len(names), 1) + 1), bool)
        for grid, rows in zip(grids, (gold, predicted), strict=True):
            grid[[at for at, own in enumerate(rows) for _ in own], [places[name] for own in rows for name in own]] = (
                True
            )
        return cls(grids[0], grids[1], names, ignored)

    @property
    def right(self) -> Array:
        return (self.gold == self.predicted).all(axis=1)

    def _f1(self, columns: Sequence[int], part: float = 1.0) -> Ratio:
        gold, predicted = self.gold[:, columns], self.predicted[:, columns]
        return Ratio(2 * (gold & predicted).sum(axis=1), gold.sum(axis=1) + predicted.sum(axis=1), part)

    def _by_class(self, design: Design, columns: Sequence[int]) -> tuple[Array, Array, Array, Array]:
        return precision_recall_fscore_support(
            self.gold, self.predicted, labels=columns, sample_weight=design.weights, zero_division=0
        )

    def figures(self, design: Design) -> Figures:
        accuracy = accuracy_score(self.gold, self.predicted, sample_weight=design.weights)
        figures = {"accuracy": design.around(accuracy, [Ratio(self.right, np.ones(len(self.gold)))])}
        # As in scikit-learn, a class that is neither gold nor predicted in any row does not count.
        present = np.flatnonzero((self.gold | self.predicted).any(axis=0))
        if not (counted := [at for at in present.tolist() if self.names[at] not in self.ignored]):
            return figures
        _, _, scores, support = self._by_class(design, counted)
        even = (self._f1([at], 1 / len(counted)) for at in counted)
        figures["macro_f1"] = design.around(scores.mean(), even, missed=True)
        if total := support.sum():
            weighted = scores @ support / total
            by_support = (self._f1([at], own / total) for at, own in zip(counted, support, strict=True))
            drift = self.gold[:, counted] @ (scores - weighted) / total
            figures["weighted_f1"] = design.around(weighted, by_support, drift=drift, missed=True)
        micro = f1_score(
            self.gold, self.predicted, labels=counted, average="micro", sample_weight=design.weights, zero_division=0
        )
        return figures | {"micro_f1": design.around(micro, [self._f1(counted)], missed=bool(self.ignored))}

    def classes(self, design: Design) -> dict[str, Part]:
        parts = {}
        precisions, recalls, scores, _ = self._by_class(design, range(len(self.names)))
        for at, name in enumerate(self.names):
            gold, predicted = self.gold[:, at], self.predicted[:, at]
            hits = gold & predicted
            figures = {
                "precision": predicted.any() and design.around(precisions[at], [Ratio(hits, predicted)]),
                "recall": gold.any() and design.around(recalls[at], [Ratio(hits, gold)], missed=True),
                "f1": (gold | predicted).any() and design.around(scores[at], [self._f1([at])], missed=True),
                "share": design.share(gold),
                "predicted_share": Estimate(float(np.average(predicted, weights=design.weights))),
            }
            parts[name] = Part(int(gold.sum()), {key: own for key, own in figures.items() if own})
        return parts

    def confusion(self, design: Design) -> Confusion:
        """With several labels, each one that a row lacks is shared out among those it got wrongly."""
        lacking, extra = self.gold & ~self.predicted, self.predicted & ~self.gold
        lacks, has_extra = lacking.sum(axis=1) > 0, extra.sum(axis=1) > 0
        lacking[:, -1], extra[:, -1] = has_extra & ~lacks, lacks & ~has_extra
        wrong = lacks | has_extra
        # Where nothing is lacking, every extra label counts in full.
        parts = design.weights[wrong] / np.where(lacks[wrong], extra[wrong].sum(axis=1), 1)
        counts = (lacking[wrong].T * parts) @ extra[wrong] + np.diag(design.weights @ (self.gold & self.predicted))
        rows, columns = ([*range(len(self.names)), *[-1] * bool(last.any())] for last in (counts[-1], counts[:, -1]))
        gold, predicted = [*self.names, "(nothing lacking)"], [*self.names, NO_LABEL]
        cells = counts[np.ix_(rows, columns)].tolist()
        return Confusion([gold[at] for at in rows], [predicted[at] for at in columns], cells)
