"""A network with a task: its loss on labelled rows, and how well it answers others."""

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
from toolkit.scoring.scorer import log_softmax
from toolkit.task.answers import Answers
from toolkit.task.spec import Task
from toolkit.task.template import Values, word_ids
from toolkit.tokens import Array, Ragged, batches
from toolkit.train import loop, losses, measure
from toolkit.train.logits import label_logits, masked_logs
from toolkit.train.measure import raw_logits
from toolkit.train.network import Network
from toolkit.train.options import Recipe

_RIVALS = 3  # wrong labels drawn for a row, where each costs a pass


class Learner:
    def __init__(self, network: Network, task: Task, pool: ExamplePool | None = None, published: bool = True) -> None:
        """Unless the `published` losses are wanted, labels are smoothed and words of several tokens start level."""
        self._published = published
        model_config, self.network, self.task = network.manifest, network, task
        self.answers = Answers.of(task, model_config.classes, model_config.problem)
        if self.answers.task_kind == "fill":
            self.method = Method.filling(task, network, FillOptions(top_k=1))
        else:
            self.method = Method.of(
                task, network, None, pool, [0.0] * len(task.labels) if model_config.head == "masked-lm" else None
            )
        self.scorer = self.method.scorer
        self._run = partial(network.run, output_head=self.scorer.output_head)
        self.offsets = np.zeros(len(self.scorer.names))
        # A masked LM's logits have no natural zero, and its sums over several tokens mostly measure length.
        uneven = self.scorer.logit_kind == "phrase" and not (
            published or task.has_row_words or task.calibration != "none"
        )
        self.has_offsets = model_config.head == "masked-lm" and (self.scorer.independent or uneven)

    def logits(self, rows: Sequence[Values], advance: Advance = no_progress) -> Array:
        return raw_logits(self.scorer, rows, self._run, advance) + self.offsets

    def score(self, examples: Sequence[Labelled]) -> float:
        if demonstrator := self.scorer.prompts.demonstrator:
            demonstrator.salt = 0
        return measure.score(self.answers, self.method.decision, self.logits([e.values for e in examples]), examples)

    def too_long(self, rows: Sequence[Values]) -> Array:
        parts = [self.scorer.render(rows[start : start + 1024]).too_long for start in range(0, len(rows), 1024)]
        return np.concatenate([np.zeros(0, bool), *parts])

    def check_fit(self, examples: Sequence[Labelled]) -> None:
        rows = [example.values for example in examples]
        if self.answers.task_kind == "fill":
            tokens = self._answer_tokens(examples)
            too_long = (tokens[:, 0] < 0) | (tokens == self.network.manifest.special_tokens.unknown).any(axis=1)
            too_long |= self.scorer.prompts.render(rows, (tokens >= 0).sum(axis=1) - 1).too_long
        else:
            too_long = self.too_long(rows)
        if too_long.any():
            raise ToolkitError(
                f"The example in line {examples[int(too_long.argmax())].line} cannot be put to the model: its answer, "
                "label words or entities are empty, too long, or unknown to the tokenizer. Correct or remove it."
            )

    def parts(self, rows: Sequence[Values], sequences_each: int = 1) -> Iterator[Array]:
        """Groups of rows that are small enough for one backward pass."""
        lengths = np.array([self.scorer.prompts.tokens(row) * sequences_each for row in rows])
        return batches(lengths, "packed", self.network.batch_tokens)

    def level(self, rows: Sequence[Values], examples: Sequence[Labelled]) -> None:
        """Set the offsets so that on these rows no label leads; for a yes-or-no, so that each starts at its share."""
        self.offsets[:] = 0
        if self.has_offsets:
            self.offsets = -self.logits(rows[:: -(-len(rows) // 128)]).mean(axis=0)
        if self.has_offsets and self.scorer.independent:
            shares = (measure.targets(self.answers, examples).sum(axis=0) + 0.5) / (len(examples) + 1)
            self.offsets += np.log(shares / (1 - shares))

    def calibrated(self, rows: Sequence[Values], logits: Array) -> Array:
        if self.method.calibration == "content-free":
            return logits - self.scorer.content_free(self._run)[self.scorer.prompts.choices(rows)]
        return logits - log_softmax(logits).mean(axis=0) if self.method.calibration == "batch" else logits

    def smoothing(self, examples: int) -> float:
        """Few examples warrant no certainty. With very few, holding their scores down did worse than fitting them."""
        plain = self._published or self.answers.task_kind == "regression" or examples < 50
        return 0 if plain else min(0.2, 2 / examples**0.5)

    def loss(self, examples: Sequence[Labelled]) -> loop.Loss:
        if self.answers.task_kind == "fill":
            return self._filling_loss(examples)
        rows, targets = [example.values for example in examples], measure.targets(self.answers, examples)
        return self.loss_towards(rows, targets, smoothing=self.smoothing(len(rows)))

    def loss_towards(
        self, rows: Sequence[Values], targets: Array, temperature: float = 1.0, smoothing: float = 0.0
    ) -> loop.Loss:
        scorer, network, is_number = self.scorer, self.network, self.answers.task_kind == "regression"
        # Pushing down a label that no example has would only teach the model never to give it.
        known = targets.any(axis=0) | (is_number or scorer.independent)
        sampled = network.manifest.head == "classifier" and bool(self.task.labels)

        def of(logits: Tensor, wanted: Tensor) -> Tensor:
            if scorer.independent:
                return losses.yes_or_no(logits, wanted, temperature)
            if len(scorer.names) == 1:
                return (logits - wanted).square().sum()
            if scorer.logit_kind == "phrase" and not is_number:
                return losses.hinge(logits, wanted)
            return losses.divergence(logits, wanted, temperature, smoothing)

        def loss(batch: Array, random: np.random.Generator) -> Iterator[Tensor]:
            if scorer.prompts.demonstrator:
                scorer.prompts.demonstrator.salt = int(random.integers(2**63))
            wanted = np.tile(known, (len(batch), 1))
            if sampled:
                right = targets[batch] > 0
                draws = np.where(wanted & ~right, random.random(wanted.shape), np.inf)
                wanted &= right | (draws.argsort(axis=1).argsort(axis=1) < _RIVALS)
            for part in self.parts([rows[at] for at in batch], wanted.sum(axis=1).max() if sampled else 1):
                logits = label_logits(network, scorer, [rows[at] for at in batch[part]], wanted[part], random)
                yield of(logits + network.tensor(self.offsets), network.tensor(targets[batch[part]])) / len(batch)

        return loss

    def _answer_tokens(self, examples: Sequence[Labelled]) -> Array:
        prompts = self.scorer.prompts
        choices = prompts.choices([example.values for example in examples])
        ids = [
            word_ids(prompts.patterns[choice][0].parts, [example.answer], prompts.tokenizer)[0]
            for example, choice in zip(examples, choices, strict=True)
        ]
        return Ragged.from_lists(ids).padded(prompts.limit)

    def _filling_loss(self, examples: Sequence[Labelled]) -> loop.Loss:
        """Cross-entropy over the whole vocabulary, with a mask for each of the answer's tokens."""
        tokens = self._answer_tokens(examples)

        def loss(batch: Array, random: np.random.Generator) -> Iterator[Tensor]:
            for part in self.parts([examples[at].values for at in batch]):
                rows, own = [examples[at].values for at in batch[part]], tokens[batch[part]]
                queries = self.scorer.prompts.render(rows, (own >= 0).sum(axis=1) - 1).sequences
                yield -masked_logs(self.network, queries, own[:, None]).sum() / len(batch)

        return loss

    def fit(
        self,
        examples: Sequence[Labelled],
        dev: Sequence[Labelled],
        recipes: Sequence[Recipe],
        seed: int,
        advance: Advance,
    ) -> float | None:
        """Train by each recipe from the same start, keep the best on dev, and return its score."""
        network, loss, judge = self.network, self.loss(examples), partial(self.score, dev) if dev else None
        start = network.snapshot(everything=True) if len(recipes) > 1 else {}
        best, kept = None, {}
        for recipe in recipes:
            network.restore(start)
            score = loop.fit(network, recipe, loss, len(examples), seed, advance, judge)
            if best is None or (score or 0) > best:
                best, kept = score, network.snapshot() if start else {}
        network.restore(kept)
        return best
