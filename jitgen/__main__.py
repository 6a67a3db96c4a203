"""The `jitgen` command."""

import argparse
import os
import platform
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import jitgen
from jitgen import _dump_command as dump
from jitgen.asm.encoding import encoder_name
from jitgen.benchmarks import command as bench
from jitgen.isa import LEVELS

_BAD_INPUT, _INTERRUPTED = 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(dump.with_kind(sys.argv[1:] if argv is None else argv))
    if args.command is None:
        parser.print_help()
        return 0
    try:
        _check_settings()
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `jitgen dump ... | head`; the flush at exit must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError) as error:
        print(f"jitgen {args.command}: {str(error) or 'out of memory'}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jitgen", description=jitgen.__doc__)
    parser.add_argument("--version", action="version", version=f"jitgen {jitgen.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(
        name: str, run: Callable[[argparse.Namespace], int], summary: str
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=run)
        return added

    demo = command("demo", _demo, "run each kernel, check it against NumPy, and time both")
    demo.add_argument("file", nargs="?", type=Path, help="an .npy or .npz with data of your own")
    command("info", _info, "show the CPU, its ISA levels, the encoder and the disk cache")
    cache = command("cache", _clear_cache, "manage the kernels kept on disk")
    cache.add_argument("action", choices=["clear"], help="remove them all")
    dump.add_arguments(command("dump", dump.run, "print a kernel's code, for any ISA on any host"))
    bench.add_arguments(command("bench", bench.run, "time jitgen beside other libraries"))
    return parser


def _check_settings() -> None:
    """Refuse a bad `JITGEN_*` value before anything is printed."""
    from jitgen.runtime.machine import cache, dispatch, inspection

    dispatch.ceiling()
    jitgen.get_num_threads()
    cache.capacity()
    inspection.switches()


def _demo(args: argparse.Namespace) -> int:
    from jitgen.benchmarks import demo

    return demo.run(args.file)


def _info(_: argparse.Namespace) -> int:
    import cpuinfo

    from jitgen.runtime.machine import cache_folder

    native = jitgen.supported_isas()
    others = " ".join(level.name for level in LEVELS if level.name not in native)
    if others and find_spec("bochscpu") is None:
        others += " (after `pip install 'jitgen[emulate]'`)"
    encoder = encoder_name()
    if encoder == "iced":
        encoder += (
            " (this build has no PeachPy: it was made where neither Debian's python3-peachpy nor"
            " JITGEN_PEACHPY could be had)"
        )
    lines = {
        "jitgen": jitgen.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", "unknown"),
        "threads": jitgen.get_num_threads(),
        "native isas": " ".join(native) or "none: kernels need x86-64 with SSE4.1",
        "emulated isas": others or "none needed",
        "active isa": jitgen.active_isa() if native else "none",
        "encoder": encoder,
        "disk cache": cache_folder.summary(),
    }
    print("\n".join(f"{name}: {value}" for name, value in lines.items()))
    return 0


def _clear_cache(_: argparse.Namespace) -> int:
    from jitgen.runtime.machine import cache_folder

    if folder := cache_folder.path():
        print(f"Removed {cache_folder.clear()} entries from {folder}")
    else:
        print("The disk cache is off, so nothing was removed")
    return 0


if __name__ == "__main__":
    sys.exit(main())
