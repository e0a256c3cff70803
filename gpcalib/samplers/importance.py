"""Importance sampling of many problems on one shared set of nodes."""

import torch
from torch import Tensor

from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import LOG2_E, LOG_TWO_PI, eye_like

__all__ = ["QuadraticFeatures", "WeightedSums", "log_sum_exp"]


class QuadraticFeatures:
    """Writes log N(y; μ, LLᵀ) as features(y) · coefficients(μ, L), so all pairs take one product.

    Vectors are `... x blocks x side`. The features are taken after whitening by `envelope`, which
    should describe all the y; that limits cancellation.
    """

    def __init__(self, envelope: Gaussian) -> None:
        self.envelope, self.root = envelope, envelope.colour(eye_like(envelope.covariance))
        side = self.root.shape[-1]
        self.rows, self.columns = torch.triu_indices(side, side, device=self.root.device)
        self.multiplicity = torch.where(self.rows == self.columns, -0.5, -1.0).to(self.root)

    def features(self, y: Tensor) -> Tensor:
        white = self.envelope.scores(y)
        products = white[..., self.rows] * white[..., self.columns] * self.multiplicity
        return torch.cat([products, white, torch.ones_like(y[..., :1])], -1)

    def coefficients(self, node: Gaussian) -> tuple[Tensor, Tensor]:
        """Each block's coefficients, and the size of the terms that cancel in a log density."""
        side = self.root.shape[-1]
        mapping = node.whiten(self.root)
        offset = node.scores(self.envelope.mean)
        precision, linear = mapping.mT @ mapping, -(offset.unsqueeze(-2) @ mapping).squeeze(-2)
        upper = (self.rows * side + self.columns).expand(*precision.shape[:-2], -1)
        products = precision.flatten(-2).gather(-1, upper).expand(*linear.shape[:-1], -1)
        level = -0.5 * (offset.square().sum(-1) + side * LOG_TWO_PI) - node.half_log_det
        size = precision.diagonal(dim1=-2, dim2=-1).sum((-2, -1))
        return torch.cat([products, linear, level.unsqueeze(-1)], -1), size


def _exp_(exponent: Tensor) -> Tensor:
    """In place. The bound avoids subnormal numbers, which are slow."""
    return exponent.clamp_min_(-40).mul_(LOG2_E).exp2_()


def log_sum_exp(values: Tensor, dim: int) -> Tensor:
    """Overwrites `values`, and takes under half the time of `torch.logsumexp`."""
    top = values.amax(dim, keepdim=True)
    return _exp_(values.sub_(top)).sum(dim).log_().add_(top.squeeze(dim))


class WeightedSums:
    """Running sums of weighted statistics for each problem, and each of several sets of nodes."""

    def __init__(self, sets: int, problems: int, statistics: int, like: Tensor) -> None:
        self.top = like.new_full((problems,), -1e35)
        self.sums = like.new_zeros(problems, sets, statistics)
        self.squares = like.new_zeros(problems)

    def weigh(self, rows: Tensor, log_weight: Tensor) -> Tensor:
        """Turns `len(rows) x nodes` log weights into weights, in place, on the sums' scale."""
        top = torch.maximum(self.top[rows], log_weight.amax(-1))
        shrink = (self.top[rows] - top).exp()
        weight = _exp_(log_weight.sub_(top[:, None]))
        self.sums[rows] *= shrink[:, None, None]
        squares = torch.linalg.vector_norm(weight, dim=-1).square()
        self.squares[rows] = self.squares[rows] * shrink.square() + squares
        self.top[rows] = top
        return weight

    def effective_nodes(self) -> Tensor:
        """Kish's effective sample size. The first statistic must be the weight itself."""
        found = self.sums[..., 0].sum(-1).square() / self.squares
        return found.masked_fill(self.top < -1e29, 0).nan_to_num(0)
