"""The CPU quota that Linux control groups put on this process.

`joblib.cpu_count` reads only the root of the hierarchy, so it misses the quota of a systemd unit or a Slurm job.
"""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> float:
    """Find the tightest quota of this process's control group and its ancestors, in cgroup v1 or v2.

    Args:
        root: The folder that holds `proc` and `sys`.

    Returns:
        The quota in cores, or infinity where there is none.
    """
    try:
        return min(map(_quota_of, _group_folders(root)), default=math.inf)
    except (OSError, ValueError):  # The system is not Linux, or hides /proc.
        return math.inf


def _group_folders(root: Path) -> Iterator[Path]:
    """The folder of each visible group that limits this process's CPU time."""
    groups = {}  # by the type of file system
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(group)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(group)

    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, source = line.partition(" - ")
        file_system = source.partition(" ")[0]
        if file_system not in groups:
            continue
        mounted_group, mount_point = mount.split()[3:5]
        mounted_group = mounted_group.replace(r"\134", "\\")  # systemd puts backslashes in the names of groups.
        folder = root / mount_point.lstrip("/")
        yield folder
        # A container may have its own group mounted as the top, while /proc gives that group's path on the host.
        if groups[file_system].is_relative_to(mounted_group):
            for name in groups[file_system].relative_to(mounted_group).parts:
                folder = folder / name
                yield folder


def _lines(path: Path) -> list[str]:
    return path.read_text(errors="surrogateescape").splitlines()


def _quota_of(folder: Path) -> float:
    """One group's quota in cores. With no quota, v2 writes "max" and v1 writes -1."""
    try:
        if (folder / "cpu.max").exists():
            quota, period = (folder / "cpu.max").read_text().split()
        else:
            quota = (folder / "cpu.cfs_quota_us").read_text()
            period = (folder / "cpu.cfs_period_us").read_text()
        return int(quota) / int(period) if int(quota) > 0 else math.inf
    except (OSError, ValueError):
        return math.inf
