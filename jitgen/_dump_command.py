"""`jitgen dump`."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jitgen
from jitgen.asm.abi import ABIS, HOST_ABI, use_abi
from jitgen.asm.program import Program
from jitgen.benchmarks import user_files
from jitgen.isa import LEVELS, Isa, isa_named
from jitgen.kernels.catalog import KERNELS, Option

_FILE = "FILE.py:NAME"
_CELL_OPTIONS = (
    Option("inputs", 64, "for a cell: features of a step"),
    Option("hidden", 64, "for a cell: hidden units"),
    Option("backward", False, "for a cell: the training passes"),
)


def with_kind(argv: Sequence[str]) -> list[str]:
    """A user's file takes the place of a kernel's name, which argparse knows only from a list."""
    if len(argv) > 1 and argv[0] == "dump" and user_files.is_reference(argv[1]):
        return ["dump", _FILE, *argv[1:]]
    return list(argv)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kernels = parser.add_subparsers(dest="kernel", metavar="KERNEL", required=True)
    for name, entry in KERNELS.items():
        kernel = kernels.add_parser(name, help=entry.summary, description=entry.summary)
        _add_options(kernel, entry.options)
    own = kernels.add_parser(_FILE, help="your own jit function, cell or kernel")
    own.add_argument("reference", metavar=_FILE)
    own.add_argument("--args", nargs="+", metavar="ARG", help=user_files.ARGUMENTS_HELP)
    _add_options(own, _CELL_OPTIONS)


def run(args: argparse.Namespace) -> int:
    from jitgen.asm.listing import render

    if args.format == "bin" and not args.output and sys.stdout.isatty():
        raise ValueError("raw code would garble the terminal; pass -o FILE, or redirect it")
    if not args.isa and not jitgen.supported_isas():
        raise ValueError("this machine runs no ISA level, so choose one with --isa")
    options = {k.removeprefix("option_"): v for k, v in vars(args).items() if "option_" in k}
    programs_for = _own(args, options) if args.kernel == _FILE else _built_in(args, options)
    programs = []
    for name in args.isa or [jitgen.active_isa()]:
        with use_abi(ABIS[args.abi]):
            found = programs_for(isa_named(name))
        if not found:
            raise ValueError("that call runs no kernel")
        if (args.only or 0) > len(found):
            raise ValueError(f"--only must be from 1 to {len(found)}; got {args.only}")
        programs += found[args.only - 1 : args.only] if args.only else found
    if args.format == "bin" and len(programs) > 1:
        names = ", ".join(program.name for program in programs)
        raise ValueError(f"raw code is that of one kernel, so choose with --only N from: {names}")
    content = render(programs, args.format)
    (args.output.write_bytes if args.output else sys.stdout.buffer.write)(
        content.encode() if isinstance(content, str) else content
    )
    return 0


def _built_in(args: argparse.Namespace, options: dict[str, Any]) -> Callable[[Isa], list[Program]]:
    entry = KERNELS[args.kernel]
    if args.shape is None:
        for option in entry.options:
            if option.of_call and options[option.name] != option.default:
                raise ValueError(f"--{option.name} describes a call, so it needs --shape")
        return lambda isa: [entry.generate(isa, **options).program]
    from jitgen.runtime.ops.dumping import example_call, kernels_of

    shape = user_files.shape_of(args.shape)
    return lambda isa: kernels_of(example_call(args.kernel, shape, **options), isa)


def _own(args: argparse.Namespace, options: dict[str, Any]) -> Callable[[Isa], list[Program]]:
    from jitgen.runtime.ops.custom.definition import Definition
    from jitgen.runtime.ops.dumping import kernels_of, layer_call

    function = user_files.load(args.reference)
    if isinstance(function, jitgen.CellFunction):
        layer = jitgen.Recurrent(function, options["inputs"], options["hidden"])
        shape = user_files.shape_of(args.shape or "100x1")
        return partial(kernels_of, layer_call(layer, shape, options["backward"]))
    if args.shape:
        raise ValueError(
            f"--shape is for a cell; give a function its --args, {user_files.ARGUMENTS_HELP}"
        )
    if isinstance(function, Definition) and not args.args:
        return lambda isa: [function._program(isa, {})]
    return partial(kernels_of, partial(function, *user_files.arguments_of(args.args or ())))


def _add_options(parser: argparse.ArgumentParser, options: Sequence[Option]) -> None:
    add = parser.add_argument
    add(
        "--isa",
        nargs="+",
        type=str.lower,
        choices=[level.name for level in LEVELS],
        metavar="ISA",
        help="any of %(choices)s (default: this machine's best)",
    )
    add("--shape", metavar="SIZES", help="such as 100x30: dump what a call of that shape runs")
    add("--only", type=_count_within(Option("", 0, "")), metavar="N", help="of a call's kernels")
    add(
        "--format",
        default="asm",
        choices=["asm", "bin", "gas", "html"],
        help="a listing (default), raw code, source for GNU as and llvm-mca, or a web page",
    )
    add("--abi", default=HOST_ABI.name, choices=list(ABIS), help="(default: %(default)s)")
    add("-o", "--output", type=Path, metavar="FILE", help="write here, not to standard output")
    add = parser.add_argument_group("the kernel's configuration").add_argument
    for option in options:
        flag, default = "--" + option.name.replace("_", "-"), option.default
        common: dict[str, Any] = {"dest": f"option_{option.name}", "default": default}
        text = f"{option.help} (default: {default})" if default != "" else option.help
        if isinstance(default, bool):
            add(flag, action=argparse.BooleanOptionalAction, help=option.help, **common)
        elif isinstance(default, int):
            add(flag, type=_count_within(option), metavar="N", help=text, **common)
        elif option.choices:
            add(flag, type=str.lower, choices=option.choices, help=text, **common)
        else:
            add(flag, metavar="TEXT", help=text, **common)


def _count_within(option: Option) -> Callable[[str], int]:
    def count(text: str) -> int:
        if text.isdecimal() and option.lowest <= int(text) <= option.highest:
            return int(text)
        raise argparse.ArgumentTypeError(
            f"must be from {option.lowest} to {option.highest}; got {text!r}"
        )

    return count
