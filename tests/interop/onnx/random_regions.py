"""Random float32 networks of a region's operators, on images whose size is open."""

import itertools
import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class RandomNetwork:
    """Each value is a name and its channels. All have the input's batch and image size."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.rank, self.channels = self.random.choice([1, 1, 2]), self.width()
        self.names = (f"v{number}" for number in itertools.count())
        self.nodes, self.initializers, self.values = [], [], [("x", self.channels)]
        steps = [self.convolve] * 4 + [self.activate, self.combine] * 2
        steps += [self.gate, self.join, self.mask, self.normalise, self.pad, self.pool]
        steps += [self.project, self.resample, self.leave, self.regroup]
        steps += [self.recur] * 2 * (self.rank == 1)
        for _ in range(self.random.randint(3, 9)):
            x = self.values[-1] if self.random.random() < 0.7 else self.random.choice(self.values)
            self.values.append(self.random.choice(steps)(*x))
        outputs = sorted({self.values[-1][0], self.random.choice(self.values[1:])[0]})
        outputs.append(self.node("Shape", self.random.choice(self.values)[0]))
        shape = ["batch", self.channels, *["height", "width"][: self.rank]]
        graph = helper.make_graph(
            self.nodes,
            "network",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            self.initializers,
        )
        opsets = [helper.make_opsetid("", 20)]
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def feeds(self):
        size = [self.random.randint(4, 70 if self.rank == 1 else 12) for _ in range(self.rank)]
        shape = self.random.choice([1, 1, 2]), self.channels, *size
        return {"x": self.rng.standard_normal(shape).astype(np.float32)}

    def width(self):
        return self.random.choice([1, 2, 6, 16, 34])

    def node(self, op_type, *inputs, outputs=1, **attributes):
        names = [next(self.names) for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names if outputs > 1 else names[0]

    def constant(self, array):
        self.initializers.append(numpy_helper.from_array(array, next(self.names)))
        return self.initializers[-1].name

    def integers(self, *values):
        return self.constant(np.int64(values))

    def weight(self, *shape):
        scale = np.prod(shape[1:]) ** -0.5
        return self.constant((scale * self.rng.standard_normal(shape)).astype(np.float32))

    def by_channel(self, channels):
        return self.weight(channels, *[1] * self.rank)

    def transposed(self, name, *, to_last):
        spatial = range(1 + to_last, 1 + to_last + self.rank)
        return self.node(
            "Transpose", name, perm=[0, *spatial, 1] if to_last else [0, self.rank + 1, *spatial]
        )

    def convolve(self, name, channels):
        groups = self.random.choice([1, 1, 1, channels])
        width, taps = self.width() if groups == 1 else channels, self.random.choice([1, 3, 3, 5])
        weights = self.weight(width, channels // groups, *[taps] * self.rank), self.weight(width)
        dilation = self.random.choice([1, 1, 2])
        geometry = {
            "dilations": [dilation] * self.rank,
            "pads": [taps // 2 * dilation] * 2 * self.rank,
        }
        return self.node(
            "Conv", name, *weights[: self.random.randint(1, 2)], group=groups, **geometry
        ), width

    def activate(self, name, channels):
        op_type = self.random.choice(["Relu", "LeakyRelu", "Tanh", "Gelu", "HardSwish", "Snake"])
        if op_type != "Snake":
            return self.node(op_type, name), channels
        wave = self.node("Sin", self.node("Mul", self.by_channel(channels), name))
        return self.node(
            "Add", name, self.node("Pow", wave, self.constant(np.float32(2)))
        ), channels

    def combine(self, name, channels):
        other = self.random.choice([each for each, width in self.values if width in (1, channels)])
        operands = self.random.sample([name, other], 2)
        return self.node(self.random.choice(["Add", "Sub", "Max"]), *operands), channels

    def gate(self, name, channels):
        both = self.node("Conv", name, self.weight(2 * channels, channels, *[1] * self.rank))
        left, right = self.node("Split", both, outputs=2, axis=1, num_outputs=2)
        return self.node("Mul", self.node("Tanh", left), self.node("Sigmoid", right)), channels

    def join(self, name, channels):
        other, width = self.random.choice(self.values)
        joined = self.node("Concat", name, other, axis=1)
        if self.random.random() < 0.5:
            return joined, channels + width
        bounds = map(self.integers, (-1, -(2**63), 1, -2))
        return self.node("Slice", joined, *bounds), (channels + width + 1) // 2

    def mask(self, name, channels):
        first = self.node("Slice", "x", *map(self.integers, (0, 1, 1)))
        is_kept = self.node("Equal", self.node("Sign", first), self.constant(np.float32(1)))
        if self.random.random() < 0.5:
            return self.node(
                "Mul", name, self.node("Cast", is_kept, to=TensorProto.FLOAT)
            ), channels
        zeros = self.node("ConstantOfShape", self.node("Shape", name))
        return self.node("Where", is_kept, name, zeros), channels

    def normalise(self, name, channels):
        gain, bias, kind = self.weight(channels), self.weight(channels), self.random.randrange(5)
        if kind == 0:
            variance = self.constant(self.rng.uniform(0.5, 2, channels).astype(np.float32))
            name = self.node(
                "BatchNormalization", name, gain, bias, self.weight(channels), variance
            )
        elif kind == 1:
            name = self.node("InstanceNormalization", name, gain, bias, epsilon=0.1)
        elif kind == 2:
            last = self.transposed(name, to_last=True)
            name = self.transposed(
                self.node("LayerNormalization", last, gain, bias, epsilon=0.1), to_last=False
            )
        elif kind == 3:
            op_type = self.random.choice(["ReduceMean", "ReduceMax", "ReduceLogSumExp"])
            name = self.node(
                "Sub", name, self.node(op_type, name, self.integers(self.random.choice([1, -1])))
            )
        else:
            name = self.node("Softmax", name, axis=self.random.choice([1, -1]))
        return name, channels

    def pad(self, name, channels):
        before = [self.random.randint(0, 2) for _ in range(self.rank)]
        pads = self.integers(0, 0, *before, 0, 0, *(2 - each for each in before))
        padded = self.node(
            "Pad", name, pads, mode=self.random.choice(["constant", "constant", "reflect", "edge"])
        )
        return self.node(
            "Conv", padded, self.weight(channels, channels, *[3] * self.rank)
        ), channels

    def pool(self, name, channels):
        op_type = self.random.choice(["MaxPool", "AveragePool"])
        return self.node(
            op_type, name, kernel_shape=[3] * self.rank, pads=[1] * 2 * self.rank
        ), channels

    def project(self, name, channels):
        width = self.width()
        matrix = self.node("Transpose", self.weight(width, channels))
        product = self.node("MatMul", self.transposed(name, to_last=True), matrix)
        return self.transposed(self.node("Add", product, self.weight(width)), to_last=False), width

    def recur(self, name, channels):
        op_type, gates = self.random.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
        direction = self.random.choice(["forward", "reverse", "bidirectional"])
        sweeps, units = 1 + (direction == "bidirectional"), self.width()
        x = self.node("Transpose", name, perm=[2, 0, 1])
        inputs = [self.weight(sweeps, gates * units, depth) for depth in (channels, units)]
        inputs.append(self.weight(sweeps, 2 * gates * units))
        if self.random.random() < 0.5:
            rows = self.node("Shape", name, end=1)
            shape = self.node("Concat", self.integers(sweeps), rows, self.integers(units), axis=0)
            inputs += "", self.node("Expand", self.weight(sweeps, 1, units), shape)
        y, h = self.node(op_type, x, *inputs, outputs=2, direction=direction, hidden_size=units)
        if self.random.random() < 0.5:
            y = self.node("Add", y, h)
        y = self.node("Transpose", y, perm=[2, 1, 3, 0])
        return self.node("Reshape", y, self.integers(0, sweeps * units, -1)), sweeps * units

    def resample(self, name, channels):
        twos = [2] * self.rank
        if self.random.random() < 0.5:
            large = self.node("Resize", name, "", self.constant(np.float32([1, 1, *twos])))
        else:
            weight = self.weight(channels, channels, *[4] * self.rank)
            large = self.node("ConvTranspose", name, weight, strides=twos, pads=[1] * 2 * self.rank)
        weight = self.weight(channels, channels, *[3] * self.rank)
        return self.node("Conv", large, weight, strides=twos, auto_pad="SAME_LOWER"), channels

    def leave(self, name, channels):
        """Through a node that no region holds, so the two ends cannot be in one."""
        return self.node("Add", name, self.node("Shrink", name, lambd=0.0, bias=0.0)), channels

    def regroup(self, name, channels):
        shape = self.node("Shape", name)
        sizes = self.node("Gather", shape, self.integers(0)), self.integers(-1)
        flat = self.node("Reshape", name, self.node("Concat", *sizes, axis=0))
        return self.node("Reshape", self.node("Neg", flat), shape), channels
