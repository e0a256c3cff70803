"""The one likelihood: p(Yᵉ | Yᵐ, θ, φ), the Gaussian of Eq. 7 conditioned on the runs."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from gpcalib.emulation.base import Emulator, Moments
from gpcalib.kernels.kronecker import Cells, take
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design, Layout, lay_out
from gpcalib.model.log_errors import LogErrors, StandIn
from gpcalib.model.measurements import Measurements
from gpcalib.model.priors import Values
from gpcalib.model.term import Grid, Term
from gpcalib.numerics.gaussian import Gaussian, IndependentGaussian
from gpcalib.numerics.linalg import LOG_TWO_PI

__all__ = ["Likelihood", "add_covariances", "add_means"]

_HELD_PER_ENTRY = 3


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
        linked |= design.links(self.local, len(self.responses))
        self.layout = lay_out(design, self.local, linked)
        self._cell = self.local * design.x.shape[-2] + design.setting
        self.has_log_errors = bool(model.log_errors[design.response].any())
        self.has_repeats = bool(design.repeat_dof.any())
        self.independent = model.independent_errors and design.shared is None
        self._held: Tensor | None = None

    @property
    def matrix_size(self) -> int:
        """How many numbers its covariance holds, or a few for each entry where that is diagonal."""
        entries = self.layout.entries
        return entries.numel() * (_HELD_PER_ENTRY if self.independent else entries.shape[-1])

    def emulate(self, theta: Tensor, emulator: Emulator | None = None) -> Grid:
        """The emulator at every setting, for `... x r` values of θ in the user's units."""
        if self._held is not None:
            return self.simulate(theta)
        emulator = emulator or self.model.emulator
        unit = emulator.parameter_space.to_unit(theta).unsqueeze(-2)
        return self.grid.at(theta, emulator.moments(self.design.x, unit, self.responses))

    def holding(self, covariance: Tensor) -> "Likelihood":
        """A cheaper twin, in whose own blocks the emulator has this covariance at every θ."""
        twin = copy.copy(self)
        twin._held = covariance
        return twin

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    def emulator_covariance(self, grid: Grid, layout: Layout) -> Tensor:
        if self._held is not None:
            return self._held
        return layout.masked_matrix(grid.moments.covariance(layout.cells, layout.cells))

    def simulate(self, theta: Tensor) -> Grid:
        """The same without the emulator's covariance, or its cost."""
        unit = self.model.emulator.parameter_space.to_unit(theta).unsqueeze(-2)
        mean = self.model.emulator.mean(self.design.x, unit, self.responses)
        return self.grid.at(theta, Moments(mean))

    def mean(self, values: Values, grid: Grid | None = None) -> Tensor:
        """With the terms' means added, `... x k x n`. `grid` saves simulating again."""
        grid = grid or self.simulate(values["theta"])
        return add_means(self.terms, values, grid, grid.simulated)

    def _reading_variances(self, values: Values, grid: Grid) -> list[Tensor]:
        parts = self.model.noise.variances(values, grid)
        return [take(part.flatten(-2), self._cell) for part in parts]

    def noise(self, values: Values, grid: Grid, *, proportional: bool = True) -> Tensor:
        """The variance of each entry's mean, `... x N`."""
        constant, relative = self._reading_variances(values, grid)
        variance = (constant + relative if proportional else constant) / self.design.repeats
        return torch.where(self.design.known > 0, self.design.known, variance)

    def errors(self, values: Values, grid: Grid, layout: Layout) -> Tensor:
        """The covariance of everything but the emulator. Padding is standard normal."""
        smooth = add_covariances(self.terms, values, grid, layout.cells, layout.cells)
        return self._with_noise(smooth, self.noise(values, grid), layout)

    def _with_noise(self, smooth: Tensor, variance: Tensor, layout: Layout) -> Tensor:
        noise = layout.variances(variance)
        if self.design.shared is not None:
            shared = self.design.shared[layout.entries[..., None], layout.entries[:, None]]
            sd = noise.sqrt()
            if self.design.known.all():  # which spares the batch
                sd = layout.arrange(self.design.known.sqrt())
            smooth = smooth + shared * sd.unsqueeze(-1) * sd.unsqueeze(-2)
        # Only a matrix with the whole batch can take the noise in place.
        whole = torch.broadcast_tensors(smooth, noise.unsqueeze(-1))[0]
        covariance = layout.masked_matrix(smooth if whole.shape == smooth.shape else whole.clone())
        covariance.diagonal(dim1=-2, dim2=-1).add_(noise)
        return covariance

    def gaussian(
        self, values: Values, grid: Grid | None = None, layout: Layout | None = None
    ) -> Gaussian:
        """Of the entries' means. `grid` saves emulating again."""
        grid, layout = grid or self.emulate(values["theta"]), layout or self.layout
        mean = layout.read(self.mean(values, grid))
        if self.independent:
            return IndependentGaussian(mean, layout.variances(self.noise(values, grid)))
        errors = self.errors(values, grid, layout)
        if self.model.emulator.exact:
            return Gaussian(mean, errors)
        return Gaussian(mean, self.emulator_covariance(grid, layout) + errors)

    def white_slopes(self, grid: Grid, gaussian: Gaussian) -> Tensor:
        """The simulator's change over each parameter's range, whitened: `... x entries x r`."""
        slopes = self.layout.read(self.model.local.slopes(grid)).movedim(-3, -1)
        return gaussian.whiten(slopes).flatten(-3, -2).nan_to_num(0, 0, 0)

    def log_errors(self, values: Values, grid: Grid, gaussian: Gaussian) -> LogErrors:
        layout, variance = self.layout, self.noise(values, grid, proportional=False)
        blank = variance.new_zeros(*layout.entries.shape, layout.entries.shape[-1])
        noise = Gaussian(blank[..., 0].clone(), self._with_noise(blank, variance, layout))
        return LogErrors(
            layout.arrange(self.model.log_errors[self.design.response]), gaussian, noise
        )

    def stand_in(self, means: Tensor, values: Values, grid: Grid, gaussian: Gaussian) -> StandIn:
        """The measured means in blocks, with `gaussian`: as they are, but for any log errors."""
        y = self.layout.arrange(means)
        if self.has_log_errors:
            return self.log_errors(values, grid, gaussian).stand_in(y)
        return StandIn(gaussian, y, y.new_ones(self.layout.entries.shape))

    def scatter_terms(
        self, values: Values, grid: Grid, growth: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """By entry: the repeats' log density is slope × their sum of squares + level.

        Args:
            growth: reality over η, where that is known, to which the proportional noise is held.
        """
        constant, proportional = self._reading_variances(values, grid)
        variance = constant + proportional * growth**2
        return -0.5 / variance, -0.5 * self.design.repeat_dof * (variance.log() + LOG_TWO_PI)

    def score(self, data: Measurements, values: Values, grid: Grid, gaussian: Gaussian) -> Tensor:
        """Each block's log density: of its means under `gaussian`, and of the repeats' scatter."""
        layout = self.layout
        gaussian, y, slope = self.stand_in(data.means, values, grid, gaussian)
        total = gaussian.log_prob(y) + (slope.log().sum(-1) - layout.padding_log_prob)
        if self.has_repeats:
            growth = 1 / layout.restore(slope) if self.has_log_errors else 1.0
            rate, level = self.scatter_terms(values, grid, growth)
            total = total + layout.arrange(data.squares * rate + level).sum(-1)
        return total

    def log_prob(
        self, data: Measurements, values: Values, emulator: Emulator | None = None
    ) -> Tensor:
        """Of the standardised means and sums of squares; -inf where θ breaks the constraint."""
        grid = self.emulate(values["theta"], emulator)
        total = self.score(data, values, grid, self.gaussian(values, grid)).sum(-1)
        return self.model.constrained(total, values["theta"])
