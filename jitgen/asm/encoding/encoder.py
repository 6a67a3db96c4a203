"""Turns one instruction into bytes for one ISA level, and memoises the result."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import iced_x86 as iced

from jitgen.asm.encoding import with_iced
from jitgen.asm.encoding.forms import NEAR_JUMP, SHORT_JUMP, Form, features_of, find_forms, lacking
from jitgen.asm.encoding.syntax import ANYWHERE, describe, parse
from jitgen.asm.operands import Instruction
from jitgen.isa import Isa

if TYPE_CHECKING:
    from jitgen.asm.encoding.with_peachpy import Template

_MEMO_LIMIT = 1 << 15


class Encoded(NamedTuple):
    instruction: Instruction  # programs keep this one object, not equal copies of their own
    code: bytes
    encoder: str
    label_field: int  # where in `code` a RIP-relative operand's 32-bit distance goes; else 0


class Encoder:
    """Threads may share one: a race costs no more than encoding an instruction twice."""

    def __init__(self, isa: Isa, name: str) -> None:
        self.isa = isa
        self.name = name
        self.memo: dict[Instruction, Encoded] = {}
        self._jumps: dict[str, tuple[bytes, bytes]] = {}
        self._forms_of = lru_cache(maxsize=4096)(self._find_forms)

    def encode(self, instruction: Instruction) -> Encoded:
        """Encode anything but a jump to a label, or raise an error that says why not."""
        encoded = self.memo.get(instruction)
        if encoded is None:
            if len(self.memo) >= _MEMO_LIMIT:
                self.memo.clear()
            encoded = self.memo[instruction] = self._encode(instruction)
        return encoded

    def encode_jump(self, mnemonic: str) -> tuple[bytes, bytes]:
        """A jump's short and near forms, each ending in the distance; empty if it lacks one."""
        if mnemonic not in self._jumps:
            jump = Instruction(mnemonic, (ANYWHERE,))
            short, near = (self._encode(jump, kind).code for kind in (SHORT_JUMP, NEAR_JUMP))
            self._jumps[mnemonic] = short, near
        return self._jumps[mnemonic]

    def _find_forms(
        self, pattern: Instruction, jump_kind: str | None
    ) -> tuple[tuple[Form, ...], Template | None]:
        forms = find_forms(pattern, self.isa)
        if jump_kind is not None:
            forms = tuple(form for form in forms if form.kinds == (jump_kind,))
        if self.name != "peachpy" or not forms:
            return forms, None
        from jitgen.asm.encoding.with_peachpy import template_for

        return forms, template_for(pattern, forms[0])

    def _encode(self, instruction: Instruction, jump_kind: str | None = None) -> Encoded:
        try:
            operands, pattern = parse(instruction)
            forms, template = self._forms_of(pattern, jump_kind)
            if not forms:
                return Encoded(instruction, b"", self.name, 0)
            code, name = template and template.encode(operands), "peachpy"
            if not code:
                prefix = pattern.mnemonic.rpartition(" ")[0]
                code, name = with_iced.encode(prefix, forms, operands), "iced"
            return Encoded(instruction, code, name, self._inspect(code))
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot encode `{describe(instruction)}`: {error}") from None

    def _inspect(self, code: bytes) -> int:
        """Check that the CPU will take these bytes, and find their RIP-relative field."""
        decoder = iced.Decoder(64, code)
        decoded = decoder.decode()
        if decoded.is_invalid:
            raise ValueError(
                "the CPU rejects it; a gather's destination, index and mask must all differ"
            )
        if not (needed := features_of(decoded.code)) <= self.isa.features:
            raise lacking(needed - self.isa.features, self.isa)
        if decoded.is_ip_rel_memory_operand:
            return decoder.get_constant_offsets(decoded).displacement_offset
        return 0


@cache
def encoder_for(isa: Isa, name: str) -> Encoder:
    return Encoder(isa, name)
