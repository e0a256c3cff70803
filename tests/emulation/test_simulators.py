"""Any function can be the emulator, and its slopes are accurate or are not used."""

import functools
import threading

import numpy as np
import pytest
import torch
from scipy import integrate

import gpcalib as gc
from tests.reference import close, grid_moments, matches

NAMES = {"inputs": {"x": (0, 2)}, "parameters": {"k": (0.5, 2), "a": (1, 3)}, "responses": ["y"]}
X = np.array([0.3, 0.9, 1.6])


def decay(x, theta):
    return theta[..., 1:] * (-theta[..., :1] * x).exp()


def in_numpy(x, theta):
    x, theta = x.detach().numpy(), theta.detach().numpy()
    return theta[..., 1:] * np.exp(-theta[..., :1] * x)


def solved(x, theta):
    return integrate.solve_ivp(lambda _, y: -theta[0] * y, (0, x[0]), theta[1:]).y[:, -1]


def terraced(size):
    return lambda x, theta: decay((x / size).round() * size, (theta / size).round() * size)


SOURCES = {
    "numpy": (in_numpy, 1e-4),
    "partly numpy": (
        lambda x, t: t[..., 1:] * torch.tensor(in_numpy(x, t)) / t[..., 1:].detach(),
        1e-4,
    ),
    "float32": (lambda x, t: decay(x.float(), t.float()), 0.01),
    "float32 weights": (lambda x, t: decay(x, t @ torch.eye(2)), 0.01),
    "printed short": (lambda x, t: decay(x, t).round(decimals=4), 0.05),
    "terraces, like a tree's": (terraced(0.004), 0.1),
}


def model_of(source, **options):
    emulator = gc.as_emulator(source, **NAMES, **options)
    return gc.CalibrationModel(emulator, discrepancy=None, noise_sd=0.05)


@pytest.mark.parametrize("name", SOURCES)
def test_fisher_information_against_its_closed_form(name):
    source, tolerance = SOURCES[name]
    theta = np.random.default_rng(0).uniform([0.5, 1], [2, 3], (200, 2))
    shape = np.exp(-theta[:, :1] * X)
    slopes = np.stack([-theta[:, 1:] * X * shape, shape], -1) / 0.05
    found = gc.fisher_information(model_of(source), X, "y", theta=theta, nodes=1)
    close(found, (slopes.mT @ slopes).mean(0), tolerance)


def design_gradient(source, **options):
    settings = torch.tensor(X)[:, None].requires_grad_()
    acquisition = gc.DesignAcquisition(model_of(source, **options), "y")
    return torch.autograd.grad(acquisition(settings), settings)[0]


@pytest.mark.parametrize("name", SOURCES)
def test_the_design_gradient_is_that_of_the_smooth_function(name):
    source, tolerance = SOURCES[name]
    close(design_gradient(source), design_gradient(decay), 2 * tolerance)


def test_a_source_too_rough_for_slopes_is_refused_where_they_alone_decide():
    model = model_of(terraced(0.5))
    with pytest.raises(ValueError, match="too rough to have a slope in 'k'"):
        gc.fisher_information(model, X, "y")
    with pytest.raises(ValueError, match="too rough to have a slope in 'x'"):
        gc.DesignAcquisition(model, "y")
    assert gc.select_responses(model, X, size=1, replicates=100).entries[0].value < 1


def test_a_function_of_one_run():
    def one_run(x, theta):
        assert (type(x), x.shape, theta.shape) == (np.ndarray, (1,), (2,))
        return theta[1] * np.exp(-theta[0] * x[0])

    y, middle = np.array([1.5, 0.8, 0.4]), (np.arange(400) + 0.5) / 400
    grid = np.stack(np.meshgrid(0.5 + 1.5 * middle, 1 + 2 * middle), -1).reshape(-1, 2)
    misfit = (grid[:, 1:] * np.exp(-grid[:, :1] * X) - y) / 0.05
    posterior = gc.calibrate(model_of(one_run, vectorised=False), X, y, ess=400)
    matches(posterior, *grid_moments(grid, -(misfit**2).sum(1) / 2))
    close(design_gradient(one_run, vectorised=False), design_gradient(decay), 1e-3)


def test_an_adaptive_solver():
    found, exact = (
        gc.fisher_information(model, X, "y", nodes=16)
        for model in (model_of(solved, vectorised=False), model_of(decay))
    )
    close(found, exact, 0.03)


def test_a_source_that_cannot_be_copied_is_watched_instead():
    lock, gain = threading.Lock(), [1.0]

    def connected(x, theta):
        with lock:
            return gain[0] * decay(x, theta)

    model = model_of(connected)
    close(gc.fisher_information(model, X, "y"), gc.fisher_information(model_of(decay), X, "y"))
    gain[0] = 1.01
    with pytest.raises(ValueError, match="other responses than when it was wrapped"):
        gc.calibrate(model, X, [1.5, 0.8, 0.4])


@pytest.mark.parametrize(
    ("source", "vectorised", "message"),
    [
        (lambda theta: theta, True, r"must be f\(x, theta\), from tensors `... x 1` and `... x 2`"),
        (lambda x, k, a: x, False, r"NumPy arrays of lengths 1 and 2 .* It takes \(x, k, a\)"),
        (solved, True, "pass vectorised=False"),
        (lambda x, t: [1, 2], False, "returned 2 number"),
        (lambda x, t: x * t[0, 0], True, "pass vectorised=False"),
        (lambda x, t: decay(x, t) / x.max(), True, "mixes the runs in a batch"),
        (lambda x, t: decay(x, t) + 0.1 * torch.randn(x.shape), True, "other values each time"),
    ],
)
def test_a_wrong_source_is_told_the_right_form(source, vectorised, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message), torch.random.fork_rng():
        gc.as_emulator(source, **NAMES, vectorised=vectorised)


def test_a_cached_solver_is_frozen_too_and_a_class_attribute_is_watched():
    class Settings:
        gain = 1.0

    gain, points = 1.0, torch.tensor([[0.5, 1.0, 2.0]], dtype=torch.float64)

    @functools.cache
    def solve(x, k):
        return gain * x * k

    cached = gc.as_emulator(lambda x, t: solve(x[0], t[0]), **NAMES, vectorised=False)
    watched = gc.as_emulator(lambda x, t: Settings.gain * decay(x, t), **NAMES)
    gain = Settings.gain = 2.0
    close(cached.posterior(points).mean, [[0.5]])
    for call in (lambda: watched.posterior(points).mean, lambda: gc.sensitivity(watched)):
        with pytest.raises(ValueError, match="other responses than when it was wrapped"):
            call()
