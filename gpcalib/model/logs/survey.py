"""A first look at a long log: where θ fits it, and how its noise varies with the response."""

import torch
from torch import Tensor

from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.logs.knots import Pool
from gpcalib.model.priors import Values
from gpcalib.numerics.optimise import minimise
from gpcalib.numerics.random import Stream

__all__ = ["best_fits", "draws_near", "noise_shape", "slopes_at_best"]

_TRIED, _STARTS = 512, 8
_REACH = 5.0  # in the prior's sds
_NEAREST, _FURTHEST = 0.01, 0.5  # from a fit, in the same
_EVIDENCE = 5.0  # nats, for anything but constant noise
_PROPORTIONS = torch.logspace(-1, 4, 21, dtype=torch.float64)  # against the constant part


def _with_theta(model: CalibrationModel, theta: Tensor) -> Values:
    return {name: prior.typical for name, prior in model.priors.items()} | {"theta": theta}


def best_fits(pool: Pool, y: Tensor, sd: Tensor | None, rows: Tensor) -> Values:
    """Least squares on some rows from several starts, best first. Other unknowns are typical."""
    model, prior = pool.model, pool.model.priors["theta"]
    weight = 1.0 if sd is None else 1 / sd[rows, None]

    def misfit(z: Tensor) -> Tensor:
        theta = prior.decode(z)[0]
        residuals = (pool.means(_with_theta(model, theta), rows) - y[rows, None]) * weight
        return -model.constrained(-(residuals.square().mean(0) + 1e-30).log() * 10, theta)

    @torch.enable_grad()
    def objective(z: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        loss = misfit(z := z.detach().requires_grad_())
        return loss.detach(), torch.autograd.grad(loss.sum(), z)[0]

    tried = prior.encode(model.prior_samples[:_TRIED])
    reach = torch.full_like(tried[0], _REACH)
    start = tried[misfit(tried).argsort()[:_STARTS]]
    z, loss, _ = minimise(objective, start, -reach, reach, tolerance=1e-2, max_evaluations=60)
    return _with_theta(model, prior.decode(z[loss.argsort()])[0])


def slopes_at_best(pool: Pool, fits: Values) -> Tensor:
    """Of every entry, along each of θ's coordinates, in any units: `entries x r`."""
    prior, every = pool.model.priors["theta"], torch.arange(len(pool.x), device=pool.x.device)
    z = prior.encode(fits["theta"][:1])
    theta = prior.decode(torch.cat([z, z - _NEAREST * z.sign().diag_embed()[0]]))[0]
    means = pool.means(_with_theta(pool.model, theta), every).nan_to_num(0, 0, 0)
    return means[:, 1:] - means[:, :1]


def draws_near(
    model: CalibrationModel, fits: Values, count: int, seed: int, is_wide: bool
) -> tuple[Values, Tensor]:
    """So many draws with θ at various distances from the fits, then as many from the prior."""
    values = model.draw(2 * count, seed)
    prior = model.priors["theta"]
    stream = Stream(seed, model.device)
    which = (len(fits["theta"]) * stream.uniform(count).square()).long()
    distance = _NEAREST * (_FURTHEST / _NEAREST) ** stream.uniform(count, 1)
    z = prior.encode(fits["theta"][which]) + distance * stream.normal(count, prior.size)
    near = prior.decode(z)[0]
    near = near.where(model.feasible(near)[:, None], fits["theta"][which])
    values["theta"] = torch.cat([near, values["theta"][count:]])
    if is_wide and model.delta is not None:
        values |= model.delta.shared_part()
    return values, torch.arange(2 * count, device=model.device) < count


def noise_shape(residuals: Tensor, level: Tensor, unit: Tensor) -> tuple[Tensor, float]:
    """Each entry's constant sd, and the proportion of its `level` that adds to that in squares.

    All are standardised by `unit`. Among many responses, the constant part may be the same in their
    spreads or, as along one curve, in their own units.
    """
    known = residuals.isfinite()
    size = level.abs().clamp_min(1e-150).log().mean().exp()
    proportions = torch.cat([level.new_zeros(1), _PROPORTIONS.to(level) / size])
    best = (torch.inf, unit, 0.0)
    for constant in (torch.ones_like(unit), unit.median() / unit):
        for proportion in proportions.tolist():
            variances = (constant.square() + (proportion * level).square())[known]
            sd = float((residuals[known].square() / variances).mean() + 1e-24) ** 0.5
            loss = float((variances * sd**2).log().sum()) / 2 + _EVIDENCE * bool(proportion)
            best = min(best, (loss, sd * constant, sd * proportion), key=lambda each: each[0])
    return best[1:]
