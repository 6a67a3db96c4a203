"""Put a private copy of PeachPy in `jitgen/_peachpy` at build time.

PyPI's PeachPy does not install on Python 3, so the copy comes from Debian's package.
"""

import hashlib
import importlib.util
import io
import os
import py_compile
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

DEBIAN_PACKAGE = "python3-peachpy"
PRIVATE_NAME = "jitgen._peachpy"
# Over the files that NEEDED selects from Debian's 0.0~git20211013.257881e-1.1 (PeachPy 0.2.0).
SOURCES_SHA256 = "8e0b7efb282db8f2c3a8e73fe4afa29a571c01c30e0d1ea8f53f8ae3845cef75"
# What `peachpy.x86_64` imports: no ARM, command line or loader.
NEEDED = re.compile(
    r"(__init__|abi|encoder|function|literal|name|parse|stream|util|writer"
    r"|(c|common|formats/elf|formats/mscoff)/\w+|formats/__init__|x86_64/(?!__main__)\w+)\.py"
)
APT_TIMEOUT_SECONDS = 180

Files = dict[str, bytes]


class UnavailableError(Exception):
    """PeachPy cannot be had, for the reason given."""


def bundle(target: Path) -> None:
    """Make sure that `target` holds a byte-compiled PeachPy, or warn that it cannot."""
    if not (target / "__init__.py").exists():
        try:
            _install(_obtain(), target)
        except (UnavailableError, OSError, subprocess.SubprocessError, tarfile.TarError) as error:
            print(
                f"warning: building jitgen without PeachPy ({error}); iced-x86 will encode every "
                f"instruction. Set JITGEN_PEACHPY to Debian's {DEBIAN_PACKAGE} package, or to a "
                "folder that it was unpacked in, to bundle PeachPy.",
                file=sys.stderr,
            )
            return
    _byte_compile(target)


def _obtain() -> Files:
    if not (given := os.environ.get("JITGEN_PEACHPY")):
        with tempfile.TemporaryDirectory() as folder:
            return _read_deb(_download(Path(folder)))
    return _read_folder(Path(given)) if Path(given).is_dir() else _read_deb(Path(given))


def _download(folder: Path) -> Path:
    if not shutil.which("apt-get"):
        raise UnavailableError("there is no apt-get")

    def apt_get(*arguments: str) -> bool:
        result = subprocess.run(
            ["apt-get", *arguments],
            cwd=folder,
            capture_output=True,
            timeout=APT_TIMEOUT_SECONDS,
            check=False,
        )
        return result.returncode == 0

    if not apt_get("download", DEBIAN_PACKAGE):
        # The system's lists may be empty or old. Private ones need no root and change nothing.
        (folder / "lists" / "partial").mkdir(parents=True)
        private = ("-o", f"Dir::State::Lists={folder / 'lists'}", "-o", f"Dir::Cache={folder}")
        apt_get(*private, "update")
        if not apt_get(*private, "download", DEBIAN_PACKAGE):
            raise UnavailableError(f"apt-get cannot download {DEBIAN_PACKAGE}")
    return next(folder.glob("*.deb"))


def _read_deb(path: Path) -> Files:
    with tarfile.open(fileobj=io.BytesIO(_data_archive(path))) as archive:
        streams = ((member.name, archive.extractfile(member)) for member in archive)
        return {name: stream.read() for name, stream in streams if stream}


def _data_archive(path: Path) -> bytes:
    """The tar archive inside a .deb, which is an `ar` file with 60-byte member headers."""
    with path.open("rb") as deb:
        if deb.read(8) == b"!<arch>\n":
            while header := deb.read(60):
                if not header[48:58].strip().isdigit():
                    break
                size = int(header[48:58])
                content = deb.read(size + size % 2)[:size]
                if header.startswith(b"data.tar.zst"):  # Ubuntu's; tarfile cannot read it
                    return subprocess.check_output(["dpkg-deb", "--fsys-tarfile", path])
                if header.startswith(b"data.tar"):
                    return content
    raise UnavailableError(f"{path} is not a Debian package")


def _read_folder(folder: Path) -> Files:
    """Read an unpacked .deb, or a folder that holds `peachpy/` and its licence."""
    paths = (path for path in folder.absolute().rglob("*") if path.is_file())
    return {path.as_posix(): path.read_bytes() for path in paths}


def _install(files: Files, target: Path) -> None:
    relative = {name.rpartition("/peachpy/")[2]: text for name, text in files.items()}
    sources = {name: relative[name] for name in sorted(relative) if NEEDED.fullmatch(name)}
    digest = hashlib.sha256()
    for name, text in sources.items():
        digest.update(f"{name} {len(text)}\n".encode() + text)
    if digest.hexdigest() != SOURCES_SHA256:
        raise UnavailableError(f"its files hash to {digest.hexdigest()}, not {SOURCES_SHA256}")
    licences = [text for name, text in files.items() if name.endswith(("copyright", "LICENSE.rst"))]
    if not licences:
        raise UnavailableError("it comes without its licence, `copyright` or `LICENSE.rst`")

    # An interrupted build must not leave a half-written package behind.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        staged = Path(folder) / target.name
        for name, text in sources.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_bytes(_relocate(text.decode()).encode())
        (staged / "LICENSE").write_bytes(licences[0])
        shutil.rmtree(target, ignore_errors=True)
        staged.rename(target)


def _relocate(source: str) -> str:
    """Rewrite a module's absolute imports of PeachPy to the private name."""
    # Operand checks import these again on every call, though the package has long loaded them.
    loaded = r"(\.x86_64\.registers|\.literal|\.util|\.stream|\.common\.function)?"
    source = re.sub(rf"(?m)^( +)import peachpy{loaded}$", r"\1pass", source)
    source = re.sub(r"(?m)^( *(?:from|import) )peachpy\b", rf"\1{PRIVATE_NAME}", source)
    # `import peachpy.x` used to bind `peachpy`. Only comments and `__future__` may come first.
    binding = f"import {PRIVATE_NAME} as peachpy\n"
    return re.sub(r"\A(#.*\n|\n|from __future__.*\n)*", lambda head: head[0] + binding, source)


def _byte_compile(target: Path) -> None:
    """Compile now: doing it at import takes two seconds, and may not be allowed to be kept."""
    for path in target.rglob("*.py"):
        if not Path(importlib.util.cache_from_source(str(path))).exists():
            py_compile.compile(
                str(path),
                dfile=path.relative_to(target.parents[1]).as_posix(),
                doraise=True,
                # Installers change modification times.
                invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
            )
