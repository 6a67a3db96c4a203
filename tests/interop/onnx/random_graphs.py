"""Small random models around jitgen's nodes. Every value that they pass along has three axes."""

import itertools
import random
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from jitgen.interop.onnx.reduction import REDUCTIONS
from tests.interop.onnx.models import GATES

HALF, SINGLE = np.dtype(np.float16), np.dtype(np.float32)


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


def element(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def info(name, dtype, shape):
    return helper.make_tensor_value_info(name, element(dtype), shape)


class RandomModel:
    """`model` declares only true shapes. `stale` is the same, with some of another batch size."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.names = (f"v{number}" for number in itertools.count())
        self.opset = self.random.choice([13, 17, 18, 21])
        self.feeds, self.inputs, self.uses_half = {}, [], False
        main = self.main = GraphBuilder(self, [], depth=0)
        shape = tuple(self.random.randint(2, 5) for _ in range(3))
        dtype = self.random.choice([HALF, SINGLE])
        sizes = [self.random.choice([size, size, f"axis{i}", None]) for i, size in enumerate(shape)]
        main.keep(self.input(self.normal(shape, dtype), sizes), shape, dtype)
        main.grow(self.random.randint(2, 7))
        main.grow(1, main.own_steps)
        main.grow(self.random.randint(0, 3))
        results = {main.values[-1], self.random.choice(main.values[1:])}
        outputs = [info(value.name, value.dtype, [None] * 3) for value in sorted(results)]
        measured = main.node("Shape", self.random.choice(main.values).name)
        outputs.append(info(measured, np.int64, [3]))
        self.model = helper.make_model(
            main.graph(self.inputs, outputs),
            opset_imports=[helper.make_opsetid("", self.opset)],
            ir_version=10,
        )
        self.stale = type(self.model)()
        self.stale.CopyFrom(self.model)
        self._spoil(self.stale.graph, self.random.choice([*shape, 0]))

    def normal(self, shape, dtype, scale=1.0):
        return (scale * self.rng.standard_normal(shape)).astype(dtype)

    def input(self, array, sizes, name=None):
        name = name or next(self.names)
        self.inputs.append(info(name, array.dtype, sizes))
        self.feeds[name] = array
        return name

    def _spoil(self, graph, size):
        for value in graph.value_info:
            for dimension in value.type.tensor_type.shape.dim:
                if size and dimension.dim_value == size:
                    dimension.dim_value = 1
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.HasField("g"):
                self._spoil(attribute.g, size)


class GraphBuilder:
    def __init__(self, owner, outer, depth):
        self.owner, self.random, self.depth = owner, owner.random, depth
        self.values, self.nodes, self.initializers, self.declared = list(outer), [], [], []
        self.own_steps = [self.reduce, self.normalise, self.recur, self.upsample]
        self.steps = [*self.own_steps, self.unary, self.binary, self.cast, self.transpose]
        self.steps += [self.reshape, self.project]
        self.steps += [self.branch, self.loop, self.scan] if depth < 2 else []

    def grow(self, count, steps=None):
        for _ in range(count):
            x = self.values[-1] if self.random.random() < 0.7 else self.random.choice(self.values)
            self.random.choice(steps or self.steps)(x)

    def graph(self, inputs, outputs):
        ends = {each.name for each in (*inputs, *outputs)}
        declared = [each for each in self.declared if each.name not in ends]
        name = next(self.owner.names)
        return helper.make_graph(self.nodes, name, inputs, outputs, self.initializers, "", declared)

    def node(self, op_type, *inputs, outputs=1, **attributes):
        names = [next(self.owner.names) for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names if outputs > 1 else names[0]

    def keep(self, name, shape, dtype):
        self.owner.uses_half |= dtype == HALF
        self.values.append(Value(name, tuple(shape), dtype))
        if self.random.random() < 0.7:
            self.declared.append(info(name, dtype, shape))
        return self.values[-1]

    def constant(self, array):
        if self.random.random() < 0.3:
            return self.node("Constant", value=numpy_helper.from_array(array))
        name = next(self.owner.names)
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def integers(self, *values):
        return self.constant(np.int64(values))

    def weight(self, shape, dtype):
        """Stored, computed from what is stored, or stored and then overridden by the run."""
        array, kind = self.owner.normal(shape, dtype, 0.4), self.random.randrange(6)
        if kind == 0:
            return self.node("Neg", self.constant(array))
        if kind == 1:
            name = self.owner.input(-array, shape)
            self.owner.main.initializers.append(numpy_helper.from_array(array, name))
            return name
        return self.constant(array)

    def size(self, name, axis):
        return self.node("Gather", self.node("Shape", name), self.integers(axis))

    def reduced(self, op_type, name, axes, **attributes):
        if self.owner.opset >= (13 if op_type == "ReduceSum" else 18):
            return self.node(op_type, name, self.integers(*axes), **attributes)
        return self.node(op_type, name, axes=axes, **attributes)

    def reduce(self, x):
        op_type, keepdims = self.random.choice(list(REDUCTIONS)), self.random.randrange(2)
        axes = self.random.sample(range(-3, 0), self.random.randint(1, 2))
        name = self.node("Tanh", x.name) if op_type == "ReduceProd" else x.name
        name = self.reduced(op_type, name, axes, keepdims=keepdims)
        if not keepdims:
            name = self.node("Unsqueeze", name, self.integers(*axes))
        self.keep(name, [1 if i - 3 in axes else n for i, n in enumerate(x.shape)], x.dtype)

    def normalise(self, x):
        """Its squares are beyond the range of float16."""
        scale = self.constant(np.array(self.random.choice([300, 1e-4]), x.dtype))
        scaled = self.node("Mul", self.node("Sigmoid", x.name), scale)
        squares = self.node("Mul", scaled, scaled)
        mean = self.reduced("ReduceMean", squares, [self.random.randrange(3)])
        self.keep(self.node("Div", scaled, self.node("Sqrt", mean)), x.shape, x.dtype)

    def recur(self, x):
        kind, units = self.random.choice(list(GATES)), self.random.randint(1, 20)
        direction = self.random.choice(["forward", "reverse", "bidirectional"])
        sweeps, rows = 1 + (direction == "bidirectional"), GATES[kind] * units
        shapes = (sweeps, rows, x.shape[2]), (sweeps, rows, units), (sweeps, 2 * rows)
        inputs = [self.weight(shape, x.dtype) for shape in shapes[: self.random.randint(2, 3)]]
        if len(inputs) == 3 and self.random.random() < 0.5:
            sizes = self.integers(sweeps), self.size(x.name, 1), self.integers(units)
            half = self.constant(np.array(0.5, x.dtype))
            inputs += "", self.node("Expand", half, self.node("Concat", *sizes, axis=0))
        y, last = self.node(
            kind, x.name, *inputs, outputs=2, hidden_size=units, direction=direction
        )
        self.keep(last, (sweeps, x.shape[1], units), x.dtype)
        if self.random.random() < 0.5:
            self.declared.append(info(y, x.dtype, (x.shape[0], sweeps, x.shape[1], units)))
        shape = self.node("Concat", self.size(y, 0), self.size(y, 2), self.integers(-1), axis=0)
        name = self.node("Reshape", self.node("Transpose", y, perm=[0, 2, 1, 3]), shape)
        self.keep(name, (*x.shape[:2], sweeps * units), x.dtype)

    def upsample(self, x):
        channels, taps, stride = (self.random.randint(1, most) for most in (5, 4, 2))
        shapes = (x.shape[1], channels, taps), (channels,)
        weights = [self.weight(shape, x.dtype) for shape in shapes[: self.random.randint(1, 2)]]
        name = self.node("ConvTranspose", x.name, *weights, strides=[stride])
        self.keep(name, (x.shape[0], channels, (x.shape[2] - 1) * stride + taps), x.dtype)

    def unary(self, x):
        op_type = self.random.choice(["Tanh", "Relu", "Abs", "Neg", "Softmax", "Identity"])
        self.keep(self.node(op_type, x.name), x.shape, x.dtype)

    def binary(self, x):
        other = self.random.choice([each for each in self.values if each[1:] == x[1:]])
        op_type = self.random.choice(["Add", "Max"])
        self.keep(self.node(op_type, x.name, other.name), x.shape, x.dtype)

    def cast(self, x):
        dtype = SINGLE if x.dtype == HALF else HALF
        self.keep(self.node("Cast", x.name, to=element(dtype)), x.shape, dtype)

    def transpose(self, x):
        order = self.random.sample(range(3), 3)
        self.keep(self.node("Transpose", x.name, perm=order), [x.shape[i] for i in order], x.dtype)

    def reshape(self, x):
        first, second = self.random.sample(range(3), 2)
        sizes = self.size(x.name, first), self.integers(-1), self.size(x.name, second)
        name = self.node("Reshape", x.name, self.node("Concat", *sizes, axis=0))
        self.keep(name, [x.shape[i] for i in (first, 3 - first - second, second)], x.dtype)

    def project(self, x):
        width = self.random.randint(1, 6)
        name = self.node("MatMul", x.name, self.weight((x.shape[2], width), x.dtype))
        self.keep(name, (*x.shape[:2], width), x.dtype)

    def body(self, x):
        """A subgraph, and a value in it that has the shape and type of `x` and depends on it."""
        body = GraphBuilder(self.owner, [*self.values, x], self.depth + 1)
        body.grow(self.random.randint(1, 3))
        mean = body.node("ReduceMean", body.values[-1].name)
        shift = body.node("Tanh", body.node("Cast", mean, to=element(x.dtype)))
        return body, body.node("Add", x.name, shift)

    def branch(self, x):
        branches = {}
        for name in "then_branch", "else_branch":
            body, result = self.body(x)
            branches[name] = body.graph([], [info(result, x.dtype, [None] * 3)])
        flag = self.owner.input(np.array(self.random.random() < 0.5), [])
        self.keep(self.node("If", flag, **branches), x.shape, x.dtype)

    def loop(self, x):
        count, go, state = itertools.islice(self.owner.names, 3)
        body, result = self.body(x._replace(name=state))
        inputs = [info(count, np.int64, []), info(go, bool, []), info(state, x.dtype, [None] * 3)]
        outputs = [info(body.node("Identity", go), bool, []), info(result, x.dtype, [None] * 3)]
        trips = self.constant(np.array(3))
        name = self.node("Loop", trips, "", x.name, body=body.graph(inputs, outputs))
        self.keep(name, x.shape, x.dtype)

    def scan(self, x):
        item = x._replace(name=next(self.owner.names))
        body, result = self.body(item)
        ends = ([info(name, x.dtype, [None] * 3)] for name in (item.name, result))
        stacked = self.node("Unsqueeze", x.name, self.integers(0))
        name = self.node("Scan", stacked, body=body.graph(*ends), num_scan_inputs=1)
        self.keep(self.node("Squeeze", name, self.integers(0)), x.shape, x.dtype)
