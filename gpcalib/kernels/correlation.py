"""Stationary correlation functions R, as plain tensor functions."""

import math
from typing import Any

import torch
from torch import Tensor

from gpcalib.numerics.gaussian import LOG2_E

__all__ = ["FAMILIES", "check_family", "correlation"]


class _Matern52(torch.autograd.Function):
    """As a function of the squared distance it is smooth at zero, where autograd would see √0."""

    @staticmethod
    def forward(ctx: Any, squared: Tensor) -> Tensor:
        squared = squared.clamp(1e-40, 1e4)
        distance = squared.rsqrt().mul_(squared)
        decay = distance.mul(-math.sqrt(5) * LOG2_E).exp2_()
        linear = torch.addcmul(decay, distance, decay, value=math.sqrt(5), out=distance)
        ctx.save_for_backward(linear)
        return torch.addcmul(linear, squared, decay, value=5 / 3, out=decay)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return (upstream * ctx.saved_tensors[0]).mul_(-5 / 6)


def _rbf(squared: Tensor) -> Tensor:
    # The bound keeps products of correlations clear of subnormal numbers, which are slow.
    return squared.clamp(0, 400).mul(-0.5 * LOG2_E).exp2()


FAMILIES = {"rbf": _rbf, "matern52": _Matern52.apply}


def check_family(kernel: object) -> str:
    if not isinstance(kernel, str) or kernel not in FAMILIES:
        raise ValueError(f"kernel must be 'rbf', 'matern52' or a GPyTorch kernel, not {kernel!r}")
    return kernel


def correlation(family: str, left: Tensor, right: Tensor, lengthscale: Tensor) -> Tensor:
    """R between `... x n x d` and `... x n' x d`, for length scales `... x d`.

    With s² = Σₖ (aₖ − bₖ)²/ℓₖ², `"rbf"` is exp(−s²/2), which is Eqs. 3 and 6 with ω = 1/(2ℓ²),
    and `"matern52"` is (1 + √5 s + 5s²/3) exp(−√5 s).
    """
    if left.shape[-1] == 0:
        return left.new_ones(left.shape[-2], right.shape[-2])
    weight = lengthscale.pow(-2).unsqueeze(-2)
    if left.shape[-1] == 1:
        return FAMILIES[family]((left - right.mT).square() * weight)
    # Centring limits the cancellation in |a|² − 2a·b + |b|², which one product computes.
    centre = right[..., :1, :].detach()
    left, right = left - centre, right - centre
    weighted = left * weight
    near, far = (weighted * left).sum(-1, True), (right.square() * weight).sum(-1, True)
    right = right.expand(*far.shape[:-1], -1)
    rows = torch.cat([-2 * weighted, near, torch.ones_like(near)], -1)
    return FAMILIES[family](rows @ torch.cat([right, torch.ones_like(far), far], -1).mT)
