"""A graph as text: formulas, with a line of its own for each shared or long subterm."""

from collections import Counter
from collections.abc import Mapping

from jitgen.expr.graph import CONSTANT, VARIABLE, Node, ordered

_LONGEST_INLINE = 60
_ATOM = 9
# Each operator's spelling and precedence, as in Python.
_OPERATORS = {
    "less": ("<", 0),
    "less_equal": ("<=", 0),
    "equal": ("==", 0),
    "not_equal": ("!=", 0),
    "bitwise_or": ("|", 1),
    "bitwise_xor": ("^", 2),
    "bitwise_and": ("&", 3),
    "add": ("+", 4),
    "subtract": ("-", 4),
    "multiply": ("*", 5),
    "divide": ("/", 5),
}
_Phrase = tuple[str, int]  # text, and the precedence of its outermost operator


def describe(results: Mapping[str, Node]) -> str:
    """One assignment a line, ending with the named results."""
    nodes = ordered(results.values())
    uses = Counter([*results.values(), *(arg for node in nodes for arg in node.args)])
    phrases: dict[Node, _Phrase] = {}
    lines: list[str] = []
    for node in nodes:
        text, _ = phrases[node] = _phrase(node, [phrases[arg] for arg in node.args])
        is_long = len(text) > _LONGEST_INLINE and node not in results.values()
        if node.args and (uses[node] > 1 or is_long):
            phrases[node] = f"t{len(lines)}", _ATOM
            lines.append(f"t{len(lines)} = {text}")
    return "\n".join(lines + [f"{name} = {phrases[node][0]}" for name, node in results.items()])


def _phrase(node: Node, args: list[_Phrase]) -> _Phrase:
    if node.op == VARIABLE:
        return node.attributes[0], _ATOM
    if node.op == CONSTANT:
        return format(node.attributes[0], ".9g" if node.dtype.is_float else ""), _ATOM
    if node.op in _OPERATORS and len(args) == 2:
        spelling, precedence = _OPERATORS[node.op]
        left, right = _within(args[0], precedence), _within(args[1], precedence + 1)
        return f"{left} {spelling} {right}", precedence
    if node.op == "negative":
        return f"-{_within(args[0], _ATOM)}", _ATOM - 1
    words = [text for text, _ in args] + [*map(str, node.attributes)]
    words += [repr(node.dtype)] * (node.op in ("view", "astype"))
    return f"{node.op}({', '.join(words)})", _ATOM


def _within(phrase: _Phrase, precedence: int) -> str:
    return phrase[0] if phrase[1] >= precedence else f"({phrase[0]})"
