"""Batched algebra on dense matrices."""

import math

import torch
from torch import Tensor

__all__ = [
    "LOG2_E",
    "LOG_TWO_PI",
    "cholesky",
    "correlation_of",
    "covariance_of",
    "eye_like",
    "half_log_det",
    "inverse_root",
    "pivots",
    "principal_components",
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


def pivots(covariance: Tensor, variance: float, most: int) -> Tensor:
    """Entries taken greedily, until given those none has more than `variance`; at least one."""
    left, chosen = covariance.diagonal().clone(), list[int]()
    factor = covariance.new_zeros(min(most, len(left)), len(left))
    least = max(variance, 1e-13 * float(left.max()))
    for count, column in enumerate(factor):
        if left[pivot := int(left.argmax())] <= least and chosen:
            break
        column += (covariance[pivot] - factor[:count, pivot] @ factor[:count]) / left[pivot].sqrt()
        left, chosen = (left - column.square()).nan_to_num(), [*chosen, pivot]
    return torch.tensor(chosen, device=left.device)


def principal_components(rows: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Scores `count x k` and orthonormal directions `k x length`, largest first; at least one.

    They come from the smaller Gram matrix, so those under 1e-7 of the first are left out.
    """
    is_wide = len(rows) < rows.shape[-1]
    values, vectors = torch.linalg.eigh(rows @ rows.mT if is_wide else rows.mT @ rows)
    count = max(1, min(most, int((values > 1e-14 * values[-1]).sum())))
    vectors = vectors[:, -count:].flip(-1)
    directions = (
        torch.nn.functional.normalize(vectors.mT @ rows, eps=1e-300) if is_wide else vectors.mT
    )
    return rows @ directions.mT, directions


def correlation_of(covariance: Tensor) -> Tensor:
    sd = covariance.diagonal(dim1=-2, dim2=-1).sqrt()
    return covariance / sd.unsqueeze(-1) / sd.unsqueeze(-2)


def covariance_of(points: Tensor) -> Tensor:
    """The unbiased covariance of `... x count x dimension` points."""
    centred = points - points.mean(-2, keepdim=True)
    return centred.mT @ centred / (points.shape[-2] - 1)


def under_torch_func() -> bool:
    """Whether a `torch.func` transform is running. Those need plain operations."""
    return torch._C._are_functorch_transforms_active()
