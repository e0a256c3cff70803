"""Beliefs about the simulator's discrepancy δ, and about the measurement noise."""

from dataclasses import dataclass
from typing import Any

import torch
from gpytorch.kernels import Kernel
from pyro.distributions import LogNormal
from torch import Tensor
from torch.distributions import Distribution, constraints

from gpcalib.calibration.priors import Prior, read_belief
from gpcalib.data.names import check_choice
from gpcalib.data.tables import by_name, read_matrix
from gpcalib.emulation.base import Emulator
from gpcalib.kernels.correlation import check_family

__all__ = ["Discrepancy", "noise_prior"]

# Log-normal defaults, as (median, sd of the logarithm). docs/validation.md tells how they fare.
DEFAULT_SD = 0.4, 0.8  # of each response's spread
DEFAULT_LENGTHSCALE = 0.6, 0.7  # of each input's range
DEFAULT_NOISE_SD = 0.03, 1.5  # of each response's spread


@dataclass(frozen=True, kw_only=True, eq=False)
class Discrepancy:
    """δ ~ GP(0, Σ_δ ⊗ R_δ) (Eq. 5). A number fixes a value; a distribution leaves it uncertain.

    Args:
        sd: in each response's units: one value for all, or a mapping by response. Unstated ones
            are log-normal, with a median of 40% of the response's spread.
        correlation: between responses: one value for all pairs, a matrix, or an `LKJCholesky`.
        lengthscale: a fraction of each input's range: one value, or a mapping by input. The
            paper's ω is 1/(2ℓ²). Unstated ones are log-normal with a median of 0.6.
        kernel: `"rbf"` (Eq. 6), `"matern52"`, or a one-output GPyTorch kernel. That is used as
            it stands, on the inputs scaled to the unit cube and divided by any `lengthscale`.
        mean: `"zero"`, or `"constant"` for an unknown offset in each response, integrated out.
    """

    sd: Any = None
    correlation: Any = 0.0
    lengthscale: Any = None
    kernel: str | Kernel = "rbf"
    mean: str = "zero"

    def __post_init__(self) -> None:
        check_choice(self.mean, ("zero", "constant"), "mean")
        if not isinstance(self.kernel, Kernel):
            check_family(self.kernel)

    def priors(self, emulator: Emulator) -> dict[str, Prior]:
        """The beliefs about this emulator's responses and inputs, by Pyro site."""
        inputs, lengthscale = emulator.input_space.names, self.lengthscale
        if isinstance(self.kernel, Kernel) and lengthscale is None:
            lengthscale = 1.0
        sd = by_name(self.sd, emulator.responses, "sd", "response")
        lengthscale = by_name(lengthscale, inputs, "lengthscale", "input")
        ones = emulator.scale.new_ones(len(inputs))
        return {
            "discrepancy_sd": _scales(sd, "sd", emulator.responses, emulator.scale, DEFAULT_SD),
            "discrepancy_correlation": _correlation(self.correlation, emulator),
            "discrepancy_lengthscale": _scales(
                lengthscale, "lengthscale", inputs, ones, DEFAULT_LENGTHSCALE
            ),
        }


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


def _correlation(stated: Any, emulator: Emulator) -> Prior:
    """One number for all pairs, or a flattened m x m root of the matrix."""
    m, device = emulator.num_outputs, emulator.scale.device
    if isinstance(stated, Distribution) and stated.event_shape:
        if stated.event_shape != (m, m) or stated.support is not constraints.corr_cholesky:
            raise ValueError(f"correlation must be an LKJCholesky of dimension {m}, not {stated!r}")
        lkj = read_belief(stated, "correlation", device, joint=True)
        assert isinstance(lkj, Distribution)
        return Prior(lkj, device)
    if isinstance(stated, list | tuple) or getattr(stated, "ndim", 0):
        matrix = read_matrix(stated, emulator.responses, "correlation")
        values, vectors = torch.linalg.eigh(matrix)
        asymmetry = max((matrix - matrix.mT).abs().max(), (matrix.diagonal() - 1).abs().max())
        if asymmetry > 1e-6 or values[0] < -1e-6:
            raise ValueError(
                "correlation must be symmetric and positive semi-definite, with a unit diagonal"
            )
        root = vectors * values.clamp_min(0).sqrt()
        return Prior(root.flatten().tolist() if m > 1 else [0.0], device)
    prior = Prior([read_belief(stated, "correlation", device)], device)
    least = -1 / (m - 1) if m > 1 else -1.0
    for end in prior.spread_of_values.aminmax():
        if not least <= end <= 1:
            raise ValueError(
                f"one correlation for all pairs of {m} responses must lie in [{least:.3g}, 1], "
                f"but reaches {float(end):g}"
            )
    return prior
