"""`JITGEN_*` environment variables. An empty one counts as unset."""

import os


def text(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None


def whole_number(variable: str, lowest: int, highest: int) -> int | None:
    value = text(variable)
    if value is None:
        return None
    if not (value.isdecimal() and lowest <= int(value) <= highest):
        raise ValueError(
            f"{variable} must be a whole number from {lowest} to {highest}; got {value!r}"
        )
    return int(value)
