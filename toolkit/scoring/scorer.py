"""What every scoring method offers. A method says which sequences to run; it never knows on what."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal, NamedTuple, Protocol

import numpy as np

from toolkit.runtime.export import Ending, Problem
from toolkit.scoring.prompts import NO_DEMONSTRATIONS, Prompts
from toolkit.task.fields import Values
from toolkit.task.render import Rendered
from toolkit.task.spec import Calibration
from toolkit.tokens import Array, Sequences

ORDER_JUMP = 3.0  # how far a score may move when its masks are filled in another order

# A class's logit, an NLI model's support for a hypothesis, a word's logit, or a phrase's summed log-probability.
LogitKind = Literal["class", "entailment", "word", "phrase"]


class Run(Protocol):
    """Runs sequences through the model, in one precision."""

    def __call__(self, sequences: Sequences, words: Array | None = None, top: int = 1) -> Array:
        """Return the model's outputs at each output position: [positions, outputs].

        Args:
            sequences: The model's inputs.
            words: For a language model, the ids of the tokens whose logits are wanted.
            top: For the vocabulary head, how many of the likeliest of `words` to give.
        """


class Logits(NamedTuple):
    """A scorer's result for some rows."""

    values: Array  # [rows, labels]
    order_margins: Array | float = np.inf  # how near each logit came to filling its masks in another order


def log_sum_exp(values: Array, axis: int = -1) -> Array:
    """Return the log of the summed exponentials along an axis, without overflow."""
    return np.logaddexp.reduce(values, axis=axis)


def log_softmax(logits: Array) -> Array:
    """Return log-probabilities over the last axis."""
    return logits - log_sum_exp(logits)[..., None]


def mean_of(arrays: Array) -> Array:
    """Return the mean over the first axis, added up in order. numpy's own order depends on the other axes' sizes."""
    return reduce(np.add, arrays) / len(arrays)


class Scorer:
    """Renders rows to sequences, and turns the model's outputs for them into one logit for each label.

    The attributes declare what a scorer can do. Other code reads those, and never tests a scorer's type.

    Attributes:
        names: One name for each logit.
        prompts: The task's prompts for the model.
        ending: The output head that the model's graph needs.
        logit_kind: What a logit is made from. Training computes the same quantity with gradients.
        problem: What the model was trained for, if it brings its own labels.
        allows_sigmoid: Whether its single output may be a logit, as the model does not say that it is a number.
        default_calibration: The calibration for a task that names none.
        independent: Whether each logit is a yes-or-no of its own, and not relative to the others.
        separable: Whether scoring some labels costs less than scoring all.
        reads_pairs: Whether the text and the label must stand on either side of a `{sep}`.
        steps: About how many times `logits` calls `run`.
        runs_per_pass: About how many sequences it runs for each prompt.
    """

    names: list[str]
    prompts: Prompts
    ending: Ending = "words"
    logit_kind: LogitKind = "class"
    problem: Problem | None = None
    default_calibration: Calibration = "none"
    allows_sigmoid = False
    independent = False
    separable = False
    reads_pairs = False
    steps = 1
    runs_per_pass = 1.0
    _demonstration_bias: Array | None = None

    @property
    def cost(self) -> float:
        """About how many sequences a row needs."""
        return self.prompts.passes * self.runs_per_pass

    def render(self, rows: Sequence[Values], like: Values | None = None) -> Rendered:
        """Render every prompt of every row.

        Args:
            rows: Each row's field values.
            like: A row whose demonstrations all rows get, or `NO_DEMONSTRATIONS`. By default each row's are chosen.

        Returns:
            The token ids, and which rows were shortened or cannot be scored.
        """
        return self.prompts.render(rows, like=like)

    def room(self, row: Values) -> int:
        """Return how many more tokens of text the row's longest prompt could hold."""
        return self.prompts.room(row)

    def logits(self, rendered: Rendered, wanted: Array, run: Run) -> Logits:
        """Score rendered rows.

        Args:
            rendered: What `render` gave.
            wanted: Marks the logits that are needed: [rows, labels].
            run: Runs sequences through the model.

        Returns:
            A logit for each row and label. Those that are not wanted may be NaN.
        """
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
            stand_ins = self.prompts.demonstrator.typical_rows() or [None]
        logs = np.concatenate([self._log_probabilities(self.render(rows, like), run) for like in stand_ins])
        by_text = logs.reshape(len(logs), -1, len(texts), len(self.names))  # [prompts, choices, texts, labels]
        return log_softmax(log_sum_exp(by_text, axis=2)).mean(axis=0)

    def demonstration_bias(self, run: Run) -> Array:
        """Return the part of the content-free bias that demonstrations bring, as [labels]. It is measured once."""
        if self._demonstration_bias is None:
            self._demonstration_bias = (self.content_free(run) - self.content_free(run, with_demonstrations=False))[0]
        return self._demonstration_bias

    def _log_probabilities(self, rendered: Rendered, run: Run) -> Array:
        """Return each label's log-probability: [prompts, rows, labels]."""
        everything = np.ones((len(rendered.unfit), len(self.names)), bool)
        return log_softmax(self.logits(rendered, everything, run).values)[None]

    @staticmethod
    def _run_passes(rendered: Rendered, needed: Array, run: Run, words: Array | None = None) -> Array:
        """Run the prompts marked in `needed` [passes, rows]. Returns [passes, rows, outputs], with NaN for the rest."""
        outputs = run(rendered.sequences.take(np.flatnonzero(needed)), words)
        grid = np.full((*needed.shape, outputs.shape[1]), np.nan)
        grid[needed] = outputs
        return grid

    def _run_rows(self, rendered: Rendered, wanted: Array, run: Run, words: Array | None = None) -> Array:
        """Run every prompt of each row that has a wanted label. Returns [passes, rows, outputs]."""
        return self._run_passes(rendered, np.tile(wanted.any(axis=1), (self.prompts.passes, 1)), run, words)
