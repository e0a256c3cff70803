"""Factorisations of the runs' correlation R + gI, where R is a product of parts in x and in θ."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gpcalib.numerics.linalg import cholesky, half_log_det, whiten

__all__ = ["CrossedFactor", "DenseFactor"]


def _foldable(by_x: Tensor, by_theta: Tensor, weights: Tensor) -> bool:
    """Whether many θ share the settings, so that it pays to fold those into the weights first."""
    shared = by_theta.shape[-2] == 1 and by_x.dim() == weights.dim() == 2
    return shared and math.prod(by_theta.shape[:-1]) >= weights.shape[-1]


def _along(row: Tensor, matrices: Tensor) -> Tensor:
    """Σᵢ row[..., 0, i] matrices[i], as one large product in place of many small ones."""
    return (row.squeeze(-2) @ matrices.flatten(1)).unflatten(-1, matrices.shape[1:])


class DenseFactor:
    """R = R_x ∘ R_θ, by Cholesky."""

    def __init__(self, by_x: Tensor, by_theta: Tensor, nugget: Tensor) -> None:
        matrix = by_x * by_theta
        matrix.diagonal(dim1=-2, dim2=-1).add_(nugget.unsqueeze(-1))
        self.root = cholesky(matrix)
        self.half_log_det = half_log_det(self.root)

    def whiten(self, columns: Tensor) -> Tensor:
        return whiten(self.root, columns)

    def finish_solve(self, white: Tensor) -> Tensor:
        """(R + gI)⁻¹B from `whiten(B)`."""
        return torch.linalg.solve_triangular(self.root.mT, white, upper=True)

    def project(self, by_x: Tensor, by_theta: Tensor, weights: Tensor) -> Tensor:
        """rᵀW for new points whose correlation with the runs is r."""
        if not _foldable(by_x, by_theta, weights):
            return (by_x * by_theta) @ weights
        return _along(by_theta, self.fold(by_x, weights))

    def fold(self, by_x: Tensor, weights: Tensor) -> Tensor:
        """What each run's correlation in θ multiplies in rᵀW: `... x runs x n x columns`."""
        return by_x.mT.unsqueeze(-1) * weights.unsqueeze(-2)

    def explained(self, by_x: Tensor, by_theta: Tensor) -> Tensor:
        """rᵀ(R + gI)⁻¹r."""
        cross = by_x * by_theta
        rows = cross.flatten(0, -2) if self.root.dim() == 2 else cross
        white = torch.linalg.solve_triangular(self.root.mT, rows, upper=True, left=False)
        white = white.reshape(cross.shape)
        return white.square().sum(-1, True) if cross.shape[-2] == 1 else white @ white.mT

    def inverse_blocks(self, cells: Tensor, size: int) -> Iterator[Tensor]:
        """The blocks of (R + gI)⁻¹ for each row of `cells`, `size` rows at a time."""
        inverse = torch.cholesky_inverse(self.root)
        return (inverse[own[:, :, None], own[:, None, :]] for own in cells.split(size))

    def pull_back(
        self, by_x: Tensor, by_theta: Tensor, count: int, outer: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Derivatives by R_x, R_θ and g, given `count`·(R + gI)⁻¹ − `outer outerᵀ` by R + gI."""
        slope = torch.cholesky_inverse(self.root).mT.baddbmm_(outer, outer.mT, beta=count, alpha=-1)
        for_x = slope * by_theta if by_x.requires_grad else by_x
        for_nugget = slope.diagonal(dim1=-2, dim2=-1).sum(-1)
        return for_x, slope.mul_(by_x), for_nugget


class CrossedFactor:
    """R = R_θ ⊗ R_x, by the eigenvectors of each. The methods are those of `DenseFactor`."""

    def __init__(self, by_x: Tensor, by_theta: Tensor, nugget: Tensor) -> None:
        values_x, self.basis_x = torch.linalg.eigh(by_x)
        values_theta, self.basis_theta = torch.linalg.eigh(by_theta)
        self.values_x, self.values_theta = values_x.clamp_min(0), values_theta.clamp_min(0)
        spectrum = self.values_theta[..., None] * self.values_x[..., None, :]
        self.precision = 1 / (spectrum + nugget[..., None, None])
        self.half_log_det = -self.precision.log().sum((-2, -1)) / 2

    def _rotate(self, columns: Tensor, by_theta: Tensor, by_x: Tensor) -> Tensor:
        """(A ⊗ B) `columns`, as `... x θ x x x columns`."""
        lines = columns.unflatten(-2, (by_theta.shape[-1], -1))
        lines = (by_theta @ lines.flatten(-2)).unflatten(-1, lines.shape[-2:])
        return torch.einsum("...ab,...tbc->...tac", by_x, lines)

    def whiten(self, columns: Tensor) -> Tensor:
        rotated = self._rotate(columns, self.basis_theta.mT, self.basis_x.mT)
        return (rotated * self.precision.sqrt().unsqueeze(-1)).flatten(-3, -2)

    def finish_solve(self, white: Tensor) -> Tensor:
        scaled = white * self.precision.sqrt().flatten(-2).unsqueeze(-1)
        return self._rotate(scaled, self.basis_theta, self.basis_x).flatten(-3, -2)

    def project(self, by_x: Tensor, by_theta: Tensor, weights: Tensor) -> Tensor:
        if _foldable(by_x, by_theta, weights):
            return _along(by_theta, self.fold(by_x, weights))
        lines = weights.unflatten(0, (by_theta.shape[-1], -1))
        lines = (by_theta @ lines.flatten(1)).unflatten(-1, lines.shape[1:])
        if by_theta.shape[-2] == 1:
            return by_x @ lines.squeeze(-3)
        return (by_x.unsqueeze(-1) * lines).sum(-2)

    def fold(self, by_x: Tensor, weights: Tensor) -> Tensor:
        lines = weights.unflatten(0, (-1, by_x.shape[-1]))
        return torch.einsum("...na,tac->...tnc", by_x, lines)

    def explained(self, by_x: Tensor, by_theta: Tensor) -> Tensor:
        along_x, along_theta = by_x @ self.basis_x, by_theta @ self.basis_theta
        if by_theta.shape[-2] == 1:
            shares = along_theta.square() @ self.precision
            if by_x.dim() == 2 and len(by_x) <= shares[..., 0].numel():
                return _along(shares, along_x.mT.unsqueeze(-1) * along_x.mT.unsqueeze(-2))
            return (along_x * shares) @ along_x.mT
        white = (along_theta[..., None] * along_x[..., None, :] * self.precision.sqrt()).flatten(-2)
        return white @ white.mT

    def inverse_blocks(self, cells: Tensor, size: int) -> Iterator[Tensor]:
        diagonals = (self.basis_theta.square() @ self.precision).unsqueeze(-2)
        return ((self.basis_x * own) @ self.basis_x.mT for own in diagonals.split(size))

    def pull_back(
        self, by_x: Tensor, by_theta: Tensor, count: int, outer: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        lines = outer.unflatten(-2, self.precision.shape[-2:])
        trace_x = count * self.values_theta.unsqueeze(-2) @ self.precision
        trace_theta = count * self.values_x.unsqueeze(-2) @ self.precision.mT
        for_x = (self.basis_x * trace_x) @ self.basis_x.mT
        for_x -= torch.einsum("ztac,zts,zsbc->zab", lines, by_theta, lines)
        for_theta = (self.basis_theta * trace_theta) @ self.basis_theta.mT
        for_theta -= torch.einsum("ztac,zab->ztbc", lines, by_x).flatten(-2) @ lines.flatten(-2).mT
        for_nugget = count * self.precision.sum((-2, -1)) - outer.square().sum((-2, -1))
        return for_x, for_theta, for_nugget
