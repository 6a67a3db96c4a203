"""`JITGEN_*` environment variables. An empty one counts as unset."""

import os


def text(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None


def flag(variable: str) -> bool:
    value = text(variable)
    if value not in (None, "0", "1"):
        raise ValueError(f"{variable} must be 0 or 1; got {value!r}")
    return value == "1"


def whole_number(variable: str, lowest: int, highest: int) -> int | None:
    value = text(variable)
    if value is None:
        return None
    if not (value.isdecimal() and lowest <= int(value) <= highest):
        raise ValueError(
            f"{variable} must be a whole number from {lowest} to {highest}; got {value!r}"
        )
    return int(value)
