"""Separated modes get their weights, or the sampler raises."""

import itertools

import numpy as np
import pytest
import torch

import gpcalib as gc
from gpcalib.numerics.random import Stream
from gpcalib.samplers import exploration
from gpcalib.samplers.mixture import resolve_modes
from tests.reference import function_model, grid_moments, matches, within


def squares(r, noise=1e-3):
    parameters = {f"t{i}": (-1, 1) for i in range(r)}
    return function_model(
        lambda x, t: t.square(), parameters, [f"y{i}" for i in range(r)], noise_sd=noise
    )


def has_equal_shares(posterior, labels, count):
    shares = np.unique(labels, axis=0, return_counts=True)[1] / len(labels)
    assert len(shares) == count
    within(shares, 1 / count, (1 / count / posterior.ess.min()) ** 0.5)


def test_six_orderings_of_three_frequencies():
    parameters = dict.fromkeys("abc", (1, 40))
    model = function_model(
        lambda x, t: (t * x).sin().sum(-1), parameters, ["y"], {"x": (0, 1)}, noise_sd=0.05
    )
    x = np.linspace(0, 1, 30)
    posterior = gc.calibrate(model, x, np.sin(np.outer(x, [7, 18, 31])).sum(1))
    has_equal_shares(posterior, posterior.samples.argsort(-1), 6)
    within(posterior.samples.sort().values.mean(0), [7, 18, 31], 0.01)


@pytest.mark.parametrize("seed", range(2))
def test_a_narrow_mode_keeps_its_weight_while_an_unknown_noise_shrinks(seed):
    def source(x, t):
        along = t[..., :1].maximum(-5 * t[..., :1])
        return 1 / (1 + (x - along).square() + t[..., 1:].square())

    x = np.linspace(0, 2, 12)
    y = 1 / (1.36 + (x - 0.9) ** 2) + 0.003 * np.random.default_rng(0).normal(size=12)
    model = function_model(source, {"along": (-2, 2), "depth": (-1, 1)}, ["y"], {"x": (0, 2)})
    posterior = gc.calibrate(model, x, y, seed=seed)
    within((posterior.samples[:, 0] < 0).double().mean(), 1 / 6, (5 / 36 / posterior.ess[0]) ** 0.5)


@pytest.mark.parametrize("seed", [11, 14])  # under these, all the first populations lose them
def test_light_narrow_modes_are_noticed_before_they_die_out(seed):
    parameters = dict.fromkeys("abc", (-1, 1))
    model = function_model(lambda x, t: t.maximum(-8 * t), parameters, list("uvw"), noise_sd=2e-3)
    posterior = gc.calibrate(model, None, [[0.7] * 3], seed=seed)
    within((posterior.samples < 0).double().mean(0), 1 / 9, (8 / 81 / posterior.ess) ** 0.5)


def test_sixteen_signs_take_more_effort_than_one_mode():
    posterior = gc.calibrate(squares(4), None, [0.25] * 4)
    has_equal_shares(posterior, posterior.samples > 0, 16)
    easy = gc.calibrate(squares(1, 1.0), None, [0.0]).record
    assert (easy.populations, easy.particles, easy.missed, easy.moves) == (4, 128, 0, "jumps")
    assert posterior.record.particles > easy.particles
    assert posterior.record.evaluations > 10 * easy.evaluations


def test_populations_that_cannot_agree_raise(monkeypatch):
    monkeypatch.setattr(exploration, "_MOST_PARTICLES", 2048)
    with pytest.raises(gc.ConvergenceError, match="do not agree"):
        gc.calibrate(squares(6, 0.01), None, [0.25] * 6)


def test_nuts_refuses_modes_that_it_cannot_cross():
    with pytest.raises(gc.ConvergenceError, match="use the default sampler"):
        gc.calibrate(squares(1), None, [0.25], sampler="nuts", ess=100)


@pytest.mark.parametrize("noise", [3e-3, 1e-4])
def test_a_thin_ridge(noise):
    parameters, x = dict.fromkeys("ab", (0.5, 2)), np.linspace(0, 1, 10)
    model = function_model(
        lambda x, t: t.prod(-1, True) * x, parameters, ["y"], {"x": (0, 1)}, noise_sd=noise
    )
    a = np.linspace(0.6, 2, 10_000)  # on the curve ab = 1.2, the density of a is 1/a
    matches(gc.calibrate(model, x, 1.2 * x), *grid_moments(np.c_[a, 1.2 / a], -np.log(a)))


def test_quadrature_reports_only_what_it_measured():
    posterior = gc.calibrate(squares(2, 0.01), None, [0.25, 0.25], sampler="quadrature", ess=500)
    has_equal_shares(posterior, posterior.samples > 0, 4)
    assert posterior.r_hat.isnan().all()
    assert 500 <= posterior.ess[0] < len(posterior.samples)
    assert 0 < posterior.record.error <= 0.01
    assert posterior.record.chains is None


@pytest.mark.parametrize("dimension", [1, 2, 5])
def test_the_partition_finds_every_mode_of_a_lattice_and_leaves_a_gaussian_whole(dimension):
    stream = Stream(0, torch.device("cpu"))
    levels = range(round(32 ** (1 / dimension)))
    centres = torch.tensor(list(itertools.product(levels, repeat=dimension)))
    noise = stream.normal(len(centres), 100, dimension)
    mixture = resolve_modes((centres[:, None] + 0.01 * noise).flatten(0, 1))
    assert mixture.centre.round().unique(dim=0).tolist() == centres.tolist()
    assert mixture.factor.abs().max() < 0.05
    assert len(resolve_modes(noise.flatten(0, 1))) == 1
