"""Ways to run a task exactly, and to watch or alter the batches that a model is given."""

import numpy as np

from tests.conftest import equal_rows
from toolkit import Labeler, Task
from toolkit.backends import devices


def label(rows, min_score=None, **task):
    return list(Labeler.from_task(Task(**task), exact=True, min_score=min_score).label(rows))


def watch(monkeypatch, change=None):
    """Record each batch, a length at a time, as (precision, ids). `change(precision, ids, logits)` alters logits."""
    batches, open_session = [], devices.Cpu.open

    def watched(self, graph, unit):
        session, precision = open_session(self, graph, unit), graph.stem.removeprefix("cpu-")
        run = session.run

        def watched_run(inputs):
            groups, logits = equal_rows(inputs), run(inputs)
            batches.extend((precision, ids) for ids in groups)
            if not change:
                return logits
            parts = np.split(logits, np.searchsorted(inputs["picks"], np.cumsum([ids.size for ids in groups[:-1]])))
            return np.vstack([change(precision, ids, own) for ids, own in zip(groups, parts, strict=True)])

        session.run = watched_run
        return session

    monkeypatch.setattr(devices.Cpu, "open", watched)
    return batches
