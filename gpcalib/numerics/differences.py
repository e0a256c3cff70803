"""Slopes by finite differences, with steps that suit the function's own roughness.

A function here maps `... x columns` points on the unit cube to `... x m` values.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

__all__ = ["Steps", "choose_steps", "first_order_only", "slope", "with_differences"]

Function = Callable[[Tensor], Tensor]

_LADDER = [3e-5 * 2.5**rung for rung in range(10)]  # up to a ninth of the range
_FINE = 1e-5  # agreement that only a smooth function in double precision reaches
_NEGLIGIBLE = 1e-3  # of a standardised response, over the whole range


class Steps(NamedTuple):
    """One for each column."""

    size: Tensor
    error: Tensor  # of the slope, relative to its own size

    @property
    def smooth(self) -> Tensor:
        """Whether any step would do, however small."""
        return self.size == _LADDER[0]


def slope(function: Function, points: Tensor, direction: Tensor) -> Tensor:
    """The change for each whole `direction`, by central differences that stay inside the cube."""
    # Points that lie outside already are free to move either way.
    room = torch.where(points.detach() < 0, 1.0, points.detach()) / direction
    back = room.nan_to_num(1, 1, 1).amin(-1, keepdim=True).clamp(0, 1)
    room = torch.where(points.detach() > 1, 1.0, 1 - points.detach()) / direction
    forth = room.nan_to_num(1, 1, 1).amin(-1, keepdim=True).clamp(0, 1)
    ahead, behind = function(points + forth * direction), function(points - back * direction)
    return (ahead - behind) / (back + forth)


@torch.no_grad()
def choose_steps(function: Function, points: Tensor) -> Steps:
    """The step whose slopes at some points change least when it is lengthened.

    Shorter steps see rounding, a solver's tolerance or a tree's terraces; longer see curvature.
    """
    sizes, errors = [], []
    for axis in torch.eye(points.shape[-1]).to(points):
        slopes, changes = [], []
        for step in _LADDER:
            slopes.append(slope(function, points, step * axis).nan_to_num(0, 0, 0) / step)
            if len(slopes) == 2:
                widest = slope(function, points, _LADDER[-1] * axis).nan_to_num(0, 0, 0)
                widest = widest.abs().mean(0) / _LADDER[-1]
            if len(slopes) >= 2:
                size = slopes[-2].abs().mean(0)
                change = (slopes[-1] - slopes[-2]).abs().mean(0) / (size + _NEGLIGIBLE)
                # Steps that all fall within terraces agree on a slope of zero.
                changes.append(torch.where(4 * size + _NEGLIGIBLE < widest, 1.0, change).max())
                if changes[0] < _FINE:
                    break
        error, rung = torch.stack(changes).min(0)
        sizes.append(_LADDER[rung])
        errors.append(error)
    return Steps(points.new_tensor(sizes), torch.stack(errors))


class _Differenced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, function: Function, steps: Tensor) -> Tensor:
        ctx.save_for_backward(points)
        ctx.function, ctx.steps = function, steps
        return function(points.detach())

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        points, gradient = ctx.saved_tensors[0].detach(), torch.zeros_like(ctx.saved_tensors[0])
        for column in ctx.steps.nonzero().flatten().tolist():
            direction = ctx.steps.diag()[column]
            change = slope(ctx.function, points, direction).nan_to_num(0, 0, 0)
            gradient[..., column] = (upstream * change).sum(-1) / ctx.steps[column]
        return gradient, None, None


def with_differences(function: Function, points: Tensor, steps: Tensor) -> Tensor:
    """`function(points)`, whose gradient is by differences. A column with no step gets none."""
    reason = "torch cannot differentiate source, and finite differences give"
    return _Differenced.apply(first_order_only(points, reason), function, steps)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, _: Tensor, reason: str) -> Tensor:
        ctx.reason = reason
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise RuntimeError(
            f"{ctx.reason} only its first derivatives; for higher ones, use fit_emulator's own "
            "kernels or a function written in torch"
        )


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, reason: str) -> Tensor:
        ctx.save_for_backward(values)
        ctx.reason = reason
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Refusal.apply(gradient, ctx.saved_tensors[0], ctx.reason), None


def first_order_only(values: Tensor, reason: str) -> Tensor:
    """`values`, through which a second derivative raises. `once_differentiable` would drop it."""
    return _FirstOrder.apply(values, reason) if values.requires_grad else values
