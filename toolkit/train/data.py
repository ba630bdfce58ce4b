"""The examples that one training run sees."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from toolkit.distillation.targets import rearranged
from toolkit.errors import ToolkitError
from toolkit.examples.labelled import Labelled
from toolkit.scoring.demonstrations import same_text
from toolkit.task.answers import Answers, TaskKind
from toolkit.task.spec import Task
from toolkit.task.template import Values, field_names
from toolkit.train import splits
from toolkit.train.options import ENCODER_METHODS, Options

log = logging.getLogger(__name__)

_MOST_DEV = 1000  # dev examples for each template of `template_by`


@dataclass(frozen=True)
class TrainingData:
    """Labelled examples to train on and to choose by, and unlabelled rows."""

    train: list[Labelled]
    dev: list[Labelled]
    unlabelled: list[Values] = field(default_factory=list)

    def rearranged(self, source: Task, target: Task) -> "TrainingData":
        """Convert all rows from the fields that `source` reads to those of `target`."""

        def moved(examples: list[Labelled]) -> list[Labelled]:
            values = rearranged([example.values for example in examples], source, target)
            return [example._replace(values=row) for example, row in zip(examples, values, strict=True)]

        return TrainingData(moved(self.train), moved(self.dev), rearranged(self.unlabelled, source, target))


def split(
    examples: list[Labelled],
    dev: list[Labelled] | None,
    task: Task,
    answers: Answers,
    options: Options,
    notices: bool = True,
) -> TrainingData:
    """Draw the training and dev examples that the options ask for. No text is in both.

    Args:
        examples: The examples to draw from.
        dev: Examples that take the place of drawn dev examples.
        task: The task.
        answers: Tells each example's classes.
        options: The seed, and how many examples to draw.
        notices: Whether to check the classes, and warn of those that have few examples.

    Raises:
        ToolkitError: All the training examples are of one class.
    """

    def template_of(example: Labelled) -> list[str]:
        return [example.values[-1] if task.template_by else ""]

    lines = [example.line for example in examples]
    # Filling has no classes, so there each template counts as one.
    classes = [answers.classes(example.answer) or template_of(example) for example in examples]
    train_indices: Sequence[int] = range(len(examples))
    dev_indices: Sequence[int] = []
    if options.shots:
        train_indices, dev_indices = splits.per_class(lines, classes, options.shots, options.seed)
    elif options.total:
        train_indices = splits.in_all(lines, classes, options.total, options.seed)
    train = [examples[index] for index in train_indices]
    if notices:
        _report_classes(train, answers, options)

    if dev is None:
        dev = [examples[index] for index in dev_indices]
    training_texts = {same_text(example.values) for example in train}
    dev = [example for example in dev if same_text(example.values) not in training_texts]
    kept, _ = splits.per_class([example.line for example in dev], list(map(template_of, dev)), _MOST_DEV, options.seed)
    return TrainingData(train, [dev[index] for index in sorted(kept)])


def _report_classes(train: Sequence[Labelled], answers: Answers, options: Options) -> None:
    if not train or answers.task_kind not in ("single-label", "multi-label"):
        return
    counts = Counter(name for example in train for name in answers.classes(example.answer))
    learns_from_names = options.method in ENCODER_METHODS
    check_class_counts(counts, list(counts) if learns_from_names else answers.all_names, answers.task_kind)
    if learns_from_names and (absent := [name for name in answers.names if name not in counts]):
        log.warning("There is no example of %s, so only the name is learned from. Add some.", _listed(absent))
    if short := [name for name, count in counts.items() if count < (options.shots or 0)]:
        log.warning("There are fewer than %d examples of %s: using all there are.", options.shots, _listed(short))


def check_class_counts(counts: Mapping[str, float], classes: Sequence[str], task_kind: TaskKind) -> None:
    """Warn of the classes that `counts` lacks, and raise `ToolkitError` if a choice among classes has only one."""
    if task_kind == "single-label" and len(counts) < 2:
        raise ToolkitError(f"Every example is of {next(iter(counts))!r}. Add examples of the other labels.")
    if absent := [name for name in classes if name not in counts]:
        log.warning("There is no example of %s, so the model will seldom give it. Add some.", _listed(absent))


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:10]))
    return f"{shown} and {len(names) - 10} more" if len(names) > 10 else shown


def with_swapped_choices(data: TrainingData, task: Task) -> TrainingData:
    """Where two labels are two fields of the row, add each row with them exchanged, so that order teaches nothing."""
    label_fields = [field_names(words) for words in task.all_patterns()[0].words.values()]
    are_two_fields = [len(names) for names in label_fields] == [1, 1] and label_fields[0] != label_fields[1]
    if not are_two_fields or Answers.of(task).task_kind != "single-label" or task.none_label:
        return data
    first, second = (task.fields.index(name) for (name,) in label_fields)
    other_label = dict(zip(task.labels, reversed(list(task.labels)), strict=True))

    def swapped(values: Values) -> Values:
        row = list(values)
        row[first], row[second] = row[second], row[first]
        return tuple(row)

    added = [Labelled(example.line, swapped(example.values), other_label[example.answer]) for example in data.train]
    return TrainingData([*data.train, *added], data.dev, [*data.unlabelled, *map(swapped, data.unlabelled)])
