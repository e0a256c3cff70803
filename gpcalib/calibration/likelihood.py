"""The one likelihood: p(Yᵉ | Yᵐ, θ, φ), the Gaussian of Eq. 7 conditioned on the runs.

Measurements are held as `blocks x side`, where the blocks are independent of one another.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from gpcalib.calibration.measurements import Design, Measurements
from gpcalib.calibration.model import CalibrationModel
from gpcalib.calibration.priors import Values
from gpcalib.emulation.base import Emulator, Moments
from gpcalib.kernels.kronecker import Cells, kronecker, take
from gpcalib.numerics.batching import chunk_size
from gpcalib.numerics.gaussian import LOG_TWO_PI, cholesky, eye_like, log_density

__all__ = ["Errors", "Layout", "Likelihood", "check_side"]

_MAX_SIDE = 3000
_MAX_ENTRIES = 50_000
_OFFSET_VARIANCE = 100.0  # of a constant mean in δ, in squared spreads
_JITTER = 1e-12  # relative to δ's variance; a smooth R_δ is singular to rounding


def check_side(side: int) -> None:
    if side > _MAX_SIDE:
        raise ValueError(
            f"{side} distinct measurements depend on one another, and the limit is {_MAX_SIDE}; "
            "use fewer settings or responses"
        )


class Errors(NamedTuple):
    """φ for the likelihood's own k responses, standardised. Σ_δ is `None` without discrepancy."""

    noise: Tensor  # ... x k variances
    sigma: Tensor | None = None  # ... x k x k
    lengthscale: Tensor | None = None  # ... x d


class Layout(NamedTuple):
    """The design's entries dealt into blocks of one size."""

    entries: Tensor  # blocks x side
    cells: Cells
    valid: Tensor | None = None  # false for padding

    @property
    def values(self) -> int:
        """How many the blocks' matrices hold."""
        return self.entries.numel() * self.entries.shape[-1]

    def arrange(self, values: Tensor) -> Tensor:
        """From `... x N` to `... x blocks x side`."""
        return self.masked(take(values, self.entries))

    def masked(self, vector: Tensor) -> Tensor:
        return vector if self.valid is None else vector * self.valid

    def masked_matrix(self, matrix: Tensor) -> Tensor:
        if self.valid is None:
            return matrix
        return matrix * (self.valid[:, :, None] & self.valid[:, None, :])


class Likelihood:
    """Every method broadcasts over the leading dimensions of the values and of the design's x.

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
        if len(design.response) > _MAX_ENTRIES or design.x.shape[-2] > _MAX_SIDE:
            raise ValueError(
                f"x has {design.x.shape[-2]} distinct settings and {len(design.response)} distinct "
                f"measurements or candidates; the limits are {_MAX_SIDE} and {_MAX_ENTRIES}"
            )
        self.model, self.design = model, design
        self.responses = sorted({*design.responses, *also})
        self.index = design.response.new_tensor(self.responses)
        self.local = torch.searchsorted(self.index, design.response)
        self.scale = model.emulator.scale[self.index]
        self.spare = design.spare(len(model.responses))[self.index]
        self.replicated = bool(self.spare.any())
        self.noise_share = (design.known == 0) / design.repeats
        self.pattern = model.pattern[self.index][:, self.index]
        self.diagonal = model.discrepancy is None and model.emulator.exact
        self.bins = self._pack(coupled)
        self.layout = self._lay_out()

    def _pack(self, coupled: bool) -> list[list[int]]:
        """Independent groups of responses share a block where that saves padding."""
        counts = torch.bincount(self.local, minlength=len(self.responses)).tolist()
        linked = self.model.dependent[self.responses][:, self.responses] | coupled
        labels = connected_components(linked.numpy(), directed=False)[1]
        groups = [
            [i for i, own in enumerate(labels) if own == label and counts[i]]
            for label in set(labels)
        ]
        sized = sorted(((sum(counts[i] for i in g), g) for g in groups if g), key=lambda p: -p[0])
        bins: list[list[int]] = []
        room: list[int] = []
        for size, group in sized:
            number = next((i for i, left in enumerate(room) if left >= size), len(bins))
            if number == len(bins):
                bins, room = [*bins, []], [*room, sized[0][0]]
            bins[number] += group
            room[number] -= size
        return bins

    def _lay_out(self) -> Layout:
        members = [(self.local == i).nonzero().squeeze(-1) for i in range(len(self.responses))]
        rows = [torch.cat([members[i] for i in responses]) for responses in self.bins]
        entries = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        valid = entries >= 0 if (entries < 0).any() else None
        layout = self.layout_of(entries.clamp_min(0))._replace(valid=valid)
        n = int(self.design.setting.max()) + 1
        in_turn = torch.arange(n, device=entries.device)
        if not all(self.design.setting[own].equal(in_turn) for own in members if len(own)):
            return layout
        return layout._replace(cells=Cells.crossing(layout.cells.response[:, ::n], n))

    def layout_of(self, entries: Tensor) -> Layout:
        """Any `blocks x side` choice of entries."""
        return Layout(entries, Cells(self.local[entries], self.design.setting[entries]))

    def check_size(self) -> None:
        check_side(self.layout.entries.shape[-1])

    @cached_property
    def cost(self) -> int:
        """Roughly how many numbers one evaluation handles."""
        emulation = self.model.emulator.cost(self.design.x.shape[-2], self.responses)
        return self.layout.values + emulation // 2 + len(self.model.responses)

    @cached_property
    def work(self) -> float:
        """A rough measure of one evaluation's time, which unlike a clock is reproducible."""
        side = self.layout.entries.shape[-1]
        emulation = self.model.emulator.work(self.design.x.shape[-2], self.responses)
        return 200 + self.layout.values * (1 + side / 200) + emulation

    def by_block(self, values: Tensor) -> Tensor:
        """From `... x k`, one for each response, to `... x blocks x width`, padded with zeros."""
        width = max(map(len, self.bins))
        index = self.index.new_tensor([own + [-1] * (width - len(own)) for own in self.bins])
        return values[..., index] * (index >= 0)

    def chunk(self, extra: int = 0) -> int:
        """How many values of θ to evaluate at once, with `extra` more numbers held for each."""
        return chunk_size(self.cost + extra, self.model.device)

    def moments(self, theta: Tensor, emulator: Emulator | None = None) -> Moments:
        """The emulator at every setting, for `... x r` values of θ in the user's units."""
        emulator = emulator or self.model.emulator
        unit = emulator.parameter_space.to_unit(theta).unsqueeze(-2)
        return emulator.moments(self.design.x, unit, self.responses)

    def mean(self, theta: Tensor) -> Tensor:
        """`moments(theta).mean`, for less."""
        unit = self.model.emulator.parameter_space.to_unit(theta).unsqueeze(-2)
        return self.model.emulator.mean(self.design.x, unit, self.responses)

    def errors(self, values: Values) -> Errors:
        noise = (take(values["noise_sd"], self.index) / self.scale).square()
        if self.model.discrepancy is None:
            return Errors(noise)
        sd = take(values["discrepancy_sd"], self.index) / self.scale
        stated, m = values["discrepancy_correlation"], len(self.model.responses)
        if stated.shape[-1] > 1:
            root = stated.unflatten(-1, (m, m))[..., self.index, :] * sd.unsqueeze(-1)
            sigma = root @ root.mT
        else:
            sigma = sd.unsqueeze(-1) * sd.unsqueeze(-2)
            sigma = sigma * torch.where(
                eye_like(sigma) == 1, 1.0, stated.unsqueeze(-1) * self.pattern
            )
        return Errors(noise, sigma, values["discrepancy_lengthscale"])

    def emulated(self, moments: Moments, layout: Layout | None = None) -> tuple[Tensor, Tensor]:
        """The measurements' mean, and the emulator's part of their covariance."""
        layout = layout or self.layout
        covariance = moments.covariance(layout.cells, layout.cells)
        return layout.masked(layout.cells.read(moments.mean)), layout.masked_matrix(covariance)

    def averaged(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """`emulated`, averaged over some rows of θ."""
        mean = covariance = self.scale.new_zeros(())
        for piece in theta.split(self.chunk()):
            means, covariances = self.emulated(self.moments(piece))
            mean = mean + means.nan_to_num().sum(0)
            covariance = covariance + covariances.expand(*means.shape, -1).sum(0)
        return mean / len(theta), covariance / len(theta)

    def discrepancy_covariance(self, errors: Errors, rows: Cells, columns: Cells) -> Tensor:
        """Entries of Σ_δ ⊗ R_δ, and of the offset's variance."""
        if errors.sigma is None or errors.lengthscale is None:
            return self.scale.new_zeros(*rows.response.shape, columns.response.shape[-1])
        spatial = self.model.discrepancy_correlation(self.design.x, errors.lengthscale)
        identity = eye_like(spatial)
        spatial = torch.add(spatial, identity, alpha=_JITTER)
        covariance = kronecker(errors.sigma, spatial.unsqueeze(-3), rows, columns)
        if self.model.discrepancy and self.model.discrepancy.mean == "constant":
            level = _OFFSET_VARIANCE * eye_like(errors.sigma)
            covariance += kronecker(level, (1 + 1e-2 * _JITTER * identity)[None], rows, columns)
        return covariance

    def error_covariance(self, errors: Errors, layout: Layout | None = None) -> Tensor:
        """The discrepancy's and the noise's part of the covariance."""
        layout = layout or self.layout
        noise = self.design.known + self.noise_share * take(errors.noise, self.local)
        noise = take(noise, layout.entries)
        noise = noise if layout.valid is None else torch.where(layout.valid, noise, 1.0)
        smooth = self.discrepancy_covariance(errors, layout.cells, layout.cells)
        # Only a matrix with the whole batch can take the noise in place.
        whole = torch.broadcast_tensors(smooth, noise.unsqueeze(-1))[0]
        smooth = smooth if whole.shape == smooth.shape else whole.clone()
        covariance = layout.masked_matrix(smooth)
        covariance.diagonal(dim1=-2, dim2=-1).add_(noise)
        return covariance

    def factored(
        self, moments: Moments, errors: Errors, layout: Layout | None = None
    ) -> tuple[Tensor, Tensor]:
        """The measurements' mean, and the Cholesky factor of their covariance."""
        mean, covariance = self.emulated(moments, layout)
        return mean, cholesky(covariance + self.error_covariance(errors, layout))

    def replicate_terms(self, errors: Errors) -> tuple[Tensor, Tensor]:
        """Each response's sum of squares adds itself times slope, plus level, to the logarithm."""
        level = -0.5 * self.spare * (errors.noise.log() + LOG_TWO_PI)
        return -0.5 / errors.noise, level

    def score(self, data: Measurements, emulated: tuple[Tensor, Tensor], errors: Errors) -> Tensor:
        """The log likelihood, from the emulator's part and the errors'."""
        return self.block_scores(data, emulated, errors).sum(-1)

    def block_scores(
        self, data: Measurements, emulated: tuple[Tensor, Tensor], errors: Errors
    ) -> Tensor:
        mean, covariance = emulated
        covariance = covariance + self.error_covariance(errors)
        scores = log_density(self.layout.arrange(data.means) - mean, covariance)
        if self.replicated:
            slope, level = self.replicate_terms(errors)
            scores = scores + self.by_block(take(data.squares, self.index) * slope + level).sum(-1)
        if self.layout.valid is None:
            return scores
        return scores + (~self.layout.valid).to(scores).sum(-1) * LOG_TWO_PI / 2

    def log_prob(
        self,
        data: Measurements,
        values: Values,
        emulator: Emulator | None = None,
        errors: Errors | None = None,
    ) -> Tensor:
        """Of the standardised means and sums of squares; -inf where θ breaks the constraint."""
        moments, errors = self.moments(values["theta"], emulator), errors or self.errors(values)
        if self.diagonal:
            return self.constrained(self._diagonal_score(data, moments, errors), values["theta"])
        return self.constrained(self.score(data, self.emulated(moments), errors), values["theta"])

    def _diagonal_score(self, data: Measurements, moments: Moments, errors: Errors) -> Tensor:
        mean = Cells(self.local[None], self.design.setting[None]).read(moments.mean).squeeze(-2)
        variance = self.design.known + self.noise_share * take(errors.noise, self.local)
        score = -0.5 * ((data.means - mean).square() / variance + variance.log() + LOG_TWO_PI)
        slope, level = self.replicate_terms(errors)
        return score.sum(-1) + (take(data.squares, self.index) * slope + level).sum(-1)

    def constrained(self, log_prob: Tensor, theta: Tensor) -> Tensor:
        possible = ~log_prob.isnan()
        if self.model.constraint is not None:
            possible = possible & self.model.feasible(theta)
        return torch.where(possible, log_prob, -torch.inf)
