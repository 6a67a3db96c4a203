"""The sizes of the caches, on real and imagined CPUs."""

from pathlib import Path

import pytest

from jitgen.runtime.machine import cpu

KB, MB = 2**10, 2**20
# By leaf and subleaf: EAX, EBX, ECX and EDX.
SKYLAKE_SP = {
    (0, 0): (0x16, 0, 0, 0),
    (4, 0): (0x7C004121, 0x01C0003F, 0x3F, 0),
    (4, 1): (0x7C004122, 0x01C0003F, 0x3F, 0),
    (4, 2): (0x7C004143, 0x03C0003F, 0x3FF, 0),
    (4, 3): (0x7C0FC163, 0x0280003F, 0xBFFF, 4),
    (0x80000000, 0): (0x80000008, 0, 0, 0),
    (0x80000006, 0): (0, 0, 0x01006040, 0),  # 256 KB, which is wrong
}
TIGER_LAKE = SKYLAKE_SP | {
    (4, 0): (0x1C004121, 0x02C0003F, 0x3F, 0),
    (4, 2): (0x1C004143, 0x04C0003F, 0x3FF, 0),
    (4, 3): (0x1C03C163, 0x02C0003F, 0x3FFF, 4),
}
ZEN_2 = {
    (0, 0): (0x10, 0, 0, 0),
    (0x80000000, 0): (0x80000020, 0, 0, 0),
    (0x80000001, 0): (0, 0, 1 << 22, 0),
    (0x80000005, 0): (0, 0, 0x20080140, 0),
    (0x80000006, 0): (0, 0, 0x02006140, 0x02009140),  # the L3 of the whole package
    (0x8000001D, 0): (0x4121, 0x01C0003F, 0x3F, 0),
    (0x8000001D, 1): (0x4122, 0x01C0003F, 0x3F, 0),
    (0x8000001D, 2): (0x4143, 0x01C0003F, 0x3FF, 2),
    (0x8000001D, 3): (0x1C163, 0x03C0003F, 0x3FFF, 1),
}


@pytest.mark.parametrize(
    ("leaves", "sizes"),
    [
        (SKYLAKE_SP, (32 * KB, MB, 33 * MB)),
        (TIGER_LAKE, (48 * KB, 1280 * KB, 12 * MB)),
        (SKYLAKE_SP | {(4, 3): (0, 0, 0, 0)}, (32 * KB, MB, 0)),
        (SKYLAKE_SP | {(0, 0): (2, 0, 0, 0)}, (32 * KB, 256 * KB, 0)),
        (ZEN_2, (32 * KB, 512 * KB, 16 * MB)),
        (ZEN_2 | {(0x80000001, 0): (0, 0, 0, 0)}, (32 * KB, 512 * KB, 64 * MB)),
        ({}, (32 * KB, 512 * KB, 8 * MB)),
    ],
)
def test_cache_sizes_come_from_the_most_reliable_leaf(leaves, sizes):
    assert cpu.reported_cache_sizes(lambda *leaf: leaves.get(leaf, (0, 0, 0, 0))) == sizes


def test_cache_sizes_agree_with_linux():
    reported = {
        (int((cache / "level").read_text()), int((cache / "size").read_text().rstrip("K\n")) * KB)
        for cache in Path("/sys/devices/system/cpu").glob("cpu*/cache/index*")
    }
    assert {(level, size) for level, size in enumerate(cpu.cache_sizes(), 1) if size} <= reported
