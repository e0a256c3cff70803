"""The simulator, the discrepancy or reality at new points, given the measurements, θ and φ."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpcalib.emulation.base import Moments
from gpcalib.kernels.kronecker import Cells
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design, Layout
from gpcalib.model.likelihood import Likelihood, add_covariances, add_means
from gpcalib.model.priors import Values
from gpcalib.model.term import Term
from gpcalib.numerics.gaussian import Gaussian

__all__ = ["QUANTITIES", "Targets"]

QUANTITIES = ("reality", "simulator", "discrepancy", "measurement")


class Targets:
    """Standardised `responses` at the unit-scale settings `x`, beside a design.

    Attributes:
        likelihood: the design's, extended so that its moments cover the targets too.
        cells: the targets setting by setting, in blocks of `size` (1 for variances alone).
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
        wanted = design.response.new_tensor(responses)
        local = torch.searchsorted(self.likelihood.grid.responses, wanted)
        order = Cells.interleaved(len(responses), len(x), x.device)
        self.flat = Cells(local[order.response], order.setting + design.x.shape[-2])
        self.cells = Cells(self.flat.response.view(-1, size), self.flat.setting.view(-1, size))

    @property
    def _terms(self) -> list[Term]:
        terms = [] if self.quantity == "simulator" else self.likelihood.terms
        return [term for term in terms if term.part_of_reality or self.quantity == "measurement"]

    def _covariance(self, values: Values, moments: Moments, rows: Cells, columns: Cells) -> Tensor:
        grid = self.likelihood.grid._replace(simulated=moments.mean)
        added = add_covariances(self._terms, values, grid, rows, columns)
        return (
            added if self.quantity == "discrepancy" else added + moments.covariance(rows, columns)
        )

    def mean(self, values: Values, simulated: Tensor) -> Tensor:
        """Before any measurement, from the emulator's mean `... x k x n`."""
        grid = self.likelihood.grid._replace(simulated=simulated)
        start = simulated * (self.quantity != "discrepancy")
        return self.cells.read(add_means(self._terms, values, grid, start))

    def prior(self, values: Values, moments: Moments) -> Gaussian:
        covariance = self._covariance(values, moments, self.cells, self.cells)
        if self.quantity == "measurement":
            noise = self.likelihood.model.noise.variance(values, self.likelihood.grid)
            covariance = covariance + torch.diag_embed(noise[..., self.cells.response])
        return Gaussian(self.mean(values, moments.mean), covariance)

    def cross(self, values: Values, moments: Moments, layout: Layout) -> Tensor:
        """The covariance of some measurements with every target."""
        cross = self._covariance(values, moments, layout.cells, self.flat)
        return cross if layout.valid is None else cross * layout.valid[..., None]

    def given(self, values: Values, moments: Moments, means: Tensor) -> Gaussian:
        """The targets, once the design's entries have been measured."""
        layout, measured = self.likelihood.layout, self.likelihood.gaussian(values, moments)
        cross = self.cross(values, moments, layout)
        return measured.condition(layout.arrange(means), self.prior(values, moments), cross)
