"""The one likelihood: p(Yᵉ | Yᵐ, θ, φ), the Gaussian of Eq. 7 conditioned on the runs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpcalib.emulation.base import Emulator, Moments
from gpcalib.kernels.kronecker import Cells, take
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design, Layout, lay_out
from gpcalib.model.measurements import Measurements
from gpcalib.model.priors import Values
from gpcalib.model.term import Grid, Term
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import LOG_TWO_PI

__all__ = ["Likelihood", "add_covariances", "add_means"]


def add_means(terms: Sequence[Term], values: Values, grid: Grid, start: Tensor) -> Tensor:
    """`start` plus each term's mean, `... x k x n`."""
    parts = (term.standardised_mean(values, grid) for term in terms)
    return sum((part for part in parts if part is not None), start)


def add_covariances(
    terms: Sequence[Term], values: Values, grid: Grid, rows: Cells, columns: Cells
) -> Tensor:
    """`... x blocks x side x side'`, which the caller may overwrite."""
    each = (term.standardised_covariance(values, grid, rows, columns) for term in terms)
    if parts := [part for part in each if part is not None]:
        return sum(parts[1:], parts[0])
    return grid.x.new_zeros(*rows.response.shape, columns.response.shape[-1])


class Likelihood:
    """The emulator and the model's terms, added up over a design's standardised entries.

    Every method broadcasts over the leading dimensions of the values and of the design's x. A
    `layout` may pick other blocks of entries than the design's own.

    Args:
        coupled: keep all the entries in one block, even if the model makes some independent.
        also: further responses to emulate, for prediction.
    """

    def __init__(
        self,
        model: CalibrationModel,
        design: Design,
        *,
        coupled: bool = False,
        also: Sequence[int] = (),
    ) -> None:
        self.model, self.design, self.terms = model, design, list(model.all_terms)
        self.responses = sorted({*design.responses, *also})
        self.grid = Grid(model.emulator, design.x, design.response.new_tensor(self.responses))
        self.local = torch.searchsorted(self.grid.responses, design.response)
        linked = model.dependent[self.responses][:, self.responses] | coupled
        self.layout = lay_out(design, self.local, linked)
        self.repeat_dof = design.repeat_dof(len(model.responses))[self.grid.responses]

    def emulate(self, theta: Tensor, emulator: Emulator | None = None) -> Moments:
        """The emulator at every setting, for `... x r` values of θ in the user's units."""
        emulator = emulator or self.model.emulator
        unit = emulator.parameter_space.to_unit(theta).unsqueeze(-2)
        return emulator.moments(self.design.x, unit, self.responses)

    def simulate(self, theta: Tensor) -> Tensor:
        """The mean of `emulate`, `... x k x n`, without the cost of any covariance."""
        unit = self.model.emulator.parameter_space.to_unit(theta).unsqueeze(-2)
        return self.model.emulator.mean(self.design.x, unit, self.responses)

    def mean(self, values: Values, simulated: Tensor | None = None) -> Tensor:
        """With the terms' means added. `simulated` saves simulating again."""
        simulated = self.simulate(values["theta"]) if simulated is None else simulated
        return add_means(self.terms, values, self.grid._replace(simulated=simulated), simulated)

    def noise(self, values: Values) -> Tensor:
        """The variance of each entry's mean, `... x N`."""
        variance = take(self.model.noise.variance(values, self.grid), self.local)
        return torch.where(self.design.known > 0, self.design.known, variance / self.design.repeats)

    def errors(self, values: Values, simulated: Tensor | None, layout: Layout) -> Tensor:
        """The covariance of everything but the emulator. Padding is standard normal."""
        noise = take(self.noise(values), layout.entries)
        noise = noise if layout.valid is None else torch.where(layout.valid, noise, 1.0)
        grid = self.grid._replace(simulated=simulated)
        smooth = add_covariances(self.terms, values, grid, layout.cells, layout.cells)
        # Only a matrix with the whole batch can take the noise in place.
        whole = torch.broadcast_tensors(smooth, noise.unsqueeze(-1))[0]
        covariance = layout.masked_matrix(smooth if whole.shape == smooth.shape else whole.clone())
        covariance.diagonal(dim1=-2, dim2=-1).add_(noise)
        return covariance

    def gaussian(
        self, values: Values, moments: Moments | None = None, layout: Layout | None = None
    ) -> Gaussian:
        """Of the entries' means. `moments` saves emulating again."""
        moments, layout = moments or self.emulate(values["theta"]), layout or self.layout
        mean = layout.read(self.mean(values, moments.mean))
        emulated = layout.masked_matrix(moments.covariance(layout.cells, layout.cells))
        return Gaussian(mean, emulated + self.errors(values, moments.mean, layout))

    def scatter_terms(self, values: Values) -> tuple[Tensor, Tensor]:
        """By response: the repeats' log density is slope × their sum of squares + level."""
        variance = self.model.noise.variance(values, self.grid)
        return -0.5 / variance, -0.5 * self.repeat_dof * (variance.log() + LOG_TWO_PI)

    def score(self, data: Measurements, values: Values, gaussian: Gaussian) -> Tensor:
        """The log density of the means under `gaussian`, and of the repeats' scatter about them."""
        total = gaussian.log_prob(self.layout.arrange(data.means)).sum(-1)
        total = total - self.layout.padding_log_prob
        return self._with_scatter(total, data, values)

    def log_prob(
        self, data: Measurements, values: Values, emulator: Emulator | None = None
    ) -> Tensor:
        """Of the standardised means and sums of squares; -inf where θ breaks the constraint."""
        if self.model.independent_errors:
            variance = self.noise(values)
            residual = data.means - self.mean(values)[..., self.local, self.design.setting]
            total = -0.5 * (residual.square() / variance + variance.log() + LOG_TWO_PI).sum(-1)
            total = self._with_scatter(total, data, values)
        else:
            moments = self.emulate(values["theta"], emulator)
            total = self.score(data, values, self.gaussian(values, moments))
        return self.model.constrained(total, values["theta"])

    def _with_scatter(self, total: Tensor, data: Measurements, values: Values) -> Tensor:
        if not self.repeat_dof.any():
            return total
        slope, level = self.scatter_terms(values)
        return total + (take(data.squares, self.grid.responses) * slope + level).sum(-1)
