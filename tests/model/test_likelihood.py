import gpytorch
import numpy as np
import pytest
import torch
from pyro.distributions import LKJCholesky, Uniform
from scipy import optimize, stats

import gpcalib as gc
from gpcalib.calibration.modular import Module2
from tests.reference import close, spatial

CORRELATION = np.array([[1, 0.5, -0.2], [0.5, 1, 0.1], [-0.2, 0.1, 1]])
SD, NOISE = np.array([0.1, 0.3, 0.05]), np.array([0.02, 0.05, 0.01])


@pytest.fixture(scope="module")
def emulator():
    z = stats.qmc.LatinHypercube(2, seed=0).random(12)
    y = np.c_[np.sin(4 * z.prod(1)), z.sum(1) ** 2, np.cos(3 * z[:, 0]) + z[:, 1]]
    return gc.fit_emulator(z[:, :1], z[:, 1:], y, groups=[["y0", "y2"]], nugget=1e-3, log=[])


def dense(emulator, x, theta, sigma, lengthscale, noise, offset=0.0):
    """The mean and covariance of every cell of y, with no reduction of replicates."""
    posterior = emulator.posterior(torch.tensor(np.c_[x, np.full(len(x), theta)]))
    unit = x / emulator.input_space.width.numpy()
    nugget = np.zeros((3, 3))
    for fit in emulator.fits:
        nugget[np.ix_(fit.responses, fit.responses)] = 1e-3 * fit.sigma
    spreads = np.outer(emulator.scale, emulator.scale)
    covariance = posterior.distribution.covariance_matrix.numpy() + np.kron(
        x == x.T, nugget * spreads
    )
    covariance += np.kron(spatial("rbf", unit, unit, lengthscale), sigma)
    covariance += np.kron(np.ones((len(x), len(x))), offset * spreads * np.eye(3))
    return posterior.mean.flatten().numpy(), covariance + np.diag(
        np.broadcast_to(noise, (len(x), 3)).ravel() ** 2
    )


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    ("stated", "correlation"),
    [
        ({"correlation": 0}, np.eye(3)),
        ({"correlation": 0.5, "pattern": CORRELATION}, (CORRELATION + np.eye(3)) / 2),
        ({"correlation": CORRELATION}, CORRELATION),
        ({"correlation": 0.3, "mean": "constant"}, np.where(np.eye(3), 1, 0.3)),
        (
            {
                "kernel": gpytorch.kernels.RBFKernel().double().initialize(lengthscale=1.0),
                "correlation": 0,
            },
            np.eye(3),
        ),
    ],
)
def test_against_a_dense_gaussian_of_every_measurement(emulator, stated, correlation, ragged):
    rng = np.random.default_rng(0)
    x = np.array([0.1, 0.5, 0.5, 0.9, 0.3, 0.5, 0.1] if ragged else [0.9, 0.1, 0.5])[:, None]
    y, known = rng.normal(1, 0.3, (len(x), 3)), np.full((len(x), 3), np.nan)
    if ragged:
        y[[0, 3, 4], [0, 1, 1]] = np.nan
        known[[1, 2, 3], 2] = 0.03, 0.2, 0.1
    discrepancy = gc.Discrepancy(sd=SD, lengthscale=1.0, **stated)
    model = gc.CalibrationModel(emulator, discrepancy=discrepancy, noise_sd=NOISE)
    program, seen = gc.calibration_program(model, x, y, noise_sd=known), np.isfinite(y.ravel())
    found, expected = [], []
    for theta, size, length in ((0.2, 1, 0.3), (0.7, 3, 0.8), (0.5, 0.5, 0.5)):
        values = {name: prior.typical for name, prior in model.priors.items()}
        drawn = {
            "theta": [theta],
            "discrepancy_sd": SD * size,
            "noise_sd": NOISE / size,
            "discrepancy_lengthscale": [length],
        }
        found.append(
            program.log_likelihood(
                values | {n: torch.tensor(np.array(v)) for n, v in drawn.items()}
            )
        )
        sigma, noise = (
            np.outer(SD, SD) * size**2 * correlation,
            np.where(np.isnan(known), NOISE / size, known),
        )
        mean, covariance = dense(emulator, x, theta, sigma, length, noise, 100 * ("mean" in stated))
        if "mean" in stated:  # the offset's wide prior is centred on the measurements
            mean = mean + np.tile(np.nanmean(y, 0) - emulator.centre.numpy(), len(x))
        expected.append(
            stats.multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)]).logpdf(
                y.ravel()[seen]
            )
        )
    # Standardising and reducing the data change only a constant.
    close(torch.stack(found).diff(), np.diff(expected), 1e-6)


@pytest.mark.parametrize("belief", [Uniform(0.0, 0.9), LKJCholesky(3, 2.0)])
def test_an_uncertain_correlation_gives_its_drawn_matrix(emulator, belief):
    model = gc.CalibrationModel(
        emulator, discrepancy=gc.Discrepancy(sd=emulator.scale, correlation=belief)
    )
    program, values = gc.calibration_program(model, [0.5], [[1, np.nan, 1]]), model.draw(2000, 0)
    drawn = model.delta.sigma(values, program.likelihood.grid)[:, 0, 1]
    expected = stats.uniform(0, 0.9) if isinstance(belief, Uniform) else stats.beta(2.5, 2.5, -1, 2)
    assert stats.kstest(drawn, expected.cdf).pvalue > 1e-3


def test_module_2_maximises_kennedy_and_ohagans_likelihood(emulator):
    x = np.linspace(0.05, 0.95, 9)[:, None]
    y = np.c_[
        np.sin(2.4 * x) + 0.3 * np.sin(7 * x), (x + 0.6) ** 2 - 0.4 * np.cos(6 * x), np.nan * x
    ]
    y += 0.03 * np.random.default_rng(0).normal(size=y.shape)
    model, seen = gc.CalibrationModel(emulator), np.isfinite(y.ravel())
    program = gc.calibration_program(model, x, y, method="modular")
    low, high = emulator.bounds[:, 1].numpy()
    parts = [
        dense(emulator, x, t, np.zeros((3, 3)), 1, 0)
        for t in low + (high - low) * (np.arange(200) + 0.5) / 200
    ]
    mean, averaged = (np.mean(part, 0) for part in zip(*parts, strict=True))
    scale, unit = emulator.scale.numpy()[:2], x / emulator.input_space.width.numpy()

    def loss(raw):
        sd, rho = np.exp(raw[:2]) * scale, np.tanh(raw[2])
        smooth = np.kron(
            np.exp(-np.exp(raw[3]) * (unit - unit.T) ** 2), np.outer(sd, sd) * [[1, rho], [rho, 1]]
        )
        covariance = (
            averaged[np.ix_(seen, seen)]
            + smooth
            + np.diag(np.tile(np.exp(raw[4:]) * scale, 9) ** 2)
        )
        return -stats.multivariate_normal(mean[seen], covariance).logpdf(y.ravel()[seen])

    data = program.data
    raw = Module2(program.likelihood).fit(
        data._replace(means=data.means[None], squares=data.squares[None])
    )[0]
    bounds = [(-9, 2.5)] * 2 + [(-4, 4), (-4, 6)] + [(-9, 1)] * 2
    assert loss(raw.numpy()) < optimize.minimize(loss, raw, bounds=bounds).fun + 0.05
    close(
        program.unknowns.priors["discrepancy_sd"].typical[:2],
        raw[:2].exp() * emulator.scale[:2],
        0.05,
    )
