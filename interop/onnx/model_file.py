"""Reading a model without its weights, and writing it out again with them.

Protobuf parses a whole message or none of it. So this walks the wire format, and leaves the values
of large tensors where they are.
"""

import io
import os
import secrets
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple, Self

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

_LARGE = 4096  # bytes
_COPY_BYTES = 2**20
_MOST_DEPTH = 100  # protobuf's own limit
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_VALUE_FIELDS = {
    field.number
    for field in TensorProto.DESCRIPTOR.fields
    if field.name.endswith("_data") and field.name != "external_data"
}
_STAND_IN = secrets.token_hex(16)  # a key in `external_data` that no model has

Piece = bytes | range  # of a serialized message; a range stands for those bytes of the source


class WireField(NamedTuple):
    number: int
    whole: range
    payload: range  # empty unless the field is length-delimited


class ModelFile:
    """`model` is the model at a path or in bytes, with its large tensors marked as external.

    It is empty for anything but an ONNX file: ONNX Runtime will read its own format, or explain.
    """

    def __init__(self, source: str | bytes) -> None:
        self.path = source if isinstance(source, str) else None
        self.model = ModelProto()
        self._source: BinaryIO = io.BytesIO(b"" if isinstance(source, str) else source)
        self._left_out: list[range] = []
        try:
            if self.path and os.path.isfile(self.path):  # a pipe could be read only once
                self._source = open(self.path, "rb")  # noqa: SIM115
            pieces = _replace_tensors(self._source, self._is_large, self._stand_in)
            self.model = ModelProto.FromString(b"".join(self._chunks(pieces)))
        except (OSError, DecodeError):
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._source.close()

    @property
    def has_large_tensors(self) -> bool:
        return bool(self._left_out)

    def serialized(self) -> Iterator[bytes]:
        """`model` as it is now, with every tensor's values, a part at a time."""
        outline, key = self.model.SerializeToString(), _STAND_IN.encode()
        stream = io.BytesIO(outline)

        def has_stand_in(message: range) -> bool:
            return bool(outline.find(key, message.start, message.stop) >= 0)

        def original(tensor: range) -> list[Piece]:
            stand_in = TensorProto.FromString(_read(stream, tensor))
            return [self._left_out[int(stand_in.external_data[-1].value)]]

        return self._chunks(_replace_tensors(stream, has_stand_in, original))

    @staticmethod
    def _is_large(message: range) -> bool:
        return len(message) >= _LARGE

    def _stand_in(self, whole: range) -> list[Piece]:
        kept = [f.whole for f in _fields(self._source, whole) if f.number not in _VALUE_FIELDS]
        tensor = TensorProto.FromString(b"".join(_read(self._source, each) for each in kept))
        if tensor.data_location == TensorProto.EXTERNAL:
            return [whole]
        tensor.data_location = TensorProto.EXTERNAL
        del tensor.external_data[:]
        tensor.external_data.add(key=_STAND_IN, value=str(len(self._left_out)))
        self._left_out.append(whole)
        return [tensor.SerializeToString()]

    def _chunks(self, pieces: list[Piece]) -> Iterator[bytes]:
        for piece in pieces:
            if isinstance(piece, bytes):
                yield piece
            else:
                for start in range(0, len(piece), _COPY_BYTES):
                    yield _read(self._source, piece[start : start + _COPY_BYTES])


def _replace_tensors(
    stream: BinaryIO, wanted: Callable[[range], bool], replace: Callable[[range], list[Piece]]
) -> list[Piece]:
    """The model in `stream`, with each tensor replaced that is `wanted`, as all around it are."""

    def visit(message: range, descriptor: Any, depth: int) -> list[Piece]:
        if descriptor is TensorProto.DESCRIPTOR:
            return replace(message)
        pieces: list[Piece] = []
        copied = message.start
        for number, whole, payload in _fields(stream, message):
            field = descriptor.fields_by_number.get(number) if wanted(payload) else None
            if field and field.message_type and depth < _MOST_DEPTH:
                inner = visit(payload, field.message_type, depth + 1)
                header = _varint(number << 3 | _LENGTH_DELIMITED) + _varint(sum(map(len, inner)))
                pieces += _read(stream, range(copied, whole.start)), header, *inner
                copied = whole.stop
        return [*pieces, _read(stream, range(copied, message.stop))]

    return visit(range(stream.seek(0, os.SEEK_END)), ModelProto.DESCRIPTOR, 0)


def _fields(stream: BinaryIO, message: range) -> Iterator[WireField]:
    start = message.start
    while start < message.stop:
        stream.seek(start)
        number, kind = divmod(_read_varint(stream), 8)
        if not number or kind not in (_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32):
            raise DecodeError("not a field")
        value = _read_varint(stream) if kind in (_VARINT, _LENGTH_DELIMITED) else 0
        position = stream.tell() + {_FIXED64: 8, _FIXED32: 4}.get(kind, 0)
        stop = position + (value if kind == _LENGTH_DELIMITED else 0)
        if stop > message.stop:
            raise DecodeError("a field runs past the end of its message")
        yield WireField(number, range(start, stop), range(position, stop))
        start = stop


def _read(stream: BinaryIO, part: range) -> bytes:
    stream.seek(part.start)
    return stream.read(len(part))


def _read_varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number has no end")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
