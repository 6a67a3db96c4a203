"""The image networks that are timed as ONNX models."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


def _convolution(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def _normalised(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    return [_convolution(inputs, outputs, kernel, stride, groups), nn.BatchNorm2d(outputs)]


class _ResidualBlock(nn.Module):
    """Its parameters have timm's names, so that the pretrained weights load."""

    def __init__(self, inputs: int, layers: Sequence[tuple[int, int, int]]) -> None:
        """`layers` gives each convolution's outputs, kernel and stride."""
        super().__init__()
        self.depth, channels = len(layers), inputs
        for number, (outputs, kernel, stride) in enumerate(layers, 1):
            self.add_module(f"conv{number}", _convolution(channels, outputs, kernel, stride))
            self.add_module(f"bn{number}", nn.BatchNorm2d(channels := outputs))
        stride = max(stride for *_, stride in layers)
        projection = _normalised(inputs, channels, 1, stride) if inputs != channels else []
        self.downsample = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = self.get_submodule(f"conv{number}")(y.relu() if number > 1 else y)
            y = self.get_submodule(f"bn{number}")(y)
        return torch.relu(y + self.downsample(x))


def resnet(blocks: Sequence[int], *, bottleneck: bool) -> nn.Module:
    parts: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=_convolution(3, 64, 7, 2),
        bn1=nn.BatchNorm2d(64),
        act1=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    channels = 64
    for level, count in enumerate(blocks):
        parts[f"layer{level + 1}"] = stage = nn.Sequential()
        for index in range(count):
            width, stride = 64 << level, 2 if level and not index else 1
            layers = [(width, 3, stride), (width, 3, 1)]
            if bottleneck:
                layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            stage.append(_ResidualBlock(channels, layers))
            channels = layers[-1][0]
    parts.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(channels, 1000))
    return nn.Sequential(parts)


class _InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        wide = inputs * expansion
        self.body = nn.Sequential(
            *([*_normalised(inputs, wide, 1), nn.ReLU6()] if expansion > 1 else []),
            *_normalised(wide, wide, 3, stride, groups=wide),
            nn.ReLU6(),
            *_normalised(wide, outputs, 1),
        )
        self.has_shortcut = inputs == outputs and stride == 1

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.body(x)
        return x + y if self.has_shortcut else y


# Expansion, outputs, blocks, and the first block's stride.
_MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet() -> nn.Module:
    layers, channels = [*_normalised(3, 32, 3, 2), nn.ReLU6()], 32
    for expansion, outputs, count, stride in _MOBILENET_STAGES:
        for index in range(count):
            layers.append(_InvertedResidual(channels, outputs, expansion, 1 if index else stride))
            channels = outputs
    layers += [*_normalised(channels, 1280, 1), nn.ReLU6()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000))


class _UNetLevel(nn.Module):
    def __init__(self, inputs: int, width: int, levels_below: int) -> None:
        super().__init__()
        self.down = _two_convolutions(inputs, width)
        self.below = _UNetLevel(width, 2 * width, levels_below - 1) if levels_below else None
        if levels_below:
            self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
            self.merge = _two_convolutions(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        if self.below is not None:
            x = self.merge(torch.cat([x, self.up(self.below(functional.max_pool2d(x, 2)))], 1))
        return x


def _two_convolutions(inputs: int, width: int) -> nn.Module:
    first, second = _normalised(inputs, width, 3), _normalised(width, width, 3)
    return nn.Sequential(*first, nn.ReLU(), *second, nn.ReLU())


def unet() -> nn.Module:
    return nn.Sequential(_UNetLevel(3, 32, 4), nn.Conv2d(32, 1, 1), nn.Sigmoid())
