"""Beliefs about the simulator's discrepancy δ, and about the measurement noise."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from gpytorch.kernels import Kernel
from pyro.distributions import LogNormal, Uniform
from scipy.cluster import hierarchy
from torch import Tensor
from torch.distributions import Distribution, constraints

from gpcalib.calibration.priors import Prior, read_belief
from gpcalib.data.names import check_choice
from gpcalib.data.tables import by_name, named, read_matrix
from gpcalib.emulation.base import Emulator
from gpcalib.kernels.correlation import check_family
from gpcalib.numerics.copying import snapshot

__all__ = ["Discrepancy", "noise_prior"]

# Log-normal defaults, as (median, sd of the logarithm). docs/validation.md tells how they fare.
DEFAULT_SD = 0.4, 0.8  # of each response's spread
DEFAULT_LENGTHSCALE = 0.6, 0.7  # of each input's range
DEFAULT_NOISE_SD = 0.03, 1.5  # of each response's spread

_RELATED = 0.7  # mean |correlation| between clusters of responses that are joined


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

    sd: Any = None
    correlation: Any = None
    pattern: Any = None
    lengthscale: Any = None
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

    def priors(self, emulator: Emulator) -> tuple[dict[str, Prior], Tensor]:
        """The beliefs by Pyro site, and the matrix that the site for the correlation multiplies."""
        inputs, lengthscale = emulator.input_space.names, self.lengthscale
        if isinstance(self.kernel, Kernel) and lengthscale is None:
            lengthscale = 1.0
        each = by_name(self.sd, emulator.responses, "sd", "response")
        sd = _scales(each, "sd", emulator.responses, emulator.scale, DEFAULT_SD)
        each = by_name(lengthscale, inputs, "lengthscale", "input")
        ones = emulator.scale.new_ones(len(inputs))
        stated, pattern = self.correlation, self.pattern
        if stated is None and pattern is None and not sd.size:
            stated = 0.0
        elif stated is None:
            stated = Uniform(0.0, 1.0)
            pattern = _like_the_simulator(emulator) if pattern is None else pattern
        correlation, pattern = _correlation(stated, pattern, emulator)
        sites = {
            "discrepancy_sd": sd,
            "discrepancy_correlation": correlation,
            "discrepancy_lengthscale": _scales(
                each, "lengthscale", inputs, ones, DEFAULT_LENGTHSCALE
            ),
        }
        return sites, pattern


def noise_prior(stated: Any, emulator: Emulator) -> Prior:
    each = by_name(stated, emulator.responses, "noise_sd", "response")
    return _scales(each, "noise_sd", emulator.responses, emulator.scale, DEFAULT_NOISE_SD)


def _scales(
    stated: list[Any],
    argument: str,
    names: tuple[str, ...],
    unit: Tensor,
    default: tuple[float, float],
) -> Prior:
    """Beliefs about positive quantities. Only a discrepancy's sd may be zero."""
    median, width = default
    beliefs = [
        LogNormal((median * size).log(), size.new_tensor(width), validate_args=False)
        if belief is None
        else read_belief(belief, f"{argument} of {name!r}", unit.device)
        for belief, name, size in zip(stated, names, unit, strict=True)
    ]
    prior = Prior(beliefs, unit.device)
    for name, least in zip(names, prior.spread_of_values.amin(0).tolist(), strict=True):
        if least < 0 or (least == 0 and argument != "sd"):
            raise ValueError(f"{argument} of {name!r} must be positive, but reaches {least:g}")
    return prior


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
    for end in prior.spread_of_values.aminmax():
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
