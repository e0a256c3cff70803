"""The measurements as a linear Gaussian model about each of some posterior draws.

Then whatever is asked of part of the data, or of one source of error, needs no further sampling.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.calibration.posterior import Posterior
from gpcalib.emulation.gp.runs import distinct_rows, occurrence
from gpcalib.model import cost
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design
from gpcalib.model.likelihood import Likelihood, add_covariances
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.random import even_share
from gpcalib.planning.screen.linearised import UncertainMean

__all__ = ["Linear", "Singly", "linearise", "singly"]

_MOST_DRAWS, _FEWEST_DRAWS, _HELD = 128, 8, 2**22
_GROWTH = 20.0  # of reality over η, up to which an error on a log scale is followed


class Linear(NamedTuple):
    """Standardised, with a row for each draw and N entries. θ is in the prior's sds."""

    residual: Tensor  # from the simulator, continued linearly to the prior's mean
    slopes: Tensor  # draws x N x r
    noise: Tensor  # draws x N x N, like the next two; with any flaws of the instruments
    emulator: Tensor
    discrepancy: Tensor

    @property
    def errors(self) -> Tensor:
        return self.noise + self.emulator + self.discrepancy

    def marginal(self, errors: Tensor, prior: Tensor) -> Gaussian:
        """Of the `residual`, with θ integrated out."""
        return Gaussian(0 * self.residual, errors + self.slopes @ prior @ self.slopes.mT)


class Singly(NamedTuple):
    """Some readings, each as an entry of its own."""

    row: Tensor  # in the posterior's tables
    design: Design
    values: Tensor  # standardised


def singly(posterior: Posterior, most: int) -> Singly:
    """Of more than `most`, an even share. A long log's have the noise that was learned from it."""
    (x, y, noise_sd, stated), emulator = posterior.tables, posterior.model.emulator
    row, response = y.isfinite().nonzero().mT
    kept = torch.from_numpy(even_share(len(row), most)).to(row)
    turn = occurrence(distinct_rows(x)[1])[row[kept]]
    row, response, unit = row[kept], response[kept], emulator.scale[response[kept]]
    covariance = y.new_zeros(len(row), len(row)) if stated is None else stated[kept[:, None], kept]
    for noise in posterior.condensed.noise if posterior.condensed else ():
        own = response == noise.response
        sd = own * (noise.constant**2 + (noise.proportion * y[row, response]).square()).sqrt()
        correlation = own.double().diag()
        if noise.along is not None:
            gaps = (x[row, None] - x[row]).abs()
            distance = gaps[..., noise.along]
            same = (gaps.sum(-1) == distance) & (turn[:, None] == turn)
            correlation = correlation.lerp(
                same * (-distance / noise.lengthscale).exp(), noise.correlated_share
            )
        covariance = covariance + correlation * sd[:, None] * sd
    settings, setting = distinct_rows(emulator.input_space.to_unit(x[row]))
    known = (noise_sd[row, response] / unit).square().nan_to_num()
    design = Design(settings, response, setting, torch.ones_like(known), known, 0 * known)
    if covariance.any():
        design = design.with_covariance(covariance / unit[:, None] / unit)
    offset = 0 if posterior.offset is None else posterior.offset[response]
    return Singly(row, design, (y[row, response] - emulator.centre[response]) / unit - offset)


@torch.no_grad()
def linearise(
    posterior: Posterior,
    model: CalibrationModel,
    design: Design,
    values: Tensor,
    draws: Values | None = None,
) -> tuple[Linear, Values]:
    """In the design's order, under the posterior's `model` or one with the same unknowns."""
    likelihood = Likelihood(model, design, coupled=True)
    layout, order = likelihood.layout, likelihood.layout.entries[0].argsort()
    flaws = [term for term in likelihood.terms if term.part_of_reality]
    uncertain = [
        UncertainMean(term, model, posterior) for term in model.terms if term.provides("mean")
    ]
    centre = model.prior_samples.mean(0)

    def about(own: Values) -> Linear:
        grid = likelihood.emulate(own["theta"])
        mean = layout.read(likelihood.mean(own, grid))[:, 0, order]
        slopes = layout.read(model.local.slopes(grid))[:, :, 0, order].mT.nan_to_num(
            0, 0, 0
        ) * model.sd_over_range(grid.theta)
        cells = layout.cells, layout.cells
        discrepancy = add_covariances(flaws, own, grid, *cells)
        noise = likelihood.errors(own, grid, layout) - discrepancy
        discrepancy = discrepancy + add_covariances(
            [t for t in uncertain if t.part_of_reality], own, grid, *cells
        )
        noise = noise + add_covariances(
            [t for t in uncertain if not t.part_of_reality], own, grid, *cells
        )
        noise, emulated, discrepancy = (
            each.expand(len(mean), 1, -1, -1)[:, 0, order[:, None], order]
            for each in (noise, likelihood.emulator_covariance(grid, layout), discrepancy)
        )
        # On a log scale the errors are Gaussian in η log(y / η), and the noise shrinks to match.
        growth = (
            (values / mean)
            .clamp(1 / _GROWTH, _GROWTH)
            .where(model.log_errors[design.response], 1.0)
        )
        residual = mean * growth.log() + values / growth - mean
        back = ((own["theta"] - centre)[:, model.free] / model.free_sd).unsqueeze(-1)
        noise = noise / growth.unsqueeze(-1) / growth.unsqueeze(-2)
        return Linear(
            residual + (slopes @ back)[..., 0],
            slopes,
            noise,
            emulated,
            discrepancy,
        )

    draws = draws or posterior.thinned(
        min(max(_HELD // len(values) ** 2, _FEWEST_DRAWS), _MOST_DRAWS)
    )
    return in_chunks(about, cost.chunk(likelihood), draws), draws
