"""Drop-in replacements for torch.nn's recurrent layers and convolutions."""

from jitgen.interop.torch.cells import GRUCell, LSTMCell, RNNCell
from jitgen.interop.torch.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from jitgen.interop.torch.layers import AUGRU, GRU, LSTM, RNN, Recurrent
from jitgen.interop.torch.swapping import accelerate, keep_packed_weights, restore

__all__ = [
    "AUGRU",
    "GRU",
    "LSTM",
    "RNN",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Recurrent",
    "accelerate",
    "keep_packed_weights",
    "restore",
]
