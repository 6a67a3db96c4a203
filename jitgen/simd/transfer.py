"""Loads and stores of part of a vector, which touch no byte beyond the active lanes."""

from __future__ import annotations

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Bank, Masked, Memory, Register
from jitgen.asm.scalars import Int, Integer

_MASKED_MOVE = {1: "VMOVDQU8", 2: "VMOVDQU16", 4: "VMOVUPS", 8: "VMOVUPD"}
_PIECE = {8: "Q", 4: "D", 2: "W", 1: "B"}
_WINDOW = 32  # bytes of ones, then as many of zeros: every lane mask is a window on them


class Tail:
    """The first `count` of `lanes` lanes."""

    def __init__(self, asm: Assembler, count: Integer, lanes: int) -> None:
        self.asm, self.lanes = asm, lanes
        self.count = count.copy() if isinstance(count, Int) else count
        self._mask_register: Register | None = None
        # Short moves need no mask, and only they forward a store to the next load.
        if asm.isa.avx512 and isinstance(count, Int):
            self._mask_register = self._new_mask_register()

    def _new_mask_register(self) -> Register:
        asm, count = self.asm, self.count
        mask = asm.register(Bank.MASK, 8)
        if isinstance(count, int):
            asm.KMOVQ(mask, asm.constant((2**count - 1).to_bytes(8, "little"), f"first_{count}"))
        else:
            table = b"".join((2**n - 1).to_bytes(8, "little") for n in range(self.lanes + 1))
            asm.KMOVQ(mask, asm.address_of(asm.constant(table, "tail_masks")).at(count, 8))
        return mask

    def mask(self, element_size: int) -> Register:
        """A mask register on AVX-512; elsewhere a vector with ones in the active elements."""
        asm = self.asm
        if asm.isa.avx512:
            return self._mask_register or self._new_mask_register()
        window = asm.constant(b"\xff" * _WINDOW + bytes(_WINDOW), "tail_masks") + _WINDOW
        if isinstance(self.count, Int):
            window = asm.address_of(window).at(-self.count, element_size)
        else:
            window += -self.count * element_size
        mask = asm.register(Bank.VECTOR, max(16, self.lanes * element_size))
        asm.simd("MOVUPS", mask, window)
        return mask


def load(
    asm: Assembler, source: Memory, lanes: int, element_size: int, tail: Tail | None
) -> Register:
    """The active elements in a register, with zeros after them."""
    size = lanes * element_size
    result = asm.register(Bank.VECTOR, max(16, size))
    count = lanes if tail is None else tail.count
    known = count * element_size if isinstance(count, int) else None
    if tail is None or known in (4, 8, 16, 32):
        _load_bytes(asm, result, source, known or size)
    elif asm.isa.avx512:
        asm.emit(_MASKED_MOVE[element_size], Masked(result, tail.mask(element_size), True), source)
    elif asm.isa.avx and element_size >= 4 and size >= 16:
        asm.VMASKMOVPS(result, tail.mask(element_size), source)
    elif known is not None:
        _load_bytes(asm, result, source, known)
    else:
        buffer = asm.local(result.size)
        _clear(asm, result)
        asm.simd("MOVAPS", buffer, result)
        _copy_bytes(asm, buffer, source, tail, element_size)
        asm.simd("MOVAPS", result, buffer)
    return result


def store(
    asm: Assembler,
    target: Memory,
    value: Register,
    lanes: int,
    element_size: int,
    tail: Tail | None,
) -> None:
    size = lanes * element_size
    value = value.resized(max(16, size))
    count = lanes if tail is None else tail.count
    known = count * element_size if isinstance(count, int) else None
    if tail is None or known in (4, 8, 16, 32):
        _store_bytes(asm, target, value, known or size)
    elif asm.isa.avx512:
        asm.emit(_MASKED_MOVE[element_size], Masked(target, tail.mask(element_size)), value)
    elif known is not None:
        _store_bytes(asm, target, value, known)  # VMASKMOVPS stores are slow on AMD
    elif asm.isa.avx and element_size >= 4 and size >= 16:
        asm.VMASKMOVPS(target, tail.mask(element_size), value)
    else:
        buffer = asm.local(value.size)
        asm.simd("MOVAPS", buffer, value)
        _copy_bytes(asm, target, buffer, tail, element_size)


def _clear(asm: Assembler, register: Register) -> None:
    asm.simd("XORPS", *[register] * (3 if asm.isa.avx else 2))


def _pieces(size: int) -> list[tuple[int, int]]:
    """Under 16 bytes as (offset, size) pieces, each aligned to its size."""
    return [(size & -(2 * piece), piece) for piece in _PIECE if size & piece]


def _load_bytes(asm: Assembler, result: Register, source: Memory, size: int) -> None:
    low = result.resized(16)
    if size in (16, 32, 64):
        asm.simd("MOVUPS", result.resized(size), source)
    elif size > 16:
        _load_bytes(asm, high := asm.register(Bank.VECTOR, 16), source + 16, size - 16)
        asm.VMOVUPS(low, source)
        asm.VINSERTF128(result, result, high, 1)
    else:
        if size < 4:
            _clear(asm, low)
        for offset, piece in _pieces(size):
            memory = (source + offset).sized(piece)
            if offset == 0 and piece >= 4:
                asm.simd("MOV" + _PIECE[piece], low, memory)
            else:
                registers = [low] * (2 if asm.isa.avx else 1)
                asm.simd("PINSR" + _PIECE[piece], *registers, memory, offset // piece)


def _store_bytes(asm: Assembler, target: Memory, value: Register, size: int) -> None:
    low = value.resized(16)
    if size in (16, 32, 64):
        asm.simd("MOVUPS", target, value.resized(size))
    elif size > 16:
        asm.VMOVUPS(target, low)
        asm.VEXTRACTF128(high := asm.register(Bank.VECTOR, 16), value, 1)
        _store_bytes(asm, target + 16, high, size - 16)
    else:
        for offset, piece in _pieces(size):
            memory = (target + offset).sized(piece)
            if offset == 0 and piece >= 4:
                asm.simd("MOV" + _PIECE[piece], memory, low)
            else:
                asm.simd("PEXTR" + _PIECE[piece], memory, low, offset // piece)


def _copy_bytes(
    asm: Assembler, target: Memory, source: Memory, tail: Tail, element_size: int
) -> None:
    """Copy a run-time number of elements, for ISAs with no masked move of their size."""
    to, start, element = asm.address_of(target), asm.address_of(source), asm.integer()
    for index in asm.range(0, tail.count, name="tail_element"):
        origin = start.at(index, element_size).sized(element_size)
        asm.emit("MOV" if element_size >= 4 else "MOVZX", element.low(max(4, element_size)), origin)
        asm.MOV(to.at(index, element_size), element.low(element_size))
