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
    missing, variance = y.isnan(), torch.zeros_like(y[0])
    if not missing.any():
        return y, variance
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
                filled, variance[points] = _regress(features, y[:, points], absent)
                y[absent.nonzero(), points] = filled
            known |= own
    return y, variance


def _features(y: Tensor, design: Tensor) -> Tensor:
    """The design counts for little, so it matters only where the curves tell nothing."""
    parts = [1e-2 * design / design.norm()]
    if y.numel() and (centred := y - y.mean(0)).any():
        parts.append(principal_components(centred, _FEATURES)[0] / centred.norm())
    return torch.cat(parts, -1)


def _regress(features: Tensor, y: Tensor, absent: Tensor) -> tuple[Tensor, Tensor]:
    """By the ridge that best predicts each run from the others, with the predictions' variance."""
    features, level = features - features[~absent].mean(0), y[~absent].mean(0)
    y, (left, singular, right) = y[~absent] - level, torch.linalg.svd(features[~absent], False)
    inverse, projected = 1 / (singular.square() + _RIDGES.to(y)[:, None]), left.mT @ y
    kept = inverse * singular.square()
    leverage = kept @ left.square().mT + 1 / len(y)
    sample = slice(None, None, 1 + y.shape[-1] // 64)
    residuals = y[:, sample] - (left * kept[:, None]) @ projected[:, sample]
    best = (residuals / (1 - leverage[..., None]).clamp_min(1e-9)).square().mean((1, 2)).argmin()
    errors = (y - (left * kept[best]) @ projected) / (1 - leverage[best, :, None]).clamp_min(1e-9)
    reach = features[absent] @ right.mT
    # Runs that stop early are often unlike the rest, and so are predicted less well than those.
    growth = (1 + reach.square() @ inverse[best]).mean() * (1 - leverage[best]).mean()
    filled = level + (reach * singular * inverse[best]) @ projected
    return filled, errors.square().mean(0) * growth.clamp_min(1)
