"""Train a cell of your own in PyTorch, and then stream it with NumPy alone.

A GRU without a reset gate learns to take the noise out of a tone, one sample after another. Only
`train` imports PyTorch.

    pip install "jitgen[torch]"
    python examples/custom_cell.py train
    python examples/custom_cell.py stream
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import jitgen

UNITS, BATCH, WINDOW = 32, 32, 128
CHUNK = 160  # 10 ms at 16 kHz
NOISE = 0.5


@jitgen.cell(gates=2)
def gated_tanh(wx, uh, h):
    z = 1 / (1 + np.exp(-(wx[0] + uh[0])))
    return z * h + (1 - z) * np.tanh(wx[1] + uh[1])


def tones(rng: np.random.Generator, samples: int, count: int) -> tuple[NDArray, NDArray]:
    """Sines of random pitch and phase, with noise and without, as (samples, count, 1)."""
    pitch, phase = rng.uniform(0.05, 0.3, (count, 1)), rng.uniform(0, 2 * np.pi, (count, 1))
    clean = np.sin(pitch * np.arange(samples)[:, None, None] + phase).astype(np.float32)
    return clean + NOISE * rng.standard_normal(clean.shape, np.float32), clean


def train(path: Path, steps: int) -> None:
    import torch

    from jitgen.interop.torch import Recurrent

    torch.manual_seed(0)
    layer, head = Recurrent(gated_tanh, 1, UNITS), torch.nn.Linear(UNITS, 1, bias=False)
    optimiser = torch.optim.Adam([*layer.parameters(), head.weight], lr=1e-2)
    rng, start = np.random.default_rng(0), time.perf_counter()
    for _ in range(steps):
        noisy, clean = map(torch.from_numpy, tones(rng, WINDOW, BATCH))
        optimiser.zero_grad()
        loss = torch.nn.functional.mse_loss(head(layer(noisy)[0]), clean)
        loss.backward()
        optimiser.step()
    print(f"Loss {loss.item():.3f} after {steps} steps and {time.perf_counter() - start:.1f} s")
    weights = layer.state_dict() | {"head": head.weight.detach()}
    with path.open("wb") as file:
        np.savez(file, **{name: tensor.numpy() for name, tensor in weights.items()})


def stream(path: Path) -> None:
    with np.load(path) as file:
        weights = dict(file)
    head, layer = weights.pop("head"), jitgen.Recurrent(gated_tanh, 1, UNITS)
    layer.load_state_dict(weights)

    noisy, clean = tones(np.random.default_rng(1), 100 * CHUNK, 1)
    step, outputs, seconds = layer.stream(), [], []
    for chunk in noisy.reshape(-1, CHUNK, 1, 1):
        start = time.perf_counter()
        outputs.append(step(chunk) @ head.T)
        seconds.append(time.perf_counter() - start)
    gain = np.square(noisy - clean).mean() / np.square(np.concatenate(outputs) - clean).mean()
    print(f"The noise fell by {10 * np.log10(gain):.1f} dB")
    print(f"A chunk of {CHUNK} samples took {np.median(seconds) * 1e6:.0f} microseconds")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["train", "stream"])
    parser.add_argument("--weights", type=Path, default=Path("denoiser.npz"), help="the file")
    parser.add_argument("--quick", action="store_true", help="train for 60 steps, not 1,000")
    options = parser.parse_args(arguments)
    if options.action == "train":
        train(options.weights, 60 if options.quick else 1000)
    elif options.weights.exists():
        stream(options.weights)
    else:
        parser.error(f"there is no {options.weights}; run train first")


if __name__ == "__main__":
    main()
