"""The public entry points, which wire the other packages together."""

from toolkit.api.bundles import export
from toolkit.api.filler import Filler
from toolkit.api.labeler import Labeler
from toolkit.jobs.summary import Summary
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.plan import Plan
from toolkit.task.spec import Demonstrations, Task

__all__ = ["Demonstrations", "Filler", "Labeler", "Plan", "Prediction", "Summary", "Task", "export"]
