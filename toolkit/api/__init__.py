"""The public entry points, which wire the other packages together."""

from toolkit.api.bundles import export
from toolkit.api.evaluation import diagnose, evaluate, sample
from toolkit.api.filler import Filler
from toolkit.api.labeler import Labeler
from toolkit.api.search import Search, search_prompts
from toolkit.api.training import Training, train_bundle
from toolkit.corpus.source import Source
from toolkit.evaluation.diagnosis import Diagnosis
from toolkit.evaluation.results import Estimate, Evaluation
from toolkit.evaluation.sampling import Sample
from toolkit.jobs.summary import Summary
from toolkit.scoring.decisions import Prediction
from toolkit.scoring.plan import Plan
from toolkit.task.spec import Demonstrations, Task

__all__ = [
    "Demonstrations",
    "Diagnosis",
    "Estimate",
    "Evaluation",
    "Filler",
    "Labeler",
    "Plan",
    "Prediction",
    "Sample",
    "Search",
    "Source",
    "Summary",
    "Task",
    "Training",
    "diagnose",
    "evaluate",
    "export",
    "sample",
    "search_prompts",
    "train_bundle",
]
