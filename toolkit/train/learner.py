"""A network with a task: its loss on labelled rows, and how well it answers others."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from toolkit.errors import ToolkitError
from toolkit.examples.labelled import Labelled
from toolkit.reporting import Advance, no_progress
from toolkit.scoring.fill import FillOptions
from toolkit.scoring.method import Method
from toolkit.scoring.pool import ExamplePool
from toolkit.scoring.scorer import batch_bias
from toolkit.task.answers import Answers
from toolkit.task.spec import Task
from toolkit.task.template import Values, word_ids
from toolkit.tokens import Array, Ragged, batches
from toolkit.train import loop, losses, measure
from toolkit.train.logits import label_logits, token_log_probabilities
from toolkit.train.measure import raw_logits
from toolkit.train.network import Network
from toolkit.train.options import Recipe

_NEGATIVES = 3  # the wrong labels that are drawn for a row, where each costs a pass
_OFFSET_ROWS = 128
_ROWS_AT_ONCE = 1024


class Learner:
    """Scores rows and computes losses for one task, with a network as it stands.

    Args:
        network: The model in training.
        task: The task.
        pool: The examples, if the task has demonstrations.
        published: Whether to use the papers' losses. Otherwise labels are smoothed, and words of several tokens get
            offsets.

    Attributes:
        offsets: What is added to the logits: [labels].
        has_offsets: Whether the task needs offsets.
    """

    def __init__(self, network: Network, task: Task, pool: ExamplePool | None = None, published: bool = True) -> None:
        self.network = network
        self.task = task
        self._published = published
        is_masked_lm = network.manifest.head == "masked-lm"
        self.answers = Answers.of(task, network.manifest.classes, network.manifest.problem)
        if self.answers.task_kind == "fill":
            self.method = Method.filling(task, network, FillOptions(top_k=1))
        else:
            self.method = Method.of(task, network, None, pool, [0.0] * len(task.labels) if is_masked_lm else None)
        self.scorer = self.method.scorer
        self._run = partial(network.run, output_head=self.scorer.output_head)
        self.offsets = np.zeros(len(self.scorer.names))
        # A masked LM's logits have no natural zero, and its sums over several tokens mostly measure length.
        keeps_length_bias = published or task.has_row_words or task.calibration != "none"
        removes_length_bias = self.scorer.logit_kind == "phrase" and not keeps_length_bias
        self.has_offsets = is_masked_lm and (self.scorer.independent or removes_length_bias)

    def logits(self, rows: Sequence[Values], advance: Advance = no_progress) -> Array:
        """Return the rows' logits with their offsets, before calibration: [rows, labels]."""
        return raw_logits(self.scorer, rows, self._run, advance) + self.offsets

    def score(self, examples: Sequence[Labelled]) -> float:
        """Return the task's metric on the examples."""
        if demonstrator := self.scorer.prompts.demonstrator:
            demonstrator.salt = 0  # These are the demonstrations that labelling would choose.
        logits = self.logits([example.values for example in examples])
        return measure.score(self.answers, self.method.decision, logits, examples)

    def too_long(self, rows: Sequence[Values]) -> Array:
        """Mark the rows that do not fit the model even with their texts cut: [rows]."""
        marks = np.zeros(len(rows), bool)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            marks[start : start + _ROWS_AT_ONCE] = self.scorer.render(rows[start : start + _ROWS_AT_ONCE]).too_long
        return marks

    def check_fit(self, examples: Sequence[Labelled]) -> None:
        """Raise ToolkitError if an example cannot be put to the model."""
        rows = [example.values for example in examples]
        if self.answers.task_kind == "fill":
            tokens = self._answer_tokens(examples)
            unusable = (tokens[:, 0] < 0) | (tokens == self.network.manifest.special_tokens.unknown).any(axis=1)
            unusable |= self.scorer.prompts.render(rows, (tokens >= 0).sum(axis=1) - 1).too_long
        else:
            unusable = self.too_long(rows)
        if unusable.any():
            raise ToolkitError(
                f"The example in line {examples[int(unusable.argmax())].line} cannot be put to the model: its answer, "
                "label words or entities are empty, too long, or unknown to the tokenizer. Correct or remove it."
            )

    def micro_batches(self, rows: Sequence[Values], sequences_each: int = 1) -> Iterator[Array]:
        """Yield the rows' indices in groups that are small enough for one backward pass."""
        lengths = np.array([self.scorer.prompts.tokens(row) * sequences_each for row in rows])
        return batches(lengths, "packed", self.network.batch_tokens)

    def fit_offsets(self, rows: Sequence[Values], examples: Sequence[Labelled]) -> None:
        """Centre each label's logit on the rows. An independent label then starts at its share of the examples."""
        self.offsets[:] = 0
        if not self.has_offsets:
            return
        self.offsets = -self.logits(rows[:: math.ceil(len(rows) / _OFFSET_ROWS)]).mean(axis=0)
        if self.scorer.independent:
            shares = (measure.targets(self.answers, examples).sum(axis=0) + 0.5) / (len(examples) + 1)
            self.offsets += np.log(shares / (1 - shares))

    def calibrated(self, rows: Sequence[Values], logits: Array) -> Array:
        """Return the rows' logits less the bias that the task's calibration measures, as labelling would."""
        if self.method.calibration == "content-free":
            return logits - self.scorer.content_free(self._run)[self.scorer.prompts.choices(rows)]
        if self.method.calibration == "batch":
            return logits - batch_bias(logits)
        return logits

    def smoothing(self, examples: int) -> float:
        """Return the label smoothing for so many examples. With under 50, smoothing did worse than none."""
        if self._published or self.answers.task_kind == "regression" or examples < 50:
            return 0
        return min(0.2, 2 / examples**0.5)

    def loss(self, examples: Sequence[Labelled]) -> loop.Loss:
        """Return the loss on these examples."""
        if self.answers.task_kind == "fill":
            return self._filling_loss(examples)
        rows = [example.values for example in examples]
        return self.loss_towards(rows, measure.targets(self.answers, examples), smoothing=self.smoothing(len(rows)))

    def loss_towards(
        self, rows: Sequence[Values], targets: Array, temperature: float = 1.0, smoothing: float = 0.0
    ) -> loop.Loss:
        """Return a loss that moves the rows' scores towards targets.

        Args:
            rows: Each row's field values.
            targets: Probabilities, or for a model with one output its value: [rows, labels].
            temperature: Divides the logits, for soft targets.
            smoothing: The share of probability that is spread over all labels.
        """
        scorer = self.scorer
        network = self.network
        is_regression = self.answers.task_kind == "regression"
        # Pushing down a label that no example has would only teach the model never to give it.
        is_trained = targets.any(axis=0) | (is_regression or scorer.independent)
        samples_negatives = network.manifest.head == "classifier" and bool(self.task.labels)

        def summed_loss(logits: Tensor, part_targets: Tensor) -> Tensor:
            if scorer.independent:
                return losses.binary_cross_entropy(logits, part_targets, temperature)
            if len(scorer.names) == 1:
                return (logits - part_targets).square().sum()
            if scorer.logit_kind == "phrase" and not is_regression:
                return losses.hinge(logits, part_targets)
            return losses.kl_divergence(logits, part_targets, temperature, smoothing)

        def loss(batch: Array, random: np.random.Generator) -> Iterator[Tensor]:
            if scorer.prompts.demonstrator:
                scorer.prompts.demonstrator.salt = int(random.integers(2**63))
            wanted = np.tile(is_trained, (len(batch), 1))
            sequences_each = 1
            if samples_negatives:
                is_positive = targets[batch] > 0
                draws = np.where(wanted & ~is_positive, random.random(wanted.shape), np.inf)
                wanted &= is_positive | (draws.argsort(axis=1).argsort(axis=1) < _NEGATIVES)
                sequences_each = int(wanted.sum(axis=1).max())
            for part in self.micro_batches([rows[index] for index in batch], sequences_each):
                logits = label_logits(network, scorer, [rows[index] for index in batch[part]], wanted[part], random)
                logits = logits + network.tensor(self.offsets)
                yield summed_loss(logits, network.tensor(targets[batch[part]])) / len(batch)

        return loss

    def _answer_tokens(self, examples: Sequence[Labelled]) -> Array:
        """Return the token ids of a filling task's answers: [examples, tokens], padded with -1."""
        prompts = self.scorer.prompts
        choices = prompts.choices([example.values for example in examples])
        ids = [
            word_ids(prompts.patterns[choice][0].parts, [example.answer], prompts.tokenizer)[0]
            for example, choice in zip(examples, choices, strict=True)
        ]
        return Ragged.from_lists(ids).padded(prompts.limit)

    def _filling_loss(self, examples: Sequence[Labelled]) -> loop.Loss:
        """Return cross-entropy over the whole vocabulary, with a mask for each of the answer's tokens."""
        answer_tokens = self._answer_tokens(examples)

        def loss(batch: Array, random: np.random.Generator) -> Iterator[Tensor]:
            for part in self.micro_batches([examples[index].values for index in batch]):
                rows = [examples[index].values for index in batch[part]]
                tokens = answer_tokens[batch[part]]
                queries = self.scorer.prompts.render(rows, (tokens >= 0).sum(axis=1) - 1).sequences
                yield -token_log_probabilities(self.network, queries, tokens[:, None]).sum() / len(batch)

        return loss

    def fit(
        self,
        examples: Sequence[Labelled],
        dev: Sequence[Labelled],
        recipes: Sequence[Recipe],
        seed: int,
        advance: Advance,
    ) -> float | None:
        """Train by each recipe from the same start, and keep the weights that do best on dev.

        Returns:
            Their score, or None if there are no dev examples.
        """
        network = self.network
        loss = self.loss(examples)
        evaluate = partial(self.score, dev) if dev else None
        initial_weights = network.snapshot(everything=True) if len(recipes) > 1 else {}
        best_score = None
        best_weights = {}
        for recipe in recipes:
            network.restore(initial_weights)
            score = loop.fit(network, recipe, loss, len(examples), seed, advance, evaluate)
            if best_score is None or (score or 0) > best_score:
                best_score = score
                best_weights = network.snapshot() if initial_weights else {}
        network.restore(best_weights)
        return best_score
