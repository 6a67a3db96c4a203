"""The expression graph: immutable typed nodes, built with Python's operators and `ops`.

Nodes that compute the same thing are equal, so a subterm is shared however often it is written.
"""

from __future__ import annotations

from _blake2 import blake2b  # hashlib's, without the milliseconds that loading OpenSSL takes
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from jitgen.dtypes import BOOL, F32, DType
from jitgen.origins import Origin, current_origin

VARIABLE, CONSTANT = "variable", "constant"


class Node:
    """`op(*args, *attributes)` for one element. Attributes are known when code is generated.

    `<`, `<=`, `>` and `>=` make nodes, but `==` compares graphs: use `ops.equal` for elements.
    """

    __slots__ = ("args", "attributes", "digest", "dtype", "op", "origin")
    op: str
    dtype: DType
    args: tuple[Node, ...]
    attributes: tuple[Any, ...]
    digest: bytes  # of the whole graph below; the same in every process
    origin: Origin | None  # the line of a user's function that made it, for listings

    def __init__(
        self,
        op: str,
        dtype: DType,
        args: tuple[Node, ...] = (),
        attributes: tuple[Any, ...] = (),
        origin: Origin | None = None,
    ) -> None:
        content = repr((op, dtype, attributes)).encode() + b"".join([arg.digest for arg in args])
        digest = blake2b(content, digest_size=16).digest()
        fields = args, attributes, digest, dtype, op, origin or current_origin()
        for name, value in zip(self.__slots__, fields):
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a node cannot be changed; make a new one")

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.op, self.dtype, self.args, self.attributes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __bool__(self) -> NoReturn:
        raise TypeError("a node's value is known only at run time; use `ops.where`")

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype} {self.digest.hex()}>"

    def __str__(self) -> str:
        from jitgen.expr.printing import describe

        return describe({"result": self})

    def with_args(self, args: Iterable[Node]) -> Node:
        args = tuple(args)
        if args == self.args:
            return self
        return Node(self.op, self.dtype, args, self.attributes, self.origin)

    def replacing(self, old: Node) -> Node:
        """This node, with the origin of the one that it is to stand for."""
        if self.origin or not old.origin:
            return self
        return Node(self.op, self.dtype, self.args, self.attributes, old.origin)

    def astype(self, dtype: DType) -> Node:
        """As in NumPy: integers wrap, and a float is truncated to an integer."""
        return self if dtype == self.dtype else Node("astype", dtype, (self,))

    def view(self, dtype: DType) -> Node:
        """The same bits as another type of the same size."""
        if dtype.size != self.dtype.size:
            raise TypeError(f"{self.dtype} cannot be viewed as {dtype}, which has another size")
        return self if dtype == self.dtype else Node("view", dtype, (self,))

    def __add__(self, other: Term) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Term) -> Node:
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> Node:
        return apply("subtract", other, self)

    def __mul__(self, other: Term) -> Node:
        return self if other == 1 else apply("multiply", self, other)

    def __rmul__(self, other: float) -> Node:
        return self * other

    def __truediv__(self, other: Term) -> Node:
        return self if other == 1 else apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Node:
        return apply("divide", other, self)

    def __neg__(self) -> Node:
        return self.args[0] if self.op == "negative" else apply("negative", self)

    def __abs__(self) -> Node:
        return apply("absolute", self)

    def __and__(self, other: Term) -> Node:
        return apply("bitwise_and", self, other)

    def __or__(self, other: Term) -> Node:
        return apply("bitwise_or", self, other)

    def __xor__(self, other: Term) -> Node:
        return apply("bitwise_xor", self, other)

    def __invert__(self) -> Node:
        return apply("invert", self)

    def __lshift__(self, count: int) -> Node:
        return Node("shift_bits_left", self.dtype, (self,), (count,))

    def __rshift__(self, count: int) -> Node:
        """A logical shift, as for vectors."""
        return Node("shift_bits_right", self.dtype, (self,), (count,))

    def __lt__(self, other: Term) -> Node:
        return apply("less", self, other, dtype=BOOL)

    def __le__(self, other: Term) -> Node:
        return apply("less_equal", self, other, dtype=BOOL)

    def __gt__(self, other: Term) -> Node:
        return apply("less", other, self, dtype=BOOL)

    def __ge__(self, other: Term) -> Node:
        return apply("less_equal", other, self, dtype=BOOL)


Term = Node | float  # a number takes the type of the nodes beside it


def variable(name: str, dtype: DType = F32) -> Node:
    """A value that the kernel supplies."""
    return Node(VARIABLE, dtype, (), (name,))


def constant(value: float, dtype: DType = F32) -> Node:
    if not dtype.is_float and value != int(value):
        raise TypeError(f"{dtype} takes whole numbers; got {value}")
    return Node(CONSTANT, dtype, (), (float(value) if dtype.is_float else int(value),))


def alike(*terms: Term) -> tuple[Node, ...]:
    """The terms as nodes of one type. Numbers alone are float32."""
    dtype, *others = {term.dtype for term in terms if isinstance(term, Node)} or {F32}
    if others:
        raise TypeError(f"operands must have one type; got {sorted(map(repr, (dtype, *others)))}")
    return tuple([term if isinstance(term, Node) else constant(term, dtype) for term in terms])


def apply(op: str, *terms: Term, dtype: DType | None = None) -> Node:
    """An operation on operands of one type, which is the result's too unless `dtype` is given."""
    args = alike(*terms)
    return Node(op, dtype or args[0].dtype, args)


def ordered(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Each node that the roots need, once and after its arguments.

    A node at which `stop` holds is listed without its arguments.
    """
    listed: dict[Node, None] = {}
    pending = [(root, False) for root in reversed([*roots])]
    while pending:
        node, expanded = pending.pop()
        if node in listed:
            continue
        if expanded or stop(node):
            listed[node] = None
        else:
            pending += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return [*listed]


def variables(roots: Iterable[Node]) -> list[Node]:
    return [node for node in ordered(roots) if node.op == VARIABLE]


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The graphs with some of their nodes replaced, all at once."""
    roots, rebuilt = [*roots], dict(replacements)
    for node in ordered(roots, replacements.__contains__):
        if node not in rebuilt:
            rebuilt[node] = node.with_args(rebuilt[arg] for arg in node.args)
    return [rebuilt[root] for root in roots]
