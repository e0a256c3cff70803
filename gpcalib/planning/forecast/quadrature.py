"""Replicates of one parameter and fixed hyperparameters, by adaptive quadrature."""

import torch
from torch import Tensor

from gpcalib.calibration.quadrature import decode_cube, integrate_theta
from gpcalib.model import cost
from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.planning.forecast.outcomes import Outcomes, Solved
from gpcalib.planning.forecast.replicates import Replicates

__all__ = ["solve_by_quadrature"]

# A rough rule serves, since the replicates' errors average out.
_ORDER, _TOLERANCE = 6, 1e-2
_TYPICAL_NODES = 100


def solve_by_quadrature(batch: Replicates, seed: int) -> Solved:
    """The emulator runs once for each panel, whichever replicates use it."""
    likelihood, experiment, count = batch.likelihood, batch.experiment, len(batch.truth)
    layout = likelihood.layout
    model = likelihood.model
    prior = batch.proposal.unknowns.priors["theta"]
    errors = likelihood.errors(batch.estimates, likelihood.grid, layout)
    y = layout.arrange(batch.data.means)
    size = max(1, cost.chunk(likelihood) // _ORDER)

    def emulate(theta: Tensor) -> tuple[Tensor, Tensor]:
        each = layout.emulated(likelihood.emulate(theta).moments)
        return each.mean, each.covariance.expand(*each.mean.shape, -1)

    def log_likelihood(theta: Tensor, panel: Tensor, replicate: Tensor) -> Tensor:
        mean, covariance = in_chunks(emulate, size, theta)

        def score(panel: Tensor, own: Tensor) -> Tensor:
            gaussian = Gaussian(mean[panel], covariance[panel].add_(errors[own, None]))
            return gaussian.log_prob(y[own, None]).sum(-1)

        return model.constrained(in_chunks(score, size, panel, replicate), theta[panel])

    rules = integrate_theta(prior, log_likelihood, count, order=_ORDER, tolerance=_TOLERANCE)
    panels = rules.panels
    low, high = (
        experiment.scaled(decode_cube(prior, cube)[0])
        for cube in (panels.lows, panels.lows + panels.widths)
    )
    below = (batch.truth[panels.problem, None] - low.minimum(high)) / (high - low).abs()
    rank = panels.expectation(below.nan_to_num().clamp(0, 1))
    error = experiment.scaled(rules.mean) - batch.truth
    work = _TYPICAL_NODES * cost.work(likelihood)
    outcomes = Outcomes.of(model.scaled(rules.covariance), error, rank, count * work)
    return Solved(outcomes, torch.arange(0))
