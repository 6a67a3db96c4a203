"""The cases of each suite."""

from dataclasses import replace

from jitgen.benchmarks import formulas
from jitgen.benchmarks.cases import (
    Case,
    Convolution,
    Fused,
    Network,
    PostGemm,
    RaggedSums,
    Recurrent,
    Reduction,
    Staging,
    Statistic,
)

KERNELS = (
    PostGemm("gru-lbr-bwd", 64, 256),
    Reduction("row-sum", "sum", (1000, 1000), (1,)),
    Staging("conv-bwd-trans", (56, 56, 64), 16, 1),
)

REDUCTIONS = (
    Reduction("tiny", "sum", (16,), (0,), call_bound=True),
    Reduction("l2-flat", "sum", (1 << 16,), (0,), call_bound=True),
    Reduction("dram-flat", "sum", (1 << 26,), (0,)),
    Reduction("rows", "sum", (1000, 1000), (1,)),
    Reduction("columns", "sum", (1000, 1000), (0,)),
    Reduction("xyz-rows", "sum", (1_000_000, 3), (1,)),
    Reduction("xyz-columns", "mean", (1_000_000, 3), (0,)),
    Reduction("logits-max", "max", (4096, 77), (1,)),
    Reduction("avg-pool", "mean", (32, 512, 7, 7), (2, 3)),
    Reduction("channel-mean", "mean", (32, 64, 56, 56), (0, 2, 3)),
    RaggedSums("ragged", 10_000, 4999),
)

FUSED = (
    Fused("tiny", formulas.tiny, ((64,),) * 2, call_bound=True),
    Fused("frame-db", formulas.frame_db, ((2000, 400),)),
    Fused("nearest", formulas.nearest, ((20_000, 3), (32, 3))),
    Fused("cosine", formulas.cosine, ((2000, 384),) * 2),
    Fused("softmax", formulas.softmax, ((1024, 1000),)),
    Fused("layer-norm", formulas.layer_norm, ((1024, 768), (768,), (768,))),
    Fused("snake", formulas.snake, ((128, 8000), (128, 1))),
    Fused("adam", formulas.adam, ((500_000,),) * 4),
    Fused("haversine", formulas.haversine, ((500_000,),) * 4, "float64"),
    Fused("nan-zscore", formulas.nan_zscore, ((50_000, 20),), "float64"),
)
STATISTICS = tuple(
    Statistic(f"{operation}-{name}", operation, (1000, 1000), axis, group="statistics")
    for operation in ("var", "nanmean", "argmax")
    for name, axis in (("rows", 1), ("columns", 0))
)

# Name, cell, steps, batch, inputs, units.
INFERENCE = (
    Recurrent("vad-frame", "LSTM", 1, 1, 128, 128, call_bound=True),
    Recurrent("denoise-frame", "GRU", 1, 1, 256, 256),
    Recurrent("tiny-gru", "GRU", 100, 1, 16, 16),
    Recurrent("utterance-gru", "GRU", 100, 1, 256, 256),
    Recurrent("utterance-lstm", "LSTM", 160, 1, 40, 256),
    Recurrent("recsys-gru", "GRU", 100, 128, 36, 36),
    Recurrent("tagger-lstm", "LSTM", 50, 32, 100, 200),
    Recurrent("batch-gru", "GRU", 50, 32, 256, 256),
    Recurrent("wide-lstm", "LSTM", 25, 64, 1024, 1024),
)
# Bound by reading its weights, which is where narrow types gain most.
LOW_PRECISION = (Recurrent("decoder-lstm", "LSTM", 100, 1, 512, 512),)

TRAINING = (
    Recurrent("series-gru", "GRU", 96, 32, 8, 64),
    Recurrent("series-lstm", "LSTM", 96, 32, 8, 64),
    Recurrent("recsys-augru", "AUGRU", 100, 128, 36, 36),
    Recurrent("tagger-lstm", "LSTM", 50, 32, 100, 200),
    Recurrent("batch-gru", "GRU", 50, 32, 256, 256),
    Recurrent("wide-lstm", "LSTM", 30, 64, 512, 512),
    Recurrent("small-batch-lstm", "LSTM", 30, 16, 600, 600),
)
CUSTOM_CELL = Recurrent("light-gru", "LiGRU", 96, 32, 8, 64)

# Name, batch, input channels, output channels, groups, size, kernel, stride, padding.
TRANSPOSED_CONVOLUTIONS = (
    Convolution("vocoder-x8", 1, 256, 128, 1, (800,), 16, 8, 4),
    Convolution("vocoder-x2", 1, 64, 32, 1, (12800,), 4, 2, 1),
    Convolution("gan", 16, 256, 128, 1, (8, 8), 4, 2, 1),
    Convolution("gan-rgb", 16, 64, 3, 1, (32, 32), 4, 2, 1),
    Convolution("unet-up", 1, 256, 128, 1, (64, 64), 2, 2, 0),
    Convolution("resnet-grad", 8, 128, 64, 1, (28, 28), 3, 2, 1),
    Convolution("depthwise", 4, 96, 96, 96, (28, 28), 4, 2, 1),
    Convolution("volume", 1, 64, 32, 1, (16, 16, 16), 3, 2, 1),
    Convolution("mask-head", 1, 24, 1, 1, (368, 368), 2, 2, 0),
    Convolution("wave-head", 1, 512, 1, 1, (4000,), 16, 8, 0),
)
# The same, and then the dilation.
FORWARD_CONVOLUTIONS = tuple(
    replace(case, transposed=False)
    for case in (
        Convolution("resblock-k3", 1, 128, 128, 1, (6400,), 3, 1, 1),
        Convolution("resblock-k11", 1, 256, 256, 1, (800,), 11, 1, 25, 5),
        Convolution("resblock-narrow", 1, 32, 32, 1, (51200,), 7, 1, 9, 3),
        Convolution("wavenet", 1, 192, 384, 1, (200,), 5, 1, 2),
        Convolution("mel-stem", 1, 80, 384, 1, (3000,), 3, 1, 1),
        Convolution("wave-down", 1, 512, 512, 1, (3199,), 3, 2, 0),
        Convolution("pointwise", 1, 192, 768, 1, (400,), 1, 1, 0),
        Convolution("stft", 1, 1, 258, 1, (160000,), 256, 128, 0),
        Convolution("depthwise-k31", 4, 256, 256, 256, (400,), 31, 1, 15),
        Convolution("resnet-3x3", 1, 128, 128, 1, (28, 28), 3, 1, 1),
        Convolution("resnet-stem", 1, 3, 64, 1, (224, 224), 7, 2, 3),
        Convolution("unet-3x3", 1, 64, 64, 1, (128, 128), 3, 1, 1),
    )
)
NETWORKS = (Network("unet", "unet", (4, 3, 64, 64)), Network("denoiser", "denoiser", (8, 1, 8192)))


def cases_of(suite: str, dtype: str = "float32", precision: str = "highest") -> list[Case]:
    """The cases of a built-in suite. Only `rnn` has other dtypes than float32."""
    inference = INFERENCE if dtype == "float32" else INFERENCE + LOW_PRECISION
    suites: dict[str, list[Case]] = {
        "kernels": [*KERNELS],
        "reduce": [*REDUCTIONS],
        "jit": [*(replace(case, group="fused") for case in FUSED), *STATISTICS],
        "rnn": [replace(case, dtype=dtype) for case in inference],
        "train": [
            *(replace(case, task="gradients", group="gradients") for case in TRAINING),
            *(
                replace(case, task="step", group="torch-step")
                for case in (*TRAINING, CUSTOM_CELL)
                if case.cell != "AUGRU"  # PyTorch has none.
            ),
            replace(CUSTOM_CELL, task="gradients", group="custom-cell"),
        ],
        "conv": [
            *_in_both_layouts("forward", FORWARD_CONVOLUTIONS),
            *_in_both_layouts("channels", TRANSPOSED_CONVOLUTIONS),
            *(
                replace(case, group="weight-gradient", channels_last=False, weight_gradient=True)
                for case in FORWARD_CONVOLUTIONS
            ),
            *(replace(case, group="torch-step") for case in NETWORKS),
        ],
    }
    return [
        replace(c, precision=precision) if isinstance(c, Recurrent) else c for c in suites[suite]
    ]


def _in_both_layouts(prefix: str, cases: tuple[Convolution, ...]) -> list[Case]:
    return [
        replace(case, group=f"{prefix}-{layout}", channels_last=layout == "last")
        for layout in ("last", "first")
        for case in cases
    ]


def select(cases: list[Case], names: list[str]) -> list[Case]:
    """Keep the cases named as `case`, `group` or `group/case`."""

    def aliases(case: Case) -> set[str]:
        return {case.name, case.group, f"{case.group}/{case.name}"}

    for name in names:
        if not any(name in aliases(case) for case in cases):
            valid = dict.fromkeys([*(c.name for c in cases), *(c.group for c in cases if c.group)])
            raise ValueError(f"--case must be among {', '.join(valid)}; got {name!r}")
    return [case for case in cases if aliases(case).intersection(names)]
