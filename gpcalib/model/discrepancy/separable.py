"""The paper's discrepancy, Σ_δ ⊗ R_δ (Eq. 5), and the reading of beliefs about Σ_δ and R_δ."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel
from pyro.distributions import Uniform
from torch import Tensor
from torch.distributions import Distribution, constraints

from gpcalib.data.tables import by_name, read_matrix
from gpcalib.emulation.base import Emulator
from gpcalib.kernels.kronecker import Cells, kronecker, take
from gpcalib.kernels.separable import SeparableKernel, SpatialKernel, private_spatial
from gpcalib.model.discrepancy.beliefs import Discrepancy, is_matrix
from gpcalib.model.discrepancy.scale import Multiplier
from gpcalib.model.priors import Prior, Values, log_normal, read_belief, read_scales
from gpcalib.model.term import Grid, Site, Term
from gpcalib.numerics.linalg import eye_like

__all__ = ["DEFAULT_LENGTHSCALE", "SeparableDiscrepancy", "states_sigma"]

# Log-normal, as (median in ranges of the input, sd of the logarithm). Where δ's size is learned it
# is long, so that a misfit which can be seen implies a constant shift in θ, which cannot.
DEFAULT_LENGTHSCALE, _BESIDE_STATED_SDS = (2.0, 0.5), (0.6, 0.7)

_OFFSET_VARIANCE = 100.0  # of a constant mean, in squared spreads, about the measurements' own mean
_JITTER = 1e-12  # relative to δ's variance; a smooth R is singular to rounding


def states_sigma(stated: Discrepancy, emulator: Emulator) -> bool:
    """Whether the user has stated all of Σ_δ, or for a lone response all that there is."""
    sds = by_name(stated.sd, emulator.responses, "sd", "response")
    has_correlation = stated.correlation is not None or stated.pattern is not None
    has_correlation |= emulator.num_outputs == 1 and stated.lengthscale is not None
    return has_correlation and all(sd is not None for sd in sds)


class SeparableDiscrepancy(Term):
    """By a `SeparableKernel`, evaluated at batches of sampled Σ and length scales.

    Attributes:
        pattern: the matrix that a scalar correlation multiplies.
        unstated: which responses have no stated sd.
    """

    default_kernel = "rbf"

    def __init__(self, stated: Discrepancy, emulator: Emulator) -> None:
        self.stated, responses, inputs = stated, emulator.responses, emulator.input_space.names
        device = emulator.scale.device
        self.sd, self.unstated = read_scales(stated.sd, "sd", responses, "response", device)
        default = DEFAULT_LENGTHSCALE if self.unstated.any() else _BESIDE_STATED_SDS
        length: Any = log_normal(*default, device)
        if isinstance(stated.kernel, Kernel):
            spatial, length = private_spatial(stated.kernel, len(inputs), device), 1.0
        else:
            spatial = SpatialKernel(
                stated.kernel or self.default_kernel, levels=emulator.input_space.level_counts
            ).to(emulator.scale)
            spatial.lengthscale = emulator.scale.new_ones(())  # the sites scale the points
        self.kernel = (
            SeparableKernel(spatial, len(responses)).to(emulator.scale).requires_grad_(False)
        )
        self.lengthscale = read_scales(
            stated.lengthscale, "lengthscale", inputs, "input", device, length
        )[0]
        self.has_correlation = stated.correlation is not None or stated.pattern is not None
        correlation = stated.correlation
        if correlation is None:
            correlation = Uniform(0.0, 1.0) if self.has_correlation else 0.0
        self.correlation, self.pattern = _correlation(correlation, stated.pattern, emulator)
        self.multiplier = Multiplier(stated, emulator)

    def sites(self, emulator: Emulator) -> dict[str, Site]:
        return {
            "discrepancy_sd": Site(self.sd, "response", "discrepancy", "size"),
            "discrepancy_correlation": Site(self.correlation),
            "discrepancy_lengthscale": Site(self.lengthscale, "input", role="lengthscale"),
        }

    def involved(self, responses: Sequence[int], noisy: Sequence[int]) -> dict[str, Sequence[int]]:
        related = self.pattern[list(responses)][:, list(responses)].triu(1).any()
        return {"discrepancy_sd": responses} | ({} if related else {"discrepancy_correlation": []})

    def links(self) -> Tensor | bool:
        return self.pattern.cpu() != 0

    def shared_part(self) -> Values:
        """Values of some sites that leave out whatever each response has for itself alone."""
        return {}

    def sigma(self, values: Values, grid: Grid, sd: Tensor | None = None) -> Tensor:
        """Σ_δ among the grid's standardised responses, or the same with another `sd`.

        The correlation is one number, or the flattened root of a matrix over all the responses or
        over the grid's alone.
        """
        index, stated = grid.responses, values["discrepancy_correlation"]
        sd = (take(values["discrepancy_sd"], index) / grid.scale if sd is None else sd)[..., None]
        if (side := math.isqrt(stated.shape[-1])) > 1:
            root = stated.unflatten(-1, (side, side))
            root = sd * (root if side == len(index) else root[..., index, :])
            return root @ root.mT
        pattern = self.pattern[index[:, None], index]
        return sd * sd.mT * torch.where(eye_like(pattern) == 1, 1.0, stated.unsqueeze(-1) * pattern)

    def spatial(self, values: Values, grid: Grid) -> Tensor:
        """R_δ among the grid's settings."""
        return self.kernel.correlation(grid.x, grid.x, values["discrepancy_lengthscale"], _JITTER)

    def _unscaled(self, values: Values, grid: Grid, rows: Cells, columns: Cells) -> Tensor:
        sigma, lengthscale = self.sigma(values, grid), values["discrepancy_lengthscale"]
        return self.kernel.entries(
            grid.x, grid.x, rows, columns, sigma=sigma, lengthscale=lengthscale, jitter=_JITTER
        )

    def standardised_covariance(
        self, values: Values, grid: Grid, rows: Cells, columns: Cells
    ) -> Tensor:
        covariance = self._unscaled(values, grid, rows, columns)
        if self.stated.mean == "constant":
            level = 1 + 1e-2 * _JITTER * torch.eye(grid.x.shape[-2]).to(covariance)
            each = _OFFSET_VARIANCE * torch.eye(len(grid.responses)).to(covariance)
            covariance += kronecker(each, level[None], rows, columns)
        return self.multiplier.apply(covariance, grid, rows, columns)

    def values_of(self, sd: Tensor, root: Tensor, lengthscale: Tensor, grid: Grid) -> Values:
        """The sites, from batches of standardised sds of the grid's responses and the rest."""
        sd = self.sd.typical.repeat(len(sd), 1).index_copy(-1, grid.responses, sd * grid.scale)
        return {
            "discrepancy_sd": sd,
            "discrepancy_correlation": root.flatten(-2),
            "discrepancy_lengthscale": lengthscale,
        }


def _correlation(stated: Any, pattern: Any, emulator: Emulator) -> tuple[Prior, Tensor]:
    """The site, and the pattern that it multiplies. An LKJ site is a flattened root instead."""
    m, device = emulator.num_outputs, emulator.scale.device
    whole = is_matrix(stated)
    is_lkj = isinstance(stated, Distribution) and len(stated.event_shape) > 1
    if (whole or is_lkj) and pattern is not None:
        raise ValueError("pattern goes with a correlation that is one number or its distribution")
    if whole:
        return Prior([1.0], device), _correlation_matrix(stated, "correlation", emulator)
    ones = emulator.scale.new_ones(m, m)
    pattern = ones if pattern is None else _correlation_matrix(pattern, "pattern", emulator)
    belief = read_belief(stated, "correlation", device, joint=is_lkj)
    if is_lkj and isinstance(belief, Distribution):
        if stated.event_shape != (m, m) or stated.support is not constraints.corr_cholesky:
            raise ValueError(f"correlation must be an LKJCholesky of dimension {m}, not {stated!r}")
        return Prior(belief, device), ones
    prior = Prior([belief], device)
    least = -1 / max(1, float(torch.linalg.eigvalsh(pattern)[-1]) - 1)
    for end in prior.reference_draws.aminmax():
        if not least - 1e-9 <= end <= 1:
            raise ValueError(
                f"one correlation for all pairs of {m} responses must lie in [{least:.3g}, 1], "
                f"but reaches {float(end):g}"
            )
    return prior, pattern if prior.size or prior.typical.any() else torch.eye(m).to(ones)


def _correlation_matrix(stated: Any, argument: str, emulator: Emulator) -> Tensor:
    matrix = read_matrix(stated, emulator.responses, argument).to(emulator.scale)
    asymmetry = max((matrix - matrix.mT).abs().max(), (matrix.diagonal() - 1).abs().max())
    if asymmetry > 1e-6 or torch.linalg.eigvalsh(matrix)[0] < -1e-6:
        raise ValueError(
            f"{argument} must be symmetric and positive semi-definite, with a unit diagonal"
        )
    return matrix
