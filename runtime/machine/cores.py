"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _Mount(NamedTuple):
    """Where a cgroup hierarchy that can limit CPU time appears in the file system."""

    version: int
    top_group: str  # the group that `folder` shows
    folder: str


_USUAL_MOUNTS = (_Mount(2, "/", "/sys/fs/cgroup"), _Mount(1, "/", "/sys/fs/cgroup/cpu,cpuacct"))
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def available_cores(root: Path = Path("/")) -> int:
    """The cores in the affinity mask, capped by every enclosing cgroup and by OpenMP's limits."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *map(math.ceil, _quotas(root)), *_openmp_limits()]))


def _openmp_limits() -> Iterator[int]:
    """How joblib, Dask, Ray and torchrun tell a worker's libraries to share the machine."""
    for variable in "OMP_NUM_THREADS", "OMP_THREAD_LIMIT":
        outermost = os.environ.get(variable, "").partition(",")[0].strip()
        if outermost.isdecimal() and int(outermost):  # a bad value is for OpenMP to report
            yield int(outermost)


def _quotas(root: Path) -> Iterator[float]:
    groups = _own_groups(root)
    for version, top_group, folder in list(_mounts(root)) or _USUAL_MOUNTS:
        group = PurePosixPath(groups.get(version, top_group))
        inside = group.relative_to(top_group) if group.is_relative_to(top_group) else Path()
        for level in inside, *inside.parents:
            files = (root / folder.lstrip("/") / level / name for name in _QUOTA_FILES[version])
            limit = [word for file in files for word in _read(file).split()]
            if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
                yield int(limit[0]) / int(limit[1])


def _own_groups(root: Path) -> dict[int, str]:
    """This process's CPU cgroup, by version."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            groups[1 if controllers else 2] = group
    return groups


def _mounts(root: Path) -> Iterator[_Mount]:
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2]
        if kind == "cgroup2" or (kind == "cgroup" and "cpu" in options.split(",")):
            top_group, folder = map(_unescaped, mount.split(" ")[3:5])
            yield _Mount(2 if kind == "cgroup2" else 1, top_group, folder)


def _unescaped(path: str) -> str:
    """Every backslash starts three octal digits."""
    first, *escaped = path.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in escaped)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
