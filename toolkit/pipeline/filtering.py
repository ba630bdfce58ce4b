"""Which rows `--only` writes."""

import logging
from collections.abc import Mapping, Sequence

from toolkit.errors import UsageError, suggest
from toolkit.pipeline.predictor import Predicted, Predictor
from toolkit.scoring.decisions import MultiLabel, Prediction, SingleLabel

log = logging.getLogger(__name__)


class RowFilter:
    """Matches the rows that get any of some labels. With a minimum score, it matches where their score reaches that.

    Args:
        wanted: Each is a label, `TASK=LABEL`, or the name of a yes-or-no task, which stands for `TASK=true`.
        predictors: The run's tasks, by name.

    Raises:
        UsageError: No task has such a label, or several do.
    """

    def __init__(self, wanted: Sequence[str], predictors: Mapping[str, Predictor]) -> None:
        if not wanted:
            raise UsageError("--only names no label. Give one, or leave it out.")
        self._labels = [_find(given, predictors) for given in wanted]  # each with the number of its task
        members = list(predictors.values())
        self._min_score = members[0].config.min_score
        has_rivals = any(isinstance(members[task].method.decision, SingleLabel) for task, _ in self._labels)
        if members[0].config.agreement and has_rivals and self._min_score is not None and self._min_score < 0.5:
            log.warning(
                "--agreement certifies each row's best label, and this --min-score also matches other labels by a "
                "student's scores. To keep a recall that `toolkit evaluate` assured, leave out --agreement."
            )

    def matches(self, predicted: Sequence[Predicted]) -> list[bool]:
        """Return whether each row matches, from each task's answers. A task's error matches none of its labels."""
        by_label = [
            [self._has(answer, label) for answer in predicted[task].predictions] for task, label in self._labels
        ]
        return list(map(any, zip(*by_label, strict=True)))

    def _has(self, prediction: Prediction, label: str) -> bool:
        if self._min_score is not None:
            return prediction.scores is not None and prediction.scores.get(label, 0) >= self._min_score
        return label in prediction.label if isinstance(prediction.label, list) else label == prediction.label


def _find(given: str, predictors: Mapping[str, Predictor]) -> tuple[int, str]:
    """Return the number of the task and the label that a value of `--only` stands for."""
    meanings: dict[str, list[tuple[int, str]]] = {}
    for number, (name, predictor) in enumerate(predictors.items()):
        decision = predictor.method.decision
        for label in decision.names if isinstance(decision, SingleLabel | MultiLabel) else ():
            is_yes = predictor.assets.is_yes_or_no and label == "true"
            for spelling in {label, f"{name}={label}", name if is_yes else label}:
                meanings.setdefault(spelling, []).append((number, label))
    if not meanings:
        raise UsageError("--only needs a task with a fixed list of labels. Leave it out.")
    if given not in meanings:
        plain = [spelling for spelling in meanings if ("=" in spelling) == ("=" in given)]
        remedy = "Repeat --only for each label." if "," in given else suggest(given, plain)
        raise UsageError(f"--only names {given!r}, which is no label of this run. {remedy}")
    if len(meanings[given]) > 1:
        choices = " or ".join(f"{list(predictors)[number]}={label}" for number, label in meanings[given])
        raise UsageError(f"--only names {given!r}, which several tasks have. Write {choices}.")
    return meanings[given][0]
