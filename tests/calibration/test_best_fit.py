import numpy as np
import pytest
from scipy.optimize import least_squares

import gpcalib as gc
from tests.reference import Linear, close, function_model, within


def test_it_is_the_projection_of_reality_on_a_linear_simulator():
    problem = Linear(2)
    x, y = problem.x, problem.measure(problem.x)
    posterior = gc.calibrate(problem.model, x, y)
    mean, covariance = problem.given(x, y)
    reality = slice(2 + y.size, 2 + 2 * y.size)
    weight = np.tile(1 / problem.emulator.scale.numpy(), len(x))
    slopes = np.cos(x[..., None] * problem.frequency + problem.phase).reshape(-1, 2)
    projection = np.linalg.pinv(slopes * weight[:, None]) * weight
    sd = np.diag(projection @ covariance[reality, reality] @ projection.T) ** 0.5
    found = posterior.best_fit(draws=800)
    within(found.theta, projection @ (mean[reality] - x.repeat(3)), sd / 800**0.5)
    within(found.sd, sd, sd / 1600**0.5)


def test_it_fits_where_the_physical_theta_does_not():
    x = np.linspace(0, 1, 15)
    y = 2 * np.exp(-x) + 1.5 * (x - 0.5).clip(0) ** 2
    model = function_model(
        lambda x, t: t[..., :1] * (-t[..., 1:] * x).exp(),
        {"size": (1, 3), "rate": (0.2, 2)},
        ["y"],
        {"x": (0, 1)},
        discrepancy=gc.Discrepancy(scale=lambda x: (x["x"] - 0.5).clamp_min(0)),
        noise_sd=0.002,
    )
    posterior = gc.calibrate(model, x, y, ess=400)
    plain = least_squares(lambda t: t[0] * np.exp(-t[1] * x) - y, [2, 1])
    close(posterior.best_fit().theta, plain.x, 0.002)
    close(posterior.best_fit(x[:6]).theta, [2, 1], 0.005)
    misfit = posterior.misfit().to_frame().loc["y"]
    assert misfit["reality"] < 0.003
    assert misfit["best_fit"] == pytest.approx(np.mean(plain.fun**2) ** 0.5, rel=0.01)
    assert misfit["simulator"] == pytest.approx(np.mean((y - 2 * np.exp(-x)) ** 2) ** 0.5, rel=0.03)
    held = gc.calibrate(model.replace(prior={"size": 2.0}), x, y, ess=100).best_fit()
    close(held.theta, [2, *least_squares(lambda t: 2 * np.exp(-t * x) - y, [1]).x], 0.002)


def test_a_populations_is_at_its_centre_and_its_residuals_are_each_specimens_own():
    rng, time, labels = (
        np.random.default_rng(0),
        np.tile([0.3, 0.6, 1.0], 8),
        np.arange(8).repeat(3),
    )
    y = np.exp(-rng.normal(1, 0.2, 8)[labels] * time) + rng.normal(0, 0.003, 24)
    stated = {"varying": "k", "noise_sd": 0.003}
    model = function_model(
        lambda x, t: (-t * x).exp(), {"k": (0.2, 2)}, ["y"], {"x": (0, 1)}, **stated
    )
    posterior = gc.calibrate(model, time, y, specimens=labels, ess=200)
    close(posterior.best_fit().sd, posterior.sd, 0.25)
    misfit = posterior.misfit()
    assert misfit.experiments.labels == [*"01234567"]
    assert (
        misfit.to_frame().loc["y", "reality"]
        < 0.004
        < 0.02
        < misfit.to_frame().loc["y", "simulator"]
    )
