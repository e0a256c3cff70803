"""The simulator, the discrepancy or reality at new points, given the measurements, θ and φ."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.calibration.likelihood import Errors, Likelihood
from gpcalib.calibration.measurements import Design
from gpcalib.calibration.model import CalibrationModel
from gpcalib.emulation.base import Moments
from gpcalib.kernels.kronecker import Cells
from gpcalib.numerics.gaussian import whiten

__all__ = ["QUANTITIES", "Conditional", "Targets"]

QUANTITIES = ("reality", "simulator", "discrepancy", "measurement")


class Conditional(NamedTuple):
    """Targets in `groups x size`, with the covariance within each group."""

    prior_mean: Tensor  # ... x groups x size
    gain: Tensor  # ... x blocks x side x targets: L⁻¹ Cov[measurements, targets]
    covariance: Tensor  # ... x groups x size x size

    @property
    def variance(self) -> Tensor:
        return self.covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0)


class Targets:
    """Standardised `responses` at the unit-scale settings `x`, beside a design.

    Attributes:
        likelihood: the design's, extended so that its moments cover the targets too.
        cells: the targets setting by setting, in groups of `size` (1 for variances alone).
    """

    def __init__(
        self,
        model: CalibrationModel,
        design: Design,
        x: Tensor,
        responses: Sequence[int],
        quantity: str,
        *,
        size: int = 1,
        coupled: bool = False,
    ) -> None:
        self.quantity = quantity
        widened = torch.cat([design.x, x.expand(*design.x.shape[:-2], -1, -1)], -2)
        self.likelihood = Likelihood(
            model, design._replace(x=widened), coupled=coupled, also=responses
        )
        local = torch.searchsorted(self.likelihood.index, design.response.new_tensor(responses))
        order = Cells.interleaved(len(responses), len(x), x.device)
        self.flat = Cells(local[order.response], order.setting + design.x.shape[-2])
        self.cells = Cells(self.flat.response.view(-1, size), self.flat.setting.view(-1, size))

    def _prior_covariance(
        self, moments: Moments, errors: Errors, rows: Cells, columns: Cells
    ) -> Tensor:
        if self.quantity == "simulator":
            return moments.covariance(rows, columns)
        smooth = self.likelihood.discrepancy_covariance(errors, rows, columns)
        return (
            smooth if self.quantity == "discrepancy" else smooth + moments.covariance(rows, columns)
        )

    def cross(self, moments: Moments, errors: Errors, rows: Cells) -> Tensor:
        """The covariance of some measurements with every target."""
        return self._prior_covariance(moments, errors, rows, self.flat)

    def prior(self, moments: Moments, errors: Errors) -> tuple[Tensor, Tensor]:
        mean = self.cells.read(moments.mean) * (self.quantity != "discrepancy")
        covariance = self._prior_covariance(moments, errors, self.cells, self.cells)
        if self.quantity == "measurement":
            covariance = covariance + torch.diag_embed(errors.noise[..., self.cells.response])
        return mean, covariance

    def given(self, moments: Moments, errors: Errors, factor: Tensor) -> Conditional:
        """`factor` is the Cholesky factor of the measurements' covariance."""
        layout = self.likelihood.layout
        cross = self.cross(moments, errors, layout.cells)
        gain = whiten(factor, cross if layout.valid is None else cross * layout.valid[..., None])
        grouped = gain.flatten(-3, -2).unflatten(-1, self.cells.response.shape).movedim(-2, -3)
        mean, covariance = self.prior(moments, errors)
        return Conditional(mean, gain, covariance - grouped.mT @ grouped)

    def predict(self, moments: Moments, errors: Errors, y: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' mean and covariance, given the arranged measurements `y`."""
        mean, factor = self.likelihood.factored(moments, errors)
        prior_mean, gain, covariance = self.given(moments, errors, factor)
        white = whiten(factor, (y - mean).unsqueeze(-1))
        shift = (white.flatten(-3, -2).mT @ gain.flatten(-3, -2)).squeeze(-2)
        mean = prior_mean + shift.unflatten(-1, prior_mean.shape[-2:])
        return mean, covariance.expand(*mean.shape, -1)
