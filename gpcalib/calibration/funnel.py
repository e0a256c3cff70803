"""A move that changes the discrepancy's amplitude and carries θ along with it.

A small amplitude confines θ to a thin curved ridge, which a change of the amplitude alone would
always miss. So θ is drawn afresh from its Gauss–Newton posterior under the new amplitude. A tether,
which is an auxiliary noisy reading of θ, keeps it from sliding along the ridge beyond where the
linearisation holds.
"""

import torch
from torch import Tensor

from gpcalib.calibration.program import Program
from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import covariance_of, eye_like
from gpcalib.numerics.random import Stream
from gpcalib.samplers.chains import Move

__all__ = ["funnel_move"]

_TETHERS = 0.03, 1.0  # the shortest and the longest, in the prior's sds
_STRIDE = 1.1  # of the amplitude, in the same
_STEP = 1e-6


def funnel_move(program: Program, particles: Tensor) -> Move | None:
    """`None` without such an amplitude. One parameter or a population has only a mild funnel."""
    priors, sites = program.unknowns.priors, program.model.sites
    names = [name for name, prior in priors.items() for _ in range(prior.size)]
    tailed = [i for i, name in enumerate(names) if name in sites and sites[name].has_long_tail]
    if program.model.varying or not tailed or (r := priors["theta"].size) < 2:
        return None
    # Most moves are of the amplitude. The other unknowns either stay, or go along as they do
    # among the particles.
    covariance, others = covariance_of(particles), list(range(r, len(names)))
    leading = others + tailed * len(others)
    along = (covariance / covariance.diagonal().sqrt()).mT
    directions = torch.cat([eye_like(covariance)[tailed * len(others)], along[leading]])
    directions[:, :r] = 0

    def move(z: Tensor, stream: Stream) -> tuple[Tensor, Tensor]:
        count = len(z)
        length = _TETHERS[0] * (_TETHERS[1] / _TETHERS[0]) ** stream.uniform(count, 1)
        anchor = z[:, :r] + length * stream.normal(count, r)
        direction = directions[stream.integers(len(directions), count)]
        trial = z + (step := _STRIDE * stream.normal(count, 1) * direction)
        forth = _conditional(program, trial, anchor, length)
        # Where the factorisation fails, the gain is undefined too, and the move is refused.
        drawn = forth.sample(stream.normal(count, r))
        trial[:, :r] = drawn.where(drawn.isfinite(), z[:, :r])
        back = _conditional(program, trial - step, anchor, length)
        tether = ((z[:, :r] - anchor).square() - (trial[:, :r] - anchor).square()) / length.square()
        gain = back.log_prob(z[:, :r]) - forth.log_prob(trial[:, :r]) + tether.sum(-1) / 2
        return trial, gain

    return move


def _conditional(program: Program, z: Tensor, anchor: Tensor, length: Tensor) -> Gaussian:
    """Of θ's coordinates, linearised at z. Their prior is close to a standard normal."""
    likelihood, model, r = program.likelihood, program.model, anchor.shape[-1]

    def whitened(z: Tensor) -> tuple[Tensor, Tensor]:
        values = program.unknowns.decode(z)[0]
        theta, grid = values["theta"], likelihood.emulate(values["theta"])
        gaussian, y, _ = likelihood.stand_in(
            program.data.means, values, grid, likelihood.gaussian(values, grid)
        )
        ahead = model.priors["theta"].decode(z[:, None, :r] + _STEP * eye_like(z[:, :r]))[0]
        # How many of each parameter's ranges a unit of each coordinate moves it.
        ranges = (ahead - theta[:, None]) / (_STEP * model.local.reach(theta))[:, None]
        slopes = likelihood.white_slopes(grid, gaussian) @ ranges[..., model.free].mT
        return slopes, gaussian.scores(y).flatten(-2)

    slopes, residual = in_chunks(whitened, program.chunk, z)
    precision = slopes.mT @ slopes + (1 + length[..., None] ** -2) * eye_like(slopes)
    pull = (residual[:, None] @ slopes)[:, 0] - z[:, :r] + (anchor - z[:, :r]) / length.square()
    covariance = Gaussian(pull, precision).solve(eye_like(precision))
    return Gaussian(z[:, :r] + (covariance @ pull[..., None])[..., 0], covariance)
