"""Markdown tables, and the setting in which they were measured."""

import platform
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev
from typing import TypedDict

FAITHFUL = 0.99  # the share of fp32's labels that a peer must keep for its speed to count
EXACT = "toolkit --exact"


class Speed(TypedDict):
    rows: int
    rate: float  # rows a second
    agreed: float  # the share of labels that equal fp32's


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Each row is printed as soon as `rows` gives it."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def print_speeds(speeds: Mapping[str, Speed], peers: Collection[str]) -> None:
    """Set each runner against the fastest faithful one of `peers`, or where none is faithful, the nearest to it."""
    best = max(peers, key=lambda name: (min(speeds[name]["agreed"], FAITHFUL), speeds[name]["rate"]))

    def line(name: str) -> list[object]:
        speed = speeds[name]
        ratio = speed["rate"] / speeds[best]["rate"]
        return [name, speed["rows"], f"{speed['rate']:.2f}", f"{speed['agreed']:.2%}", f"{ratio:.2f}x"]

    print_table(["", "rows", "rows/s", "labels equal to fp32's", f"against {best}"], map(line, speeds))


def spread(figures: Sequence[float]) -> str:
    """The mean, with the standard deviation where there are several figures."""
    return f"{fmean(figures):.1f} ± {stdev(figures):.1f}" if len(figures) > 1 else f"{figures[0]:.1f}"


def setting(*packages: str) -> str:
    """The processor, and the versions of those packages that are installed."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    parts = [named[1] if named else platform.machine()]
    for name in packages:
        with suppress(PackageNotFoundError):
            parts.append(f"{name} {version(name)}")
    return "; ".join(parts)
