"""Vector arithmetic, written once for SSE4.1, AVX, AVX2 and AVX-512."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral, Real

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Bank, Masked, Memory, Register
from jitgen.asm.scalars import Int, Integer
from jitgen.dtypes import F32, S8, S16, S32, S64, DType
from jitgen.simd import conversion, integers, transfer
from jitgen.simd.lanes import INTEGER_SUFFIX, Lanewise, Mask, Vec

__all__ = ["Lanewise", "Mask", "Vec", "Vectors"]

_PREDICATES = {"==": 0, "<": 1, "<=": 2, "unordered": 3, "!=": 4, "not <=": 6}
_MIRRORED = {">": "<", ">=": "<="}
_SIGNED = {1: S8, 2: S16, 4: S32, 8: S64}


class Vectors:
    """Operations on vectors of one lane type and width, of which some lanes may be active.

    Only loads and stores heed the active lanes; arithmetic runs on all of them.
    """

    def __init__(
        self,
        asm: Assembler,
        dtype: DType = F32,
        width: int | None = None,
        tail: transfer.Tail | None = None,
    ) -> None:
        if not isinstance(dtype, DType):
            raise TypeError(f"dtype must be one of jitgen.generator's, such as F32; got {dtype!r}")
        self.asm, self.isa, self.dtype, self.tail = asm, asm.isa, dtype, tail
        self.width = width or asm.isa.vector_bytes
        if self.width not in (16, 32, 64) or self.width > self.isa.vector_bytes:
            raise ValueError(f"{self.isa} has no vectors of {self.width} bytes")
        self.lanes = self.width // dtype.size

    def of(self, dtype: DType) -> Vectors:
        """The same width with another lane type. A type of the same size keeps the tail."""
        tail = self.tail if dtype.size == self.dtype.size else None
        return Vectors(self.asm, dtype, self.width, tail)

    def holding(self, dtype: DType) -> Vectors:
        """The narrowest vectors with as many active lanes, of another type."""
        if dtype.size == self.dtype.size:
            return self.of(dtype)
        width = self.lanes * dtype.size
        part = transfer.Tail(self.asm, self.lanes, self.lanes) if width < 16 else None
        return Vectors(self.asm, dtype, max(16, width), self.tail or part)

    def first(self, count: Integer) -> Vectors:
        """These vectors with only the first `count` lanes active, from 0 to all.

        Emits the mask, so call it outside hot loops and before every use.
        """
        if isinstance(count, int) and not 0 <= count <= self.lanes:
            raise ValueError(f"count must be from 0 to the {self.lanes} lanes; got {count}")
        whole = isinstance(count, int) and count == self.lanes
        tail = None if whole else transfer.Tail(self.asm, count, self.lanes)
        return Vectors(self.asm, self.dtype, self.width, tail)

    def fitting(self, count: int) -> Vectors:
        """The narrowest vectors that hold `count` lanes, with just those active."""
        width = max(16, 1 << (count * self.dtype.size - 1).bit_length())
        return Vectors(self.asm, self.dtype, width).first(count)

    # Values

    def new(self) -> Vec:
        """An uninitialised register."""
        return Vec(self, self.asm.register(Bank.VECTOR, self.width))

    def zeros(self) -> Vec:
        result = self.new()
        self.asm.simd("XORPS", *[result] * (3 if self.isa.avx else 2))
        return result

    def constant(self, value: float) -> Vec:
        """A number in every lane, in the constant table. `.copy()` holds it in a register."""
        if not isinstance(value, Real):
            raise TypeError(f"an operand must be a vector or a number; got {value!r}")
        if not self.dtype.is_float and value != int(value):
            raise TypeError(f"{self.dtype} lanes take whole numbers; got {value}")
        name = f"{self.dtype}_{value:.6g}".replace("-", "m").replace("+", "").replace(".", "_")
        return Vec(self, self.asm.constant(self.dtype.encode(value) * self.lanes, name))

    def bits(self, pattern: int) -> Vec:
        """A bit pattern in every lane."""
        if not 0 <= pattern < 256**self.dtype.size:
            raise OverflowError(f"{pattern:#x} is not a pattern of {8 * self.dtype.size} bits")
        content = pattern.to_bytes(self.dtype.size, "little") * self.lanes
        return Vec(self, self.asm.constant(content, f"bits_{pattern:x}"))

    def table(self, values: Sequence[float], name: str = "table") -> Vec:
        """A constant with a value for each lane."""
        if len(values) < self.lanes:
            raise ValueError(f"a table needs a value for each of {self.lanes} lanes; got {values}")
        return Vec(self, self.asm.constant(b"".join(map(self.dtype.encode, values)), name))

    def value(self, value: Lanewise) -> Vec:
        """A number as a constant; the low lanes of a wider vector."""
        if not isinstance(value, Vec):
            return self.constant(value)
        if value.v.width <= self.width:
            return value
        operand = value.operand
        return Vec(self, operand.resized(self.width) if isinstance(operand, Register) else operand)

    def operand(self, value: Lanewise) -> Vec:
        """`value`, for an operation that reads all of these lanes."""
        value = self.value(value)
        if value.v.width < self.width:
            raise ValueError(
                f"a vector of {value.v.width} bytes cannot be an operand of {self.width}-byte "
                "vectors; use its own `.v`, or `v.widened(a)`"
            )
        return value

    def widened(self, value: Vec) -> Vec:
        """A narrower value that was just computed or loaded, with zeros in the lanes above it."""
        return Vec(self, value.register.resized(self.width))

    # Memory

    def load(self, source: Memory, dtype: DType | None = None, fill: Lanewise | None = None) -> Vec:
        """Load `dtype` elements as lanes. Inactive lanes are not read, and hold `fill` or zero."""
        dtype = dtype or self.dtype
        if dtype == self.dtype:
            result = Vec(self, transfer.load(self.asm, source, self.lanes, dtype.size, self.tail))
        elif self.tail or self.lanes * dtype.size == self.width:
            raw = transfer.load(self.asm, source, self.lanes, dtype.size, self.tail)
            result = conversion.widen(self, raw, dtype)
        else:
            result = conversion.widen(self, source, dtype)
        return result if fill is None or not self.tail else self.where(self.active(), result, fill)

    def store(self, target: Memory, value: Lanewise, dtype: DType | None = None) -> None:
        """Store the active lanes as `dtype`: to nearest even, integers saturating, NaN as 0."""
        dtype = dtype or self.dtype
        raw = conversion.narrow(Vec(self, self.value(value).register), dtype)
        transfer.store(self.asm, target, raw, self.lanes, dtype.size, self.tail)

    def broadcast(self, source: Memory | Int, dtype: DType | None = None) -> Vec:
        """One element in every lane: from memory, or the low bits of an integer register."""
        size, result = self.dtype.size, self.new()
        if isinstance(source, Int):
            slot = self.asm.local(8)
            self.asm.MOV(slot, source)
            source = slot
        if (dtype and dtype != self.dtype) or size < 4:
            one = self.fitting(1).load(source, dtype)
            for narrow in range(size, 4):  # double the element up to four bytes
                one = one.v.op("PUNPCKL" + ("BW" if narrow == 1 else "WD"), one, one)
            slot = self.asm.local(16)
            self.asm.simd("MOVAPS", slot, one)
            source = slot
        if size == 8:
            self.asm.simd("MOVDDUP" if self.width == 16 else "BROADCASTSD", result, source.sized(8))
        elif self.isa.avx:
            self.asm.VBROADCASTSS(result, source.sized(4))
        else:
            self.asm.MOVSS(result, source.sized(4))
            self.asm.SHUFPS(result, result, 0)
        return result

    # Any instruction, by its SSE name

    def op(
        self, name: str, a: Lanewise, b: Lanewise | None, *immediates: int, into: Vec | None = None
    ) -> Vec:
        """`name(a, b)` for an instruction that overwrites its first operand on SSE."""
        result = self.new() if into is None else into.changeable()
        a = self.value(a)
        others = () if b is None else (self.value(b),)
        if not self.isa.avx:
            if others and others[0].operand == result.operand != a.operand:
                others = (others[0].copy(),)
            if result.operand != a.operand:
                result.set(a)
            self.asm.emit(name, result, *others, *immediates)
        elif name[0] == "P" and self.width == 32 and not self.isa.avx2:
            half = Vectors(self.asm, self.dtype, 16)  # AVX has integers in 128 bits only
            pairs = zip(
                self.halves(a), self.halves(*others) if others else (None, None), strict=True
            )
            low, high = (half.op(name, x, y, *immediates) for x, y in pairs)
            self.join(low, high, into=result)
        else:
            self.asm.emit("V" + name, result, a.register, *others, *immediates)
        return result

    def unary(self, name: str, a: Vec | Register | Memory, *immediates: int) -> Vec:
        """`name(a)` for an instruction with a separate destination on every ISA."""
        result = self.new()
        self.asm.simd(name, result, a, *immediates)
        return result

    def halves(self, a: Vec) -> tuple[Vec, Vec]:
        half, whole = self._half(), a.register
        extract = {32: "EXTRACTF32X4" if self.isa.avx512 else "EXTRACTF128", 64: "EXTRACTF64X4"}
        return Vec(half, whole.resized(half.width)), half.unary(extract[self.width], whole, 1)

    def join(self, low: Vec, high: Vec, into: Vec | None = None) -> Vec:
        high = self._half().operand(high)
        result = self.new() if into is None else into.changeable()
        insert = {32: "VINSERTF32X4" if self.isa.avx512 else "VINSERTF128", 64: "VINSERTF64X4"}
        self.asm.emit(insert[self.width], result, low.register.resized(self.width), high, 1)
        return result

    def _half(self) -> Vectors:
        return Vectors(self.asm, self.dtype, self.width // 2)

    # Arithmetic

    @property
    def suffix(self) -> str:
        """How the names of instructions end for this lane type."""
        if not self.dtype.is_float:
            return INTEGER_SUFFIX[self.dtype.size]
        if self.dtype.is_half:
            raise TypeError(
                f"x86-64 has no arithmetic on {self.dtype} lanes; load the elements into f32 lanes"
            )
        return "PS" if self.dtype.size == 4 else "PD"

    def arithmetic(self, name: str, a: Lanewise, b: Lanewise, into: Vec | None = None) -> Vec:
        """ADD, SUB, MUL, DIV, MIN or MAX, in the lane type."""
        a, b = self._ordered(a, b) if name in ("MIN", "MAX") else map(self.operand, (a, b))
        if self.dtype.is_float:
            return self.op(name + self.suffix, a, b, into=into)
        if name == "DIV":
            raise TypeError(f"x86-64 has no division of {self.dtype} lanes")
        return integers.arithmetic(self, name, a, b, into)

    def _ordered(self, *values: Lanewise) -> list[Vec]:
        """Operands whose order matters, so that a number must not wrap."""
        operands = [self.operand(value) for value in values]
        if not self.dtype.is_float:
            low, high = self.dtype.limits
            for value in values:
                if not isinstance(value, Vec) and not low <= value <= high:
                    raise ValueError(f"{self.dtype} lanes hold {low} to {high}; got {value}")
        return operands

    def minimum(self, a: Lanewise, b: Lanewise) -> Vec:
        """The smaller value, or `b` where either is NaN."""
        return self.arithmetic("MIN", a, b)

    def maximum(self, a: Lanewise, b: Lanewise) -> Vec:
        """The larger value, or `b` where either is NaN."""
        return self.arithmetic("MAX", a, b)

    def clamp(self, a: Vec, low: Lanewise, high: Lanewise) -> Vec:
        """Bound a value. NaN stays NaN."""
        return self.maximum(low, self.minimum(high, a))

    def fma(self, a: Lanewise, b: Lanewise, c: Lanewise, *, negate: bool = False) -> Vec:
        """`c + a * b`, or `c - a * b`, fused where the ISA can."""
        a, b, c = map(self.operand, (a, b, c))
        if not (self.isa.avx2 and self.dtype.is_float):
            product = self.arithmetic("MUL", a, b)
            return self.arithmetic("SUB", c, product) if negate else product + c
        name = "VFNMADD" if negate else "VFMADD"
        if isinstance(c.operand, Memory):
            result = a.copy()
            self.asm.emit(f"{name}213{self.suffix}", result, b.register, c)
        else:
            result = c.copy()
            self.asm.emit(f"{name}231{self.suffix}", result, a.register, b)
        return result

    def polynomial(self, x: Vec, coefficients: Sequence[float]) -> Vec:
        """Horner's rule. The constant term comes first."""
        if not len(coefficients):
            raise ValueError("a polynomial needs at least one coefficient")
        result = self.constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.fma(result, x, coefficient)
        return result

    def sqrt(self, a: Vec) -> Vec:
        if not self.dtype.is_float:
            raise TypeError(f"x86-64 has no square root of {self.dtype} lanes")
        return self.unary("SQRT" + self.suffix, self.operand(a))

    def round(self, a: Vec) -> Vec:
        """To the nearest whole number, ties to even."""
        a = self.operand(a)
        if not self.dtype.is_float:
            return a.copy()
        return self.unary(("RNDSCALE" if self.isa.avx512 else "ROUND") + self.suffix, a, 8)

    def shift(self, a: Vec, direction: str, count: int | Vec) -> Vec:
        """A logical shift, "L" or "R", by a number or by each lane of a vector of integers."""
        size = self.dtype.size
        if isinstance(count, Vec) and not count.v.dtype.is_float and count.v.dtype.size == size:
            return integers.shift_each(a, direction, self.operand(count))
        if not isinstance(count, Integral):
            found = f"{count.v.dtype} lanes" if isinstance(count, Vec) else repr(count)
            raise TypeError(
                f"{self.dtype} lanes shift by an integer, or by integer lanes of their size; "
                f"got {found}"
            )
        if count < 0:
            raise ValueError(f"a shift count must not be negative; got {count}")
        return integers.shift(a, direction, int(count))

    def fold(self, a: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """Combine all lanes. The result is a 16-byte vector with one active lane."""
        distance = a.v.width // 2
        while distance >= self.dtype.size:
            a = combine(a, moved_down(a, distance))
            if not isinstance(a, Vec) or a.v.width < distance:
                raise TypeError("fold's function must return a vector as wide as its operands")
            distance //= 2
        return Vec(self.fitting(1), a.register.resized(16))

    # Masks

    def compare(self, a: Lanewise, relation: str, b: Lanewise) -> Mask:
        """`==`, `!=`, `<`, `<=`, `>` or `>=`; or `unordered`, which holds where either is NaN."""
        if relation in _MIRRORED:
            return self.compare(b, _MIRRORED[relation], a)
        if relation not in _PREDICATES:
            known = ", ".join([*_PREDICATES, *_MIRRORED])
            raise KeyError(f"relation must be one of {known}; got {relation!r}")
        a, b = self._ordered(a, b) if "<" in relation else map(self.operand, (a, b))
        immediates: tuple[int, ...] = ()
        if self.dtype.is_float:
            name, immediates = "CMP" + self.suffix, (_PREDICATES[relation],)
        elif relation == "unordered":
            return self.compare(a, "!=", a)
        elif relation == "not <=":
            return self.compare(b, "<", a)
        elif relation in ("!=", "<="):
            return ~self.compare(b, "==" if relation == "!=" else "<", a)
        elif relation == "<" and self.dtype.size == 8 and not self.isa.avx:
            return integers.less_without_sse42(self, a, b)
        else:
            if self.dtype.kind == "u" and relation == "<":  # the instruction is signed
                a, b = (x ^ self.bits(256**self.dtype.size // 2) for x in (a, b))
            name, a, b = {"==": "PCMPEQ", "<": "PCMPGT"}[relation] + self.suffix, b, a
        if not self.isa.avx512:
            return Mask(self, self.op(name, a, b, *immediates).register)
        mask = Mask(self, self.asm.register(Bank.MASK, 8))
        self.asm.emit("V" + name, mask, a.register, b, *immediates)
        return mask

    def is_nan(self, a: Vec) -> Mask:
        return self.compare(a, "unordered", a)

    def active(self) -> Mask:
        """The lanes that loads and stores touch."""
        tail = self.tail or transfer.Tail(self.asm, self.lanes, self.lanes)
        return Mask(self, tail.mask(self.dtype.size))

    def where(self, mask: Mask, chosen: Lanewise, other: Lanewise) -> Vec:
        if isinstance(mask, Mask) and mask.v.width > self.width and not self.isa.avx512:
            mask = Mask(self, mask.operand.resized(self.width))
        chosen, other = self.operand(chosen), self.operand(other)
        if self.isa.avx512:
            result = self.new()
            blend = "VPBLENDM" + INTEGER_SUFFIX[self.dtype.size]
            self.asm.emit(blend, Masked(result.register, mask.operand), other.register, chosen)
        elif self.isa.avx and self.dtype.size >= 4:
            result = self.new()
            self.asm.VBLENDVPS(result, other.register, chosen, mask)
        else:
            lanes = Vec(self, mask.operand)
            result = (lanes & chosen) | self.op("ANDNPS", lanes, other)
        return result

    def integers(self) -> Vectors:
        """The signed integer lanes of the same size as these."""
        return self.of(_SIGNED[self.dtype.size])


def moved_down(a: Vec, distance: int) -> Vec:
    """A vector as wide as `a`, which starts with the `distance` bytes after a's first so many."""
    v = a.v
    if distance < 4:
        return v.op("PSRLDQ", a, None, distance)
    if distance < 16:
        return v.op("SHUFPS", a, a, 0x4E if distance == 8 else 0xB1)
    shuffle = "VSHUFF32X4" if v.isa.avx512 else "VPERM2F128"
    v.asm.emit(shuffle, result := v.new(), a.register, a, 0x4E if distance == 32 else 0x01)
    return result
