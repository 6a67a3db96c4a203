"""JAX's ways to run a fused function and a user's cell: `jax.jit`, on arrays that it holds."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jitgen.benchmarks.cases import PARAMETERS, Arrays, Case, Fused, Recurrent, numbered
from jitgen.benchmarks.formulas import in_library
from jitgen.benchmarks.libraries import Job


def version() -> str:
    return str(jax.__version__)


def jobs(case: Case, data: Arrays, threads: int) -> Iterator[Job]:
    if isinstance(case, Fused):
        jax.config.update("jax_enable_x64", case.dtype == "float64")
        function = jax.jit(in_library(case.function, jnp))
        arrays = [*map(jnp.asarray, data.values())]

        def call() -> object:
            result = function(*arrays)
            (result[-1] if isinstance(result, tuple) else result).block_until_ready()
            return result

        yield Job("jax.jit", call, numbered)
    elif isinstance(case, Recurrent) and (case.cell, case.task) == ("LiGRU", "gradients"):
        for unroll in 1, 8:
            yield _scan_gradients(data, unroll)


def _scan_gradients(data: Arrays, unroll: int) -> Job:
    def light_gru(h: Any, x: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Any:
        def step(h: Any, from_input: Any) -> tuple[Any, Any]:
            z_u, z_o = jnp.split(from_input + h @ w_hh.T, 2, axis=1)
            u = jax.nn.sigmoid(z_u)
            h = u * h + (1 - u) * jax.nn.relu(z_o)
            return h, h

        return jax.lax.scan(step, h, x @ w_ih.T + (b_ih + b_hh), unroll=unroll)[1]

    def gradients(h: Any, dy: Any, *leaves: Any) -> tuple[Any, ...]:
        y, pullback = jax.vjp(lambda *leaves: light_gru(h[0], *leaves), *leaves)
        return y, *pullback(dy)

    function = jax.jit(gradients)
    arrays = [jnp.asarray(data[name]) for name in ("h", "dy", "x", *PARAMETERS)]
    return Job(
        f"lax.scan, unroll={unroll}",
        lambda: jax.block_until_ready(function(*arrays)),
        lambda results: dict(zip(("y", "dx", *PARAMETERS), map(np.asarray, results), strict=True)),
    )
