"""Instructions to bytes. PeachPy and iced-x86 are imported only when one is first encoded."""

from functools import cache
from importlib.util import find_spec


@cache
def encoder_name() -> str:
    """Which encoder is in use: "peachpy" if the build bundled it, and otherwise "iced"."""
    spec = find_spec("jitgen._peachpy")
    return "peachpy" if spec is not None and spec.origin is not None else "iced"
