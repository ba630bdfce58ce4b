"""What every scoring method offers. A method says which sequences to run; it never knows on what."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np

from toolkit.runtime.export import Ending
from toolkit.scoring.prompts import NO_DEMONSTRATIONS, Prompts
from toolkit.task.fields import Values
from toolkit.task.render import Rendered
from toolkit.task.spec import Calibration
from toolkit.tokens import Array, Sequences

ORDER_JUMP = 3.0  # how far a score may move when its masks are filled in another order


class Run(Protocol):
    def __call__(self, sequences: Sequences, words: Array | None = None, top: int = 1) -> Array:
        """The graph's line for each pick."""


class Logits(NamedTuple):
    values: Array  # rows by labels
    order_margins: Array | float = np.inf  # how near each came to filling its masks in another order


def log_sum_exp(values: Array, axis: int = -1) -> Array:
    return np.logaddexp.reduce(values, axis=axis)


def log_softmax(logits: Array) -> Array:
    return logits - log_sum_exp(logits)[..., None]


def mean_of(arrays: Array) -> Array:
    """The mean over the first axis, added up in order. numpy's own order depends on the other axes' sizes."""
    return reduce(np.add, arrays) / len(arrays)


class Scorer:
    names: list[str]  # one for each logit
    prompts: Prompts
    ending: Ending = "words"
    default_calibration: Calibration = "none"
    independent = False  # whether each logit is a yes-or-no of its own, and not relative to the others
    separable = False  # whether scoring some labels costs less than scoring all
    steps = 1  # about how many times `logits` calls `run`
    runs_per_pass = 1.0  # about how many sequences it runs for each prompt
    _demonstration_bias: Array | None = None

    @property
    def cost(self) -> float:
        """About how many sequences a row needs."""
        return self.prompts.passes * self.runs_per_pass

    def render(self, rows: Sequence[Values], like: Values | None = None) -> Rendered:
        return self.prompts.render(rows, like=like)

    def room(self, row: Values) -> int:
        return self.prompts.room(row)

    def logits(self, rendered: Rendered, wanted: Array, run: Run) -> Logits:
        """A logit for each row and label, for at least those that are `wanted`. The others may be NaN."""
        raise NotImplementedError

    def content_free(self, run: Run, *, with_demonstrations: bool = True) -> Array:
        """Measure how much the model favours each label when the row says nothing.

        For each prompt, the labels' probabilities are averaged over the empty inputs first, and normalised after.

        Args:
            run: Runs sequences in fp32.
            with_demonstrations: Whether the prompts hold the task's demonstrations, if it has any.

        Returns:
            Log-probabilities of shape [choices, labels], where a choice is a value of `template_by`.
        """
        texts = ("N/A", "", "[MASK]") if self.prompts.causal else ("N/A", "")
        rows = self.prompts.rows_of(texts)
        stand_ins: Sequence[Values | None] = [NO_DEMONSTRATIONS]
        if self.prompts.demonstrator and with_demonstrations:
            stand_ins = self.prompts.demonstrator.stand_ins() or [None]
        logs = np.concatenate([self._log_probabilities(self.render(rows, like), run) for like in stand_ins])
        by_text = logs.reshape(len(logs), -1, len(texts), len(self.names))  # [prompts, choices, texts, labels]
        return log_softmax(log_sum_exp(by_text, axis=2)).mean(axis=0)

    def demonstration_bias(self, run: Run) -> Array:
        """Return the part of the content-free bias that demonstrations bring, as [labels]. It is measured once."""
        if self._demonstration_bias is None:
            self._demonstration_bias = (self.content_free(run) - self.content_free(run, with_demonstrations=False))[0]
        return self._demonstration_bias

    def _log_probabilities(self, rendered: Rendered, run: Run) -> Array:
        """Prompts by rows by labels."""
        return log_softmax(self.logits(rendered, np.ones((len(rendered.unfit), len(self.names)), bool), run).values)[
            None
        ]

    @staticmethod
    def _run_passes(rendered: Rendered, needed: Array, run: Run, words: Array | None = None) -> Array:
        """The model's outputs as (passes, rows, columns), with NaN where (passes, rows) are not `needed`."""
        outputs = run(rendered.sequences.take(np.flatnonzero(needed)), words)
        grid = np.full((*needed.shape, outputs.shape[1]), np.nan)
        grid[needed] = outputs
        return grid

    def _run_rows(self, rendered: Rendered, wanted: Array, run: Run, words: Array | None = None) -> Array:
        """The same, with every pass of each row that has a wanted label."""
        return self._run_passes(rendered, np.tile(wanted.any(axis=1), (self.prompts.passes, 1)), run, words)
