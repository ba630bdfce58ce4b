"""Check a task's keys against its scoring method, so that none is silently ignored."""

import logging

from msgspec import structs

from toolkit.errors import ToolkitError
from toolkit.scoring.registry import SCORERS, ScorerSpec
from toolkit.scoring.scorer import Scorer
from toolkit.task.spec import Calibration, Demonstrations, Task

log = logging.getLogger(__name__)

# These keys only describe a model, so the answers are what the task asks for whether or not they are read.
_DESCRIPTIVE_KEYS = ("entailment", "contradiction")
_MODEL_KINDS = {"masked-lm": "masked language models", "causal-lm": "causal models", "classifier": "NLI models"}
# The keys of [demonstrations] that each `select` does not read.
_UNREAD_BY_SELECT = {"nearest": ("candidates",), "random": ("encoder",), "fixed": ("candidates", "encoder")}


def check_task_keys(task: Task, spec: ScorerSpec) -> None:
    """Refuse the keys that ask for what the method cannot do, and warn of those that merely have no effect.

    Args:
        task: The task.
        spec: The method that will score it.

    Raises:
        ToolkitError: If the task has a key that only other methods can follow.
    """
    for key in task.given:
        heads = [other.head for other in SCORERS.values() if key in other.task_keys]
        if not heads or key in spec.task_keys or getattr(task, key) == "":
            continue
        kinds = " and ".join(_MODEL_KINDS[head] for head in heads)
        message = f"`{key}` does not apply to {task.model} here: it is for {kinds} with `labels`. Remove it."
        if key not in _DESCRIPTIVE_KEYS:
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
