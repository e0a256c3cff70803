"""The simulator, the discrepancy or reality at new points, given the measurements, θ and φ."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpcalib.kernels.kronecker import Cells
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design, Layout
from gpcalib.model.likelihood import Likelihood, add_covariances, add_means
from gpcalib.model.log_errors import exponentiate
from gpcalib.model.priors import Values
from gpcalib.model.term import Grid, Term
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

    def _covariance(self, values: Values, grid: Grid, rows: Cells, columns: Cells) -> Tensor:
        added = add_covariances(self._terms, values, grid, rows, columns)
        if self.quantity == "discrepancy":
            return added
        return added + grid.moments.covariance(rows, columns)

    def mean(self, values: Values, grid: Grid) -> Tensor:
        """Before any measurement."""
        start = grid.simulated * (self.quantity != "discrepancy")
        return self.cells.read(add_means(self._terms, values, grid, start))

    def prior(self, values: Values, grid: Grid) -> Gaussian:
        """Without the noise of a measurement."""
        covariance = self._covariance(values, grid, self.cells, self.cells)
        return Gaussian(self.mean(values, grid), covariance)

    def cross(self, values: Values, grid: Grid, layout: Layout) -> Tensor:
        """The covariance of some measurements with every target."""
        cross = self._covariance(values, grid, layout.cells, self.flat)
        return cross if layout.valid is None else cross * layout.valid[..., None]

    def given(self, values: Values, grid: Grid, means: Tensor) -> Gaussian:
        """The targets, once the design's entries have been measured."""
        likelihood, model, layout = self.likelihood, self.likelihood.model, self.likelihood.layout
        measured, y, _ = likelihood.stand_in(means, values, grid, likelihood.gaussian(values, grid))
        prior = self.prior(values, grid)
        found = measured.condition(y, prior, self.cross(values, grid, layout))
        mean, covariance, slope = found.mean, found.covariance, torch.ones_like(prior.mean)
        if (logged := model.log_errors[grid.responses][self.cells.response]).any():
            error, slope = exponentiate(logged, self.cells.read(grid.simulated), mean - prior.mean)
            mean = prior.mean + error
            covariance = covariance * slope[..., None] * slope[..., None, :]
        if self.quantity == "measurement":
            constant, proportional = map(self.cells.read, model.noise.variances(values, grid))
            covariance = covariance + torch.diag_embed(constant + proportional * slope.square())
        return Gaussian(mean, covariance)
