"""The scoring methods by name, and which of them suits a task and a model."""

from collections.abc import Callable
from dataclasses import dataclass

from toolkit.errors import ToolkitError, suggest
from toolkit.runtime.export import Described, Facts, Head
from toolkit.scoring import classifier, entailment, fill
from toolkit.scoring.cloze import Cloze
from toolkit.scoring.phrases import Phrases
from toolkit.scoring.pool import Pool
from toolkit.scoring.prompts import Prompts, up_to_label
from toolkit.scoring.scorer import Scorer
from toolkit.scoring.verbalizer import Verbalizer
from toolkit.task.spec import Task

_LANGUAGE_MODEL_TEMPLATES = {"masked-lm": "{text} Category: {label}.", "causal-lm": "Text: {text}\nCategory: {label}"}


@dataclass(frozen=True)
class ScorerSpec:
    """A scoring method: the tasks and models that it suits, and how to build its scorer."""

    name: str
    head: Head  # the kind of model that it runs
    takes_labels: bool  # whether the task names the labels
    default_template: str
    build: Callable[[Task, Described, Pool | None], Scorer]
    task_keys: tuple[str, ...] = ()  # The keys that it reads, of those that only some methods do.


def _build_language_model_scorer(task: Task, export: Described, pool: Pool | None) -> Scorer:
    """Where every label word is one token, a single pass scores them all without the vocabulary's softmax."""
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
            name="entailment",
            head="classifier",
            takes_labels=True,
            default_template=entailment.DEFAULT_TEMPLATE,
            build=lambda task, export, pool: entailment.Entailment(task, export),
            task_keys=("entailment", "contradiction"),
        ),
        ScorerSpec(
            name="classifier",
            head="classifier",
            takes_labels=False,
            default_template=classifier.DEFAULT_TEMPLATE,
            build=lambda task, export, pool: classifier.Classifier(task, export),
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
            task_keys=("instruction", "demonstrations"),
        ),
        ScorerSpec(
            name="fill",
            head="masked-lm",
            takes_labels=False,
            default_template=fill.DEFAULT_TEMPLATE,
            build=lambda task, export, pool: fill.Fill(task, export, fill.FillOptions()),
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


def find_scorer(task: Task, facts: Facts) -> ScorerSpec:
    """Find the scoring method for a task and a model.

    Args:
        task: The task, with or without labels.
        facts: The model's configuration.

    Returns:
        The first method in `SCORERS` that suits both.

    Raises:
        ToolkitError: If none does.
    """
    suited = [spec for spec in SCORERS.values() if spec.head == facts.head]
    for spec in suited:
        if spec.takes_labels == bool(task.labels):
            return spec
    if suited:
        raise ToolkitError(f"{task.model} is a language model with no labels of its own. Give it labels.")
    raise ToolkitError(f"{task.model} cannot score labels. Use an NLI model, a language model or a tuned classifier.")
