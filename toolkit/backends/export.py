"""The stored forms of a model. An export is its graphs and tokenizer, and a bundle is an export with a task.

Each index file has a `format` number. Older numbers are read, and a newer one is refused with a message to upgrade. A
bundle's folder holds:

    bundle.json               Checksums of task.json and the other indexes, the task file's path, and the model's
                              commit.
    task.json                 The task's keys.
    model/                    An export.
    encoder/                  For the adaptive method, the export of its sentence encoder.
    head.json                 A frozen head, with its weights as base64 of little-endian float16, and each example's
                              answer under a fingerprint of its text.
    precomputed.json          The labels' content-free bias, or their sentence vectors as base64 of little-endian
                              float32.
    demonstrations/           The examples in pool.json, their unit vectors times 2048 as little-endian int16 in
                              vectors.bin, an index N.hnsw for each label number N with enough examples, and encoder/.
    training/training.json    The method and settings, the logits' offsets or the labels' vectors, the examples'
                              fingerprints, and held-out figures.
    training/checkpoint/      The tuned model, for transformers. Only `toolkit export BUNDLE` reads and verifies it.

A bundle holds the text of its demonstrations, and a linear one its examples' words. Of other examples it holds only
hashes, which let anyone test whether a given text was an example. Checksums are SHA-256. They detect damage, and are
not a signature. The check of a file over 16 MB is noted in the cache until its size, times or place change.

An export knows no task, so one serves every template and set of labels:

    export.json                       The model's facts and chat format, reference rows, and checksums.
    tokenizer.json                    The tokenizer.
    weights-fp32.bin                  The weights that the graphs share, as is weights-int8.bin.
    DEVICE-PRECISION.onnx             cpu-fp32, cpu-int8, cuda-fp32 and cuda-fp16 give logits, or a text's vector.
    DEVICE-PRECISION-vocabulary.onnx  A language model's log-probabilities of chosen tokens, and its top k.
    weights-int8-head.bin             A language model's weights for the vocabulary.
    cpu-fp32-prefix.onnx              A causal model's keys and values for a prefix.
    token-vectors.onnx                Looks up the model's input vectors, for students.
    int8-probe.onnx                   Shows whether a processor's int8 product saturates.

A linear model has linear.npz in place of graphs and weights. Its `slots` give a line of `lines` for each of 2^20 hashed
pairs of tokens, and then for each token. A row's lines are added up, divided by the root of the sum's last number, and
added to `bias`.
"""

import os
import shlex
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Literal, Protocol, Self

import msgspec
import numpy as np
from tokenizers import Tokenizer

from toolkit.errors import ToolkitError
from toolkit.storage import (
    INCOMPLETE,
    cached_copy,
    checksums,
    listed,
    new_folder,
    read_record,
    remote,
    sole_writer,
    verify,
    write_record,
)
from toolkit.tokens import Array, Layout, Ragged, Sequences, SpecialTokens, plain_tokenizer

FORMAT = 2  # which added linear students, and CPU graphs that take `groups`
ADAPTIVE_FORMAT = 3  # of a bundle with the adaptive method's encoder; other bundles keep FORMAT
POOLING_FORMAT = 3  # of an export whose graphs average states or pack a causal model's rows; others keep FORMAT
MANIFEST = "export.json"
TOKENIZER = "tokenizer.json"
INT8_PROBE = "int8-probe.onnx"  # one product with the export's largest weights, scaled to a square of 127s
PROBE_WIDTH = 64
PREFIX_GRAPH = "cpu-fp32-prefix.onnx"  # gives a causal model's keys and values
VECTORS_GRAPH = "token-vectors.onnx"  # looks up the model's own vector for each token
LINEAR = "linear"  # the `model_type` of a linear student, and the kind of its device
REMEDY = "Copy the bundle again, or run `toolkit export` on its task file or, if it was trained, on the bundle itself."

Head = Literal["masked-lm", "causal-lm", "classifier", "sentence-encoder"]
OutputHead = Literal["words", "vocabulary"]  # raw logits of chosen words or of classes; or log-probabilities
Problem = Literal["single-label", "multi-label", "regression"]
Precision = Literal["fp32", "fp16", "int8"]

_LONG_ROW_TOKENS = 512  # TensorRT's attention changes to another kernel above 384 tokens.
# fp32's tolerance is 0.002 plus 0.0002 times the largest logit, so fp16's is 0.04 plus at least four fp16 steps of it.
_FP16_FACTOR = 20
LEARNED = "training.json"
CHECKPOINT = "checkpoint"  # the folder of the tuned weights, beside LEARNED
_INDEX, _TASK, _MODEL, _POOL = "bundle.json", "task.json", "model", "demonstrations"
_ENCODER, _HEAD = "encoder", "head.json"
_PRECOMPUTED = "precomputed.json"
_TRAINING = "training"
_LEARNED_PATH = f"{_TRAINING}/{LEARNED}"


def graph_name(device: str, precision: Precision, output_head: OutputHead = "words") -> str:
    if device == LINEAR:
        return "linear.npz"
    return f"{device}-{precision}{'' if output_head == 'words' else '-' + output_head}.onnx"


class ParityRow(msgspec.Struct, frozen=True):
    """One input, with the logits that the original torch model gave for it."""

    ids: list[int]
    segment_start: int = msgspec.field(name="second")
    output_position: int = msgspec.field(name="pick")
    logits: list[float]
    normaliser: float = 0.0  # the log of the summed exponentials of all logits


def parity_sequences(rows: list[ParityRow], words: Array | None = None) -> Sequences:
    ids, second = Ragged.from_lists([row.ids for row in rows]), np.array([row.segment_start for row in rows])
    targets = None if words is None else np.tile(words, (len(rows), 1, 1))
    return Sequences(ids, second, np.array([[row.output_position] for row in rows]), targets)


class ParityCases(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a processor and its libraries must reproduce before they may label."""

    text: str
    text_ids: list[int]
    words: list[int]
    rows: list[ParityRow]
    exact_tolerance: float
    fast_tolerance: float
    head_tolerance: float = 0.0  # for the whole vocabulary in int8, where the head is in int8 too


class ChatFormat(msgspec.Struct, frozen=True):
    """The texts that a model's chat template writes around the messages of a conversation."""

    opening: str = ""  # before the user's first message, with any system message that the template adds
    before_answer: str = ""  # between the user's last message and the answer
    earlier_turn: tuple[str, str] | None = None  # before and after an earlier answer, if the template takes those
    control_tokens: list[str] = []  # the tokenizer's added tokens that the template can write
    is_tuned: bool = True  # False for a base model that merely comes with a template
    fault: str = ""  # why the template cannot be used


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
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
    special_tokens: SpecialTokens = msgspec.field(name="framing")
    chat: ChatFormat | None = None  # of a causal model that has a chat template
    # A bound on int8's error, from the built-in prompts: in the gap between two outputs, or in a sentence vector's
    # part along a unit direction. Exports of release 0.3 and of tiny models have none.
    int8_errors: dict[OutputHead, float] = {}


class ModelDescription(Protocol):
    """What it takes to render a model's prompts: an export has it, and so has a model in training."""

    @property
    def manifest(self) -> ModelConfig: ...
    @property
    def tokenizer(self) -> Tokenizer: ...


class Manifest(ModelConfig, frozen=True, kw_only=True):
    format: int = FORMAT
    cuda_layout: Layout
    attention_heads: int = 0  # 0 where it is not known, as in exports of release 0.3
    parity_cases: ParityCases = msgspec.field(name="replay")
    checksums: dict[str, str]

    @property
    def pools(self) -> bool:
        """Whether a sentence encoder's graph gives a sequence's vector at output position 0."""
        return self.pooling == "first" or self.format >= POOLING_FORMAT


@dataclass(frozen=True)
class Export:
    folder: Path
    manifest: Manifest
    digest: str  # of the manifest, and through its checksums of every file
    revision: str | None = None  # the commit of the hub model that it was made from

    @classmethod
    def open(cls, folder: Path, remedy: str = REMEDY) -> Self:
        """Read an export and verify every file in it. `remedy` ends the message of the ToolkitError for damage."""
        manifest = read_record(folder / MANIFEST, Manifest, POOLING_FORMAT, remedy)
        verify(folder, manifest.checksums, remedy)
        # Graphs are loaded when they are needed, and the working folder may have changed by then.
        return cls(folder.absolute(), manifest, checksums(folder, [MANIFEST])[MANIFEST])

    def check_unchanged(self) -> None:
        """Raise ToolkitError if the folder no longer holds this export, from which graphs are loaded when needed."""
        if not (self.folder / MANIFEST).is_file() or checksums(self.folder, [MANIFEST])[MANIFEST] != self.digest:
            raise ToolkitError(f"{self.folder} was removed or replaced while it was in use. Load the model again.")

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
        parity_cases = self.manifest.parity_cases
        if tokenizer.encode(parity_cases.text, add_special_tokens=False).ids != parity_cases.text_ids:
            raise ToolkitError(
                f"{self.folder}: the installed `tokenizers` splits the reference text differently from the one that "
                "made this export. Export the model again with this installation."
            )
        return tokenizer


def tolerance_for(parity_cases: ParityCases, precision: Precision, output_head: OutputHead) -> float:
    """How far a graph's logits may be from the reference rows'."""
    if precision == "fp32":
        return parity_cases.exact_tolerance
    if precision == "fp16":  # `fast_tolerance` is measured in int8, which can be far less exact.
        return min(_FP16_FACTOR * parity_cases.exact_tolerance, parity_cases.fast_tolerance)
    if output_head == "vocabulary":
        return max(parity_cases.fast_tolerance, parity_cases.head_tolerance)
    return parity_cases.fast_tolerance


def long_row(manifest: Manifest) -> ParityRow:
    """Lengthen an export's first reference row with the text of all of them. The result has no logits yet."""
    rows = manifest.parity_cases.rows
    text_start = len(manifest.special_tokens.opening)
    # The first third of a reference row is plain text: any mask, separator or hypothesis comes later.
    text = [token for row in rows for token in row.ids[text_start : text_start + len(row.ids) // 3]]
    first = rows[0]
    missing = max(min(manifest.max_tokens, _LONG_ROW_TOKENS) - len(first.ids), 0)
    added = list(islice(cycle(text), missing))
    ids = first.ids[:text_start] + added + first.ids[text_start:]
    pick = first.output_position + len(added) if first.output_position else 0  # A classifier reads the first token.
    return ParityRow(ids, first.segment_start + len(added), pick, [])


class Precomputed(msgspec.Struct, frozen=True, omit_defaults=True):
    """What `toolkit export` works out from a task, so that no run has to."""

    made_for: str  # a digest of the models, the task and any demonstrations
    bias: list[list[float]] = []  # content-free log-probabilities: [choices, labels]
    label_vectors: bytes = b""  # of the adaptive method, in little-endian float32: [labels, dimensions]
    cosine_scale: float = 0.0  # from that encoder's cosines to logits


class _Index(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    task_file: str | None  # relative to the bundle
    checksums: dict[str, str]
    revision: str | None = None  # the hub commit of the model, or of the one that training began with
    checkpoint_checksums: dict[str, str] = {}  # Labelling does not read these files, so only a rebuild verifies them.

    def task_path(self, folder: Path) -> Path | None:
        return None if self.task_file is None else (folder / self.task_file).resolve()


def _has_tuned_weights(folder: Path) -> bool:
    return (folder / _TRAINING / CHECKPOINT).is_dir()


def _rebuild_command(folder: Path) -> str:
    return f"`toolkit export {shlex.quote(str(folder))}`"


def _remedy(folder: Path) -> str:
    """What to do about a damaged bundle, without losing anything that it learned."""
    if _has_tuned_weights(folder):
        return f"Copy the bundle again, or rebuild its graphs from its tuned weights with {_rebuild_command(folder)}."
    if (folder / _TRAINING).exists():
        return "Copy the bundle again, or train or distil it again."
    return "Copy the bundle again, or make it anew from its task file with `toolkit export --overwrite`."


def local_bundle(folder: Path) -> Path:
    """Return a bundle's folder, or for a URL its copy in the cache, which lacks any tuned weights.

    Raises:
        ToolkitError: There is no whole bundle at the URL.
    """
    if remote(folder) and not (folder / _INDEX).is_file():
        raise ToolkitError(f"{folder} is not a bundle: it has no {_INDEX}. Make one with `toolkit export`.")
    return cached_copy(folder, _INDEX, "Upload the bundle again.")


@dataclass(frozen=True)
class Bundle:
    """A bundle whose files are verified."""

    export: Export
    task: bytes  # as JSON
    task_file: Path | None  # the one that it was made from
    pool_folder: Path
    learned: Path | None  # the record of training, if there was any
    encoder: Export | None  # of the adaptive method
    head: bytes | None  # what that method learned from a corpus, as JSON
    precomputed: Precomputed | None = None

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read a bundle and verify every file in it.

        Raises:
            ToolkitError: The folder is not a bundle, is damaged, or has a newer format.
        """
        if not (folder / _INDEX).is_file() and not (folder / _TRAINING).is_dir():
            raise ToolkitError(f"{folder} is not a bundle: it has no {_INDEX}. Make one with `toolkit export`.")
        remedy = _remedy(folder)
        index = read_record(folder / _INDEX, _Index, ADAPTIVE_FORMAT, remedy)
        _verify_records(folder, index)
        verify(folder, index.checksums, remedy)
        learned = folder / _LEARNED_PATH if _LEARNED_PATH in index.checksums else None
        export = replace(Export.open(folder / _MODEL, remedy), revision=index.revision)
        encoder = Export.open(folder / _ENCODER, remedy) if f"{_ENCODER}/{MANIFEST}" in index.checksums else None
        head = (folder / _HEAD).read_bytes() if _HEAD in index.checksums else None
        task = (folder / _TASK).read_bytes()
        precomputed = None
        if _PRECOMPUTED in index.checksums:
            precomputed = msgspec.json.decode((folder / _PRECOMPUTED).read_bytes(), type=Precomputed)
        return cls(export, task, index.task_path(folder), folder / _POOL, learned, encoder, head, precomputed)


def _verify_records(folder: Path, index: _Index) -> None:
    """Verify the files of a trained bundle that no rebuild can make again."""
    if _has_tuned_weights(folder):
        records = {name: index.checksums[name] for name in (_TASK, _LEARNED_PATH, _HEAD) if name in index.checksums}
        weights = folder / _TRAINING / CHECKPOINT
        verify(
            folder, records, f"Copy the bundle again. If there is no copy, its tuned weights are still in {weights}."
        )


@dataclass(frozen=True)
class TrainedParts:
    """What a trained bundle's graphs are rebuilt from."""

    checkpoint: Path
    task: bytes  # as JSON
    task_file: Path | None
    learned: Path
    pool_folder: Path
    revision: str | None
    manifest: Path  # of the old export, which may be damaged or missing
    encoder_manifest: Path  # likewise, of the adaptive method's encoder
    head: Path  # of that method
    checksums: dict[Path, str]  # as the bundle's index lists them; empty if that is lost

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read a trained bundle, whose graphs and index may be damaged.

        Raises:
            ToolkitError: The folder has no tuned weights, or they or the task are damaged.
        """
        if not _has_tuned_weights(folder):
            if (folder / _TRAINING).exists():
                raise ToolkitError(f"{folder} has no {_TRAINING}/{CHECKPOINT} to export. {_remedy(folder)}")
            raise ToolkitError(f"{folder} is a folder, and not a trained bundle. Name a task file to export.")
        index = _Index(FORMAT, None, {})
        with suppress(OSError, ValueError, msgspec.DecodeError):
            index = msgspec.json.decode((folder / _INDEX).read_bytes(), type=_Index)
        if index.format > ADAPTIVE_FORMAT:
            read_record(folder / _INDEX, _Index, ADAPTIVE_FORMAT, "")  # This raises the error that asks for an upgrade.
        _verify_records(folder, index)
        for name in (_TASK, _LEARNED_PATH):
            if not (folder / name).is_file():
                raise ToolkitError(f"{folder / name} is missing. Copy the bundle again.")
        checkpoint = folder / _TRAINING / CHECKPOINT
        verify(checkpoint, index.checkpoint_checksums, "Copy the bundle again, or train it again.")
        return cls(
            checkpoint=checkpoint,
            task=(folder / _TASK).read_bytes(),
            task_file=index.task_path(folder),
            learned=folder / _LEARNED_PATH,
            pool_folder=folder / _POOL,
            revision=index.revision,
            manifest=folder / _MODEL / MANIFEST,
            encoder_manifest=folder / _ENCODER / MANIFEST,
            head=folder / _HEAD,
            checksums={folder / name: checksum for name, checksum in index.checksums.items()},
        )

    def is_intact(self, path: Path) -> bool:
        """Say whether one of the indexes inside the bundle is known to be as it was written."""
        return path.is_file() and checksums(path.parent, [path.name])[path.name] == self.checksums.get(path)


def check_replaceable(folder: Path, overwrite: bool) -> None:
    """Refuse a target that holds anything which an export cannot make again.

    Args:
        folder: Where a bundle is to be written.
        overwrite: Allow replacing a trained bundle, or one that this release cannot read.

    Raises:
        ToolkitError: The folder must not be replaced.
    """
    if url := remote(folder):
        url.check_writable()
    folder = listed(folder)
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not any((folder / name).is_file() for name in (_INDEX, _LEARNED_PATH, INCOMPLETE)):
        raise ToolkitError(f"{folder} exists and is not a bundle, so it is left alone. Choose another folder with -o.")
    known = {_INDEX, _TASK, _MODEL, _POOL, _ENCODER, _HEAD, _PRECOMPUTED, _TRAINING, INCOMPLETE, ".DS_Store"}
    if foreign := sorted({path.name for path in folder.iterdir()} - known):
        raise ToolkitError(f"{folder / foreign[0]} is not part of the bundle. Move it, or choose another folder.")
    if overwrite:
        return
    if (folder / _TRAINING).exists():
        rebuild = f" To rebuild its graphs, run {_rebuild_command(folder)}." if _has_tuned_weights(folder) else ""
        raise ToolkitError(
            f"{folder} is a trained bundle, and --overwrite would delete what it learned. "
            f"Choose another folder with -o.{rebuild}"
        )
    if not (folder / INCOMPLETE).exists():  # An interrupted upload has no index.
        read_record(folder / _INDEX, _Index, ADAPTIVE_FORMAT, "Replace the bundle with --overwrite.")


def write_bundle(
    folder: Path,
    export: Export,
    task: object,
    task_file: Path | None,
    pool_index: Path | None,
    learned: Path | None = None,
    *,
    overwrite: bool,
    encoder: Export | None = None,
    head: object = None,
    precomputed: Precomputed | None = None,
) -> None:
    """Copy the parts into a bundle, which takes the folder's name only when it is whole.

    Each part's index lists the checksums of its files, and the bundle's lists those of the indexes.

    Args:
        folder: The bundle's folder.
        export: The model.
        task: The task, which is stored as JSON.
        task_file: The file that the task came from, if any.
        pool_index: The index of the demonstrations, whose folder is copied.
        learned: The record of training, whose folder is copied.
        overwrite: As for `check_replaceable`.
        encoder: The adaptive method's sentence encoder.
        head: What that method learned from a corpus, which is stored as JSON.
        precomputed: What every run of the task would work out first.
    """
    parts = {_MODEL: export.folder / MANIFEST, _POOL: pool_index, _TRAINING: learned}
    parts[_ENCODER] = encoder.folder / MANIFEST if encoder else None
    indexes = {name: index for name, index in parts.items() if index}
    folder = folder.resolve()
    relative = None
    if task_file and not remote(folder):
        with suppress(ValueError):  # The task file is on another Windows drive.
            relative = Path(os.path.relpath(task_file.resolve(), folder)).as_posix()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with sole_writer(folder), new_folder(folder, _INDEX) as scratch:
        check_replaceable(folder, overwrite)  # Making the parts took a while, so the folder may have changed.
        for name, index in indexes.items():
            shutil.copytree(index.parent, scratch / name)
        indexed = [f"{name}/{index.name}" for name, index in indexes.items()]
        for name, record in {_TASK: task, _HEAD: head, _PRECOMPUTED: precomputed}.items():
            if record is not None:
                write_record(scratch / name, record)
                indexed.append(name)
        checkpoint = scratch / _TRAINING / CHECKPOINT
        weights = checksums(checkpoint, [path.name for path in checkpoint.glob("[!.]*") if path.is_file()])
        version = ADAPTIVE_FORMAT if encoder else FORMAT
        write_record(scratch / _INDEX, _Index(version, relative, checksums(scratch, indexed), export.revision, weights))
