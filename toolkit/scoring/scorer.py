"""What every scoring method offers. A method says which sequences to run; it never knows on what."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.runtime.export import Export
from toolkit.task.fields import Values
from toolkit.task.render import Rendered, Renderer
from toolkit.task.spec import Calibration, Task
from toolkit.task.template import Part
from toolkit.tokens import Array, Sequences

# Sequences and word ids (None for a classifier's classes) to logits.
Run = Callable[[Sequences, Array | None], Array]

CONTENT_FREE = ("N/A", "")


def log_sum_exp(values: Array, axis: int = -1) -> Array:
    return np.logaddexp.reduce(values, axis=axis)


def log_softmax(logits: Array) -> Array:
    return logits - log_sum_exp(logits)[..., None]


def mean_of(arrays: Array) -> Array:
    """The mean over the first axis, added up in order. numpy's own order depends on the other axes' sizes."""
    return reduce(np.add, arrays) / len(arrays)


class Scorer:
    names: list[str]
    default_calibration: Calibration = "none"
    independent = False  # whether each logit is a yes-or-no of its own, and not relative to the others
    separable = False  # whether scoring some labels costs less than scoring all

    def __init__(self, prompts: Sequence[Sequence[Part]], task: Task, export: Export) -> None:
        most = export.manifest.max_tokens
        if task.max_tokens is not None and not 0 < task.max_tokens <= most:
            raise ToolkitError(f"`max_tokens` is {task.max_tokens}; {task.model} takes from 1 to {most}.")
        self.renderer = Renderer(prompts, export.tokenizer, export.manifest.framing, task.max_tokens or most)
        self.fields = self.renderer.fields
        self.passes = len(prompts)

    def work(self, values: Values) -> int:
        """Roughly how many tokens a row costs."""
        return self.passes * min(self.renderer.template_tokens + sum(map(len, values)) // 4, self.renderer.limit)

    def render(self, rows: Sequence[Values]) -> Rendered:
        return self.renderer.render(rows)

    def logits(self, rendered: Rendered, wanted: Array, run: Run) -> Array:
        """A logit for each row and label, for at least those that are `wanted`. The others may be NaN."""
        raise NotImplementedError

    def content_free(self, run: Run) -> Array:
        """The log of how much the model favours each label when the row says nothing."""
        rendered = self._render_content_free()
        logits = self.logits(rendered, np.ones((len(CONTENT_FREE), len(self.names)), bool), run)
        return log_softmax(log_sum_exp(log_softmax(logits), axis=0))

    def _render_content_free(self) -> Rendered:
        return self.render([(text,) * len(self.fields) for text in CONTENT_FREE])

    @staticmethod
    def _run_passes(rendered: Rendered, needed: Array, run: Run, words: Any = None) -> Array:
        """The model's outputs as (passes, rows, columns), with NaN where (passes, rows) are not `needed`."""
        outputs = run(rendered.sequences.take(np.flatnonzero(needed)), words)
        grid = np.full((*needed.shape, outputs.shape[1]), np.nan)
        grid[needed] = outputs
        return grid

    def _run_rows(self, rendered: Rendered, wanted: Array, run: Run, words: Any = None) -> Array:
        """The same, with every pass of each row that has a wanted label."""
        return self._run_passes(rendered, np.tile(wanted.any(axis=1), (self.passes, 1)), run, words)
