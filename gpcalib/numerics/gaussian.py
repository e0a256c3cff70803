"""A batch of Gaussians: the one place where measurements' covariances are factored."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gpcalib.numerics.linalg import (
    LOG_TWO_PI,
    cholesky,
    eye_like,
    half_log_det,
    under_torch_func,
    whiten,
)

__all__ = ["Gaussian", "IndependentGaussian"]


class Gaussian:
    """Independent blocks, with a mean `... x blocks x side` and covariances that broadcast to it.

    Methods work block by block, and keep that dimension. Only `condition` pools the blocks.
    """

    def __init__(self, mean: Tensor, covariance: Tensor) -> None:
        self.mean, self.covariance = mean, covariance

    @cached_property
    def _factor(self) -> Tensor:
        return cholesky(self.covariance)

    @property
    def variance(self) -> Tensor:
        return self.covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0)

    @property
    def half_log_det(self) -> Tensor:
        return half_log_det(self._factor)

    def log_prob(self, y: Tensor) -> Tensor:
        if under_torch_func():
            return _log_density(y - self.mean, self.covariance)[0]
        return _LogDensity.apply(y - self.mean, self.covariance)

    def whiten(self, columns: Tensor) -> Tensor:
        """L⁻¹B for `... x side x columns`, where LLᵀ is the covariance."""
        return whiten(self._factor, columns)

    def colour(self, columns: Tensor) -> Tensor:
        """LB."""
        return self._factor @ columns

    def solve(self, columns: Tensor) -> Tensor:
        """(LLᵀ)⁻¹B."""
        return self.unwhiten(self.whiten(columns))

    def unwhiten(self, columns: Tensor) -> Tensor:
        """L⁻ᵀB, which turns standard scores into draws if LLᵀ is a precision."""
        return torch.linalg.solve_triangular(self._factor.mT, columns, upper=True)

    def scores(self, y: Tensor) -> Tensor:
        """The standard normal scores from which `sample` would make `y`."""
        return self.whiten((y - self.mean).unsqueeze(-1)).squeeze(-1)

    def sample(self, scores: Tensor) -> Tensor:
        return self.mean + (self._factor * scores.unsqueeze(-2)).sum(-1)

    def apart(self, mean: Tensor) -> "Gaussian":
        """With another mean `... x blocks x side`, and each block as a Gaussian of its own."""
        return Gaussian(mean.unsqueeze(-2), self.covariance.unsqueeze(-3))

    def select(self, index: Tensor) -> "Gaussian":
        """The same entries of every block."""
        return Gaussian(self.mean[..., index], self.covariance[..., index[:, None], index])

    def masked(self, kept: Tensor) -> "Gaussian":
        """Entries outside `blocks x side` become independent standard normals."""
        both = kept.unsqueeze(-1) & kept.unsqueeze(-2)
        return Gaussian(self.mean * kept, self.covariance.where(both, eye_like(self.covariance)))

    def condition(self, y: Tensor, targets: "Gaussian", cross: Tensor) -> "Gaussian":
        """`targets`, given that all these blocks came out as `y`.

        Args:
            cross: each block's covariance with all the targets, `... x blocks x side x targets`.
                The result keeps only the covariance within each of the targets' own blocks.
        """
        gain, shape = self.whiten(cross).flatten(-3, -2), targets.mean.shape[-2:]
        shift = (self.scores(y).flatten(-2).unsqueeze(-2) @ gain).squeeze(-2)
        gain = gain.unflatten(-1, shape).movedim(-2, -3)
        return Gaussian(
            targets.mean + shift.unflatten(-1, shape), targets.covariance - gain.mT @ gain
        )

    def leave_one_out(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Each entry's mean and variance, given the others."""
        precision = self.solve(eye_like(self.covariance))
        variance = 1 / precision.diagonal(dim1=-2, dim2=-1)
        return y - variance * (precision * (y - self.mean).unsqueeze(-2)).sum(-1), variance


class IndependentGaussian(Gaussian):
    """The same with a diagonal covariance, which is spelled out only on request."""

    def __init__(self, mean: Tensor, variance: Tensor) -> None:
        self.mean, self._variance = mean, variance

    @cached_property
    def covariance(self) -> Tensor:  # type: ignore[override]
        return torch.diag_embed(self._variance)

    @property
    def variance(self) -> Tensor:
        return self._variance

    def log_prob(self, y: Tensor) -> Tensor:
        squares = (y - self.mean).square() / self._variance
        return -0.5 * (squares.sum(-1) + (self._variance.log() + LOG_TWO_PI).sum(-1))

    def whiten(self, columns: Tensor) -> Tensor:
        return columns * self._variance.rsqrt().unsqueeze(-1)

    def sample(self, scores: Tensor) -> Tensor:
        return self.mean + self._variance.sqrt() * scores

    def apart(self, mean: Tensor) -> Gaussian:
        return IndependentGaussian(mean.unsqueeze(-2), self._variance.unsqueeze(-2))


def _log_density(residual: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The value, with the factor and the whitened residual behind it."""
    factor = cholesky(covariance)
    white = whiten(factor, residual.unsqueeze(-1))
    constant = residual.shape[-1] * LOG_TWO_PI
    value = -0.5 * (white.squeeze(-1).square().sum(-1) + constant) - half_log_det(factor)
    return value, factor, white


class _LogDensity(torch.autograd.Function):
    """The gradient is ½(ααᵀ − K⁻¹) with α = K⁻¹r, far cheaper than autograd through Cholesky."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, covariance: Tensor) -> Tensor:
        value, factor, white = _log_density(residual, covariance)
        ctx.save_for_backward(residual, covariance, factor, white)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        residual, covariance, factor, white = ctx.saved_tensors
        if torch.is_grad_enabled():  # a higher derivative will need to see through the factor
            _, factor, white = _log_density(residual, covariance)
        weights = torch.linalg.solve_triangular(factor.mT, white, upper=True)
        by_covariance = None
        if ctx.needs_input_grad[1]:
            by_covariance = torch.addcmul(torch.cholesky_inverse(factor).mT, weights, -weights.mT)
            by_covariance = by_covariance * (-0.5 * upstream[..., None, None])
        return -upstream.unsqueeze(-1) * weights.squeeze(-1), by_covariance
