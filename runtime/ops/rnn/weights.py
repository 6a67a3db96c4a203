"""A stack's parameters, and the packed forms that the kernels read."""

from collections.abc import Mapping
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jitgen.asm.arguments import layout
from jitgen.deferred import DeferredModule
from jitgen.dtypes import F32, S8
from jitgen.kernels.gemm.matrix import PackConfig, round_up, staging_bytes
from jitgen.kernels.rnn.arguments import CellEntry, ProductEntry
from jitgen.kernels.rnn.config import CellConfig, Product
from jitgen.runtime.machine import arrays, cache, threads, tuning
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array, address
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.native import Function
from jitgen.runtime.ops.rnn.spec import Spec, suffix

if TYPE_CHECKING:
    from jitgen.kernels.gemm import packing
else:
    packing = DeferredModule("jitgen.kernels.gemm.packing")

# Packing costs about as much as it saves on this many rows' products,
_UNPACKED_SLOTS = 32
_UNPACKED_MACS = 2**21  # or, for small weights, on this many multiply-adds
_BYTE = np.dtype(np.uint8)
_pack_cell_entry, _pack_entry = layout(CellEntry).pack, layout(ProductEntry).pack


class Tables(NamedTuple):
    """What the kernels are told of each sweep's weights, with the arrays that it points to."""

    addresses: tuple[Any, ...]  # in the order of the states
    owners: list[Array]


class Weights:
    """Parameters by name, which must not change while this object is in use.

    Each packed form is made when first needed, and kept. With `reused=False`, a call with few rows
    reads the parameters where they are.
    """

    def __init__(self, spec: Spec, parameters: Mapping[str, Array], *, reused: bool = True) -> None:
        self.spec, self.parameters, self._reused = spec, parameters, reused
        self._tables: dict[tuple[Target, bool], Tables] = {}
        self._transposed: dict[tuple[Target, bool], Tables] = {}

    def worth_packing(self, slots: int) -> bool:
        cell = self.spec.cell
        if self._reused or cell.weights != F32:
            return True
        return slots > _UNPACKED_SLOTS and slots * cell.step_macs > _UNPACKED_MACS

    def tables(self, target: Target, packed: bool = True) -> Tables:
        """For each sweep, the forward kernel's argument `weights`."""
        if (tables := self._tables.get((target, packed))) is None:
            made = [self._table(target, *sweep, packed) for sweep in self._sweeps()]
            addresses = tuple(address(table) for table, *_ in made)
            tables = self._tables.setdefault((target, packed), Tables(addresses, [*chain(*made)]))
        return tables

    def transposed(self, target: Target, input_gradient: bool) -> Tables:
        """For each sweep, the backward kernel's arguments from `input_weights` to `diagonals`."""
        if (tables := self._transposed.get((target, input_gradient))) is None:
            made = [self._transposes(target, *sweep, input_gradient) for sweep in self._sweeps()]
            addresses = tuple(tuple(map(_address, sweep)) for sweep in made)
            owners = [array for array in chain(*made) if array is not None]
            tables = self._transposed.setdefault(
                (target, input_gradient), Tables(addresses, owners)
            )
        return tables

    def _sweeps(self) -> list[tuple[int, int]]:
        return [
            divmod(n, self.spec.directions) for n in range(self.spec.layers * self.spec.directions)
        ]

    def _transposes(
        self, target: Target, layer: int, direction: int, input_gradient: bool
    ) -> list[Array | None]:
        cell, ending = self.spec.cell_of(layer), suffix(layer, direction)
        packed = {
            p.name: _pack(cell, p.name, self._rows(p, ending), target, transposed=True)
            for p in cell.products[0 if layer or input_gradient else 1 :]
        }
        second = packed.get("candidate", packed.get("projection"))
        return [
            packed.get("input"),
            packed.get("hidden"),
            second,
            self._diagonals(layer, direction),
        ]

    def _diagonals(self, layer: int, direction: int) -> Array | None:
        values = self.parameters.get("weight_ch" + suffix(layer, direction))
        return None if values is None else _plain(values, NUMPY_TYPES[F32])

    def _rows(self, product: Product, ending: str) -> Array:
        whole = self.parameters[f"weight_{product.parameter}{ending}"]
        return _plain(_rows_of(whole, product), NUMPY_TYPES[self.spec.cell.weights])

    def _quantization(self, operand: str, layer: int) -> tuple[float, float]:
        """An operand's scale and shift."""
        if self.spec.cell.weights != S8:
            return 1.0, 0.0
        scale, shift = self.parameters[f"{operand}_quantization_l{layer}"]
        return float(scale), float(shift)

    def _table(self, target: Target, layer: int, direction: int, packed: bool) -> list[Array]:
        """The entries, and then the arrays that they point to."""
        cell, ending = self.spec.cell_of(layer), suffix(layer, direction)
        diagonals = self._diagonals(layer, direction)
        owners = [] if diagonals is None else [diagonals]
        entries = _pack_cell_entry(_address(diagonals), *self._quantization("hidden", layer))
        for product in cell.products:
            weights = self._rows(product, ending)
            bias = self.parameters.get(f"bias_{product.parameter}{ending}")
            bias = (
                np.zeros(product.columns, np.float32) if bias is None else _rows_of(bias, product)
            )
            operand = "hidden" if product.name == "candidate" else product.name
            column_scales, (scale, shift) = None, self._quantization(operand, layer)
            if cell.weights == S8:
                weight_scales = self.parameters[f"weight_{product.parameter}{ending}_scale"]
                steps = 1 / (scale * _rows_of(weight_scales, product).astype(np.float64))
                zero = shift + 128 * (self.spec.activations == S8)  # as the GEMM's u8 operand
                bias = bias - zero * weights.sum(axis=1, dtype=np.int64) * steps
                column_scales = _padded(steps)
            if packed:
                weights = _pack(cell, product.name, weights, target, transposed=False)
            biases = _padded(bias) if packed else _plain(bias, NUMPY_TYPES[F32])
            pointed = weights, biases, column_scales
            entries += _pack_entry(*map(_address, pointed), scale, shift)
            owners += [array for array in pointed if array is not None]
        return [np.frombuffer(entries, np.uint8), *owners]


def _rows_of(parameter: Array, product: Product) -> Array:
    """The rows that a product reads: a view if they are one run, and otherwise a copy."""
    if len(product.runs) == 1:
        return parameter[product.runs[0]]
    return np.concatenate([parameter[run] for run in product.runs])


def _address(array: Array | None) -> int:
    return 0 if array is None else address(array)


def _plain(values: Array, dtype: np.dtype[np.generic]) -> Array:
    return np.ascontiguousarray(values, dtype)


def _padded(values: Array) -> Array:
    """Float32 values that can be read in whole vectors."""
    padded = arrays.aligned_empty(round_up(len(values), 16), np.float32)
    padded[: len(values)], padded[len(values) :] = values, 0
    return padded


class _Packing(NamedTuple):
    function: Function
    nbytes: int
    stage_bytes: int  # for all the threads
    blocks: list[list[tuple[int, ...]]]  # each thread's `PackArguments`, with offsets for addresses


@cache.planned
def _packing(cell: CellConfig, name: str, transposed: bool, target: Target, count: int) -> _Packing:
    """Training packs anew at every step. There are `count` threads."""
    product = next(product for product in cell.products if product.name == name)
    matrix = (cell.transposed_matrix if transposed else cell.matrix)(product, target.isa)
    row_bytes = product.depth * cell.weights.size
    parts = tuning.threads_worth(2 * matrix.nbytes, count)
    shares = [*pairwise(matrix.panels * part // parts for part in range(parts + 1))]
    blocks = [*map(matrix.block, range(matrix.block_count))]
    stage_bytes = max(staging_bytes(block.matrix) for block in blocks)
    tasks: list[list[Any]] = []
    for block, start, offset, _ in blocks:
        source = start * (row_bytes if transposed else cell.weights.size)
        common = source, row_bytes, offset, block.depth, block.columns, block.panel_bytes
        tasks.append([(*common, *share, n * stage_bytes) for n, share in enumerate(shares)])
    config = PackConfig(matrix.format, columns_first=not transposed)
    function = cache.load(packing.generate, config, target)
    return _Packing(function, matrix.nbytes, parts * stage_bytes, tasks)


def _pack(cell: CellConfig, name: str, source: Array, target: Target, *, transposed: bool) -> Array:
    function, nbytes, stage_bytes, blocks = _packing(
        cell, name, transposed, target, threads.usable()
    )
    packed = arrays.aligned_empty(nbytes, _BYTE)
    stages = arrays.aligned_empty(stage_bytes, _BYTE) if stage_bytes else None
    read, written, staged = address(source), address(packed), _address(stages)
    for block in blocks:
        tasks = [
            function.pack(read + start, stride, written + offset, *sizes, staged + stage)
            for start, stride, offset, *sizes, stage in block
        ]
        threads.run(function, tasks)
    return packed
