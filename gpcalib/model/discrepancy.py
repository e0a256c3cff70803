"""The simulator's discrepancy δ: the user's beliefs about it, and the Σ⊗R term that they give."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from gpytorch.kernels import Kernel
from pyro.distributions import Uniform
from scipy.cluster import hierarchy
from torch import Tensor
from torch.distributions import Distribution, constraints

from gpcalib.data.names import check_choice
from gpcalib.data.tables import PerName, TableLike, named, read_matrix
from gpcalib.emulation.base import Emulator
from gpcalib.kernels.correlation import check_family
from gpcalib.kernels.kronecker import Cells, kronecker, take
from gpcalib.kernels.separable import SeparableKernel, SpatialKernel, private_spatial
from gpcalib.model.priors import Belief, Prior, Values, read_belief, read_scales
from gpcalib.model.term import Grid, Site, Term
from gpcalib.numerics.copying import snapshot
from gpcalib.numerics.linalg import eye_like

__all__ = ["Discrepancy", "SeparableDiscrepancy"]

# Log-normal defaults, as (median, sd of the logarithm). docs/validation.md tells how they fare.
DEFAULT_SD = 0.4, 0.8  # of each response's spread
DEFAULT_LENGTHSCALE = 0.6, 0.7  # of each input's range

_RELATED = 0.7  # mean |correlation| between clusters of responses that are joined
_OFFSET_VARIANCE = 100.0  # of a constant mean, in squared spreads, about the measurements' own mean
_JITTER = 1e-12  # relative to δ's variance; a smooth R is singular to rounding


@dataclass(frozen=True, kw_only=True, eq=False)
class Discrepancy:
    """δ ~ GP(0, Σ_δ ⊗ R_δ) (Eq. 5). A number fixes a value; a distribution leaves it uncertain.

    Args:
        sd: in each response's units: one value for all, or a mapping by response. Unstated ones
            are log-normal, with a median of 40% of the response's spread.
        correlation: between responses: one value for all pairs, a matrix, or an `LKJCholesky`.
            Unstated, it is uniform on [0, 1], with the simulator's own correlation among closely
            related responses as its `pattern`; or 0, as in the paper, if every `sd` is fixed.
        pattern: a correlation matrix that one value of `correlation` scales, off the diagonal.
        lengthscale: a fraction of each input's range: one value, or a mapping by input. The
            paper's ω is 1/(2ℓ²). Unstated ones are log-normal with a median of 0.6.
        kernel: `"rbf"` (Eq. 6), `"matern52"`, or a one-output GPyTorch kernel. That is used as
            it stands, on the inputs scaled to the unit cube and divided by any `lengthscale`.
        mean: `"zero"`, or `"constant"` for an unknown offset in each response, integrated out.
    """

    sd: PerName[Belief] = None
    correlation: Belief | TableLike = None
    pattern: TableLike = None
    lengthscale: PerName[Belief] = None
    kernel: str | Kernel = "rbf"
    mean: str = "zero"

    def __post_init__(self) -> None:
        check_choice(self.mean, ("zero", "constant"), "mean")
        if not isinstance(self.kernel, Kernel):
            check_family(self.kernel)
        vars(self).update(snapshot(vars(self)))

    def by_name(self, emulator: Emulator) -> "Discrepancy":
        """The same beliefs, with whatever went by position tied to the emulator's names."""
        responses, matrices = emulator.responses, {}
        for field in ("correlation", "pattern"):
            if _is_matrix(stated := getattr(self, field)):
                matrix = read_matrix(stated, responses, field).numpy()
                matrices[field] = pd.DataFrame(matrix, responses, responses)
        return replace(
            self,
            sd=named(self.sd, responses, "sd", "response"),
            lengthscale=named(self.lengthscale, emulator.input_space.names, "lengthscale", "input"),
            **matrices,
        )


class SeparableDiscrepancy(Term):
    """Σ_δ ⊗ R_δ, by a `SeparableKernel` evaluated at batches of sampled Σ and length scales.

    Attributes:
        pattern: the matrix that a scalar correlation multiplies.
    """

    def __init__(self, stated: Discrepancy, emulator: Emulator) -> None:
        self.stated, responses, inputs = stated, emulator.responses, emulator.input_space.names
        device, lengthscale = emulator.scale.device, stated.lengthscale
        if isinstance(stated.kernel, Kernel):
            spatial = private_spatial(stated.kernel, len(inputs), device)
            lengthscale = 1.0 if lengthscale is None else lengthscale
        else:
            spatial = SpatialKernel(stated.kernel).to(emulator.scale)
            spatial.lengthscale = emulator.scale.new_ones(())  # the sites scale the points
        self.kernel = (
            SeparableKernel(spatial, len(responses)).to(emulator.scale).requires_grad_(False)
        )
        self.sd = read_scales(stated.sd, "sd", responses, "response", emulator.scale, DEFAULT_SD)
        ones = emulator.scale.new_ones(len(inputs))
        self.lengthscale = read_scales(
            lengthscale, "lengthscale", inputs, "input", ones, DEFAULT_LENGTHSCALE
        )
        correlation, pattern = stated.correlation, stated.pattern
        if correlation is None and pattern is None and not self.sd.size:
            correlation = 0.0
        elif correlation is None:
            correlation = Uniform(0.0, 1.0)
            pattern = _like_the_simulator(emulator) if pattern is None else pattern
        self.correlation, self.pattern = _correlation(correlation, pattern, emulator)

    def resolved(self) -> Discrepancy:
        """The beliefs with their defaults written out."""
        stated: dict[str, Any] = {"sd": self.sd.beliefs, "lengthscale": self.lengthscale.beliefs}
        if not isinstance(self.correlation.beliefs, Distribution):
            stated |= {"correlation": self.correlation.beliefs[0], "pattern": self.pattern}
        return replace(self.stated, **stated)

    def sites(self, emulator: Emulator) -> dict[str, Site]:
        return {
            "discrepancy_sd": Site(self.sd, "response", "discrepancy"),
            "discrepancy_correlation": Site(self.correlation),
            "discrepancy_lengthscale": Site(self.lengthscale, "input"),
        }

    def involved(self, responses: Sequence[int], noisy: Sequence[int]) -> dict[str, Sequence[int]]:
        related = self.pattern[list(responses)][:, list(responses)].triu(1).any()
        return {"discrepancy_sd": responses} | ({} if related else {"discrepancy_correlation": []})

    def links(self) -> Tensor:
        return self.pattern.cpu() != 0

    def sigma(self, values: Values, grid: Grid) -> Tensor:
        """Σ_δ among the grid's standardised responses.

        The correlation is one number, or the flattened root of a matrix over all the responses or
        over the grid's alone.
        """
        index, stated = grid.responses, values["discrepancy_correlation"]
        sd = (take(values["discrepancy_sd"], index) / grid.scale).unsqueeze(-1)
        if (side := math.isqrt(stated.shape[-1])) > 1:
            root = stated.unflatten(-1, (side, side))
            root = sd * (root if side == len(index) else root[..., index, :])
            return root @ root.mT
        pattern = self.pattern[index[:, None], index]
        return sd * sd.mT * torch.where(eye_like(pattern) == 1, 1.0, stated.unsqueeze(-1) * pattern)

    def standardised_covariance(
        self, values: Values, grid: Grid, rows: Cells, columns: Cells
    ) -> Tensor:
        sigma, lengthscale = self.sigma(values, grid), values["discrepancy_lengthscale"]
        covariance = self.kernel.entries(
            grid.x, grid.x, rows, columns, sigma=sigma, lengthscale=lengthscale, jitter=_JITTER
        )
        if self.stated.mean == "constant":
            level = 1 + 1e-2 * _JITTER * torch.eye(grid.x.shape[-2]).to(sigma)
            covariance += kronecker(_OFFSET_VARIANCE * eye_like(sigma), level[None], rows, columns)
        return covariance

    def values_of(self, sd: Tensor, root: Tensor, lengthscale: Tensor, grid: Grid) -> Values:
        """The sites, from batches of standardised sds of the grid's responses and the rest."""
        sd = self.sd.typical.repeat(len(sd), 1).index_copy(-1, grid.responses, sd * grid.scale)
        return {
            "discrepancy_sd": sd,
            "discrepancy_correlation": root.flatten(-2),
            "discrepancy_lengthscale": lengthscale,
        }


def _is_matrix(stated: Any) -> bool:
    return isinstance(stated, list | tuple) or int(getattr(stated, "ndim", 0)) > 0


def _correlation(stated: Any, pattern: Any, emulator: Emulator) -> tuple[Prior, Tensor]:
    """The site, and the pattern that it multiplies. An LKJ site is a flattened root instead."""
    m, device = emulator.num_outputs, emulator.scale.device
    is_matrix = _is_matrix(stated)
    is_lkj = isinstance(stated, Distribution) and len(stated.event_shape) > 1
    if (is_matrix or is_lkj) and pattern is not None:
        raise ValueError("pattern goes with a correlation that is one number or its distribution")
    if is_matrix:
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


def _like_the_simulator(emulator: Emulator) -> Tensor:
    """Responses that move together in the simulator are taken to be wrong together.

    Treating them as independent would count one piece of missing physics as several pieces of
    evidence. Weakly related clusters stay independent, which keeps their matrices small.
    """
    m = emulator.num_outputs
    identity = torch.eye(m).to(emulator.scale)
    if m == 1:
        return identity
    y = emulator.survey()
    varies = y.std(0) > 1e-6
    matrix = torch.corrcoef(y.mT).nan_to_num() * varies * varies[:, None]
    distance = (1 - matrix.abs()).clamp_min(0)[*torch.triu_indices(m, m, 1)].cpu()
    tree = hierarchy.linkage(distance.numpy(), "average")
    cluster = y.new_tensor(hierarchy.fcluster(tree, 1 - _RELATED, "distance"))
    return torch.where(identity == 1, 1.0, matrix * (cluster[:, None] == cluster))
