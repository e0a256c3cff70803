"""A small discrepancy confines θ to a narrow neck, which tempering and plain chains both miss."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import gpcalib as gc
from gpcalib.calibration.funnel import funnel_move
from gpcalib.numerics.random import Stream
from tests.reference import Linear, close, spatial, within


@pytest.mark.parametrize("r", [3, 6, 14])
def test_the_amplitude_of_a_correct_simulator_against_integrating_theta_out(r):
    """The simulator is linear and the prior normal, so only two unknowns need a grid."""
    problem = Linear(r, m=1, n=(n := 11 + r), noise=1e-4, sd=0)
    model = problem.model.replace(discrepancy=gc.Discrepancy(lengthscale=2.0))
    y = problem.measure(problem.x)
    posterior = gc.calibrate(model, problem.x, y, ess=400)

    slopes = np.cos(problem.x * problem.frequency + problem.phase) * problem.scale
    mean = slopes @ (problem.loc / problem.scale) + problem.x[:, 0]
    ranges = 2 * stats.norm.ppf(0.975) / 0.95
    sizes = model.local.sizes_at(torch.tensor(problem.loc), torch.arange(1))
    spread = float(sizes.spread * model.emulator.scale)
    score, other = (each.ravel() for each in np.meshgrid(*[np.linspace(-6, 5, 90)] * 2))
    amplitude = 0.007 * np.exp(2 * score)
    own = amplitude * 0.4 * np.exp(1.5 * other) * spread
    delta = (ranges * amplitude[:, None, None]) ** 2 * (slopes @ slopes.T) + own[:, None, None] ** 2
    covariance = delta * spatial("matern52", problem.x, problem.x, 2.0)
    covariance += slopes @ slopes.T + problem.noise**2 * np.eye(n)
    misfit = np.linalg.solve(covariance, (y - mean[:, None])[None])[..., 0] @ (y[:, 0] - mean)
    log_weight = -(misfit + np.linalg.slogdet(covariance)[1] + score**2 + other**2) / 2
    weight = np.exp(log_weight - log_weight.max())
    expected = np.average(np.log(amplitude), weights=weight)
    found = posterior.draws["discrepancy_amplitude"].log()
    within(found.mean(), expected, found.std() / 200**0.5)


def funnel(count, sd, prior_sd):
    """θ's prior is so wide that the data say almost nothing about the width."""
    width = pyro.sample("width", dist.Normal(0.0, sd))
    with pyro.plate("each", count):
        theta = pyro.sample("theta", dist.Normal(0.0, prior_sd))
        pyro.sample("y", dist.Normal(theta, width.exp()), obs=torch.zeros(count))


def test_neals_funnel_in_a_plain_pyro_model():
    width = gc.sample(lambda: funnel(4, 1.0, 100.0), ess=800).draws["width"]
    within(width.mean(), 0, 400**-0.5)
    within(width.std(), 1, 800**-0.5)


def test_a_funnel_that_is_too_long_to_follow_is_refused():
    with pytest.raises(gc.ConvergenceError, match="still descending a funnel"):
        gc.sample(lambda: funnel(9, 1.5, 3000.0), ess=100)


def test_the_move_draws_theta_exactly_where_the_data_say_nothing():
    """The posterior is then a standard normal, so only the amplitude's prior can refuse a move."""
    problem = Linear(3, m=1, noise=1e8)
    model = problem.model.replace(discrepancy=gc.Discrepancy())
    program = gc.calibration_program(model, problem.x, np.zeros((5, 1)))
    stream = Stream(0, model.device)
    z = stream.normal(50, program.unknowns.size)
    moved, correction = funnel_move(program, z)(z, stream)
    close(correction, (moved.square() - z.square())[:, :3].sum(-1) / 2, 1e-6)
