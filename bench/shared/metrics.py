"""How good labels are."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from bench.shared.data import Rows


def agreement(labels: Sequence[Any], reference: Sequence[Any]) -> float:
    """The share of `labels` that equal the start of `reference`."""
    return sum(a == b for a, b in zip(labels, reference, strict=False)) / len(labels)


def accuracy_of(rows: Rows, labels: Sequence[Any]) -> float:
    """The percentage of `labels` that equal the gold labels of the first rows."""
    return 100 * agreement(labels, [row["label"] for row in rows])


def mean_precision(found: Sequence[str], rows: Rows) -> float:
    """P@1 for each relation, averaged over the relations."""
    hits: dict[str, list[bool]] = {}
    for answer, row in zip(found, rows, strict=True):
        hits.setdefault(row["relation"], []).append(answer == row["object"])
    return fmean(map(fmean, hits.values()))
