"""What a user can choose about training, and the schedules that follow from it.

Both presets use AdamW with linear decay, and clip the gradient's norm at 1. For n examples, `laptop` has these:

    finetune     180/√n passes, from 2 to 12 and at most n/4, and at least 30 steps. Batch 8, or 16 from 200 examples.
                 Rate 2e-5 up to 38 examples, rising to 5e-5 at 96. With `range`, at least 100 steps at 5e-5.
    soft         5 passes, from 100 to 1,000 steps. Batch 16, rate 3e-3. With `--tune-model`, as finetune, and 1e-3 for
                 the vectors.
    pet          Half of finetune's steps and at least 20, with an unlabelled row for every two examples. The classifier
                 has 2 passes, batch 16 and rate 5e-5.
    contrastive  4 passes, from 30 to 600 steps. Batch 16, or 32 from 200 texts. Rate 2e-4, labels smoothed by 0.1.
    knowprompt   As finetune, with 1e-3 for the virtual words.

`laptop` freezes the embeddings and the lower half of the layers, which about halves the time. From 50 examples it
smooths the labels by 2/√n, and at most 0.2, so such a model seldom scores above 0.9. Its rates are for a hidden size of
768, and a narrower model gets higher ones. Words of several tokens each get a constant added, so that none leads at the
start for being short. The bundle keeps those offsets, and its checkpoint does not.

`paper` has the published settings, and is refused for contrastive:

    finetune     1,000 steps. Dev chooses among batches of 2, 4 and 8 and rates of 1e-5, 2e-5 and 5e-5. Without dev, 8
                 and 1e-5.
    soft         10 passes, without Adam's bias correction. With `--tune-model`, batch 2 and 2e-6 for the model.
    pet          3 repeats of 1,000 steps, of 4 examples and 12 unlabelled rows, at 1e-5. 10,000 rows for each label,
                 and iPET goes on to 1,000 examples. The classifier has 5,000 steps, batch 16 and rate 1e-5.
    knowprompt   10 passes, batch 64, rate 3e-5.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, get_args

from toolkit.errors import UsageError, flag, suggest

MethodName = Literal["auto", "adaptive", "contrastive", "finetune", "soft", "pet", "ipet", "knowprompt", "linear"]
Preset = Literal["laptop", "paper"]
Stage = Literal["finetune", "soft", "pattern", "distill", "knowprompt", "contrastive"]

_RATE = 5e-5
ENCODER_METHODS = ("auto", "adaptive", "contrastive")
_ONLY_FOR = {
    "demonstrations": ("auto", "finetune", "soft"),
    "dev": (*ENCODER_METHODS, "finetune", "soft", "knowprompt"),
    "random_vectors": ("soft",),
    "tune_model": ("soft",),
    "generations": ("ipet",),
    **dict.fromkeys(["unlabeled", "unlabeled_rows"], (*ENCODER_METHODS, "pet", "ipet")),
    **dict.fromkeys(["student", "repeats"], ("pet", "ipet")),
}
_SCHEDULE = ("steps", "batch_size", "rate")
_NOT_FOR_LINEAR = ("shots", "total", *_SCHEDULE)
_COUNTS = ("shots", "total", "steps", "batch_size", "random_vectors", "unlabeled_rows", "generations", "repeats")


@dataclass(frozen=True)
class Recipe:
    """One training run's schedule."""

    steps: int
    batch: int
    rate: float  # of the model's weights; 0 freezes them
    vector_rate: float = 1e-3
    warmup: float = 0.1  # a share of the steps
    weight_decay: float = 0.01
    frozen: float = 0.5  # the share of the layers, from the bottom, that is not tuned; with any, the embeddings too
    bias_correction: bool = True  # in Adam
    checks: tuple[float, ...] = (0.5, 0.75, 1.0)  # when to score the dev examples, as shares of the steps
    unlabelled: int = 0  # rows a step for the auxiliary MLM loss


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `toolkit train`, which `train_bundle` describes."""

    method: MethodName = "auto"
    preset: Preset = "laptop"
    seed: int = 13
    shots: int | None = None
    total: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    rate: float | None = None
    demonstrations: bool = False
    random_vectors: int | None = None
    tune_model: bool = False
    unlabeled_rows: int | None = None
    student: str | None = None
    generations: int | None = None
    repeats: int | None = None

    @property
    def published(self) -> bool:
        """Whether to follow the papers' settings."""
        return self.preset == "paper"

    @property
    def schedule_flags(self) -> list[str]:
        """The flags of the given options that set a schedule, and so ask for some model to be tuned."""
        return [flag(name) for name in _SCHEDULE if getattr(self, name) is not None] + self._preset_flags

    @property
    def _preset_flags(self) -> list[str]:
        return ["--preset paper"] if self.published else []

    def check(self, **files: object) -> None:
        """Raise UsageError if the options, with the files given by keyword, are out of range or do not go together."""
        for value, kind in ((self.method, MethodName), (self.preset, Preset)):
            if value not in get_args(kind):
                raise UsageError(f"There is no method or preset {value!r}. {suggest(value, get_args(kind))}")
        given = vars(self) | {name: file is not None for name, file in files.items()}
        for name, methods in _ONLY_FOR.items():
            if given.get(name) and self.method not in methods:
                named = " or ".join(method for method in methods if method != "auto")
                raise UsageError(f"{flag(name)} goes with --method {named}. Remove it, or use that.")
        if self.method == "adaptive" and self.schedule_flags:
            raise UsageError(
                f"{self.schedule_flags[0]} does not apply to --method adaptive, which tunes no model. Remove it."
            )
        if self.method == "contrastive" and self.published:
            raise UsageError("--preset paper does not apply to contrastive tuning, which has one schedule. Remove it.")
        if self.unlabeled_rows and "unlabeled" in files and not given["unlabeled"]:
            raise UsageError("--unlabeled-rows is the size of a sample of --unlabeled FILE. Add that, or remove it.")
        if self.method == "linear":
            refused = [flag(name) for name in _NOT_FOR_LINEAR if given[name] is not None]
            if refused := refused + self._preset_flags:
                raise UsageError(
                    f"{refused[0]} does not apply to --method linear, which learns from all rows on a fixed schedule. "
                    "Remove it."
                )
        for name in _COUNTS:
            if given[name] is not None and given[name] < 1:
                raise UsageError(f"{flag(name)} is {given[name]}; it must be at least 1.")
        if self.rate is not None and not 0 < self.rate < 1:
            raise UsageError(f"--rate is {self.rate}. Give a small positive number, such as 2e-5.")
        if self.shots and self.total:
            raise UsageError("--shots counts examples for each class, and --total in all. Give one of them.")

    def recipes(self, stage: Stage, examples: int, width: int, is_regression: bool = False) -> list[Recipe]:
        """Return the recipes to try. If there are several, the dev examples choose among them.

        Args:
            stage: What is trained.
            examples: The number of training examples.
            width: The model's hidden size.
            is_regression: Whether the answer is a number.
        """
        listed = _published(stage, examples, self.tune_model) if self.published else []
        recipes = listed or [_for_a_laptop(stage, examples, width, self.tune_model)]
        if stage == "distill":
            return recipes
        if is_regression and not listed and recipes[0].rate:  # A scale takes longer to learn than a boundary.
            recipes = [replace(recipes[0], steps=max(recipes[0].steps, 100), rate=_RATE * 768 / width)]
        return list(dict.fromkeys(map(self._adjusted, recipes)))

    def _adjusted(self, recipe: Recipe) -> Recipe:
        if self.rate:
            recipe = replace(recipe, rate=self.rate) if recipe.rate else replace(recipe, vector_rate=self.rate)
        return replace(recipe, steps=self.steps or recipe.steps, batch=self.batch_size or recipe.batch)


def _for_a_laptop(stage: Stage, examples: int, width: int, tune_model: bool) -> Recipe:
    """More examples get more steps and fewer passes. They bear a higher rate, and so does a narrower model."""
    rate = _RATE * min(max(examples / 96, 0.4), 1) * 768 / width
    if stage == "distill":
        return Recipe(max(2 * examples // 16, 100), 16, _RATE * (768 / width) ** 1.5)
    if stage == "contrastive":
        batch = 16 if examples < 200 else 32
        return Recipe(min(max(round(4 * examples / batch), 30), 600), batch, 2e-4 * 768 / width, frozen=0.75)
    if stage == "soft" and not tune_model:
        return Recipe(
            int(min(max(5 * examples / 16, 100), 1000)), 16, 0, 3e-3, weight_decay=0, checks=(0, 0.5, 0.75, 1)
        )
    batch = 8 if examples < 200 else 16
    epochs = min(max(180 / math.sqrt(examples), 2), 12, examples / 4)
    if stage == "pattern":
        return Recipe(max(round(epochs * examples / batch / 2), 20), batch, rate, unlabelled=batch // 2)
    return Recipe(max(round(epochs * examples / batch), 30), batch, rate)


def _published(stage: Stage, examples: int, tune_model: bool) -> list[Recipe]:
    def epochs(count: int, batch: int) -> int:
        return math.ceil(count * examples / batch)

    def evenly(count: int, first: int = 1) -> tuple[float, ...]:
        return tuple(at / count for at in range(first, count + 1))

    whole = Recipe(1000, 8, 1e-5, warmup=0, frozen=0)
    if stage == "finetune":
        grid = [(batch, rate) for batch in (8, 4, 2) for rate in (1e-5, 2e-5, 5e-5)]
        return [replace(whole, batch=batch, rate=rate, weight_decay=0, checks=evenly(10)) for batch, rate in grid]
    if stage == "soft":
        batch, rate = (2, 2e-6) if tune_model else (16, 0)
        return [
            Recipe(
                epochs(10, batch),
                batch,
                rate,
                3e-3,
                weight_decay=0,
                frozen=0,
                bias_correction=False,
                checks=evenly(30, 0),
            )
        ]
    if stage == "knowprompt":
        return [Recipe(epochs(10, 64), 64, 3e-5, 3e-5, frozen=0, checks=evenly(10))]
    return [replace(whole, batch=4, unlabelled=12) if stage == "pattern" else replace(whole, steps=5000, batch=16)]
