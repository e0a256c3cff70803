"""Reading the prior of θ, and checking it against the range that was simulated."""

from typing import Any

import torch
from pyro.distributions import Uniform
from torch import Tensor
from torch.distributions import Distribution

from gpcalib.data.columns import Space
from gpcalib.data.tables import by_name
from gpcalib.model.coordinates import log_uniform
from gpcalib.model.priors import Belief, Prior, read_belief

__all__ = ["check_range", "exact_covariance", "read_prior"]

_MARGIN = 0.1  # of the simulated range: how far past it a prior is still ordinary


def read_prior(stated: Any, space: Space) -> Prior:
    device = space.low.device
    if isinstance(stated, Distribution):
        joint = read_belief(stated, "prior", device, joint=True)
        assert isinstance(joint, Distribution)
        if joint.event_shape.numel() != len(space):
            raise ValueError(
                f"prior describes {joint.event_shape.numel()} values, but there are {len(space)} "
                "parameters; give a joint distribution of them all, or a mapping by name"
            )
        if joint.event_shape:
            return Prior(joint, device)
    each = by_name(stated, space.names, "prior", "parameter")
    beliefs = [
        (log_uniform if name in space.log else Uniform)(low, high)
        if belief is None
        else read_belief(belief, f"prior of {name!r}", device)
        for name, belief, low, high in zip(space.names, each, *space.bounds, strict=True)
    ]
    return Prior(beliefs, device)


def check_range(samples: Tensor, space: Space) -> None:
    outside = ((space.to_unit(samples) - 0.5).abs() > 0.5 + _MARGIN).double().mean(0)
    for name, share, low, high in zip(space.names, outside, *space.bounds, strict=True):
        if share > 0.5:
            raise ValueError(
                f"prior of {name!r} has {share:.0%} of its mass outside the simulated range "
                f"[{low:g}, {high:g}]; check its units, or simulate a wider range"
            )


def exact_covariance(prior: Prior, drawn: Tensor) -> Tensor:
    """In closed form where the distributions give it, and otherwise that of some draws."""
    if isinstance(prior.beliefs, torch.distributions.MultivariateNormal):
        return prior.beliefs.covariance_matrix
    if isinstance(prior.beliefs, Distribution):
        return drawn
    return torch.diag(torch.stack(list(map(_variance, prior.beliefs, drawn.diagonal()))))


def _variance(belief: Belief, drawn: Tensor) -> Tensor:
    try:
        exact = belief.variance.reshape(()) if isinstance(belief, Distribution) else 0 * drawn
    except NotImplementedError:
        return drawn
    return exact if exact.isfinite() else drawn
