"""The examples that train, in their quick modes."""

import re

import pytest

from examples import custom_cell, train_forecaster
from tests.processes import run_python


def test_both_forecasters_learn_alike(tmp_path):
    chart = tmp_path / "losses.png"
    runs = train_forecaster.main(["--quick", "--plot", str(chart)])
    stock, accelerated = runs["PyTorch"], runs["jitgen"]
    assert accelerated.losses == pytest.approx(stock.losses, rel=1e-3)
    assert accelerated.test_error == pytest.approx(stock.test_error, rel=1e-3)
    assert accelerated.losses[-1] < accelerated.losses[0] / 2
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_high_precision_trains_to_the_same_loss(tmp_path):
    options = ["--quick", "--precision", "high", "--plot", str(tmp_path / "losses.png")]
    stock, accelerated = train_forecaster.main(options).values()
    assert accelerated.losses == pytest.approx(stock.losses, rel=0.02)
    assert accelerated.test_error == pytest.approx(stock.test_error, rel=0.02)


def test_a_trained_cell_streams_without_pytorch(tmp_path):
    options = ["--weights", str(tmp_path / "weights.npz")]
    custom_cell.main(["train", "--quick", *options])
    output = run_python(f"""
        import sys

        sys.modules["torch"] = None
        from examples import custom_cell

        custom_cell.main(["stream", *{options}])
    """)
    assert float(re.search(r"fell by (\S+) dB", output)[1]) > 4
