"""An autoregressive flow, fitted to a density's *values* wherever they have been computed.

A fit to draws alone cannot learn about a region that they missed, such as the neck of a funnel.
Values can show it, and every rejected proposal supplies one. The loss is a robust form of the
variance of log p − log q (Richter et al., NeurIPS 2020), which is zero only where q is p.
"""

import math
from functools import partial

import torch
from torch import Tensor

from gpcalib.numerics.batching import chunk_size, in_chunks
from gpcalib.numerics.linalg import LOG_TWO_PI, cholesky, covariance_of, half_log_det, inverse_root
from gpcalib.numerics.parallel import checkpoint
from gpcalib.numerics.random import Stream

__all__ = ["Flow"]

_HIDDEN = 64
_MOST_LOG_SCALE, _MOST_SKEW = 4.0, 0.9
_STEPS, _BATCH, _RATE = 240, 256, 0.03
_MOMENTA = 0.9, 0.98  # Adam's
_STEEPEST = 3.0  # the norm of a gradient
_SPARSITY = 1e-3  # each coordinate depends on few others
_TYPICAL = 0.7  # the quantile of the log weights that stands for a perfect fit
_TOLERANCE = 2.5  # nats, beyond which a point pulls no harder
_FAVOUR, _FAVOURED = 0.3, (-1.0, 4.0)  # rows are drawn by this power of their weights, in this span


class Flow:
    """Each whitened coordinate is a shifted, scaled and skewed normal, given those before it.

    Args:
        points: posterior draws, whose Gaussian it starts as.
        last: marks the coordinates whose spread the others may set.
        apart: start with those independent of the others. A trend that suits a funnel's mouth
            would have to be unlearned very exactly in its neck.
    """

    def __init__(self, points: Tensor, last: Tensor, stream: Stream, *, apart: bool) -> None:
        self.order = order = last.byte().argsort(stable=True)
        points, last, self.stream = points[:, order], last[order], stream
        covariance = covariance_of(points) * ((last == last[:, None]) | (not apart))
        self.centre, self.factor = points.median(0).values, cholesky(covariance)
        self.whitening = inverse_root(self.factor).mT
        self.mixing = torch.nn.functional.normalize(self.factor, dim=-1).mT
        # As in MADE, a hidden unit sees the coordinates up to its own, and informs the later ones.
        place = torch.arange(size := len(order), device=order.device)
        level = (torch.linspace(0, 1, _HIDDEN, device=order.device) ** 0.7 * (size - 2)).round()
        informs = torch.cat([level, place, -place.new_ones(1)])[:, None] < place
        self.masks = place[:, None] <= level, informs.repeat(1, 3) * 3 / math.sqrt(_HIDDEN + size)
        first = stream.normal(size, _HIDDEN) / (1 + level).sqrt()
        starts = first, 0.7 * stream.normal(_HIDDEN), first.new_zeros(self.masks[1].shape)
        self.shapes = [start.shape for start in starts]
        self.weights = torch.cat([start.flatten() for start in starts])

    def _layers(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pieces = weights.split([shape.numel() for shape in self.shapes])
        first, bias, second = map(Tensor.view, pieces, self.shapes)
        return self.mixing @ (first * self.masks[0]), bias, second * self.masks[1]

    @staticmethod
    def _shapes(white: Tensor, first: Tensor, bias: Tensor, second: Tensor) -> list[Tensor]:
        """The shift, log scale and skew of each coordinate that `second` has columns for."""
        hidden = torch.nn.functional.silu(torch.addmm(bias, white, first))
        raw = torch.addmm(second[-1], torch.cat([hidden, white], -1), second[:-1])
        shift, log_scale, skew = raw.chunk(3, -1)
        bounded = (log_scale, _MOST_LOG_SCALE), (skew, _MOST_SKEW)
        return [shift, *(most * v * (4 * most**2 + v * v).rsqrt() for v, most in bounded)]

    def _encode(self, white: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The standard normal scores, and the log density up to a constant."""
        shift, log_scale, skew = self._shapes(white, *self._layers(weights))
        even = (white - shift) * (-log_scale).exp()
        radius = (1 + even * even).sqrt()
        scores = torch.addcmul(even, skew, radius - 1)
        return scores, ((1 + skew * even / radius).log() - log_scale - scores * scores / 2).sum(-1)

    def _whiten(self, points: Tensor) -> Tensor:
        return (points[:, self.order] - self.centre) @ self.whitening

    def encode(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The points' standard normal scores, and their log densities."""
        size = chunk_size(_HIDDEN + 3 * len(self.order), points.device)
        encode = partial(self._encode, weights=self.weights)
        scores, log_prob = in_chunks(encode, size, self._whiten(points))
        return scores, log_prob - len(self.order) * LOG_TWO_PI / 2 - half_log_det(self.factor)

    def decode(self, scores: Tensor) -> Tensor:
        """The inverse of `encode`, one coordinate at a time."""
        size, (first, bias, second) = len(self.order), self._layers(self.weights)
        white = torch.zeros_like(scores)
        for i, score in enumerate(scores.split(1, -1)):
            shift, log_scale, skew = self._shapes(white, first, bias, second[:, i::size])
            level, rest = score + skew, 1 - skew * skew
            even = (level - skew * torch.addcmul(rest, level, level).sqrt()) / rest
            white[:, i, None] = torch.addcmul(shift, log_scale.exp(), even)
        return (self.centre + white @ self.factor.mT)[:, self.order.argsort()]

    @torch.no_grad()
    def fit(self, points: Tensor, log_density: Tensor) -> None:
        """Go on from the present weights, by Adam. Torch's own takes a second to import."""
        excess = _excess(log_density - self.encode(points)[1])
        chances = (_FAVOUR * excess.clamp(*_FAVOURED)).exp()
        batches = torch.multinomial(chances, _STEPS * _BATCH, True, generator=self.stream.generator)
        white, weights = self._whiten(points), self.weights.clone().requires_grad_()
        momentum, power = torch.zeros_like(weights), torch.zeros_like(weights)
        for step, rows in enumerate(batches.split(_BATCH), 1):
            checkpoint()
            with torch.enable_grad():
                log_prob = self._encode(white[rows], weights)[1]
                loss = -log_prob @ _pull(log_density[rows] - log_prob.detach())
            slope = torch.autograd.grad(loss, weights)[0].nan_to_num_(0, 0, 0)
            slope *= (_STEEPEST / slope.norm()).clamp_max(1)
            slope += _SPARSITY * weights * (weights.square() + 1e-4).rsqrt()
            momentum.lerp_(slope, 1 - _MOMENTA[0])
            power.lerp_(slope.square(), 1 - _MOMENTA[1])
            rate = _RATE * min(1, 2 * (1 - step / _STEPS))
            rate *= math.sqrt(1 - _MOMENTA[1] ** step) / (1 - _MOMENTA[0] ** step)
            weights.addcmul_(momentum, (power + 1e-16).rsqrt(), value=-rate)
        self.weights = weights.detach()


def _excess(log_weight: Tensor) -> Tensor:
    return log_weight - log_weight.kthvalue(math.ceil(_TYPICAL * len(log_weight))).values


def _pull(log_weight: Tensor) -> Tensor:
    """Where proposals are too rare, chains stick. Where they are far too common, no one cares."""
    excess = _excess(log_weight)
    scaled = excess / _TOLERANCE
    trust = 1 / torch.where(excess > 0, scaled.clamp_min(1), 1 + scaled.square())
    return trust * (excess - trust @ excess / trust.sum()) / len(excess)
