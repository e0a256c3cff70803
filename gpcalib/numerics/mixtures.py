"""The mean, sd and quantiles of mixtures of Gaussians, perhaps known to lie above a bound."""

import math

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

__all__ = ["summarise_mixture"]

_BISECTIONS = 14
_CERTAIN = 1e-150  # stands for an sd of zero
_FAR = 37.0  # sds, beyond which a normal has no mass in double precision
_LEAST_MASS = 1e-3  # above the bound; with less, the mixture contradicts it, and it is dropped


def summarise_mixture(means: Tensor, sds: Tensor, levels: Tensor, least: Tensor) -> Tensor:
    """`columns x (2 + levels)` from equal components `count x columns`, cut off at `least`."""
    sds = sds.clamp_min(_CERTAIN)
    cut = ((least - means) / sds).clamp(-_FAR, _FAR)
    cut = torch.where(ndtr(-cut).mean(0) < _LEAST_MASS, -_FAR, cut)
    mass = ndtr(-cut)
    hazard = (-cut.square() / 2).exp() / math.sqrt(2 * math.pi) / mass.clamp_min(1e-300)
    hazard = torch.where(mass > 1e-12, hazard, cut)
    weight = mass / mass.sum(0)
    centres = means + sds * hazard
    mean = (weight * centres).sum(0)
    variance = sds.square() * (1 + hazard * (cut - hazard)).clamp_min(0) + (centres - mean).square()

    # A quantile lies between those of the components that matter, and is found by bisection.
    above = 1 - levels[:, None, None]
    own, matters = means - ndtri(above * mass.clamp_min(1e-300)) * sds, weight > 1e-9
    low, high = own.where(matters, torch.inf).amin(1), own.where(matters, -torch.inf).amax(1)
    for _ in range(_BISECTIONS):
        middle = _between(low, high, least)
        beyond = ndtr((means - middle[:, None]) / sds).sum(1) / mass.sum(0)
        low = torch.where(beyond > above[:, 0], middle, low)
        high = torch.where(beyond > above[:, 0], high, middle)
    found = torch.stack([mean, (weight * variance).sum(0).sqrt(), *_between(low, high, least)], -1)
    return found.where(found.abs() > 100 * _CERTAIN, 0.0)


def _between(low: Tensor, high: Tensor, least: Tensor) -> Tensor:
    """Halfway, on a log scale above any bound, since the two may then be decades apart."""
    geometric = least + ((low - least) * (high - least)).sqrt()
    return torch.where((low > least) & least.isfinite(), geometric, (low + high) / 2)
