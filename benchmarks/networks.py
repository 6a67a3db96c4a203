"""The small PyTorch networks whose training steps are timed."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from jitgen.benchmarks.cases import Arrays, Network
from jitgen.benchmarks.libraries import Job


class UNet(nn.Module):
    """Three levels of two 3x3 convolutions, joined by pooling and transposed convolutions."""

    def __init__(self, channels: int, width: int = 32) -> None:
        super().__init__()
        widths = [channels, width, 2 * width, 4 * width]
        self.down = nn.ModuleList(map(_two_convolutions, widths, widths[1:]))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in (2 * width, width))
        self.merge = nn.ModuleList(_two_convolutions(2 * n, n) for n in (2 * width, width))
        self.head = nn.Conv2d(width, channels, 1)

    def forward(self, x: Tensor) -> Any:
        skipped = []
        for level, down in enumerate(self.down):
            skipped.append(x := down(nn.functional.max_pool2d(x, 2) if level else x))
        for up, merge, skip in zip(self.up, self.merge, skipped[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.head(x)


class Denoiser(nn.Module):
    """Strided convolutions of a waveform, a GRU, and transposed convolutions back."""

    def __init__(self, channels: int, width: int = 48) -> None:
        super().__init__()
        widths = [channels, width, 2 * width, 4 * width]
        self.down = nn.ModuleList(nn.Conv1d(a, b, 8, 4, 2) for a, b in pairwise(widths))
        self.up = nn.ModuleList(nn.ConvTranspose1d(b, a, 8, 4, 2) for a, b in pairwise(widths))
        self.gru = nn.GRU(widths[-1], widths[-1], batch_first=True)

    def forward(self, x: Tensor) -> Any:
        for down in self.down:
            x = down(x).relu()
        x = self.gru(x.mT)[0].mT
        for up in reversed(self.up):
            x = up(x.relu())
        return x


def _two_convolutions(inputs: int, outputs: int) -> nn.Module:
    first, second = (nn.Conv2d(channels, outputs, 3, padding=1) for channels in (inputs, outputs))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


def network_step(
    variant: str, case: Network, data: Arrays, convert: Callable[[Any], Any] = lambda model: model
) -> Job:
    """A step of the model that `convert` returns, in the dtype of the data."""
    torch.manual_seed(0)
    x, target = torch.from_numpy(data["x"]), torch.from_numpy(data["target"])
    model = convert({"unet": UNet, "denoiser": Denoiser}[case.kind](case.shape[1]).to(x.dtype))
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)

    def call() -> Any:
        optimiser.zero_grad()
        y = model(x)
        loss: Any = nn.functional.mse_loss(y, target)
        loss.backward()
        optimiser.step()
        return y

    def read(y: Tensor) -> Arrays:
        gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        return {"y": y.detach().numpy(), "gradients": gradients.numpy()}

    return Job(variant, call, read)
