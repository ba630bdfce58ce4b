"""The predictors of a run's tasks, which share threads, and the outputs of any encoder that several of them use."""

import threading
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any, Self

from toolkit.backends.base import MAIN, Backend, OutputMemo
from toolkit.backends.devices import Device
from toolkit.backends.engine import OnnxBackend
from toolkit.backends.export import LINEAR
from toolkit.config import RunConfig
from toolkit.pipeline.predictor import Predicted, Predictor, Texts
from toolkit.reporting import Advance, no_progress
from toolkit.scoring.tiers import Plan
from toolkit.storage import digest
from toolkit.tokens import Array


class _EncoderOutputs(threading.local, ChainMap[bytes, Array]):
    """Each thread adds outputs to a dictionary of its own, and reads those of the fitting sample too."""

    def __init__(self, of_sample: dict[bytes, Array]) -> None:
        ChainMap.__init__(self, {}, of_sample)


class PredictorGroup:
    """One predictor for each task of a run. Most runs have one task.

    Args:
        predictors: They have the same options for hardware.

    Attributes:
        device: Where the models run, other than any linear student.
        config: The options of a task that runs there.
    """

    def __init__(self, predictors: Sequence[Predictor]) -> None:
        self.predictors = list(predictors)
        leading = min(predictors, key=lambda predictor: predictor.device.kind == LINEAR)
        self.device = leading.device
        self.config = leading.config
        self.threads_per_interpreter = max(predictor.threads_per_interpreter for predictor in predictors)
        self._encoder_outputs = _EncoderOutputs({})

    @classmethod
    def load(cls, configs: Sequence[RunConfig], device: Device) -> Self:
        """Open the tasks' models on a device, each model once, as a worker does."""
        engines: dict[Any, Any] = {}
        return cls([Predictor(config, config.open_assets()._replace(engines=engines), device) for config in configs])

    @property
    def configs(self) -> list[RunConfig]:
        """What `load` needs to make this group again."""
        return [predictor.config for predictor in self.predictors]

    @property
    def digest(self) -> str:
        """A digest of all that decides the tasks' answers."""
        return digest([predictor.identity for predictor in self.predictors])

    @property
    def weights(self) -> int:
        """How many weights the tasks' main models have together."""
        return sum({member.assets.export.digest: member.assets.export.weights for member in self.predictors}.values())

    def on(self, backends: Sequence[Backend]) -> Self:
        """Return a copy whose predictors run their models through these backends, one for each."""
        encoders = [
            {role: export.digest for role, export in predictor.assets.exports.items() if export.manifest.pools}
            for predictor in self.predictors
        ]
        users = Counter(name for names in encoders for name in names.values())
        group = copy(self)
        group._encoder_outputs = _EncoderOutputs({})
        group.predictors = []
        for predictor, backend, names in zip(self.predictors, backends, encoders, strict=True):
            shared = {role: name for role, name in names.items() if users[name] > 1}
            memo = OutputMemo(backend, group._encoder_outputs, names=shared) if shared else backend
            group.predictors.append(predictor.on(memo))
        return group

    @contextmanager
    def running(self) -> Iterator[Self]:
        """Yield a copy for one job. The models on one kind of device share one set of threads."""
        with ExitStack() as stack:
            by_kind: dict[str, OnnxBackend] = {}
            backends = []
            for predictor in self.predictors:
                if first := by_kind.get(predictor.device.kind):
                    backend = first.with_engines(predictor.engines)
                else:
                    backend = by_kind[predictor.device.kind] = OnnxBackend(predictor.engines[MAIN], predictor.engines)
                backends.append(stack.enter_context(backend))
            yield self.on(backends)

    def keep_sample_outputs(self) -> None:
        """Keep for the whole job what shared encoders have given this thread, which has fitted the plans."""
        recent, of_sample = self._encoder_outputs.maps
        of_sample.update(recent)
        recent.clear()

    def row_tokens(self, texts: Sequence[Texts]) -> float:
        """Estimate the work on a row in tokens, from what each task reads of it."""
        return sum(map(Predictor.row_tokens, self.predictors, texts))

    def speedup(self, plans: Sequence[Plan]) -> float:
        """Return how many rows the tasks answer for their models' work on one, at the least."""
        return min(cascade.speedup for cascade in map(Predictor.cascade, self.predictors, plans))

    def predict(
        self, texts: Sequence[Sequence[Texts]], plans: Sequence[Plan], rank: int = 0, advance: Advance = no_progress
    ) -> list[Predicted]:
        """Answer the same rows for each task, given each task's texts and plan. See `Predictor.predict`."""
        predicted = [
            predictor.predict(rows, plan, rank, lambda done: advance(done / len(plans)))
            for predictor, rows, plan in zip(self.predictors, texts, plans, strict=True)
        ]
        self._encoder_outputs.clear()
        return predicted
