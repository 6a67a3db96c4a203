"""A Windows library whose one export jumps to a function already in this process.

It jumps through a word that is filled in once it is loaded. So the file is the same for every
process, and can stay in the user's cache folder: Windows cannot delete a library that is in use.
"""

import ctypes
import os
import struct
import zlib

from platformdirs import user_cache_path

_FILE_HEADER = struct.Struct("<4sHHIIIHH")
_OPTIONAL_HEADER = struct.Struct("<H2x5IQ2I6H4I2H4Q2I2I120x")
_SECTION = struct.Struct("<8s4I12xI")
_EXPORTS = struct.Struct("<12x7I2IH2x")  # the directory, and its three tables of one entry

_AMD64, _PE32_PLUS, _CONSOLE, _DIRECTORIES = 0x8664, 0x20B, 3, 16
_LARGE_EXECUTABLE_DLL, _RELOCATABLE_NO_EXECUTE = 0x2022, 0x160
_CODE, _ZEROED_DATA = 0x60000020, 0xC0000080  # read and execute; read and write
_PAGE, _FILE_ALIGNMENT = 0x1000, 0x200
_TEXT, _DATA, _END = _PAGE, 2 * _PAGE, 3 * _PAGE
_JUMP_THROUGH = b"\xff\x25"


def exporting(name: str, address: int) -> str:
    image = _image(name)
    path = user_cache_path("jitgen", ensure_exists=True) / f"onnx-{zlib.crc32(image):08x}.dll"
    if not path.exists() or path.read_bytes() != image:
        (unfinished := path.with_suffix(f".{os.getpid()}")).write_bytes(image)
        unfinished.replace(path)
    ctypes.c_size_t.from_address(ctypes.CDLL(str(path))._handle + _DATA).value = address
    return str(path)


def _image(name: str) -> bytes:
    code = _JUMP_THROUGH + struct.pack("<i2x", _DATA - _TEXT - 6)
    directory = _TEXT + len(code)
    functions, names, ordinals, text = (directory + offset for offset in (40, 44, 48, 52))
    exports = _EXPORTS.pack(text, 1, 1, 1, functions, names, ordinals, _TEXT, text, 0)
    exports += f"{name}\0".encode()

    headers = [
        b"MZ".ljust(60, b"\0") + struct.pack("<I", 64),
        _FILE_HEADER.pack(b"PE", _AMD64, 2, 0, 0, 0, _OPTIONAL_HEADER.size, _LARGE_EXECUTABLE_DLL),
        _OPTIONAL_HEADER.pack(
            _PE32_PLUS, _FILE_ALIGNMENT, 0, _PAGE, 0, _TEXT, 0x180000000, _PAGE, _FILE_ALIGNMENT,
            6, 0, 0, 0, 6, 0, 0, _END, _FILE_ALIGNMENT, 0, _CONSOLE, _RELOCATABLE_NO_EXECUTE,
            2**20, _PAGE, 2**20, _PAGE, 0, _DIRECTORIES, directory, len(exports),
        ),
        _SECTION.pack(b".text", _PAGE, _TEXT, _FILE_ALIGNMENT, _FILE_ALIGNMENT, _CODE),
        _SECTION.pack(b".bss", _PAGE, _DATA, 0, 0, _ZEROED_DATA),
    ]  # fmt: skip
    parts = b"".join(headers), code + exports
    return b"".join(part.ljust(_FILE_ALIGNMENT, b"\0") for part in parts)
