"""Long logs are condensed. The answers are checked against dense generalised least squares."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

import gpcalib as gc
from gpcalib.data.columns import Space
from gpcalib.model.logs.autoregression import Correlation, Regression, Series
from tests.reference import Linear, close, function_model, matches, within


def autoregression(count, kept, seed=0):
    shocks = np.random.default_rng(seed).normal(size=count)
    shocks[1:] *= (1 - kept**2) ** 0.5
    return lfilter([1], [1, -kept], shocks)


def line(**options):
    ranges = {"level": (-5, 5), "rate": (-5, 5)}
    return function_model(
        lambda x, t: t[..., 0] + t[..., 1] * x[..., 0], ranges, ["y"], {"time": (0, 1)}, **options
    )


def test_the_regression_against_a_dense_one_on_shuffled_irregular_series():
    rng = np.random.default_rng(0)
    x = np.c_[rng.integers(2, size=60), rng.random(60)]
    series = Series.of(torch.tensor(x), Space(("load", "time"), torch.zeros(2), torch.ones(2)))
    x, basis, y = x[series.order], rng.normal(size=(60, 3)), rng.normal(size=60)
    regression, losses = Regression(series, torch.tensor(basis), torch.tensor(y)), []
    for share, length in ((0, np.nan), (0.7, 0.2), (0.99, 3.0)):
        slow = np.exp(-abs(x[:, 1, None] - x[:, 1]) / length) * (x[:, 0, None] == x[:, 0])
        precision = np.linalg.inv(share * np.nan_to_num(slow) + (1 - share) * np.eye(60))
        covariance = np.linalg.inv(basis.T @ precision @ basis)
        residual = y - basis @ (mean := covariance @ basis.T @ precision @ y)
        variance = residual @ precision @ residual / 57
        for found, expected in zip(
            regression.solve(Correlation(share, length)), (mean, covariance, variance), strict=True
        ):
            close(found, expected)
        dense = (
            57 * np.log(variance)
            - np.linalg.slogdet(precision)[1]
            - np.linalg.slogdet(covariance)[1]
        )
        losses.append(regression.loss(Correlation(share, length)) - dense / 2)
    close(losses, [losses[0]] * 3)


def test_a_stated_discrepancy_gives_the_closed_form_posterior_and_forecast():
    problem = Linear(m=2, n=200)
    y = problem.measure(problem.x)
    y[5:, 1] = np.nan
    posterior = gc.calibrate(problem.model, problem.x, y)
    assert len(posterior.data.means) < 30
    matches(posterior, *problem.posterior(problem.x, y))
    forecast = gc.preposterior(problem.model, problem.x, ["y0", "y1"], replicates=64)
    within(forecast.covariance, problem.covariance(problem.x, [0, 1]), forecast.stderr)


@pytest.mark.parametrize("kept", [0, 0.98])
def test_the_noise_is_learned_so_that_fast_sampling_fakes_no_precision(kept, tmp_path):
    time = np.linspace(0, 1, 20_000)
    y = 1 + 2 * time + 0.1 * autoregression(len(time), kept)
    posterior = gc.calibrate(line(), time, y)
    # The long-run variance of an autoregression, in the formula for a straight line.
    expected = 0.1 * np.sqrt((1 + kept) / (1 - kept) * np.array([4, 12]) / len(time))
    assert posterior.sd.numpy() == pytest.approx(expected, rel=0.2 if kept else 0.06)
    within(posterior.mean, [1, 2], posterior.sd)
    assert posterior.learned_noise().loc["y", "correlated_share"] == pytest.approx(
        round(kept), abs=0.02
    )
    assert posterior.predict([0.5], quantity="measurement").sd.item() == pytest.approx(0.1, rel=0.1)
    thinned = gc.calibrate(line(), time[::10], y[::10])
    assert (thinned.sd / posterior.sd).numpy() == pytest.approx(1 if kept else 10**0.5, rel=0.15)
    again = gc.preposterior(posterior, time, "y", replicates=64)
    within(again.sd, posterior.sd / 2**0.5, again.sd_stderr + 0.02 * again.sd)
    gc.save(posterior, tmp_path / "log")
    loaded = gc.load(tmp_path / "log", source=posterior.model.emulator.source)
    close(loaded.predict([0.2]).sd, posterior.predict([0.2]).sd)
    pd.testing.assert_frame_equal(loaded.learned_noise(), posterior.learned_noise())


def test_a_short_logs_noise_is_not_overstated_for_the_sake_of_a_flexible_discrepancy():
    time, model = np.linspace(0, 1, 120), line(discrepancy=gc.Discrepancy())
    logs = (1 + 2 * time + 0.1 * autoregression(120, 0.8, seed) for seed in range(6))
    sds = [gc.calibration_program(model, time, y).condensed.noise[0].constant for y in logs]
    assert 0.07 < min(sds) <= max(sds) < 0.2


def test_proportional_noise_and_an_oscillation_against_the_fisher_information():
    model = function_model(
        lambda x, t: (-3 * x[..., 0]).exp() * (2 + (t[..., 0] * x[..., 0]).sin()),
        {"omega": (40, 120)},
        ["y"],
        {"time": (0, 1)},
    )
    time = np.linspace(0, 1, 4000)
    wave = 2 + np.sin(93 * time)
    posterior = gc.calibrate(
        model, time, np.exp(-3 * time) * wave * (1 + 0.05 * autoregression(4000, 0))
    )
    information = ((time * np.cos(93 * time) / wave / 0.05) ** 2).sum()
    assert posterior.sd.item() == pytest.approx(information**-0.5, rel=0.08)
    within(posterior.mean, 93, posterior.sd)
    assert posterior.learned_noise().loc["y", "proportion"] == pytest.approx(0.05, rel=0.05)


def test_a_curve_held_as_columns_has_few_unknowns_and_the_same_posterior():
    time, rng = np.linspace(0, 1, 120), np.random.default_rng(0)
    names, ranges = [f"at {i}" for i in range(120)], {"level": (-5, 5), "rate": (-5, 5)}
    wide = function_model(lambda x, t: t[..., :1] + t[..., 1:] * t.new_tensor(time), ranges, names)
    y, basis = 1 + 2 * time + 0.1 * rng.normal(size=120), np.c_[time**0, time]
    mean, (squares,), *_ = np.linalg.lstsq(basis, y)
    matches(gc.calibrate(wide, None, y[None]), mean, squares / 118 * np.linalg.inv(basis.T @ basis))
    program = gc.calibration_program(wide.replace(discrepancy=gc.Discrepancy()), None, y[None])
    assert program.unknowns.size == 5


def test_a_stated_correlation_is_never_replaced_by_a_learned_one():
    time = np.linspace(0, 1, 1500)
    flaw = gc.CorrelatedNoise("y", along="time", sd=0.1, lengthscale=0.1)
    with pytest.raises(ValueError, match="unless its errors' correlation is stated"):
        gc.calibrate(line(terms=[flaw]), time, time)
