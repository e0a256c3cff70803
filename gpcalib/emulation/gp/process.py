"""One Σ⊗R Gaussian process conditioned on runs, with B integrated out and Σ profiled out."""

import torch
from torch import Tensor

from gpcalib.emulation.gp.factors import CrossedFactor, DenseFactor
from gpcalib.emulation.gp.families import Family, ProductFamily
from gpcalib.emulation.gp.runs import Runs
from gpcalib.kernels.correlation import correlation_slopes
from gpcalib.numerics.batching import chunk_size
from gpcalib.numerics.linalg import cholesky, eye_like, half_log_det, inverse_root

__all__ = ["Process", "loss_and_gradient"]

Columns = list[int] | slice
_ALL = slice(None)

# Keeps the logarithm finite for a response that the mean fits exactly.
_SCATTER_FLOOR = 1e-24


class Process:
    """Generalised least squares for Eq. 4.

    Args:
        raw: the family's hyperparameters followed by the log nugget; one vector or a batch.
        parts: the runs' correlation in x and in θ, where the caller has it already.
    """

    def __init__(
        self, runs: Runs, family: Family, raw: Tensor, parts: tuple[Tensor, Tensor] | None = None
    ) -> None:
        self.runs, self.family, self.raw, self.nugget = runs, family, raw, raw[..., -1].exp()
        self.points = runs.x, runs.theta
        parts = parts or family.parts(raw[..., :-1], self.points, self.points)
        self.factor = (CrossedFactor if runs.crossed else DenseFactor)(*parts, self.nugget)
        basis, y = self.factor.whiten(runs.basis), self.factor.whiten(runs.y)
        root = cholesky(basis.mT @ basis)
        self.trend_root = inverse_root(root).mT
        basis = basis @ self.trend_root
        coefficients = basis.mT @ y
        residual = y - basis @ coefficients
        self.coefficients = self.trend_root @ coefficients
        self.scatter = residual.mT @ residual
        self.scatter = self.scatter + _SCATTER_FLOOR * eye_like(self.scatter)
        self.weights = self.factor.finish_solve(torch.cat([residual, basis], -1))
        """R⁻¹(Y − HB), then R⁻¹H(HᵀR⁻¹H)^(−½)."""
        self.half_log_det = self.factor.half_log_det + half_log_det(root)

    @property
    def size(self) -> int:
        return self.scatter.shape[-1]

    def losses(self) -> Tensor:
        """Each response's negative restricted log likelihood, up to a constant."""
        scatter = self.scatter.diagonal(dim1=-2, dim2=-1)
        return self.runs.dof / 2 * scatter.log() + self.half_log_det.unsqueeze(-1)

    def shrunk_scatter(self, shrinkage: float) -> Tensor:
        """Pulls the correlations towards zero, which no change of units affects."""
        return self.scatter * (1 - shrinkage * (1 - eye_like(self.scatter)))

    def joint_loss(self, root: Tensor) -> Tensor:
        """The same for all the responses together, from the scatter's Cholesky factor."""
        return self.runs.dof * half_log_det(root) + self.size * self.half_log_det

    def mean(self, x: Tensor, theta: Tensor, columns: Columns = _ALL) -> Tensor:
        """`... x n x k`, for k `columns` of the responses."""
        cross = self.family.parts(self.raw[..., :-1], (x, theta), self.points)
        basis = self.runs.basis_at(x, theta)
        trend = basis @ self.coefficients[..., : basis.shape[-1], columns]
        return trend + self.factor.project(*cross, self.weights[..., : self.size][..., columns])

    def slopes(self, x: Tensor, theta: Tensor, columns: Columns = _ALL) -> Tensor:
        """Of the mean at one θ, by each parameter: `... x r x n x k`."""
        assert isinstance(self.family, ProductFamily)
        name, runs = self.family.kernel.family, self.runs
        for_x, for_theta = self.raw[:-1].exp().split(self.family.sizes)
        by_x = self.family.of_x.between(x, runs.x, for_x)
        folded = self.factor.fold(by_x, self.weights[:, : self.size][:, columns])
        slopes = correlation_slopes(
            name, theta[..., 0, :], runs.theta, for_theta, folded.flatten(-2)
        )
        slopes = slopes.unflatten(-1, folded.shape[-2:])
        if runs.mean == "constant":
            return slopes
        trend = slopes.new_zeros(1 + sum(self.family.sizes), self.size)
        trend[runs.terms] = self.coefficients[: len(runs.terms)]
        return slopes + trend[-len(for_theta) :, None, columns]

    def predict(self, x: Tensor, theta: Tensor, columns: Columns = _ALL) -> tuple[Tensor, Tensor]:
        """The mean, and the `... x n x n` matrix that multiplies Σ, without the nugget."""
        raw = self.raw[..., :-1]
        cross = self.family.parts(raw, (x, theta), self.points)
        basis = self.runs.basis_at(x, theta)
        terms = basis.shape[-1]
        own, of_trend = self.weights.tensor_split([self.size], -1)
        projected = self.factor.project(*cross, torch.cat([own := own[..., columns], of_trend], -1))
        mean, trend_error = projected.tensor_split([own.shape[-1]], -1)
        mean = mean + basis @ self.coefficients[..., :terms, columns]
        trend_error = basis @ self.trend_root[..., :terms, :] - trend_error
        left = self.family.among(raw, (x, theta)) - self.factor.explained(*cross)
        if trend_error.shape[-1] > 1:
            return mean, left + trend_error @ trend_error.mT
        trend_error = trend_error.contiguous()
        return mean, torch.addcmul(left, trend_error, trend_error.mT)

    def held_out(self) -> tuple[Tensor, Tensor]:
        """Errors `2 x N x k` and unscaled variances `2 x N`: leaving out each cell, and its run."""
        cells = self.runs.cells_by_run()
        errors = self.runs.y.new_full((2, *self.runs.y.shape), torch.nan)
        variance = errors[..., 0].clone()
        size = chunk_size(cells.shape[-1] ** 2, cells.device)
        for own, inverse in zip(
            cells.split(size), self.factor.inverse_blocks(cells, size), strict=True
        ):
            present = (own >= 0) & (self.runs.row[own] >= 0)
            weights, trend = self.weights[own].tensor_split([self.size], -1)
            coupled = present[:, :, None] & present[:, None, :]
            precision = torch.where(coupled, inverse - trend @ trend.mT, eye_like(inverse))
            covariance = torch.cholesky_inverse(cholesky(precision))
            alone, together = (t.diagonal(dim1=-2, dim2=-1) for t in (1 / precision, covariance))
            errors[:, own[present]] = torch.stack(
                [alone[..., None] * weights, covariance @ weights]
            )[:, present]
            variance[:, own[present]] = torch.stack([alone, together])[:, present]
        return errors, variance


def loss_and_gradient(
    runs: Runs, family: Family, raw: Tensor, *, joint: bool
) -> tuple[Tensor, Tensor]:
    """The profile loss at a batch of hyperparameters: Eq. 4 if `joint`, else with Σ diagonal."""
    with torch.enable_grad():
        raw = raw.detach().requires_grad_()
        parts = family.parts(raw[:, :-1], (runs.x, runs.theta), (runs.x, runs.theta))
    with torch.no_grad():
        process = Process(runs, family, raw, parts)
        root = cholesky(process.shrunk_scatter(0.0 if joint else 1.0))
        weights, trend = process.weights.tensor_split([process.size], -1)
        weights = weights @ inverse_root(root).mT
        outer = torch.cat([runs.dof**0.5 * weights, process.size**0.5 * trend], -1)
        *slopes, for_nugget = process.factor.pull_back(*parts, process.size, outer)
    with torch.enable_grad():
        # One scalar, because passing gradients to autograd makes torch import SymPy.
        pairs = zip(parts, slopes, strict=True)
        total = sum((a.flatten() @ b.flatten() for a, b in pairs if a.requires_grad), 0 * raw.sum())
    (gradient,) = torch.autograd.grad(total, raw)
    gradient[:, -1] = for_nugget * process.nugget
    return process.joint_loss(root), gradient / 2
