"""The examples that one training run sees."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from toolkit.distillation.targets import rearranged
from toolkit.errors import ToolkitError
from toolkit.examples.labelled import Labelled
from toolkit.scoring.demonstrations import same_text
from toolkit.task.answers import Answers
from toolkit.task.spec import Task
from toolkit.task.template import Values, field_names
from toolkit.train import splits
from toolkit.train.options import Options

log = logging.getLogger(__name__)

_MOST_DEV = 1000  # for each template of `template_by`


@dataclass(frozen=True)
class Data:
    train: list[Labelled]
    dev: list[Labelled]
    unlabelled: list[Values] = field(default_factory=list)

    def rearranged(self, source: Task, target: Task) -> "Data":
        def moved(examples: list[Labelled]) -> list[Labelled]:
            values = rearranged([example.values for example in examples], source, target)
            return [example._replace(values=own) for example, own in zip(examples, values, strict=True)]

        return Data(moved(self.train), moved(self.dev), rearranged(self.unlabelled, source, target))


def split(
    examples: list[Labelled],
    dev: list[Labelled] | None,
    task: Task,
    answers: Answers,
    options: Options,
    notices: bool = True,
) -> Data:
    """Draw what the options ask for. Given dev examples take the place of drawn ones."""
    lines, drawn_dev = [example.line for example in examples], []
    # Filling has no classes, so there each template counts as one.
    classes = [answers.classes(e.answer) or [e.values[-1] if task.template_by else ""] for e in examples]
    if options.shots:
        train, drawn_dev = (
            [examples[at] for at in own] for own in splits.per_class(lines, classes, options.shots, options.seed)
        )
    else:
        chosen = splits.in_all(lines, classes, options.total, options.seed) if options.total else range(len(examples))
        train = [examples[at] for at in chosen]
    if notices:
        _report_classes(train, answers, options)
    trained = {same_text(example.values) for example in train}
    dev = [example for example in (drawn_dev if dev is None else dev) if same_text(example.values) not in trained]
    groups = [[e.values[-1] if task.template_by else ""] for e in dev]
    few = splits.per_class([example.line for example in dev], groups, _MOST_DEV, options.seed)[0]
    return Data(train, [dev[at] for at in sorted(few)])


def _report_classes(train: Sequence[Labelled], answers: Answers, options: Options) -> None:
    if not train or answers.task_kind not in ("single-label", "multi-label"):
        return
    counts = Counter(name for example in train for name in answers.classes(example.answer))
    if answers.task_kind == "single-label" and len(counts) < 2:
        raise ToolkitError(f"Every example is of {next(iter(counts))!r}. Add examples of the other labels.")
    if absent := [name for name in filter(None, [*answers.names, answers.none_label]) if not counts[name]]:
        log.warning("There is no example of %s, so the model will seldom give it. Add some.", _listed(absent))
    if short := [name for name, count in counts.items() if count < (options.shots or 0)]:
        log.warning("There are fewer than %d examples of %s: using all there are.", options.shots, _listed(short))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + f" and {len(names) - 10} more" * (len(names) > 10)


def with_swapped_choices(data: Data, task: Task) -> Data:
    """Where two labels are two fields of the row, add each row with them exchanged, so that order teaches nothing."""
    own = [field_names(words) for words in task.all_patterns()[0].words.values()]
    if (
        [len(names) for names in own] != [1, 1]
        or own[0] == own[1]
        or Answers.of(task).task_kind != "single-label"
        or task.none_label
    ):
        return data
    first, second = (task.fields.index(name) for (name,) in own)
    other = dict(zip(task.labels, reversed(list(task.labels)), strict=True))

    def swapped(values: Values) -> Values:
        return tuple(values[{first: second, second: first}.get(at, at)] for at in range(len(values)))

    train = [*data.train, *(Labelled(e.line, swapped(e.values), other[e.answer]) for e in data.train)]
    return Data(train, data.dev, [*data.unlabelled, *map(swapped, data.unlabelled)])
