"""Label very large text corpora from label names or a few examples."""

import importlib
import os
from typing import TYPE_CHECKING

from toolkit.errors import ToolkitError as ToolkitError
from toolkit.errors import UsageError as UsageError

# ONNX Runtime reads this when it is first imported; its own switch comes after the start-up event.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Each public name's module, which is imported on first use: a command waits only for what it needs.
_MODULES = {
    "export": "toolkit.api.bundles",
    "diagnose": "toolkit.api.evaluation",
    "evaluate": "toolkit.api.evaluation",
    "sample": "toolkit.api.evaluation",
    "Filler": "toolkit.api.labeler",
    "Labeler": "toolkit.api.labeler",
    "Search": "toolkit.api.search",
    "search_prompts": "toolkit.api.search",
    "Distillation": "toolkit.api.students",
    "Training": "toolkit.api.training",
    "train_bundle": "toolkit.api.training",
    "Source": "toolkit.corpus.source",
    "Diagnosis": "toolkit.evaluation.diagnosis",
    "Estimate": "toolkit.evaluation.results",
    "Evaluation": "toolkit.evaluation.results",
    "Sample": "toolkit.evaluation.sampling",
    "Summary": "toolkit.pipeline.run",
    "Certificate": "toolkit.scoring.certificate",
    "Prediction": "toolkit.scoring.decisions",
    "Plan": "toolkit.scoring.tiers",
    "Demonstrations": "toolkit.task.spec",
    "Task": "toolkit.task.spec",
}

if TYPE_CHECKING:  # Type checkers and editors cannot read the table. A test keeps the two alike.
    from toolkit.api.bundles import export as export
    from toolkit.api.evaluation import diagnose as diagnose
    from toolkit.api.evaluation import evaluate as evaluate
    from toolkit.api.evaluation import sample as sample
    from toolkit.api.labeler import Filler as Filler
    from toolkit.api.labeler import Labeler as Labeler
    from toolkit.api.search import Search as Search
    from toolkit.api.search import search_prompts as search_prompts
    from toolkit.api.students import Distillation as Distillation
    from toolkit.api.training import Training as Training
    from toolkit.api.training import train_bundle as train_bundle
    from toolkit.corpus.source import Source as Source
    from toolkit.evaluation.diagnosis import Diagnosis as Diagnosis
    from toolkit.evaluation.results import Estimate as Estimate
    from toolkit.evaluation.results import Evaluation as Evaluation
    from toolkit.evaluation.sampling import Sample as Sample
    from toolkit.pipeline.run import Summary as Summary
    from toolkit.scoring.certificate import Certificate as Certificate
    from toolkit.scoring.decisions import Prediction as Prediction
    from toolkit.scoring.tiers import Plan as Plan
    from toolkit.task.spec import Demonstrations as Demonstrations
    from toolkit.task.spec import Task as Task
else:
    __all__ = ["ToolkitError", "UsageError", *_MODULES]

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return getattr(importlib.import_module(_MODULES[name]), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
