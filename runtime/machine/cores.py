"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def available_cores(root: Path = Path("/")) -> int:
    """The cores in the affinity mask, capped by the CPU quota of every enclosing cgroup."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    for membership in _words(root / "proc/self/cgroup") or ["0::/"]:
        controllers, _, group = membership.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        path = Path(group.lstrip("/"))
        for level in path, *path.parents:
            folder = root / "sys/fs/cgroup" / controllers / level
            version_1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
            limit = _words(folder / "cpu.max") or version_1
            if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
                yield int(limit[0]) / int(limit[1])


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []
