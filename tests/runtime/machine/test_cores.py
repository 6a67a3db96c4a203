"""The default thread count: affinity, cgroup quotas and OpenMP's variables."""

import os

import pytest

from jitgen.runtime.machine.cores import available_cores
from tests.processes import run_python

pytestmark = pytest.mark.linux


@pytest.fixture
def cores_with(tmp_path, monkeypatch):
    """A function that counts the cores of a 64-core machine that has the given files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_THREAD_LIMIT", raising=False)

    def count(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return available_cores(tmp_path)

    return count


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "1000 100000"}, 1),
        ({"cpu.max": "9000000 100000"}, 64),
        ({"cpu.max": "nonsense"}, 64),
        ({"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ({"other/cpu.max": "100000 100000"}, 64),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_quotas_in_the_usual_places(cores_with, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/self/cgroup"] = "5:memory:/other\n4:cpuacct,cpu:/docker/id\n0::/pod/app"
    assert cores_with(files) == cores


@pytest.mark.parametrize(
    ("membership", "mount", "folder"),
    [
        ("4:cpuacct,cpu:/job", "/ /sys/fs/cgroup/cpu,cpuacct", "sys/fs/cgroup/cpu,cpuacct/job"),
        ("4:cpu,cpuacct:/job", "/ /sys/fs/cgroup/cpuacct,cpu", "sys/fs/cgroup/cpuacct,cpu/job"),
        ("4:cpu,cpuacct:/a/b", "/ /cgroup/cpu", "cgroup/cpu/a"),
        ("4:cpu:/docker/id", "/docker/id /sys/fs/cgroup/cpu", "sys/fs/cgroup/cpu"),
        ("4:cpu:/docker/id/job", "/docker/id /sys/fs/cgroup/cpu", "sys/fs/cgroup/cpu/job"),
        ("4:cpu:/", "/.. /sys/fs/cgroup/cpu", "sys/fs/cgroup/cpu"),
        ("0::/job", "/ /sys/fs/cgroup/unified", "sys/fs/cgroup/unified/job"),
        ("0::/my job:1", r"/ /my\040groups", "my groups/my job:1"),
    ],
)
def test_quotas_are_found_wherever_they_are_mounted(cores_with, membership, mount, folder):
    filesystem = "cgroup2 none rw" if membership.startswith("0:") else "cgroup none rw,cpuacct,cpu"
    mounts = [
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw",
        "30 22 0:26 / /sets rw - cgroup cgroup rw,cpuset",
        f"31 22 0:27 {mount} rw,nosuid shared:9 - {filesystem}",
    ]
    files = {
        "proc/self/cgroup": f"5:cpuset:/other\n{membership}",
        "proc/self/mountinfo": "\n".join(mounts),
        "sets/cpu.cfs_quota_us": "100000",
        "sets/cpu.cfs_period_us": "100000",
    }
    if membership.startswith("0:"):
        files[f"{folder}/cpu.max"] = "300000 100000"
    else:
        files |= {f"{folder}/cpu.cfs_quota_us": "150000", f"{folder}/cpu.cfs_period_us": "50000"}
    assert cores_with(files) == 3


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "OMP_THREAD_LIMIT"])
@pytest.mark.parametrize(
    ("value", "cores"),
    [("1", 1), (" 4 ", 4), ("8,2", 8), ("100", 64), ("", 64), ("0", 64), ("-1", 64), ("all", 64)],
)
def test_openmp_variables_cap_the_count(cores_with, monkeypatch, variable, value, cores):
    monkeypatch.setenv(variable, value)
    assert cores_with({}) == cores


@pytest.mark.parametrize(("own_setting", "threads"), [("", "1"), ("3", "3")])
def test_jitgens_own_setting_overrides_openmps(own_setting, threads):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "JITGEN_NUM_THREADS": own_setting}
    assert run_python("import jitgen; print(jitgen.get_num_threads())", env=environment) == threads
