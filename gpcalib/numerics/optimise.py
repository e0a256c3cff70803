"""Many small bound-constrained minimisations at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpcalib.numerics.parallel import checkpoint

__all__ = ["Objective", "minimise"]

Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps points `b x p`, and the `b` problems they belong to, to values and gradients."""

_LONGEST_STEP = 2.0
_SUFFICIENT_DECREASE = 1e-4
_BACKTRACKING = 0.3  # what is left of a step that failed
_POWELL_DAMPING = 0.2  # the least share of the expected curvature, which keeps it positive


def minimise(
    objective: Objective,
    start: Tensor,
    lower: Tensor,
    upper: Tensor,
    *,
    tolerance: float = 1e-4,
    max_evaluations: int = 200,
    curvature: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Projected BFGS. Returns the minimisers, their values and their approximate Hessians.

    Every problem keeps its own step length, so each evaluation serves them all, and a problem
    leaves the batch once its model promises a decrease below `tolerance`. `curvature` is a first
    guess at the Hessians.
    """
    point = start.clamp(lower, upper)
    rows = torch.arange(len(point), device=point.device)
    value, gradient = objective(point, rows)
    value, gradient = value.nan_to_num(torch.inf, torch.inf), gradient.nan_to_num(0, 0, 0)
    identity = torch.eye(point.shape[-1], dtype=point.dtype, device=point.device)
    if curvature is None:
        curvature = identity * gradient.norm(dim=-1).clamp_min(1)[:, None, None]
    length = torch.ones_like(value)
    best = point.clone(), value.clone(), curvature.clone()

    for _ in range(max_evaluations):
        checkpoint()
        free = ~((point <= lower) & (gradient > 0) | (point >= upper) & (gradient < 0))
        reduced = torch.where(free[:, :, None] & free[:, None, :], curvature, identity)
        direction = -torch.linalg.solve_ex(reduced, gradient * free)[0].nan_to_num(0, 0, 0)
        going = -length * (direction * gradient).sum(-1) > tolerance
        if not going.all():
            for kept, current in zip(best, (point, value, curvature), strict=True):
                kept[rows] = current
            state = rows, point, value, gradient, curvature, length, direction
            index = going.nonzero().squeeze(-1)
            rows, point, value, gradient, curvature, length, direction = (s[index] for s in state)
            if not len(rows):
                break

        reach = (_LONGEST_STEP / direction.abs().amax(-1)).clamp_max(1) * length
        trial = (point + reach[:, None] * direction).clamp(lower, upper)
        trial_value, trial_gradient = objective(trial, rows)
        step = trial - point
        promised = (step * gradient).sum(-1).clamp_max(0)
        better = trial_value < value + _SUFFICIENT_DECREASE * promised
        updated = _damped_update(curvature, step, trial_gradient - gradient)
        usable = better & updated.isfinite().all(-1).all(-1)
        curvature = torch.where(usable[:, None, None], updated, curvature)
        point = torch.where(better[:, None], trial, point)
        gradient = torch.where(better[:, None], trial_gradient, gradient)
        value = torch.where(better, trial_value, value)
        length = torch.where(better, 1.0, _BACKTRACKING * length)

    for kept, current in zip(best, (point, value, curvature), strict=True):
        kept[rows] = current
    return best


def _damped_update(curvature: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """Powell's damping keeps the matrix positive definite without a Wolfe line search."""
    image = (curvature * step[:, None, :]).sum(-1)
    expected, found = (image * step).sum(-1, True), (change * step).sum(-1, True)
    # Shrinking a model that proved too stiff lets flat problems take long steps at once.
    shrink = (found / expected).clamp(0.5, 1)
    image, expected = image * shrink, expected * shrink
    least = _POWELL_DAMPING * expected
    share = torch.where(found < least, (expected - least) / (expected - found), 1.0)
    change = torch.lerp(image, change, share)
    gained = change[:, :, None] * (change / (change * step).sum(-1, True))[:, None, :]
    lost = image[:, :, None] * (image / expected)[:, None, :]
    return curvature * shrink[:, :, None] + gained - lost
