"""JAX's way to run a fused function: `jax.jit`, on arrays that it holds already."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jitgen.benchmarks.cases import Arrays, Case, Fused, numbered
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
