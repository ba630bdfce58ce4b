"""What training leaves in a bundle beside the model's weights, and how the rows that taught a model are known."""

from collections.abc import Iterable
from typing import Any

import msgspec

from toolkit.scoring.demonstrations import same_text
from toolkit.storage import digest
from toolkit.task.template import Values

FORMAT = 1

Answer = str | list[str] | None  # as a prediction's label. None says that no label fits.


def fingerprint(values: Values) -> str:
    """Return a hash that recognises a row whatever its letter case and spacing."""
    return digest(same_text(values).encode("utf-8", "surrogatepass"))[:16]


def fingerprints(rows: Iterable[Values]) -> frozenset[str]:
    """Return the fingerprints of some rows."""
    return frozenset(map(fingerprint, rows))


class CheckedRows(msgspec.Struct, frozen=True):
    """The examples that the adaptive method is to learn from, in the random order of their fingerprints."""

    rows: list[Values]
    answers: dict[str, Answer]  # by the fingerprint of each of those rows
    added: list[str]  # the labels that only the examples have
    chosen: int  # how many of the rows `sample --for learning` picked


class Learned(msgspec.Struct, frozen=True, kw_only=True):
    """The record of a training run, as a bundle stores it."""

    format: int = FORMAT
    method: str
    settings: dict[str, Any]  # only for people to read
    source_task: str  # a digest of the task that training began with
    offsets: list[float] | None = None  # added to a masked LM's logits, in training as in labelling
    label_vectors: dict[str, list[float]] | None = None  # that a tuned sentence encoder compares rows with
    seen: frozenset[str] = frozenset()  # fingerprints of the labelled rows, dev included
