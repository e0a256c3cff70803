import itertools
from functools import partial

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize
from scipy.stats import qmc

import gpcalib as gc
from gpcalib.emulation.base import Moves
from tests.reference import close, kriging, spatial, within


def simulator(z):
    return np.c_[np.sin(3 * z[:, 0]) * z[:, 1] + z[:, 2], np.exp(z[:, 0] - z[:, 2]) + z[:, 1] ** 2]


def scattered(count=30, seed=0):
    z = qmc.LatinHypercube(3, seed=seed).random(count)
    return (z - z.min(0)) / np.ptp(z, axis=0)


def crossed(lines=12):
    return np.array([[x, *theta] for theta in scattered(lines)[:, 1:] for x in (0, 0.3, 0.5, 1)])


DESIGNS = {
    "scattered": scattered(),
    "crossed": crossed(),
    "crossed with gaps": np.delete(crossed(), [5, 18, 19], 0),
    "crossed with repeats": np.r_[crossed(), crossed()[:4]],
}


def fit(z, y, **options):
    return gc.fit_emulator(z[:, :1], z[:, 1:], y, **options)


def dense_parts(emulator, kernel, mean):
    scale = emulator.fits[0].process.raw[:-1].exp().numpy()

    def correlate(a, b):
        return spatial(kernel, a[:, :1], b[:, :1], scale[:1]) * spatial(
            kernel, a[:, 1:], b[:, 1:], scale[1:]
        )

    def basis(z):
        return np.c_[np.ones(len(z)), z][:, : 4 if mean == "linear" else 1]

    return correlate, basis


@pytest.mark.parametrize(("kernel", "mean"), [("rbf", "constant"), ("matern52", "linear")])
@pytest.mark.parametrize("design", DESIGNS)
def test_prediction_and_cross_validation_are_dense_kriging(design, kernel, mean):
    z = DESIGNS[design]
    y = simulator(z) + 0.01 * np.random.default_rng(0).normal(size=(len(z), 2))
    emulator = fit(z, y, kernel=kernel, mean=mean, groups="shared", nugget=1e-4, plain=True)
    assert emulator.fits[0].process.runs.crossed == design.startswith("crossed")
    parts, new = dense_parts(emulator, kernel, mean), scattered(5, seed=1)
    expected, covariance, scatter = kriging(*parts, z, y, 1e-4, new)
    sigma = scatter / (len(z) - parts[1](z).shape[1])
    posterior = emulator.posterior(torch.tensor(new))
    close(posterior.mean, expected)
    close(posterior.distribution.covariance_matrix, np.kron(covariance, sigma), 1e-5)
    close(posterior.variance, np.outer(np.diag(covariance), np.diag(sigma)), 1e-6)

    left_out = (z[:, 1:] == z[4, 1:]).all(1)
    held, covariance, _ = kriging(*parts, z[~left_out], y[~left_out], 1e-4, z[left_out])
    validation = emulator.cross_validate()
    close(validation.errors[left_out], y[left_out] - held, 1e-6)
    close(validation.sd[left_out] ** 2, np.outer(np.diag(covariance) + 1e-4, np.diag(sigma)), 1e-6)


@pytest.mark.parametrize("design", ["scattered", "crossed with gaps"])
def test_the_search_finds_the_best_of_equation_4(design):
    z, y = DESIGNS[design], simulator(DESIGNS[design])

    def loss(raw):
        matrix = spatial("rbf", z, z, np.exp(raw)) + 1e-6 * np.eye(len(z))
        scatter = kriging(
            lambda a, b: spatial("rbf", a, b, np.exp(raw)),
            lambda p: p[:, :1] ** 0,
            z,
            y,
            1e-6,
            z[:1],
        )[2]
        spatial_part = np.linalg.slogdet(matrix)[1] + np.log(np.linalg.inv(matrix).sum())
        return (len(z) - 1) / 2 * np.linalg.slogdet(scatter)[1] + spatial_part

    starts = itertools.product((-1.5, 1), repeat=3)
    best = min(optimize.minimize(loss, start, method="Nelder-Mead").fun for start in starts)
    emulator = fit(z, y, kernel="rbf", groups="shared", nugget=1e-6, plain=True)
    assert loss(emulator.fits[0].process.raw[:-1].numpy()) < best + 0.02


def test_units_and_orders_change_nothing():
    z, new = scattered(40), scattered(6, seed=1)
    expected = fit(z, simulator(z)).posterior(torch.tensor(new))
    unit, order = np.array([1e9, 1e-9, 3.0]), [0, 2, 1]
    other = fit((z * unit + unit)[::-1, order], simulator(z)[::-1, ::-1] * [1e-9, 1e9])
    found = other.posterior(torch.tensor((new * unit + unit)[:, order]))
    factor = torch.tensor([1e-9, 1e9], dtype=torch.float64)
    close((found.mean / factor).flip(-1), expected.mean, 1e-4)
    close((found.variance / factor**2).flip(-1), expected.variance, 0.05)


def test_evidence_separates_unlike_responses_and_joins_like_ones():
    z = scattered(60)
    y = np.c_[
        np.sin(9 * z[:, 0]), np.cos(9 * z[:, 0]), np.sin(8 * z[:, 2]), 2 * np.sin(8 * z[:, 2]) + 1
    ]
    assert fit(z, y).groups == [[0, 1], [2, 3]]
    assert fit(z, y, groups=[["y3", "y0"]]).groups == [[3, 0], [1], [2]]


def test_constant_collinear_duplicated_and_very_many_responses():
    z, new = scattered(20), scattered(30, seed=1)
    mixing = np.c_[np.eye(2), np.eye(2), np.zeros(2), np.random.default_rng(0).normal(size=(2, 30))]
    emulator = fit(z, simulator(z) @ mixing + 7)
    posterior = emulator.posterior(torch.tensor(new))
    close(posterior.mean - 7, simulator(new) @ mixing, 0.1)
    close(posterior.mean[:, 4], np.full(30, 7.0))
    measured = simulator(np.array([[0.2, 0.4, 0.6], [0.8, 0.4, 0.6]])) @ mixing + 7
    table = pd.DataFrame(measured[:, :5], columns=emulator.responses[:5])
    found = gc.calibrate(
        gc.CalibrationModel(emulator, discrepancy=None, noise_sd=0.02), [0.2, 0.8], table
    )
    within(found.mean, [0.4, 0.6], found.sd)
    assert found.sd.max() < 0.1


def test_failed_missing_and_repeated_runs():
    z, y, new = scattered(), simulator(scattered()), torch.tensor(scattered(5, seed=1))
    inner = np.flatnonzero(((z > 0) & (z < 1)).all(1))
    untidy = y.copy()
    untidy[inner[:2]], untidy[inner[2:5], 1] = np.nan, np.nan
    found = fit(np.r_[z, z[-3:]], np.r_[untidy, untidy[-3:]]).posterior(new)
    for j, dropped in enumerate((inner[:2], inner[:5])):
        expected = fit(np.delete(z, dropped, 0), np.delete(y[:, j], dropped)).posterior(new)
        close(found.mean[:, j], expected.mean[:, 0], 1e-4)
        close(found.variance[:, j], expected.variance[:, 0], 0.02)


def test_each_stochastic_response_gets_its_own_nugget():
    z, sd = scattered(150), np.array([0.02, 0.2])
    emulator = fit(z, simulator(z) + sd * np.random.default_rng(0).normal(size=(150, 2)))
    within(emulator.summary()["nugget_sd"], sd, sd / 200**0.5)


def test_two_level_and_constant_inputs_and_no_inputs():
    z = scattered(40)
    z[:, 0] = z[:, 0].round()
    emulator = gc.fit_emulator(
        np.c_[z[:, 0], np.full(40, 3.0)], z[:, 1:], simulator(z), mean="linear"
    )
    assert (emulator.cross_validate().rmse < 0.05 * emulator.scale).all()
    bare = gc.fit_emulator(None, z[:, 1:], z[:, 1] * z[:, 2])
    close(bare.posterior(torch.tensor([[0.5, 0.4]])).mean, [[0.2]], 1e-2)


def test_a_users_kernel_is_fitted_as_a_copy():
    kernel, z, new = (
        gpytorch.kernels.RBFKernel(ard_num_dims=3),
        scattered(),
        torch.tensor(scattered(5, seed=1)),
    )
    options = {"groups": "shared", "nugget": 1e-6, "plain": True}
    found, expected = (
        fit(z, simulator(z), kernel=k, **options).posterior(new) for k in (kernel, "rbf")
    )
    close(found.mean, expected.mean, 1e-3)
    close(found.variance, expected.variance, 0.05)
    assert not kernel.raw_lengthscale.any()


def test_the_beams_stated_uncertainty_matches_its_real_error(beam, beam_emulator):
    low, high = beam_emulator.bounds
    points = low + (high - low) * torch.tensor(qmc.Sobol(2, seed=0).random(512))
    posterior = beam_emulator.posterior(points)
    scores = (
        beam.simulate(points[:, :1], points[:, 1:]) - posterior.mean
    ) / posterior.variance.sqrt()
    assert ((scores.square().mean(0).sqrt().log()).abs() < np.log(2.5)).all()
    assert (scores.abs() < 1.96).double().mean(0).min() > 0.9


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("too few runs", lambda z, y: (z[:4, :1], z[:4, 1:], y[:4])),
        ("theta has 30 rows, but y has 29", lambda z, y: (z[:, :1], z[:, 1:], y[1:])),
        ("'theta0' never varies", lambda z, y: (z[:, :1], 0 * z[:, 1:], y)),
        ("x: column 'x0', row 0 is nan", lambda z, y: (np.nan * z[:, :1], z[:, 1:], y)),
        ("the limit is 5000", lambda z, y: (None, np.arange(6000.0), np.arange(6000.0))),
    ],
)
def test_bad_runs_are_refused(message, arguments):
    with pytest.raises(ValueError, match=message):
        gc.fit_emulator(*arguments(scattered(), simulator(scattered())))


@pytest.mark.parametrize("crossed", [False, True])
@pytest.mark.parametrize("kernel", ["rbf", "matern52"])
def test_slopes_against_central_differences(kernel, crossed):
    rng = np.random.default_rng(0)
    x, theta = rng.random((40, 1)), rng.random((40, 2))
    if crossed:
        x, theta = np.tile(x[:4], (10, 1)), theta[:10].repeat(4, 0)
    y = np.c_[np.sin(3 * x + theta[:, :1]) * theta[:, 1:], np.exp(x * theta[:, 1:] + theta[:, :1])]
    y = {"a": y[:, 0], "b": y[:, 1]}
    emulator = gc.fit_emulator(x, theta, y, kernel=kernel, mean="linear", log=["b"])
    for settings, count in ((rng.random((3, 1)), 50), (rng.random((5, 1, 3, 1)), 2)):
        settings, points = torch.tensor(settings), torch.tensor(rng.random((count, 1, 2)))
        at = partial(emulator.mean, settings, responses=[1, 0])
        step = 1e-4 * torch.tensor([0.0, 1.0]).double()
        found = emulator.slopes(settings, points, [1, 0], at(points), Moves([1], step))
        close(found[..., 0, :, :], (at(points + step) - at(points - step)) / 2e-4, 1e-5)
