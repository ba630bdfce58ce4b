"""A certified router as a folder, so that a resumed run and a cluster's workers follow the same one."""

import shutil
from pathlib import Path

import msgspec
import numpy as np

from toolkit.backends.devices import Device
from toolkit.backends.engine import Engine
from toolkit.backends.export import LINEAR, MANIFEST, Export, graph_name
from toolkit.backends.linear import WeightTable
from toolkit.distillation.cascade import CertifiedRouter, Router
from toolkit.distillation.deferral import DeferralRule
from toolkit.distillation.models import LinearStudent, Student, StudentTask, TransformerStudent
from toolkit.scoring.certificate import Certificate
from toolkit.scoring.tiers import Plan
from toolkit.storage import checksums, read_record, verify, write_record

FORMAT = 1
INDEX = "student.json"
EXPORT = "export"  # the folder of a transformer student
_KNOWN = "known.npy"  # Each entry is a row's key, followed by its record.
_TABLE = graph_name(LINEAR, "fp32")
_KEY_BYTES = 16


class RouterIndex(msgspec.Struct, frozen=True):
    """The folder's index, which is written last. See `Router` and `CertifiedRouter` for most of its fields."""

    format: int
    made_for: str  # a digest of all that decides the run's rows
    after: int  # the number of rows that were finished when the router was certified
    plan: Plan
    certificate: Certificate
    rule: DeferralRule | None = msgspec.field(name="gate")
    work: float
    deferral_rate: float = msgspec.field(name="referred")
    checksums: dict[str, str]


def clear(folder: Path) -> None:
    """Remove any router from the folder, and leave an empty `EXPORT` folder in it."""
    for name in (INDEX, _KNOWN, _TABLE):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / EXPORT, ignore_errors=True)
    (folder / EXPORT).mkdir(parents=True)


def save(folder: Path, certified: CertifiedRouter, made_for: str, after: int) -> None:
    """Store a router.

    Args:
        folder: A cleared folder. A transformer student is in its `EXPORT` folder already.
        certified: The router.
        made_for: A digest of all that decides the run's rows.
        after: The number of rows that are finished.
    """
    router = certified.router
    entries = [key + record for key, record in router.known.items()]
    entry_bytes = len(entries[0]) if entries else 1
    np.save(folder / _KNOWN, np.frombuffer(b"".join(entries), f"V{entry_bytes}"))
    names = [_KNOWN]
    if isinstance(router.student, LinearStudent):
        router.student.table.save(folder / _TABLE)
        names.append(_TABLE)
    elif router.student:
        names.append(f"{EXPORT}/{MANIFEST}")
    index = RouterIndex(
        format=FORMAT,
        made_for=made_for,
        after=after,
        plan=certified.plan,
        certificate=certified.certificate,
        rule=router.rule,
        work=router.work,
        deferral_rate=router.deferral_rate,
        checksums=checksums(folder, names),
    )
    write_record(folder / INDEX, index)


def read_index(folder: Path) -> RouterIndex:
    """Return the folder's index, after checking the files that it lists.

    Raises:
        ToolkitError: A file is missing or damaged.
    """
    index = read_record(folder / INDEX, RouterIndex, FORMAT, "")
    verify(folder, index.checksums, "")
    return index


def load(folder: Path, index: RouterIndex, student_task: StudentTask, device: Device) -> CertifiedRouter:
    """Load a stored router.

    Args:
        folder: Where it is stored.
        index: What `read_index` gave.
        student_task: What its student has learned.
        device: Where a transformer student runs.
    """
    student: Student | None = None
    if _TABLE in index.checksums:
        student = LinearStudent(student_task, WeightTable.open(folder / _TABLE))
    elif name := index.certificate.student:
        student = TransformerStudent(student_task, name, Engine(Export.open(folder / EXPORT), device))
    entries = np.load(folder / _KNOWN, allow_pickle=False).tolist()
    known = {entry[:_KEY_BYTES]: entry[_KEY_BYTES:] for entry in entries}
    router = Router(known, student, index.rule, index.work, index.deferral_rate)
    return CertifiedRouter(index.plan, router, index.certificate)
