"""Made-up labelled rows, for testing evaluation without a model."""

import json

import numpy as np

from tests.conftest import TOPICS


def row(gold, scores, **fields):
    best = max(scores, key=scores.get)
    return {"text": "t", "label": gold, "pred_label": best, "pred_score": scores[best], "pred_scores": scores} | fields


def noisy(count, names=TOPICS):
    """Calibrated predictions: the gold label is drawn from the scores."""
    random = np.random.default_rng(0)
    tables = random.dirichlet(np.linspace(0.3, 1, len(names)), count)
    return [
        row(str(random.choice(names, p=table)), dict(zip(names, table.tolist(), strict=True)), text=f"row {at}")
        for at, table in enumerate(tables)
    ]


def as_cells(rows):
    """The rows as a CSV file holds them."""

    def cell(value):
        return "" if value is None else value if isinstance(value, str) else json.dumps(value)

    return [{key: cell(value) for key, value in fields.items()} for fields in rows]
