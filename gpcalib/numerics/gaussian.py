"""Batched Gaussian algebra on dense matrices."""

import math
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "LOG2_E",
    "LOG_TWO_PI",
    "cholesky",
    "covariance_of",
    "eye_like",
    "half_log_det",
    "inverse_root",
    "log_density",
    "psd_root",
    "under_torch_func",
    "whiten",
]

LOG_TWO_PI = math.log(2 * math.pi)
LOG2_E = 1 / math.log(2)
"""Hot loops use `exp2` and `rsqrt`: torch's own code, and on some CPUs much the faster."""


def eye_like(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor. Members that rounding made indefinite get relative jitter.

    Jitter goes only to those members, so a result never depends on the rest of its batch.
    A member that still fails is NaN.
    """
    # The transpose of a symmetric matrix is already in LAPACK's layout.
    factor, failed = torch.linalg.cholesky_ex(matrix.mT)
    if not failed.any():
        return factor
    jitter = torch.zeros_like(failed, dtype=matrix.dtype)
    diagonal = torch.diag_embed(matrix.diagonal(dim1=-2, dim2=-1))
    for level in (1e-12, 1e-10, 1e-8, 1e-6):
        jitter = jitter.masked_fill(failed != 0, level)
        factor, failed = torch.linalg.cholesky_ex(matrix + jitter[..., None, None] * diagonal)
        if not failed.any():
            break
    return factor.masked_fill((failed != 0)[..., None, None], math.nan)


def whiten(factor: Tensor, columns: Tensor) -> Tensor:
    """L⁻¹B, without copying a factor that several leading batch members of B share."""
    shared = columns.dim() - factor.dim()
    if shared <= 0:
        return torch.linalg.solve_triangular(factor, columns, upper=False)
    stacked = columns.flatten(0, shared - 1).movedim(0, -2)
    white = torch.linalg.solve_triangular(factor, stacked.flatten(-2), upper=False)
    white = white.unflatten(-1, stacked.shape[-2:]).movedim(-2, 0)
    return white.unflatten(0, columns.shape[:shared])


def inverse_root(factor: Tensor) -> Tensor:
    """L⁻¹."""
    return torch.linalg.solve_triangular(factor, eye_like(factor), upper=False)


def half_log_det(factor: Tensor) -> Tensor:
    """½ log|LLᵀ|."""
    return factor.diagonal(dim1=-2, dim2=-1).contiguous().log().sum(-1)


def psd_root(matrix: Tensor) -> Tensor:
    """The symmetric square root of a matrix that may be singular."""
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * values.clamp_min(0).sqrt().unsqueeze(-2)) @ vectors.mT


def covariance_of(points: Tensor) -> Tensor:
    """The unbiased covariance of `... x count x dimension` points."""
    centred = points - points.mean(-2, keepdim=True)
    return centred.mT @ centred / (points.shape[-2] - 1)


def under_torch_func() -> bool:
    """Whether a `torch.func` transform is running. Those need plain operations."""
    return torch._C._are_functorch_transforms_active()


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


def log_density(residual: Tensor, covariance: Tensor) -> Tensor:
    """log N(residual; 0, covariance) for `... x n` and `... x n x n`, which broadcast."""
    if under_torch_func():
        return _log_density(residual, covariance)[0]
    return _LogDensity.apply(residual, covariance)
