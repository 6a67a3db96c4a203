"""`jitgen bench`. Importing this module is cheap: the rest loads when the command runs."""

from __future__ import annotations

import argparse
import importlib.util
import math
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import jitgen
from jitgen.benchmarks import user_files

if TYPE_CHECKING:
    from jitgen.benchmarks.cases import Case
    from jitgen.benchmarks.results import Report

PEERS_BY_SUITE = {
    "kernels": ("numpy",),
    "reduce": ("numpy", "torch", "onnxruntime", "onednn"),
    "jit": ("numpy", "torch", "jax", "numba", "numexpr", "bottleneck"),
    "rnn": ("torch", "onnxruntime", "onednn"),
    "train": ("torch", "onednn", "jax"),
    "conv": ("torch", "onnxruntime", "onednn"),
    "model": ("onnxruntime",),
}

_SELF_CONTAINED = "calls", "server", "start"  # suites that take only --rounds
_SUITES = *PEERS_BY_SUITE, *_SELF_CONTAINED, "report"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "suite",
        nargs="?",
        default="kernels",
        type=_suite,
        metavar="SUITE",
        help=f"one of {', '.join(_SUITES)} (default: kernels), or your own function as "
        "FILE.py:NAME; report shows saved results again",
    )
    add("files", nargs="*", type=Path, metavar="FILE", help="model: an .onnx; report: .json files")
    add("--case", nargs="+", metavar="NAME", help="only these cases or groups")
    add("--list", action="store_true", help="show the suite's cases and their shapes")
    add("--shape", nargs="+", metavar="SHAPE", help="your own cases, written as --list shows")
    add("--args", nargs="+", metavar="ARG", help=f"FILE.py:NAME: {user_files.ARGUMENTS_HELP}")
    add("--against", nargs="+", metavar="FILE.py:NAME", help="FILE.py:NAME: others to time")
    add("--isa", nargs="+", help="time jitgen at each level; a single level caps the peers too")
    add("--threads", type=_count, metavar="N", help="for every library (default: jitgen's count)")
    add(
        "--peers",
        nargs="+",
        type=str.lower,
        choices=[*dict.fromkeys(PEERS_BY_SUITE["reduce"] + PEERS_BY_SUITE["jit"]), "none"],
        metavar="PEER",
        help="any of %(choices)s (default: all that are installed)",
    )
    add(
        "--dtype",
        default="float32",
        choices=["float32", "bfloat16", "float16", "int8"],
        help="rnn: the layers' type (default: float32)",
    )
    add(
        "--precision",
        default="highest",
        choices=["highest", "high"],
        help="rnn, train and model: jitgen's; the peers stay in float32 (default: highest)",
    )
    add("--rounds", type=_count, default=3, metavar="N", help="turns per library (default: 3)")
    add("--seconds", type=_duration, default=0.06, metavar="S", help="per turn (default: 0.06)")
    add("--inputs", type=Path, metavar="FILE.npz", help="model: inputs, by name")
    add(
        "--dim", nargs="+", type=_dim, metavar="NAME=SIZE", help="model: dynamic sizes (default: 1)"
    )
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    """Return 0, or 1 if jitgen failed or was wrong on a case, or 2 for bad arguments."""
    from jitgen.benchmarks.results import Report
    from jitgen.benchmarks.table import print_report

    try:
        _check_arguments(args)
        if args.list:
            return _list(args)
        if args.suite in _SELF_CONTAINED:
            return int(import_module(f"jitgen.benchmarks.{args.suite}").run(args.rounds))
        saved = args.suite == "report"
        reports = [Report.load(path) for path in args.files] if saved else [_measure(args)]
        for report in reports:
            print_report(report)
        if args.json:
            reports[0].save(args.json)
        if args.chart:
            from jitgen.benchmarks.chart import draw

            draw(reports, args.chart)
    except (ValueError, OSError) as error:
        print(f"jitgen bench: {error}", file=sys.stderr)
        return 2
    return 0 if all(report.jitgen_is_right for report in reports) else 1


def _suite(text: str) -> str:
    if text not in _SUITES and not user_files.is_reference(text):
        raise argparse.ArgumentTypeError(
            f"must be one of {', '.join(_SUITES)}, or FILE.py:NAME; got {text!r}"
        )
    return text


def _list(args: argparse.Namespace) -> int:
    if args.suite not in PEERS_BY_SUITE:
        raise ValueError(f"--list is for the suites with cases; got {args.suite}")
    cases = _cases(args, [])
    names = ["/".join(filter(None, (case.group, case.name))) for case in cases]
    for name, case in zip(names, cases):
        print(f"{name:<{max(map(len, names))}}  {case.describe()}")
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer; got {text!r}")
    return int(text)


def _duration(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds; got {text!r}")


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"must be NAME=SIZE, such as batch=8; got {text!r}")
    return name, _count(size)


def _check_arguments(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after the timing, or be ignored."""
    if args.suite == "model" and len(args.files) != 1:
        raise ValueError(f"model takes one FILE.onnx; got {len(args.files)} files")
    if args.suite == "report" and not args.files:
        raise ValueError("report takes one or more files written by --json; got none")
    if args.suite not in ("model", "report") and args.files:
        raise ValueError(f"only model and report take a file; got {args.files[0]}")
    if args.suite != "rnn" and args.dtype != "float32":
        raise ValueError(f"--dtype {args.dtype} is for the rnn suite; got {args.suite}")
    if args.precision != "highest" and (
        args.suite not in ("rnn", "train", "model") or args.dtype != "float32"
    ):
        raise ValueError(
            f"--precision is for rnn, train and model in float32; got {args.suite} in {args.dtype}"
        )
    if args.suite != "model" and (args.inputs or args.dim):
        raise ValueError(f"--inputs and --dim are for the model suite; got {args.suite}")
    if user_files.is_reference(args.suite):
        if args.case or args.shape or args.peers:
            raise ValueError("your own function takes --args and --against, not cases or peers")
    elif args.args or args.against:
        raise ValueError(f"--args and --against are for FILE.py:NAME; got {args.suite}")
    if args.suite == "report":
        for option in ("case", "shape", "isa", "threads", "peers", "json"):
            if getattr(args, option):
                raise ValueError(f"--{option} is for a timed suite; report takes only --chart")
    if args.suite in _SELF_CONTAINED:
        for option in ("case", "shape", "isa", "threads", "peers", "json", "chart"):
            if getattr(args, option):
                raise ValueError(
                    f"--{option} is for the other suites; {args.suite} takes only --rounds"
                )
    for option, path in (("--json", args.json), ("--chart", args.chart)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{option} must be a file in a folder that exists; got {path}")
    if args.chart:
        if args.chart.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--chart must end in .png, .svg or .pdf; got {args.chart}")
        if importlib.util.find_spec("matplotlib") is None:
            raise ValueError("--chart needs matplotlib: pip install matplotlib")
        if args.peers == ["none"]:
            raise ValueError("--chart draws ratios, so it needs a peer; got --peers none")


def _measure(args: argparse.Namespace) -> Report:
    from jitgen.benchmarks.libraries.settings import cap_notes
    from jitgen.benchmarks.progress import progress_line
    from jitgen.benchmarks.runner import Plan, run_plan

    if user_files.is_reference(args.suite):
        return _measure_function(args)
    notes: list[str] = []
    isas = _isas(args)
    plan = Plan(
        suite=args.suite,
        cases=_cases(args, notes),
        isas=isas,
        peers=_peers(args, notes),
        threads=args.threads or jitgen.get_num_threads(),
        rounds=args.rounds,
        seconds=args.seconds,
        dtype=args.dtype,
        precision=args.precision,
        cap=isas[0] if args.isa and len(isas) == 1 else None,
    )
    with progress_line(sys.stderr) as progress:
        report = run_plan(plan, progress)
    if plan.cap:
        notes += cap_notes(plan.peers, plan.cap)
    elif plan.peers and len(isas) > 1:
        notes.append("Peers use their best ISA. Give --isa one level to cap them.")
    if args.suite == "model":
        from jitgen.benchmarks.cases import Model
        from jitgen.benchmarks.model_profile import profile_lines

        (case,) = plan.cases
        assert isinstance(case, Model)
        notes += profile_lines(case, plan.threads)
    report.notes += notes
    return report


def _measure_function(args: argparse.Namespace) -> Report:
    if args.threads:
        jitgen.set_num_threads(args.threads)
    others = {name.rpartition(":")[2]: user_files.load(name) for name in args.against or ()}
    return jitgen.benchmark(
        user_files.load(args.suite),
        *user_files.arguments_of(args.args or ()),
        isas=args.isa,
        against=others or None,
        rounds=args.rounds,
        seconds=args.seconds,
    ).report


def _isas(args: argparse.Namespace) -> list[str]:
    native = list(jitgen.supported_isas())
    if not native:
        raise ValueError("this CPU runs none of jitgen's ISA levels; timing needs x86-64")
    if not args.isa:
        return native if args.suite == "kernels" else [jitgen.active_isa()]
    for name in args.isa:
        if name.lower() not in native:
            raise ValueError(
                f"--isa must be among the levels that this CPU runs ({', '.join(native)}), "
                f"since a time under emulation means nothing; got {name!r}"
            )
    return list(dict.fromkeys(name.lower() for name in args.isa))


def _peers(args: argparse.Namespace, notes: list[str]) -> list[str]:
    from jitgen.benchmarks.libraries import LIBRARIES

    offered = PEERS_BY_SUITE[args.suite]
    if args.peers == ["none"]:
        return []
    peers = []
    for name in dict.fromkeys(args.peers or offered):
        if name not in offered:
            raise ValueError(
                f"--peers for {args.suite} must be among {', '.join(offered)}, "
                f"or none alone; got {name!r}"
            )
        if LIBRARIES[name].installed():
            peers.append(name)
        elif args.peers:
            raise ValueError(LIBRARIES[name].how_to_install)
        else:
            notes.append(LIBRARIES[name].how_to_install)
    return peers


def _cases(args: argparse.Namespace, notes: list[str]) -> list[Case]:
    from jitgen.benchmarks.libraries import LIBRARIES
    from jitgen.benchmarks.suites import cases_of, select

    cases: list[Case]
    if args.shape:
        from jitgen.benchmarks.shapes import cases_for

        numbered = enumerate(args.shape, 1)
        cases = [
            c for n, text in numbered for c in cases_for(args.suite, text, f"shape-{n}", args.dtype)
        ]
    elif args.suite == "model":
        if not LIBRARIES["onnxruntime"].installed():
            raise ValueError(LIBRARIES["onnxruntime"].how_to_install)
        from jitgen.benchmarks.models import model_case

        cases = [model_case(args.files[0], args.inputs, dict(args.dim or ()), args.precision)]
    else:
        cases = cases_of(args.suite, args.dtype, args.precision)
    if args.case:
        cases = select(cases, args.case)
    steps = [case for case in cases if case.group == "torch-step"]
    if steps and not LIBRARIES["torch"].installed():
        if steps == cases:
            raise ValueError(LIBRARIES["torch"].how_to_install)
        notes.append("The torch-step cases need PyTorch, and were left out.")
        return [case for case in cases if case not in steps]
    return cases
