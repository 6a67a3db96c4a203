"""Where a model's time goes in jitgen's session, by ONNX Runtime's profiler."""

import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from jitgen.benchmarks.cases import Model
from jitgen.benchmarks.libraries.with_onnxruntime import session_options
from jitgen.interop.onnx import InferenceSession

_WARM_UP_RUNS = 3  # which generate the kernels, and trace them
_MOST_LINES = 8  # of each list
_SUFFIX = "_kernel_time"
_NO_REASON = "jitgen has no such operator, or ONNX Runtime made the node"


def profile_lines(case: Model, threads: int) -> list[str]:
    """The regions, and the costliest nodes that are left, by operator and reason."""
    options = session_options(threads)
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = InferenceSession(case.path, options, precision=case.precision)
        for _ in range(_WARM_UP_RUNS + 1):
            session.run(None, case.inputs())
        events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))

    taken, left, names = Counter[str](), Counter[str](), defaultdict[str, set[str]](set)
    for name, op_type, time in _last_run(events):
        if name in session._regions:
            taken[name] += time
            names[name].update(session._regions[name])
        else:
            group = f"{op_type}: {session._reasons.get(name, _NO_REASON)}"
            left[group] += time
            names[group].add(name)
    total, lines = taken.total() + left.total() or 1, []
    for title, times in ("On jitgen", taken), ("Left to ONNX Runtime", left):
        lines.append(f"{title}: {times.total() / total:.0%} of the time")
        for name, time in times.most_common(_MOST_LINES):
            count = len(names[name])
            lines.append(f"  {time / total:6.1%} {count:5} node{'s' if count > 1 else ' '}  {name}")
    return lines


def _last_run(events: list[Any]) -> list[tuple[str, str, int]]:
    """Each node's name, operator and microseconds. A subgraph's nodes stand for its owner."""
    start = max(event["ts"] for event in events if event["name"] == "model_run")
    return [
        (event["name"].removesuffix(_SUFFIX), event["args"]["op_name"], event["dur"])
        for event in events
        if event["ts"] >= start
        and event["name"].endswith(_SUFFIX)
        and event["args"]["op_name"] not in ("If", "Loop", "Scan")
    ]
