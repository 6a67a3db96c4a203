"""The cells' equations in float64 PyTorch, a step at a time. Autograd differentiates them."""

from types import FunctionType

import numpy as np
import torch

import jitgen

STATE_NAMES = ["h", "c", *(f"state {index}" for index in range(2, 64))]


def exact(parameters, key, bias, operand, layer, name):
    return operand @ parameters[key].T + bias


def tensor(array):
    return torch.tensor(np.asarray(array).astype(np.float64), requires_grad=True)


def as_tuple(states):
    return states if isinstance(states, tuple) else (states,)


class TorchAsNumpy:
    """Lets a cell's function run on tensors, which autograd can follow."""

    def __getattr__(self, name):
        return lambda *args: getattr(torch, name)(*map(self._tensor, args))

    @staticmethod
    def _tensor(value):
        return value if torch.is_tensor(value) else torch.tensor(value, dtype=torch.float64)


def custom_step(cell, zx, zh, states, diagonals):
    function = cell.__wrapped__
    namespace = function.__globals__ | {"np": TorchAsNumpy()}
    for name, helper in function.__globals__.items():
        if isinstance(helper, FunctionType) and helper.__globals__ is function.__globals__:
            namespace[name] = FunctionType(helper.__code__, namespace)
    wx, uh = (torch.stack(z.chunk(cell.gates, -1)) for z in (zx, zh))
    extra = [diagonals.reshape(cell.diagonals, 1, -1)] if cell.diagonals else []
    on_tensors = FunctionType(function.__code__, namespace, closure=function.__closure__)
    return as_tuple(on_tensors(wx, uh, *states, *extra))


def step(layer, p, index, ending, x, states, a, product):
    h, c = states[0], states[-1]

    def linear(which, operand, name):
        key = f"weight_{which}{ending}"
        bias = p.get(f"bias_{which}{ending}", torch.zeros(len(p[key]), dtype=torch.float64))
        return product(p, key, bias, operand, index, name)

    def clip(z):
        return z if layer.clip is None else z.clamp(-layer.clip, layer.clip)

    zx, zh = linear("ih", x, "input"), linear("hh", h, "hidden")
    if isinstance(layer, jitgen.Recurrent):
        return custom_step(layer.cell, zx, zh, states, p.get(f"weight_ch{ending}"))
    if isinstance(layer, jitgen.RNN):
        z = clip(zx + zh)
        if layer.nonlinearity == "relu":
            return torch.nn.functional.leaky_relu(z, layer.negative_slope), c
        return getattr(torch, layer.nonlinearity)(z), c
    if isinstance(layer, jitgen.LSTM):
        i, f, g, o = (zx + zh).chunk(4, -1)
        peep = p[f"weight_ch{ending}"].chunk(3) if layer.peephole else (0, 0, 0)
        i, f = clip(i + peep[0] * c).sigmoid(), clip(f + peep[1] * c).sigmoid()
        c = f * c + i * clip(g).tanh()
        h = clip(o + peep[2] * c).sigmoid() * c.tanh()
        return linear("hr", h, "projection") if layer.proj_size else h, c
    (xr, xu, xo), (hr, hu, ho) = zx.chunk(3, -1), zh.chunk(3, -1)
    r, u = clip(xr + hr).sigmoid(), clip(xu + hu).sigmoid()
    ho = r * ho if layer.linear_before_reset else linear("hh", r * h, "hidden").chunk(3, -1)[2]
    o = clip(xo + ho).tanh()
    if a is not None and layer.convention == "dien":
        return (1 - a * u) * h + a * u * o, c
    if a is not None:
        u = (1 - a) * u
    return u * h + (1 - u) * o, c


def run(layer, p, x, states, lengths=None, attention=None, product=exact):
    """Time-major tensors in and out. Rows past their length keep their state and output zeros."""
    steps, rows = x.shape[:2]
    lengths = torch.as_tensor([steps] * rows if lengths is None else np.asarray(lengths))
    directions = 1 + layer.bidirectional
    sources, finals = [x] * directions, []
    for index in range(layer.num_layers):
        outputs = []
        for direction, source in enumerate(sources):
            ending = f"_l{index}" + "_reverse" * direction
            current = [state[index * directions + direction] for state in states]
            ys = [None] * steps
            for t in reversed(range(steps)) if direction or layer.reverse else range(steps):
                a = None if attention is None else attention[t, :, None]
                new = step(layer, p, index, ending, source[t], current, a, product)
                running = (t < lengths)[:, None]
                current = [torch.where(running, *pair) for pair in zip(new, current)]
                ys[t] = torch.where(running, new[0], 0)
            outputs.append(torch.stack(ys))
            finals.append(current)
        y = sum(outputs) if layer.merge == "sum" else torch.cat(outputs, -1)
        sources = [y] * directions if layer.mix_directions else outputs
    return y, [torch.stack([final[part] for final in finals]) for part in range(len(states))]


class Problem:
    """Random time-major arguments for a layer, and what the oracle makes of them."""

    def __init__(self, layer, steps, rows, *, ragged=False, seed=0):
        self.layer, rng = layer, np.random.default_rng(seed)
        lstm = isinstance(layer, jitgen.LSTM)
        width = (lstm and layer.proj_size) or layer.hidden_size
        others = layer.cell.states - 1 if isinstance(layer, jitgen.Recurrent) else int(lstm)
        directions = 1 + layer.bidirectional

        def random(*shape):
            return rng.standard_normal(shape).astype(np.float32)

        def states():
            sweeps = layer.num_layers * directions
            h = random(sweeps, rows, width) / 2
            rest = [random(sweeps, rows, layer.hidden_size) for _ in range(others)]
            return (h, *rest) if rest else h

        self.x, self.hx, self.d_h_n = random(steps, rows, layer.input_size), states(), states()
        self.dy = random(steps, rows, width * (directions if layer.merge == "concat" else 1))
        self.options = {}
        if ragged:
            self.options["lengths"] = rng.permutation(
                np.r_[steps, 0, rng.integers(1, steps + 1, rows)][:rows]
            )
        if isinstance(layer, jitgen.AUGRU):
            self.options["attention"] = rng.random((steps, rows), np.float32)

    def expected(self, product=exact, *, gradients=False):
        """y and the states, or the gradients, as a dict of arrays."""
        p = {name: tensor(array) for name, array in self.layer.state_dict().items()}
        x, states = tensor(self.x), [tensor(state) for state in as_tuple(self.hx)]
        attention = tensor(self.options["attention"]) if "attention" in self.options else None
        y, finals = run(self.layer, p, x, states, self.options.get("lengths"), attention, product)
        results = {"y": y} | dict(zip(STATE_NAMES, finals))
        if gradients:
            seeds = [tensor(seed) for seed in (self.dy, *as_tuple(self.d_h_n))]
            torch.autograd.backward([y, *finals], seeds)
            leaves = p | {"x": x, "attention": attention} | dict(zip(STATE_NAMES, states))
            results = {
                name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
                for name, leaf in leaves.items()
                if leaf is not None
            }
        return {name: value.detach().numpy() for name, value in results.items()}


def named_results(y, h_n):
    return {"y": y} | dict(zip(STATE_NAMES, as_tuple(h_n)))


def named_gradients(g):
    found = (
        g.params | {"x": g.input, "attention": g.attention} | dict(zip(STATE_NAMES, as_tuple(g.hx)))
    )
    return {name: value for name, value in found.items() if value is not None}


def assert_within(found, expected, tolerance, *, relative=False):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        bound = tolerance * (np.abs(value).max() if relative else 1)
        assert found[name].shape == value.shape, name
        np.testing.assert_allclose(found[name].astype(np.float64), value, 0, bound, err_msg=name)
