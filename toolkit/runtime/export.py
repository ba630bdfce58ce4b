"""The export format: one model's graphs and tokenizer, with no task."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol, Self

import msgspec
import numpy as np
from tokenizers import Tokenizer

from toolkit.errors import ToolkitError
from toolkit.storage import checksums, read_record, verify
from toolkit.tokens import Array, Framing, Ragged, Sequences, plain_tokenizer

FORMAT = 2  # which added linear students, and CPU graphs that take `groups`
MANIFEST = "export.json"
TOKENIZER = "tokenizer.json"
INT8_PROBE = "int8-probe.onnx"  # one product with a square of 127s
PROBE_WIDTH = 64
PREFIX_GRAPH = "cpu-fp32-prefix.onnx"  # gives a causal model's keys and values
VECTORS_GRAPH = "token-vectors.onnx"  # looks up the model's own vector for each token
LINEAR = "linear"  # the `model_type` of a linear student, and the kind of its device
REMEDY = "Copy the bundle again, or run `toolkit export` on its task file or, if it was trained, on the bundle itself."

Head = Literal["masked-lm", "causal-lm", "classifier", "sentence-encoder"]
Ending = Literal["words", "vocabulary"]  # raw logits of chosen words or of classes; or log-probabilities
Problem = Literal["single-label", "multi-label", "regression"]
Precision = Literal["fp32", "fp16", "int8"]
Layout = Literal["equal", "padded", "packed"]


def graph_name(device: str, precision: Precision, ending: Ending = "words") -> str:
    if device == LINEAR:
        return "linear.npz"
    return f"{device}-{precision}{'' if ending == 'words' else '-' + ending}.onnx"


class Reference(msgspec.Struct, frozen=True):
    """One input, with the logits that the original torch model gave for it."""

    ids: list[int]
    second: int
    pick: int
    logits: list[float]
    normaliser: float = 0.0  # the log of the summed exponentials of all logits


def reference_sequences(rows: list[Reference], words: Array | None = None) -> Sequences:
    ids, second = Ragged.from_lists([row.ids for row in rows]), np.array([row.second for row in rows])
    targets = None if words is None else np.tile(words, (len(rows), 1, 1))
    return Sequences(ids, second, np.array([[row.pick] for row in rows]), targets)


class Replay(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a processor and its libraries must reproduce before they may label."""

    text: str
    text_ids: list[int]
    words: list[int]
    rows: list[Reference]
    exact_tolerance: float
    fast_tolerance: float
    head_tolerance: float = 0.0  # for the whole vocabulary in int8, where the head is in int8 too


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    model_type: str
    head: Head
    classes: list[str]
    problem: Problem
    states_problem: bool = False  # whether the config has a `problem_type`; one output without it counts as regression
    pooling: Literal["mean", "first"]  # of a sentence encoder
    prompt: str = ""  # what a sentence encoder reads before each text
    max_tokens: int
    vocabulary_size: int
    past_shape: list[int]  # of one token's keys and values, in a causal model
    framing: Framing


class Described(Protocol):
    """What it takes to render a model's prompts: an export has it, and so has a model in training."""

    @property
    def manifest(self) -> Facts: ...
    @property
    def tokenizer(self) -> Tokenizer: ...


class Manifest(Facts, frozen=True, kw_only=True):
    format: int = FORMAT
    cuda_layout: Layout
    attention_heads: int = 0  # 0 where it is not known, as in exports of release 0.3
    replay: Replay
    checksums: dict[str, str]


@dataclass(frozen=True)
class Export:
    folder: Path
    manifest: Manifest
    digest: str  # of the manifest, and through its checksums of every file
    revision: str | None = None  # the commit of the hub model that it was made from

    @classmethod
    def open(cls, folder: Path, remedy: str = REMEDY) -> Self:
        """Read an export and verify every file in it. `remedy` ends the message of the ToolkitError for damage."""
        manifest = read_record(folder / MANIFEST, Manifest, FORMAT, remedy)
        verify(folder, manifest.checksums, remedy)
        return cls(folder, manifest, checksums(folder, [MANIFEST])[MANIFEST])

    @property
    def weights(self) -> int:
        """How many weights each token meets. The int8 file holds just those, a byte each. A linear student has none."""
        path = self.folder / "weights-int8.bin"
        return path.stat().st_size if path.exists() else 0

    def has(self, device: str, precision: Precision) -> bool:
        return graph_name(device, precision) in self.manifest.checksums

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = plain_tokenizer((self.folder / TOKENIZER).read_text(encoding="utf-8"))
        replay = self.manifest.replay
        if tokenizer.encode(replay.text, add_special_tokens=False).ids != replay.text_ids:
            raise ToolkitError(
                f"{self.folder}: the installed `tokenizers` splits the reference text differently from the one that "
                "made this export. Export the model again with this installation."
            )
        return tokenizer
