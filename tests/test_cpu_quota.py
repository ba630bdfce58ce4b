"""The CPU quota of control groups, read from made-up /proc and /sys folders."""

import math
import os

import pytest

from toolkit.backends import devices

V2 = "30 25 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = "31 25 0:27 {} /sys/fs/cgroup/cpu,cpuacct rw shared:5 - cgroup cgroup rw,cpu,cpuacct"
HYBRID = V1.format("/") + "\n32 25 0:28 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"


def v1_quota(group, microseconds):
    folder = f"cpu,cpuacct/{group}"
    return {f"{folder}/cpu.cfs_quota_us": f"{microseconds}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


CASES = {
    "v2 container": ("0::/", V2.format("/"), {"cpu.max": "200000 100000\n"}, 2),
    "v2 without a quota": ("0::/", V2.format("/"), {"cpu.max": "max 100000\n"}, math.inf),
    "v2 parent is tighter": (
        "0::/slice/job/step",
        V2.format("/"),
        {"slice/cpu.max": "150000 100000", "slice/job/cpu.max": "800000 100000", "slice/job/step/cpu.max": "max 1000"},
        1.5,
    ),
    "v2 own group": ("0::/a:b/job", V2.format("/"), {"a:b/job/cpu.max": "50000 100000"}, 0.5),
    "v2 sibling": ("0::/job", V2.format("/"), {"other/cpu.max": "100000 100000"}, math.inf),
    "v1 container": ("4:cpu,cpuacct:/docker/1f", V1.format("/docker/1f"), v1_quota(".", 200000), 2),
    "v1 inside a container": ("4:cpu,cpuacct:/docker/1f/job", V1.format("/docker/1f"), v1_quota("job", 300000), 3),
    "v1 nested": ("4:cpu,cpuacct:/a/b\n3:cpuset:/c\n0::/", HYBRID, v1_quota("a", 200000) | v1_quota("a/b", -1), 2),
    "v1 without a quota": ("4:cpu,cpuacct:/", V1.format("/"), v1_quota(".", -1), math.inf),
}


@pytest.mark.parametrize(("groups", "mounts", "files", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_quota_above_the_process_counts(tmp_path, groups, mounts, files, expected):
    contents = {"proc/self/cgroup": groups, "proc/self/mountinfo": "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts}
    contents |= {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert devices.cpu_quota(tmp_path) == expected


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert devices.cpu_quota(tmp_path) == math.inf


@pytest.mark.parametrize(("quota", "cores"), [(0.5, 1), (2, 2), (2.5, 3), (100, 64), (math.inf, 64)])
def test_workers_follow_the_quota(monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)), raising=False)
    monkeypatch.setattr(devices, "cpu_quota", lambda: quota)
    assert devices.allowed_cores() == cores
