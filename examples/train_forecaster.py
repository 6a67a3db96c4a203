"""Train one forecaster twice, with stock PyTorch and with jitgen, and plot loss against wall time.

The data are the weekly carbon dioxide readings from Mauna Loa, 1958 to 2001, that statsmodels
ships. A GRU reads the weekly changes and predicts the change over the next quarter.

    pip install "jitgen[torch]" statsmodels matplotlib
    python examples/train_forecaster.py
"""

import argparse
import copy
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from statsmodels.datasets import co2
from torch import Tensor, nn

from jitgen.interop.torch import accelerate

WINDOW, HORIZON = 96, 13  # weeks
WARM_UP = 52  # the weeks of a window that are read but not scored
BATCH, UNITS = 32, 64


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(1, UNITS, batch_first=True)
        self.head = nn.Linear(UNITS, 1)

    def forward(self, changes: Tensor) -> Tensor:
        states, _ = self.gru(changes[..., None])
        return self.head(states[:, WARM_UP:])[..., 0]


class Windows(NamedTuple):
    changes: Tensor  # in ppm, from each week to the next
    targets: Tensor  # over the HORIZON that follows


class Run(NamedTuple):
    seconds: list[float]
    losses: list[float]
    test_error: float


def load_windows() -> tuple[Windows, Windows]:
    """The first four fifths of the record for training, and the rest for testing."""
    readings = torch.tensor(co2.load_pandas().data["co2"].interpolate().to_numpy())

    def windows(levels: Tensor) -> Windows:
        changes = levels.diff()[:-HORIZON].float().unfold(0, WINDOW, 1)
        ahead = (levels[1 + HORIZON :] - levels[1:-HORIZON]).float().unfold(0, WINDOW, 1)
        return Windows(changes, ahead[:, WARM_UP:])

    split = len(readings) * 4 // 5
    return windows(readings[:split]), windows(readings[split:])


def train(model: nn.Module, training: Windows, test: Windows, batches: Tensor) -> Run:
    """The clock includes the first step, in which jitgen generates its kernels."""
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    seconds, losses, start = [], [], time.perf_counter()
    for rows in batches:
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(model(training.changes[rows]), training.targets[rows])
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        error = nn.functional.mse_loss(model(test.changes), test.targets).sqrt().item()
    return Run(seconds, losses, error)


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        axes.semilogy(run.seconds, run.losses, label=name, linewidth=1)
    axes.set(
        title=f"A GRU forecasts carbon dioxide {HORIZON} weeks ahead",
        xlabel="wall time (s)",
        ylabel="training loss (ppm²)",
    )
    axes.legend()
    figure.savefig(path, dpi=150)


def main(arguments: Sequence[str] | None = None) -> dict[str, Run]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="train for 30 steps, not 1,000")
    parser.add_argument("--plot", type=Path, default=Path("forecaster.png"), help="file to write")
    parser.add_argument("--precision", choices=["highest", "high"], default="highest")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    training, test = load_windows()
    batches = torch.randint(len(training.changes), (30 if options.quick else 1000, BATCH))
    stock = Forecaster()
    models = {
        "PyTorch": stock,
        "jitgen": accelerate(copy.deepcopy(stock), precision=options.precision),
    }

    runs = {}
    print(f"Predicting no change: test error {test.targets.square().mean().sqrt():.2f} ppm")
    for name, model in models.items():
        run = runs[name] = train(model, training, test, batches)
        print(f"{name}: test error {run.test_error:.2f} ppm after {run.seconds[-1]:.1f} s")
    plot(runs, options.plot)
    print(f"Wrote {options.plot}")
    return runs


if __name__ == "__main__":
    main()
