"""Score unlabelled rows with a model that is still in torch, by the route that is fastest for so many."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from toolkit.backends.engine import Engine, OnnxBackend
from toolkit.backends.export import Export
from toolkit.reporting import Advance
from toolkit.task.template import Values
from toolkit.tokens import Array
from toolkit.train.learner import Learner
from toolkit.train.measure import raw_logits
from toolkit_export import cache

# The tokens from which int8 repays an export, by whether torch has bf16. Both costs grow with the model alike.
_EXPORT_FROM = {True: 500_000, False: 150_000}


def _tokens_to_score(learner: Learner, rows: Sequence[Values]) -> float:
    return sum(map(learner.scorer.prompts.tokens, rows)) * learner.scorer.cost


def score_rows(learner: Learner, rows: Sequence[Values], scratch: Path, advance: Advance) -> Array:
    """Return the learner's logits [rows, labels]. For many rows on a CPU, it is first exported under `scratch`."""
    network = learner.network
    if network.device.type == "cuda" or _tokens_to_score(learner, rows) < _EXPORT_FROM[network.bf16]:
        return learner.logits(rows, advance)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        checkpoint = Path(folder) / "checkpoint"
        exported = Path(folder) / "export"
        network.save(checkpoint)
        exported.mkdir()
        cache.run_exporter(learner.task.model, checkpoint, exported, False)
        engine = Engine.open(Export.open(exported), "cpu", output_head=learner.scorer.output_head)
        with OnnxBackend(engine) as backend:
            run = partial(backend.run, precision=engine.fastest)
            return raw_logits(learner.scorer, rows, run, advance) + learner.offsets
