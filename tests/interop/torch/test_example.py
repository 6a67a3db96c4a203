"""The forecasting example, in its quick mode."""

import pytest

from examples import train_forecaster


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
