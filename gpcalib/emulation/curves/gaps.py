"""Completing the curves of runs that stopped early, so that they can share one basis."""

import torch
from torch import Tensor

from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.numerics.linalg import principal_components

__all__ = ["completed"]

_TIERS = 8  # of points, from the most often reached to the least
_FEATURES = 24
_RIDGES = torch.logspace(-12, 0, 13, dtype=torch.float64)  # against the features' total square
_WELL_BEGUN = 0.1  # the share of points that every run has


def completed(y: Tensor, design: Tensor) -> tuple[Tensor, Tensor]:
    """`runs x points` without its NaNs, and each point's variance among the values filled in.

    Each point is regressed on the points that more runs have, and on the `design`. For runs that
    stop early, that is the maximum likelihood answer of a Gaussian model (Anderson 1957).
    """
    missing = y.isnan()
    if not missing.any():
        return y, torch.zeros_like(y[0])
    # Errors grow from one point to the next, and the runs that stop are often unlike the rest. So
    # they are measured by how the answer changes when only half the runs teach it.
    rank = ((design - 0.5).square().mean(-1) + missing.sum(-1)).argsort().argsort()
    full, squares = _filled(y, design, rank >= 0), torch.zeros_like(y[0])
    for half in (rank % 2 == 0, rank % 2 == 1):
        squares += _filled(y, design, half).sub_(full).square_().sum(0) / 2
    return full, squares / missing.sum(0).clamp_min(1)


def _filled(y: Tensor, design: Tensor, teaching: Tensor) -> Tensor:
    missing = y.isnan()
    y, known = y.clone(), ~missing.any(0)
    patterns, pattern = distinct_rows(missing.mT)
    members = pattern.argsort().split(pattern.bincount().tolist())
    order = patterns.sum(-1).argsort(stable=True)[int(known.any()) :]
    # Scattered holes leave little to begin from, so further passes use the points once filled.
    for _ in range(1 if known.double().mean() > _WELL_BEGUN else 3):
        for tier in order.tensor_split(min(_TIERS, len(order))):
            own = torch.isin(pattern, tier)
            features = _features(y[:, known & ~own], design)
            for number in tier.tolist():
                points, absent = members[number], patterns[number]
                seen = ~absent & (teaching | ((~absent & teaching).sum() < 2))
                y[absent.nonzero(), points] = _regress(
                    features[seen], y[:, points][seen], features[absent]
                )
            known |= own
    return y


def _features(y: Tensor, design: Tensor) -> Tensor:
    """The design counts for little, so it matters only where the curves tell nothing."""
    parts = [1e-2 * design / design.norm()]
    if y.numel() and (centred := y - y.mean(0)).any():
        parts.append(principal_components(centred, _FEATURES)[0] / centred.norm())
    return torch.cat(parts, -1)


def _regress(features: Tensor, y: Tensor, new: Tensor) -> Tensor:
    """At `new` features, by the ridge that best predicts each run from the others."""
    centre, level = features.mean(0), y.mean(0)
    y, (left, singular, right) = y - level, torch.linalg.svd(features - centre, False)
    inverse, projected = 1 / (singular.square() + _RIDGES.to(y)[:, None]), left.mT @ y
    kept, sample = inverse * singular.square(), slice(None, None, 1 + y.shape[-1] // 64)
    leverage = kept @ left.square().mT + 1 / len(y)
    residuals = y[:, sample] - (left * kept[:, None]) @ projected[:, sample]
    best = (residuals / (1 - leverage[..., None]).clamp_min(1e-9)).square().mean((1, 2)).argmin()
    return level + ((new - centre) @ right.mT * singular * inverse[best]) @ projected
