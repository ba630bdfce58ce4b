"""The registry of scoring methods, and how one is matched with a task and a model.

The model decides how `{label}` is scored, and the task how to decide.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from msgspec import structs

from toolkit.backends.export import Export, Head, ModelConfig, ModelDescription
from toolkit.errors import ToolkitError, UsageError, suggest
from toolkit.scoring import classifier, entailment, fill, similarity
from toolkit.scoring.adaptive import Adaptive
from toolkit.scoring.cloze import Cloze, Verbalizer
from toolkit.scoring.decisions import (
    Decision,
    MultiLabel,
    Regression,
    SingleLabel,
    SingleLabelOrNone,
    SingleLabelOrRest,
    SingleOutput,
)
from toolkit.scoring.fill import Fill, FillOptions
from toolkit.scoring.head import AdaptiveHead
from toolkit.scoring.phrases import Phrases
from toolkit.scoring.pool import ExamplePool
from toolkit.scoring.scorer import Prompts, RunModel, Scorer, up_to_label
from toolkit.scoring.top_answers import TopAnswers
from toolkit.task.render import Rendered
from toolkit.task.spec import Calibration, Demonstrations, Task
from toolkit.tokens import Array

log = logging.getLogger(__name__)

_LANGUAGE_MODEL_TEMPLATES = {"masked-lm": "{text} Category: {label}.", "causal-lm": "Text: {text}\nCategory: {label}"}

# These keys only describe a model, so the answers are what the task asks for whether or not they are read.
_DESCRIPTIVE_KEYS = ("entailment", "contradiction")
_MODEL_KINDS = {"masked-lm": "masked language models", "causal-lm": "causal models", "classifier": "NLI models"}
# The keys of [demonstrations] that each `select` does not read.
_UNREAD_BY_SELECT = {"nearest": ("candidates",), "random": ("encoder",), "fixed": ("candidates", "encoder")}


@dataclass(frozen=True)
class ScorerSpec:
    """A scoring method: the tasks and models that it suits, and how to build its scorer."""

    name: str
    head: Head  # the kind of model that it runs
    takes_labels: bool  # whether the task names the labels
    default_template: str
    build: Callable[[Task, ModelDescription, ExamplePool | None, Export | None], Scorer]  # The last is an encoder.
    task_keys: tuple[str, ...] = ()  # The keys that it reads, of those that only some methods do.
    takes_encoder: bool = False  # whether the task names a sentence encoder beside its model


def _build_adaptive(task: Task, export: ModelDescription, pool: ExamplePool | None, encoder: Export | None) -> Scorer:
    if encoder is None:
        raise ToolkitError("`encoder` is for labelling with the adaptive method, which is not trained. Remove it.")
    return Adaptive(task, export, encoder)


def _build_language_model_scorer(
    task: Task, export: ModelDescription, pool: ExamplePool | None, encoder: Export | None
) -> Scorer:
    """Where every label word is one token, a single pass scores them all without the vocabulary's softmax."""
    if task.chat:
        from toolkit.scoring.chat import chat_prompts

        prompts = chat_prompts(task, export, pool)
    else:
        patterns = task.patterns(_LANGUAGE_MODEL_TEMPLATES[export.manifest.head])
        prompts = Prompts(task, export, patterns, up_to_label(export), pool)
    verbalizer = Verbalizer(prompts, task.has_row_words)
    if verbalizer.longest > 1 or verbalizer.per_row:
        return Phrases(prompts, verbalizer, task)
    return Cloze(prompts, verbalizer, export.manifest.vocabulary_size)


SCORERS = {
    spec.name: spec
    for spec in (
        ScorerSpec(
            name="adaptive",
            head="classifier",
            takes_labels=True,
            takes_encoder=True,
            default_template=entailment.DEFAULT_TEMPLATE,
            build=_build_adaptive,
            task_keys=("encoder", "entailment", "contradiction"),
        ),
        ScorerSpec(
            name="entailment",
            head="classifier",
            takes_labels=True,
            default_template=entailment.DEFAULT_TEMPLATE,
            build=lambda task, export, *_: entailment.Entailment(task, export),
            task_keys=("entailment", "contradiction"),
        ),
        ScorerSpec(
            name="classifier",
            head="classifier",
            takes_labels=False,
            default_template=classifier.DEFAULT_TEMPLATE,
            build=lambda task, export, *_: classifier.Classifier(task, export),
        ),
        ScorerSpec(
            name="cloze",
            head="masked-lm",
            takes_labels=True,
            default_template=_LANGUAGE_MODEL_TEMPLATES["masked-lm"],
            build=_build_language_model_scorer,
            task_keys=("decoding", "masks", "demonstrations"),
        ),
        ScorerSpec(
            name="in-context",
            head="causal-lm",
            takes_labels=True,
            default_template=_LANGUAGE_MODEL_TEMPLATES["causal-lm"],
            build=_build_language_model_scorer,
            task_keys=("instruction", "chat", "demonstrations"),
        ),
        ScorerSpec(
            name="similarity",
            head="sentence-encoder",
            takes_labels=True,
            default_template=similarity.DEFAULT_TEMPLATES[0],
            build=lambda task, export, *_: similarity.Similarity(task, export),
        ),
        ScorerSpec(
            name="fill",
            head="masked-lm",
            takes_labels=False,
            default_template=fill.DEFAULT_TEMPLATE,
            build=lambda task, export, *_: fill.Fill(task, export, fill.FillOptions()),
        ),
    )
}


def get_scorer(name: str) -> ScorerSpec:
    """Look up a scoring method.

    Args:
        name: A key of `SCORERS`, such as "entailment".

    Returns:
        The method of that name.

    Raises:
        ToolkitError: If there is none.
    """
    if name not in SCORERS:
        raise ToolkitError(f"There is no scoring method {name!r}. {suggest(name, SCORERS)}")
    return SCORERS[name]


def find_scorer(task: Task, model_config: ModelConfig) -> ScorerSpec:
    """Find the scoring method for a task and a model.

    Args:
        task: The task, with or without labels.
        facts: The model's configuration.

    Returns:
        The first method in `SCORERS` that suits both.

    Raises:
        ToolkitError: If none does.
    """
    suited = [spec for spec in SCORERS.values() if spec.head == model_config.head]
    for spec in suited:
        if spec.takes_labels == bool(task.labels) and (task.encoder or not spec.takes_encoder):
            return spec
    kind = "sentence encoder" if model_config.head == "sentence-encoder" else "language model"
    raise ToolkitError(f"{task.model} is a {kind} with no labels of its own. Give it labels.")


def check_task_keys(task: Task, spec: ScorerSpec) -> None:
    """Refuse the keys that ask for what the method cannot do, and warn of those that merely have no effect.

    Args:
        task: The task.
        spec: The method that will score it.

    Raises:
        ToolkitError: If the task has a key that only other methods can follow.
    """
    for key in task.given:
        heads = dict.fromkeys(other.head for other in SCORERS.values() if key in other.task_keys)
        if not heads or key in spec.task_keys or getattr(task, key) == "":
            continue
        kinds = " and ".join(_MODEL_KINDS[head] for head in heads)
        message = f"`{key}` does not apply to {task.model} here: it is for {kinds} with `labels`. Remove it."
        if key not in _DESCRIPTIVE_KEYS and getattr(task, key) is not False:
            raise ToolkitError(message)
        log.warning("%s", message)
    if task.demonstrations:
        _warn_of_unread_keys(task.demonstrations)


def _warn_of_unread_keys(settings: Demonstrations) -> None:
    for key in structs.fields(settings):
        if key.name in _UNREAD_BY_SELECT.get(settings.select, ()) and getattr(settings, key.name) != key.default:
            log.warning('With select = "%s", `%s` does not apply. Remove it.', settings.select, key.name)


def check_calibration(task: Task, scorer: Scorer, calibration: Calibration) -> None:
    """Refuse a calibration or a prior that cannot be applied.

    Args:
        task: The task.
        scorer: Its scorer.
        calibration: The task's calibration, or else the scorer's default.

    Raises:
        ToolkitError: If the labels have no fixed bias, or do not compete with each other.
    """
    if calibration != "none" and task.has_row_words:
        raise ToolkitError(
            "The labels' words come from each row, so they have no bias to calibrate. Remove `calibration`."
        )
    if calibration == "batch" and task.template_by:
        raise ToolkitError('Batch calibration cannot tell templates apart. With `template_by`, use "content-free".')
    if (scorer.independent or len(scorer.names) == 1) and (calibration != "none" or task.prior):
        raise ToolkitError(
            "`calibration` and `prior` weigh labels against each other, and here each is judged on its own. "
            "Remove them."
        )


@dataclass(frozen=True)
class Method:
    """All that turns a row into an answer, except the device and the plan."""

    scorer: Scorer
    decision: Decision
    calibration: Calibration
    log_prior: Array  # [labels], added to the logits
    windows: bool = False  # whether a text that is too long is scored in windows, or else truncated
    shows_demonstrations: bool = False

    @classmethod
    def filling(
        cls, task: Task, export: ModelDescription, options: FillOptions, min_score: float | None = None
    ) -> Self:
        """Build the method that fills a template's slot from a masked LM's vocabulary.

        Args:
            task: A task with no labels.
            export: The masked LM.
            options: How many answers to give, and which are allowed.
            min_score: The probability below which a row gets no answer.

        Returns:
            The method.

        Raises:
            ToolkitError: If the model is no masked LM, or the task has a key that filling does not read.
        """
        scorer = Fill(task, export, options)
        return cls(scorer, TopAnswers(scorer, options.top_k, min_score), "none", np.zeros(len(scorer.names)))

    @classmethod
    def of(
        cls,
        task: Task,
        export: ModelDescription,
        min_score: float | None = None,
        pool: ExamplePool | None = None,
        offsets: Sequence[float] | None = None,
        encoder: Export | None = None,
    ) -> Self:
        """Build the method that labels rows with this task and model.

        Args:
            task: The task.
            export: The model.
            min_score: The score below which a row gets no label.
            pool: The examples, if the task has demonstrations.
            offsets: A learned bias for each label's logit. With them a masked LM can judge each label on its own.
            encoder: The sentence encoder, if the task names one.

        Returns:
            The method.

        Raises:
            ToolkitError: If the task asks for something that the model cannot give.
        """
        spec = find_scorer(task, export.manifest)
        if spec is get_scorer("fill"):
            raise ToolkitError(
                f"{task.model} is a language model with no labels of its own. Give it labels, or use `toolkit fill`."
            )
        check_task_keys(task, spec)
        scorer = spec.build(task, export, pool, encoder)
        scorer.independent |= _takes_sigmoid(task, scorer, min_score, has_offsets=offsets is not None)
        decision = _build_decision(task, scorer, min_score)
        calibration = task.calibration or scorer.default_calibration
        check_calibration(task, scorer, calibration)
        log_prior = _log_prior(task, scorer.names) + np.array(offsets or 0)
        return cls(scorer, decision, calibration, log_prior, windows=task.long_text != "truncate" and not task.spans)

    def with_head(self, head: AdaptiveHead | None) -> Self:
        """Return the method that follows a plan's head, if that has one."""
        return replace(self, scorer=self.scorer.with_head(head)) if head else self

    def calibration_shift(self, rendered: Rendered, run: RunModel) -> Array | float:
        """Return what to add to the logits of rows that have no room for demonstrations.

        A plan's offsets subtract the content-free bias of prompts with demonstrations. Adding the demonstrations' part
        back leaves the bias of the bare prompt, which is what a long row and its windows are scored in.

        Args:
            rendered: The rows.
            run: Runs sequences in fp32.

        Returns:
            An array of shape [rows, labels], or 0 if no row needs a shift.
        """
        if self.calibration != "content-free" or rendered.demonstrations is None:
            return 0.0
        is_bare = (rendered.demonstrations < 0).all(axis=(1, 2))
        return np.outer(is_bare, self.scorer.demonstration_bias(run)) if is_bare.any() else 0.0


def default_template(task: Task, model_config: ModelConfig) -> str:
    """Return the template that this model uses for the task if the task gives none."""
    return find_scorer(task, model_config).default_template


def _takes_sigmoid(task: Task, scorer: Scorer, min_score: float | None, *, has_offsets: bool) -> bool:
    """Whether logits that would be ranked, or given as a number, are each to be read as a yes-or-no."""
    asks_yes_or_no = task.multi_label or task.none_label is not None
    if scorer.problem == "regression" and not scorer.allows_sigmoid and asks_yes_or_no:
        raise ToolkitError(
            f"{task.model} is a regression model, so `multi_label` and `none_label` do not apply. Remove them, or "
            "correct `problem_type` in its config.json."
        )
    if scorer.allows_sigmoid:
        # A single output is a number unless a probability is asked for.
        return not task.range and (asks_yes_or_no or min_score is not None)
    return has_offsets and asks_yes_or_no


def _build_decision(task: Task, scorer: Scorer, min_score: float | None) -> Decision:
    if task.range or (scorer.problem == "regression" and not scorer.independent):
        return _regression_decision(task, scorer, min_score)
    if not scorer.independent:
        return _ranking_decision(task, scorer, min_score)
    if task.none_label in scorer.names:
        raise ToolkitError(f"{task.none_label!r} is both a class of {task.model} and `none_label`. Give another name.")
    names = [*scorer.names, task.none_label] if task.none_label else scorer.names
    if task.multi_label or scorer.problem == "multi-label":
        return MultiLabel(names, min_score)
    if scorer.none_is_a_class:
        return SingleLabelOrRest(names, min_score)
    return SingleLabelOrNone(names, min_score) if task.none_label else SingleOutput(names, min_score)


def _regression_decision(task: Task, scorer: Scorer, min_score: float | None) -> Decision:
    if min_score is not None:
        raise UsageError("A regression task gives numbers, which have no score. Leave out the minimum score.")
    if len(scorer.names) != 2 and scorer.problem != "regression":
        raise ToolkitError(
            f"`range` needs two labels, the low pole and then the high one; there are {len(scorer.names)}."
        )
    return Regression(scorer.names, task.range)


def _ranking_decision(task: Task, scorer: Scorer, min_score: float | None) -> Decision:
    names = scorer.names
    if task.multi_label or task.none_label:
        remedy = "add a label such as 'other'" if scorer.prompts.causal else "tune this one with `toolkit train`"
        raise ToolkitError(
            f"{task.model} only ranks labels against each other, so it cannot say that several apply, or none. "
            f"For `multi_label` and `none_label`, use an NLI model, or {remedy}."
        )
    if len(names) < 2:
        raise ToolkitError(
            f"With {names[0]!r} as the only label, every row would get it. Add a second label, or name the "
            "alternative with --none-label (`none_label` in a task)."
        )
    return SingleLabel(names, min_score)


def _log_prior(task: Task, names: list[str]) -> Array:
    if not task.prior:
        return np.zeros(len(names))
    for name in task.prior:
        if name not in names:
            raise ToolkitError(f"`prior` names {name!r}, which is no label. {suggest(name, names)}")
    if missing := [name for name in names if name not in task.prior]:
        raise ToolkitError(f"`prior` has no share for {', '.join(map(repr, missing))}. Give one for every label.")
    return np.log([task.prior[name] for name in names])
