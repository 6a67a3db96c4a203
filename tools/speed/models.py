"""The whole models that are timed: each one's ONNX file and inputs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from examples.models import silero_vad
from tools.speed import networks


class Model(NamedTuple):
    name: str
    group: str
    shape: str
    path: Path
    feeds: dict[str, Any]


def _speech_models(_: Path) -> Iterator[Model]:
    rng = np.random.default_rng(0)
    for name, voice, length in (
        ("Piper medium", "en_US/ljspeech/medium/en_US-ljspeech-medium", 45),
        ("Piper high", "en_GB/cori/high/en_GB-cori-high", 30),
    ):
        path = Path(hf_hub_download("rhasspy/piper-voices", f"en/{voice}.onnx"))
        symbols = rng.integers(3, 60, (1, length))
        without_noise = np.float32([0, 1, 0])
        feeds = {"input": symbols, "input_lengths": [length], "scales": without_noise}
        yield Model(name, "speech", f"{path.stem}, {length} symbols", path, feeds)

    path = Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    tokens, style = rng.integers(20, 100, (1, 21)), rng.normal(0, 0.1, (1, 256))
    feeds = {"input_ids": tokens, "style": style, "speed": [1]}
    yield Model("Kokoro-82M", "speech", "21 tokens, a random style", path, feeds)

    state = np.zeros((1, 1, 128))
    feeds = {"input": rng.normal(0, 0.1, (100, 576)), "h": state, "c": state}
    yield Model("Silero VAD", "speech", "100 frames", silero_vad(), feeds)


def _image_models(folder: Path) -> Iterator[Model]:
    torch.manual_seed(0)
    for name, network, weights, size in (
        (
            "ResNet-18",
            networks.resnet((2, 2, 2, 2), bottleneck=False),
            "timm/resnet18.a1_in1k",
            224,
        ),
        ("ResNet-50", networks.resnet((3, 4, 6, 3), bottleneck=True), "timm/resnet50.a1_in1k", 224),
        ("U-Net", networks.unet(), None, 256),
        ("MobileNetV2", networks.mobilenet(), None, 256),
    ):
        x = torch.randn(1, 3, size, size)
        if weights:
            network.load_state_dict(load_file(hf_hub_download(weights, "model.safetensors")))
        else:
            # Without statistics of their own, random layers would fade to subnormal numbers.
            torch.optim.swa_utils.update_bn([x], network)
        path = folder / f"{name}.onnx"
        torch.onnx.export(network.eval(), (x,), path, dynamo=False, input_names=["x"])
        shape = f"{size}x{size}, {weights or 'random weights'}"
        yield Model(name, "images", shape, path, {"x": x.numpy()})


# Each takes a folder for the files that it makes.
MODELS = {"speech": _speech_models, "images": _image_models}
