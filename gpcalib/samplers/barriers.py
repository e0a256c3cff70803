"""Noticing a separate mode from the few particles in it, before they die out.

Too few to be fitted, they are left unmoved and soon lose their weight, in every population alike.
While they last they are outliers of high density, with a valley between them and the rest.
"""

import torch
from torch import Tensor

from gpcalib.numerics.linalg import cholesky, covariance_of, whiten
from gpcalib.samplers.target import Target

__all__ = ["Barriers"]

_OUTLIERS = 2  # of each population, at each temperature
_ALONG = (0.2, 0.5, 0.8)  # where the way from an outlier to the centre is tried


class Barriers:
    """Collects pairs of particles during tempering, and tries them all in one batch afterwards."""

    def __init__(self) -> None:
        self._stages: list[tuple[Tensor, Tensor, Tensor]] = []

    def note(self, points: Tensor, log_density: Tensor, power: Tensor) -> None:
        """Populations `b x particles x dimension`, each at its own power of the likelihood."""
        centred = (points - points.mean(1, keepdim=True)).mT
        distance = whiten(cholesky(covariance_of(points)), centred).square().sum(1)
        outlier = (log_density + distance / 2).topk(_OUTLIERS).indices
        ends = torch.stack([outlier, distance.argmin(-1, keepdim=True).expand_as(outlier)], -1)
        rows = torch.arange(len(points), device=points.device)[:, None, None]
        self._stages.append((points[rows, ends], log_density[rows, ends].amin(-1), power))

    def deepest(self, target: Target) -> float:
        """How many nats the tempered density falls below both ends of any pair."""
        ends, lower, power = map(torch.cat, zip(*self._stages, strict=True))
        ends, lower, power = ends[power > 0], lower[power > 0], power[power > 0, None]
        if not len(power):
            return 0.0
        between = torch.stack([ends[:, :, 0].lerp(ends[:, :, 1], share) for share in _ALONG])
        log_prior, log_likelihood, _ = target(between.flatten(0, -2))
        shape = between.shape[:-1]
        return float((lower - log_prior.view(shape) - power * log_likelihood.view(shape)).max())
