"""Scoring by a tuned sequence classifier, which brings its labels.

Its `problem_type` says whether it gives one label, several or a number. Pairs need a template such as
`{premise}{sep}{hypothesis}`. A regression model runs in fp32 unless the task gives its `range`.

A classifier with one output gives that raw number, unless a probability is asked for, which a `problem_type` of
`regression` refuses. The score is then the output's sigmoid. For a class named `spam`, a minimum score gives "spam" or
null, `none_label = "ham"` gives "spam" above 0.5 and else "ham", and `multi_label` gives ["spam"] or [].
"""

from toolkit.backends.export import ModelDescription
from toolkit.errors import ToolkitError
from toolkit.scoring.scorer import Logits, Prompts, RunModel, Scorer, mean_of
from toolkit.task.render import Rendered
from toolkit.task.spec import Task
from toolkit.task.template import Slot
from toolkit.tokens import Array

DEFAULT_TEMPLATE = "{text}"


class Classifier(Scorer):
    """Gives the logits of the model's classes, averaged over the task's templates.

    Args:
        task: A task with no labels.
        export: A sequence classifier.

    Raises:
        ToolkitError: If the template has a slot, two classes share a name, or an NLI model is given single texts.
    """

    def __init__(self, task: Task, export: ModelDescription) -> None:
        patterns = task.patterns(DEFAULT_TEMPLATE)
        if any(Slot.LABEL in pattern.parts for group in patterns for pattern in group):
            raise ToolkitError("The template has a {label}, but the task has no `labels`. Add them.")
        self.prompts = Prompts(task, export, patterns, lambda pattern: [pattern.parts])
        self.names = export.manifest.classes
        self.problem = export.manifest.problem
        self.independent = task.multi_label or self.problem == "multi-label"
        self.allows_sigmoid = self.problem == "regression" and not export.manifest.states_problem
        if len(set(self.names)) < len(self.names):
            raise ToolkitError(f"{task.model} gives two classes one name. Correct `id2label` in its config.json.")
        if len(task.fields) == 1 and any(name.lower().startswith("entail") for name in self.names):
            raise ToolkitError(
                f"{task.model} is an NLI model. Give it labels, or a template for pairs such as "
                "'{premise}{sep}{hypothesis}'."
            )

    def logits(self, rendered: Rendered, wanted: Array, run: RunModel) -> Logits:
        return Logits(mean_of(self._run_rows(rendered, wanted, run)))
