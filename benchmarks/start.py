"""`jitgen bench start`: a fresh process's first call, with the disk cache empty and warm."""

import os
import statistics
import subprocess
import sys
import tempfile

FIRST_CALLS = {
    "import jitgen": "pass",
    "sum": "jitgen.sum(x)",
    "LSTM 100 to 200": "jitgen.LSTM(100, 200)(x)",
}

_PROGRAM = """
import time, numpy
x = numpy.ones((10, 1, 100), numpy.float32)
start = time.perf_counter()
import jitgen
{call}
print(time.perf_counter() - start, jitgen.cache_info().generated)
"""


def run(rounds: int) -> int:
    if sys.platform != "linux":
        raise ValueError(f"the start suite runs on Linux only, and this is {sys.platform}")
    print("From before `import jitgen` to the first result, and the kernels generated")
    print(f"  {'':<18}{'empty cache':>18}{'warm cache':>18}")
    for name, call in FIRST_CALLS.items():
        columns = []
        for runs in zip(*[_empty_then_warm(call) for _ in range(rounds)]):
            seconds, generated = zip(*runs)
            columns.append(f"{1e3 * statistics.median(seconds):.0f} ms, {max(generated)}")
        print(f"  {name:<18}{columns[0]:>18}{columns[1]:>18}", flush=True)
    return 0


def _empty_then_warm(call: str) -> list[tuple[float, int]]:
    """The cache is in its default place, since finding that is part of the time."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"XDG_CACHE_HOME": folder, "JITGEN_CACHE_DIR": ""}
        environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-P", "-c", _PROGRAM.format(call=call)]
        outputs = [subprocess.check_output(command, env=environment).split() for _ in range(2)]
    return [(float(seconds), int(generated)) for seconds, generated in outputs]
