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
        pairs = points[rows, ends].flatten(0, 1), log_density[rows, ends].amin(-1).flatten()
        self._stages.append((*pairs, power.repeat_interleave(_OUTLIERS)))

    def any_deeper(self, target: Target, nats: float) -> bool:
        """Whether the tempered density falls so far below both ends of some pair, by every way.

        The straight way cuts through a funnel's wall. Moving θ and the rest in turn does not.
        """
        ends, lower, power = map(torch.cat, zip(*self._stages, strict=True))
        barred = power > 0
        for held in (None, 0, 1):
            ends, lower, power = ends[barred], lower[barred], power[barred]
            if not len(power):
                return False
            shares = _ALONG if held is None else (0, *_ALONG, 1)
            way = torch.stack([ends[:, 0].lerp(ends[:, 1], share) for share in shares])
            way = way if held is None else way.where(target.main, ends[:, held])
            log_prior, log_likelihood = (
                t.view(way.shape[:-1]) for t in target(way.flatten(0, 1))[:2]
            )
            barred = (lower - log_prior - power * log_likelihood).amax(0) > nats
        return bool(barred.any())
