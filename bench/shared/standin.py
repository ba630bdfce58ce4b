"""GPUs whose model does no arithmetic, for looking at the host's side of the pipeline alone."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from toolkit.backends.devices import Cuda
from toolkit.backends.engine import long_reference
from toolkit.backends.export import Export
from toolkit.tokens import Array


@dataclass
class StandInSession:
    """Gives logits that depend on the row's tokens alone, and the expected ones for the reference rows."""

    gpus: "StandInGpus"
    unit: int
    input_names = frozenset({"ids", "types", "places", "picks", "token_offset", "cumulative_lengths", "words"})

    def run(self, inputs: dict[str, Array]) -> Array:
        started = time.perf_counter()
        ids = inputs["ids"][0]
        bounds = inputs["cumulative_lengths"]
        if inputs["words"].tolist() == self.gpus.export.manifest.parity_cases.words:
            return np.array([self.gpus.reference_logits[tuple(row)] for row in np.split(ids, bounds[1:-1])])
        if len(ids) > self.gpus.memory_by_unit.get(self.unit, self.gpus.memory_tokens):
            raise MemoryError
        if pause := self.gpus.seconds_per_token.get(self.unit, 0) * len(ids):
            time.sleep(pause)
        self.gpus.calls.append((self.unit, len(ids), started, time.perf_counter()))
        return np.sin(np.outer(np.add.reduceat(ids, bounds[:-1]), inputs["words"]))


@dataclass(frozen=True, kw_only=True)
class StandInGpus(Cuda):
    """For a masked LM that runs packed."""

    export: Export
    seconds_per_token: dict[int, float] = field(default_factory=dict)
    memory_tokens: int = 10**9  # the largest batch that fits
    memory_by_unit: dict[int, int] = field(default_factory=dict)  # for the units where that differs
    calls: list[tuple[int, int, float, float]] = field(default_factory=list)  # unit, tokens, start, end

    @cached_property
    def reference_logits(self) -> dict[tuple[int, ...], list[float]]:
        """The logits of the rows that are checked at load, by their token ids."""
        rows = [*self.export.manifest.parity_cases.rows, long_reference(self.export, "words")]
        return {tuple(row.ids): row.logits for row in rows}

    def open(self, graph: Path, unit: int) -> StandInSession:
        return StandInSession(self, unit)
