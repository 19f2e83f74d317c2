"""How many cores this process may use."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores() -> int:
    """The least of the CPU affinity and the CPU quotas of the process's control groups."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]))


def cgroup_quotas(membership: Path, root: Path) -> Iterator[int]:
    """Whole cores, rounded down: a spinning worker would use up a fraction and get the caller throttled."""
    for line in _read(membership).splitlines():
        _, _, controllers_and_path = line.partition(":")
        controllers, _, path = controllers_and_path.partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        # The folder of a version 1 hierarchy may list its controllers in another order, or the first alone.
        mounts = [x for x in sorted(root.glob("*cpu*")) if "cpu" in x.name.split(",")] if controllers else [root]
        for folder in (mount / level for mount in mounts for level in (group, *group.parents)):
            version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            match (_read(folder / "cpu.max") or version_1).split():
                case [quota, period] if quota.isdigit() and period.isdigit() and int(period):
                    yield int(quota) // int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, ValueError):
        return ""
