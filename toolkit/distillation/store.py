"""A certified shortcut as a folder, so that a resumed run and a cluster's workers follow the same one."""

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
EXPORT = "export"  # a transformer's
INDEX, _KNOWN, _TABLE = "student.json", "known.npy", graph_name(LINEAR, "fp32")
_KEY_BYTES = 16


class Index(msgspec.Struct, frozen=True):
    format: int
    made_for: str  # a digest of all that decides the run's rows
    after: int  # the rows that were finished by then
    plan: Plan
    certificate: Certificate
    rule: DeferralRule | None = msgspec.field(name="gate")
    work: float
    deferral_rate: float = msgspec.field(name="referred")
    checksums: dict[str, str]


def clear(folder: Path) -> None:
    """Make way for a new shortcut."""
    for name in (INDEX, _KNOWN, _TABLE):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / EXPORT, ignore_errors=True)
    (folder / EXPORT).mkdir(parents=True)


def save(folder: Path, certified: CertifiedRouter, made_for: str, after: int) -> None:
    plan, router, certificate = certified
    pairs = [key + record for key, record in router.known.items()]
    np.save(folder / _KNOWN, np.frombuffer(b"".join(pairs), f"V{len(pairs[0]) if pairs else 1}"))
    names = [_KNOWN]
    if isinstance(router.student, LinearStudent):
        router.student.table.save(folder / _TABLE)
        names.append(_TABLE)
    elif router.student:
        names.append(f"{EXPORT}/{MANIFEST}")
    shares = router.work, router.deferral_rate
    index = Index(FORMAT, made_for, after, plan, certificate, router.rule, *shares, checksums(folder, names))
    write_record(folder / INDEX, index)


def read_index(folder: Path) -> Index:
    index = read_record(folder / INDEX, Index, FORMAT, "")
    verify(folder, index.checksums, "")
    return index


def load(folder: Path, index: Index, student_task: StudentTask, device: Device) -> CertifiedRouter:
    """A transformer runs on the device."""
    student: Student | None = None
    if _TABLE in index.checksums:
        student = LinearStudent(student_task, WeightTable.open(folder / _TABLE))
    elif name := index.certificate.student:
        student = TransformerStudent(student_task, name, Engine(Export.open(folder / EXPORT), device))
    known = {pair[:_KEY_BYTES]: pair[_KEY_BYTES:] for pair in np.load(folder / _KNOWN, allow_pickle=False).tolist()}
    return CertifiedRouter(
        index.plan, Router(known, student, index.rule, index.work, index.deferral_rate), index.certificate
    )
