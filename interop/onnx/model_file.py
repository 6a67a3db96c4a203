"""Reading a model without its weights, and writing it out again with them.

Protobuf parses a whole message or none of it. So this walks the wire format, and leaves the values
of large tensors where they are.
"""

import io
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from mmap import PAGESIZE
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

_LARGE = 4096  # bytes
_COPY_BYTES = 2**20
_MOST_DEPTH = 100  # protobuf's own limit
_LONGEST_HEADER = 20  # bytes: a tag and a length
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
        self.path = Path(source) if isinstance(source, str) else None
        self.model = ModelProto()
        self._source: BinaryIO = io.BytesIO(b"" if isinstance(source, str) else source)
        self._left_out: list[range] = []
        try:
            if self.path and self.path.is_file():  # a pipe could be read only once
                self._source = self.path.open("rb")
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

    def serialized(self, replaced: Mapping[int, TensorProto] | None = None) -> Iterator[bytes]:
        """`model` as it is now, with every tensor's values, a part at a time."""
        outline, key = self.model.SerializeToString(), _STAND_IN.encode()
        stream = io.BytesIO(outline)

        def has_stand_in(message: range) -> bool:
            return bool(outline.find(key, message.start, message.stop) >= 0)

        def original(stand_in: range) -> list[Piece]:
            (index,) = _indices([TensorProto.FromString(_read(stream, stand_in))])
            if replaced and index in replaced:
                return [replaced[index].SerializeToString()]
            return [self._left_out[index]]

        return self._chunks(_replace_tensors(stream, has_stand_in, original))

    def write(self, path: Path, apart: Iterable[TensorProto]) -> None:
        """Write `model`. Of its large tensors, those `apart` become external data beside it."""
        data_path, replaced = path.with_suffix(".data"), {}
        with data_path.open("wb") as data:
            for index in _indices(apart):
                tensor, values = self._header_and_values(self._left_out[index])
                if [field.number for field in values] == [TensorProto.RAW_DATA_FIELD_NUMBER]:
                    raw, offset = values[0].payload, data.seek(-data.tell() % PAGESIZE, os.SEEK_CUR)
                    data.writelines(self._chunks([raw]))
                    _make_external(tensor, location=data_path.name, offset=offset, length=len(raw))
                    replaced[index] = tensor
        with path.open("wb") as target:
            target.writelines(self.serialized(replaced))

    @staticmethod
    def _is_large(message: range) -> bool:
        return len(message) >= _LARGE

    def _stand_in(self, whole: range) -> list[Piece]:
        tensor, _ = self._header_and_values(whole)
        if tensor.data_location == TensorProto.EXTERNAL:
            return [whole]
        _make_external(tensor, **{_STAND_IN: len(self._left_out)})
        self._left_out.append(whole)
        return [tensor.SerializeToString()]

    def _header_and_values(self, tensor: range) -> tuple[TensorProto, list[WireField]]:
        fields = list(_fields(self._source, tensor))
        header = (_read(self._source, f.whole) for f in fields if f.number not in _VALUE_FIELDS)
        values = [field for field in fields if field.number in _VALUE_FIELDS]
        return TensorProto.FromString(b"".join(header)), values

    def _chunks(self, pieces: list[Piece]) -> Iterator[bytes]:
        for piece in pieces:
            if isinstance(piece, bytes):
                yield piece
            else:
                for start in range(0, len(piece), _COPY_BYTES):
                    yield _read(self._source, piece[start : start + _COPY_BYTES])


def _make_external(tensor: TensorProto, **entries: object) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def _indices(tensors: Iterable[TensorProto]) -> list[int]:
    """Of those that are stand-ins, in the list of the tensors left out."""
    return [int(e.value) for tensor in tensors for e in tensor.external_data if e.key == _STAND_IN]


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
        header = stream.read(_LONGEST_HEADER)
        tag, used = _parse_varint(header, 0)
        number, kind, length = tag >> 3, tag & 7, 0
        if not number or kind not in (_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32):
            raise DecodeError("not a field")
        if kind == _LENGTH_DELIMITED:
            length, used = _parse_varint(header, used)
        elif kind == _VARINT:
            _, used = _parse_varint(header, used)
        else:
            used += 8 if kind == _FIXED64 else 4
        stop = start + used + length
        if stop > message.stop:
            raise DecodeError("a field runs past the end of its message")
        yield WireField(number, range(start, stop), range(start + used, stop))
        start = stop


def _read(stream: BinaryIO, part: range) -> bytes:
    stream.seek(part.start)
    return stream.read(len(part))


def _parse_varint(data: bytes, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = shift = 0
    for byte in data[start : start + _LONGEST_HEADER // 2]:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            return value, start + shift // 7
    raise DecodeError("a number has no end")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
