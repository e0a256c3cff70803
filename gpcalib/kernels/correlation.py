"""Stationary correlation functions R, as plain tensor functions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpcalib.numerics.linalg import LOG2_E, under_torch_func

__all__ = ["FAMILIES", "check_family", "correlation", "correlation_slopes"]


_SERIES_BELOW = 1e-8  # a squared distance under which Matérn's series is exact to rounding


def _plain_matern52(squared: Tensor) -> Tensor:
    """Smooth at zero, where autograd would see √0, so that every derivative is right."""
    distance = (5 * squared.clamp(_SERIES_BELOW / 2, 1e4)).sqrt()
    exact = (1 + distance + distance.square() / 3) * (-distance).exp()
    return torch.where(squared < _SERIES_BELOW, 1 + squared * (25 / 24 * squared - 5 / 6), exact)


class _Matern52(torch.autograd.Function):
    """The same in place, with its first derivative for free: several times faster in a fit."""

    @staticmethod
    def forward(ctx: Any, squared: Tensor) -> Tensor:
        bounded = squared.clamp(torch.finfo(squared.dtype).tiny ** 0.5, 1e4)
        distance = bounded.rsqrt().mul_(bounded)
        decay = distance.mul(-math.sqrt(5) * LOG2_E).exp2_()
        linear = torch.addcmul(decay, distance, decay, value=math.sqrt(5), out=distance)
        ctx.save_for_backward(squared, linear)
        return torch.addcmul(linear, bounded, decay, value=5 / 3, out=decay)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        squared, linear = ctx.saved_tensors
        if torch.is_grad_enabled():
            plain = _plain_matern52(squared)
            return torch.autograd.grad(plain, squared, upstream, create_graph=True)[0]
        return (upstream * linear).mul_(-5 / 6)


def _matern52(squared: Tensor) -> Tensor:
    # Subclasses, such as the tensors with which Pyro traces dependencies, cannot be an `out`.
    plain = type(squared) is not Tensor or under_torch_func()
    return _plain_matern52(squared) if plain else _Matern52.apply(squared)


def _rbf(squared: Tensor) -> Tensor:
    # The bound keeps products of correlations clear of subnormal numbers, which are slow.
    return squared.clamp_max(400).mul(-0.5 * LOG2_E).exp2()


def _matern52_rate(squared: Tensor) -> Tensor:
    distance = (5 * squared.clamp(_SERIES_BELOW**2, 1e4)).sqrt()
    return (1 + distance) * (math.log2(5 / 3) - LOG2_E * distance).exp2()


FAMILIES = {"rbf": _rbf, "matern52": _matern52}
_RATES = {"rbf": _rbf, "matern52": _matern52_rate}  # −2 dR/ds²


def check_family(kernel: object) -> str:
    if not isinstance(kernel, str) or kernel not in FAMILIES:
        raise ValueError(f"kernel must be 'rbf', 'matern52' or a GPyTorch kernel, not {kernel!r}")
    return kernel


def correlation(
    family: str, left: Tensor, right: Tensor, lengthscale: Tensor, levels: Sequence[int] = ()
) -> Tensor:
    """R between `... x n x d` and `... x n' x d`, for length scales `... x d`.

    With s² = Σₖ (aₖ − bₖ)²/ℓₖ², `"rbf"` is exp(−s²/2), which is Eqs. 3 and 6 with ω = 1/(2ℓ²),
    and `"matern52"` is (1 + √5 s + 5s²/3) exp(−√5 s). A column with a count of `levels` is a
    category: the unit interval is cut into so many, and any two of them are 1 apart.
    """
    if any(levels):
        left, right = _one_hot(left, levels), _one_hot(right, levels)
        widths = torch.tensor(levels, device=left.device).clamp_min(1)
        lengthscale = lengthscale.expand(*lengthscale.shape[:-1], len(levels)).repeat_interleave(
            widths, -1
        )
    if left.shape[-1] == 0:
        return left.new_ones(left.shape[-2], right.shape[-2])
    return FAMILIES[family](_squared_distances(left, right, lengthscale))


def _one_hot(points: Tensor, levels: Sequence[int]) -> Tensor:
    def widened(column: Tensor, count: int) -> Tensor:
        level = (column * count).floor().clamp(0, count - 1)
        return (level == torch.arange(count).to(level)).to(level) * 0.5**0.5 if count else column

    return torch.cat(list(map(widened, points.split(1, -1), levels)), -1)


def correlation_slopes(
    family: str, left: Tensor, right: Tensor, lengthscale: Tensor, weights: Tensor
) -> Tensor:
    """The derivatives of R @ `weights` by each coordinate of points `... x d`: `... x d x columns`.

    `right` is `n' x d`, and `weights` is `... x n' x columns`.
    """
    points = left.reshape(-1, left.shape[-1])
    rates = _RATES[family](_squared_distances(points, right, lengthscale))
    rates, powers = rates.view(*left.shape[:-1], -1), torch.cat([right[:, :1] ** 0, right], -1)
    # Of the three factors, the two that make the smaller array are multiplied first.
    if rates.numel() < weights.numel():
        sums = torch.einsum("...pi,...ic->...pc", rates.unsqueeze(-2) * powers.mT, weights)
    else:
        spread = (powers.unsqueeze(-1) * weights.unsqueeze(-2)).flatten(-2)
        sums = torch.einsum("...i,...ic->...c", rates, spread).unflatten(-1, (powers.shape[-1], -1))
    towards = sums[..., 1:, :] - left.unsqueeze(-1) * sums[..., :1, :]
    return towards / lengthscale.square().unsqueeze(-1)


def _squared_distances(left: Tensor, right: Tensor, lengthscale: Tensor) -> Tensor:
    weight = lengthscale.pow(-2).unsqueeze(-2)
    if left.shape[-1] == 1:
        return (left - right.mT).square() * weight
    # Centring limits the cancellation in |a|² − 2a·b + |b|², which one product computes.
    centre = right[..., :1, :].detach()
    left, right = left - centre, right - centre
    weighted = left * weight
    near, far = (weighted * left).sum(-1, True), (right.square() * weight).sum(-1, True)
    right = right.expand(*far.shape[:-1], -1)
    rows = torch.cat([-2 * weighted, near, torch.ones_like(near)], -1)
    return rows @ torch.cat([right, torch.ones_like(far), far], -1).mT
