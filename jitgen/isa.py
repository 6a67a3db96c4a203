"""ISA levels: named sets of CPU features that a kernel may be generated for."""

from functools import cache
from typing import Final

CACHE_LINE = 64  # bytes, on every x86-64 CPU


class Isa:
    """A feature set. Levels are not a chain: `avx512` does not imply `avx2_vnni`."""

    def __init__(
        self, name: str, features: frozenset[str], vector_bytes: int, vector_registers: int
    ) -> None:
        self.name: Final = name
        self.features: Final = features
        self.vector_bytes: Final = vector_bytes
        self.vector_registers: Final = vector_registers

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return isa_described, (self.name,)

    @property
    def avx(self) -> bool:
        return "avx" in self.features

    @property
    def avx2(self) -> bool:
        """Whether there are 256-bit integers, FMA and F16C."""
        return "avx2" in self.features

    @property
    def avx512(self) -> bool:
        return "avx512f" in self.features

    @property
    def vnni(self) -> bool:
        return "avx512_vnni" in self.features or "avx_vnni" in self.features

    @property
    def bf16(self) -> bool:
        return "avx512_bf16" in self.features


SSE41 = Isa("sse41", frozenset({"sse", "sse2", "sse3", "ssse3", "sse4_1"}), 16, 16)
AVX = Isa("avx", SSE41.features | {"sse4_2", "avx"}, 32, 16)
AVX2 = Isa("avx2", AVX.features | {"avx2", "fma", "f16c"}, 32, 16)
AVX2_VNNI = Isa("avx2_vnni", AVX2.features | {"avx_vnni"}, 32, 16)
AVX512 = Isa("avx512", AVX2.features | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}, 64, 32)
AVX512_VNNI = Isa("avx512_vnni", AVX512.features | {"avx512_vnni"}, 64, 32)
AVX512_BF16 = Isa("avx512_bf16", AVX512_VNNI.features | {"avx512_bf16"}, 64, 32)

# In rising order of preference.
LEVELS = (SSE41, AVX, AVX2, AVX2_VNNI, AVX512, AVX512_VNNI, AVX512_BF16)


# What a user's kernel may ask for on top of a level.
EXTRA_FEATURES = (
    *("popcnt", "lzcnt", "bmi1", "bmi2", "gfni"),
    *("avx512_vpopcntdq", "avx512_vbmi", "avx512_vbmi2", "avx512_bitalg"),
)


@cache
def extended(level: Isa, extras: tuple[str, ...]) -> Isa:
    """The level with more features, under a name such as `avx2+bmi2`."""
    if not extras:
        return level
    features = level.features | set(extras)
    return Isa(
        "+".join((level.name, *extras)), features, level.vector_bytes, level.vector_registers
    )


def isa_described(name: str) -> Isa:
    """A level, or an extended one."""
    level, *extras = name.split("+")
    return extended(isa_named(level), tuple(extras))


def isa_named(name: str, source: str = "isa") -> Isa:
    """Look a level up by name, in any case. `source` says where a bad name came from."""
    for level in LEVELS:
        if isinstance(name, str) and level.name == name.strip().lower():
            return level
    valid = ", ".join(level.name for level in LEVELS)
    raise ValueError(f"{source} must be one of {valid}; got {name!r}")
