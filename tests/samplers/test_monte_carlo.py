import math

import numpy as np
import torch
from scipy import signal

from gpcalib.numerics.random import Stream
from gpcalib.samplers.convergence import diagnose
from gpcalib.samplers.hamiltonian import trajectory
from gpcalib.samplers.mixture import fit_mixture
from gpcalib.samplers.tempering import temper
from tests.reference import within

CPU = torch.device("cpu")


def test_tempering_reaches_each_problems_own_gaussian():
    stream = Stream(0, CPU)
    sd, y = torch.logspace(0, -6, 60, dtype=torch.float64)[:, None, None], stream.normal(60, 1, 3)

    def bridge(z, rows):
        return -z.square().sum(-1) / 2, -((z - y[rows]) / sd[rows]).square().sum(-1) / 2

    z = temper(bridge, stream.normal(60, 64, 3), stream).draws[:, 0]
    white = (z - y / (1 + sd**2)) * (1 + sd**-2).sqrt()
    for moment, expected in ((white, 0), (white.square(), 1)):
        each = moment.mean((1, 2))
        within(each.mean(), expected, each.std() / 60**0.5)
    assert white.mean(1).abs().max() < 0.8


def test_mixture_draws_follow_its_density():
    stream = Stream(0, CPU)
    points = stream.normal(2000, 2) * torch.tensor([0.1, 2.0]) + 5 * (stream.uniform(2000, 1) < 0.3)
    mixture = fit_mixture(points)
    assert len(mixture.centre) >= 2
    draws = mixture.sample(40_000, stream)
    # Importance sampling of a known density gives its total mass only if the two agree.
    weight = (
        torch.distributions.Normal(0, torch.tensor([0.1, 2.0])).log_prob(draws).sum(-1)
        - mixture.log_prob(draws)
    ).exp()
    within(weight.mean(), 1, weight.std() / 200)
    assert weight.std() < 1.5


def test_trajectories_keep_the_target_even_with_wrong_forces():
    stream = Stream(0, CPU)
    start = z = stream.normal(4000, 2)
    for _ in range(10):
        step = torch.full((4000, 1), 0.5, dtype=torch.float64)
        end, gain = trajectory(
            lambda p: -0.3 * (p - 0.5).square().sum(-1), z, torch.eye(2).double(), step, 4, stream
        )
        accept = stream.uniform(4000).log() < gain + (z.square() - end.square()).sum(-1) / 2
        z = torch.where(accept[:, None], end, z)
    within(z.mean(0), 0, 4000**-0.5)
    within(z.var(0), 1, math.sqrt(2 / 4000))
    assert (z * start).mean().abs() < 0.1


def test_diagnostics_of_autoregressive_stuck_and_constant_chains():
    noise = np.random.default_rng(0).normal(size=(8, 4000))
    slow = signal.lfilter([1], [1, -0.8], noise)
    apart, unequal = noise + np.arange(8)[:, None], noise * np.arange(1, 9)[:, None]
    ess, r_hat = diagnose(torch.tensor(np.stack([slow, apart, unequal, 0 * noise], -1)))
    expected = 32_000 * 0.2 / 1.8
    within(ess[0], expected, expected * math.sqrt(2 * 40 / 32_000))
    assert r_hat[0] < 1.01 < 1.1 < r_hat[1:3].min()
    assert ess[1] < 30
    assert (ess[3], r_hat[3]) == (32_000, 1)
