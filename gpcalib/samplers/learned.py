"""A small network that learns a log density from its values and slopes, to stand in for it.

A slope tells as much as one value for each dimension, so a few thousand evaluations are enough. The
form is a Gaussian prior times normal *experts*, whose means and widths the network sets. That
follows a bent ridge, and goes on narrowing down a funnel where it has seen nothing yet.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad, silu

from gpcalib.numerics.linalg import LOG2_E, cholesky, covariance_of, eye_like, inverse_root
from gpcalib.numerics.parallel import checkpoint
from gpcalib.numerics.random import Stream
from gpcalib.numerics.soap import Soap

__all__ = ["LearnedDensity"]

_FEWEST_UNITS, _UNITS_PER_DIMENSION, _MOST_UNITS = 48, 3, 128  # in each of two hidden layers
_BATCH, _RATE, _RISE = 128, 0.01, 20  # the last is the steps until the full rate
# Chains stick where it is too low, so such rows are drawn by this power of the ratio, up to e⁴.
_FAVOUR, _MOST_FAVOURED = 0.5, 4.0
_VALUE_WEIGHT = 0.02  # of a squared error in nats, against one in a slope, for each dimension


class LearnedDensity:
    """Up to a constant. The network works in single precision, on features whitened in double.

    Args:
        prior, posterior: draws from each.
    """

    def __init__(self, prior: Tensor, posterior: Tensor, stream: Stream) -> None:
        self.stream, size = stream, posterior.shape[-1]
        low, self.middle, high = prior.quantile(prior.new_tensor([0.1587, 0.5, 0.8413]), dim=0)
        self.spread = (high - low) / 2
        self.factor = cholesky(covariance_of(posterior))
        features = self._features(posterior)
        self.centre, covariance = features.mean(0), covariance_of(features)
        covariance[:size, size:] = covariance[size:, :size] = 0
        root = cholesky(covariance + 1e-24 * eye_like(covariance))
        self.whitening = inverse_root(root).mT
        # Hidden units start on the plain coordinates, in which a model's structure is simplest.
        units = min(max(_FEWEST_UNITS, _UNITS_PER_DIMENSION * size), _MOST_UNITS)
        first = normalize(root, dim=-1).mT @ stream.normal(2 * size, units) * 0.3 / size**0.5
        second = stream.normal(units, units) * 0.7 / units**0.5
        last = first.new_zeros(units + 2 * size, 2 * size + 1)
        last[-size:, :size] = 0.6 * eye_like(posterior)
        self.layers = [pad(each, (0, 0, 0, 1)).float() for each in (first, second, last)]

    def _features(self, points: Tensor) -> Tensor:
        """The prior's scores, and their probabilities: a uniform parameter is linear in those."""
        scores = (points - self.middle) / self.spread
        return torch.cat([scores, torch.erf(scores * 0.5**0.5)], -1)

    def __call__(self, points: Tensor) -> Tensor:
        features, size = self._features(points), points.shape[-1]
        hidden = white = ((features - self.centre) @ self.whitening).float()
        *inner, last = self.layers
        for layer in inner:
            hidden = silu(torch.addmm(layer[-1], hidden, layer[:-1]))
        raw = torch.addmm(last[-1], torch.cat([hidden, white], -1), last[:-1])
        offset, log_precision, level = raw.split([size, size, 1], -1)
        experts = log_precision - offset.square() * (LOG2_E * log_precision).exp2()
        return level[:, 0] + (experts.sum(-1) - features[:, :size].square().sum(-1)) / 2

    @torch.enable_grad()
    def fit(self, points: Tensor, log_density: Tensor, slopes: Tensor, steps: int) -> None:
        """Go on from the present weights. The loss is robust, and relative where it is steep."""
        # Far below the rest, a point has only to be improbable, and would distort the fit.
        kept = log_density > log_density.median() - 6 - 2 * points.shape[-1] ** 0.5
        points, log_density, slopes = points[kept], log_density[kept], slopes[kept]
        steepness = (slopes @ self.factor).square().sum(-1)
        steepness = steepness / steepness.median()
        excess = log_density - self(points).detach()
        chances = (_FAVOUR * (excess - excess.median()).nan_to_num().clamp(0, _MOST_FAVOURED)).exp()
        batches = torch.multinomial(chances, steps * _BATCH, True, generator=self.stream.generator)
        optimisers = [Soap(layer.requires_grad_()) for layer in self.layers]
        for step, rows in enumerate(batches.split(_BATCH), 1):
            checkpoint()
            here = points[rows].requires_grad_()
            found = self(here)
            (slope,) = torch.autograd.grad(found.sum(), here, create_graph=True)
            error = found - log_density[rows]
            error = error - error.detach().median()
            squares = ((slope - slopes[rows]) @ self.factor).square().sum(-1) / steepness[rows]
            squares += _VALUE_WEIGHT * here.shape[-1] * error.square()
            gradients = torch.autograd.grad(squares.log1p().mean(), self.layers)
            rate = _RATE * min(step / _RISE, 1, 1.5 * (1 - step / steps) + 0.01)
            for optimiser, gradient in zip(optimisers, gradients, strict=True):
                optimiser.step(gradient, rate)
        self.layers = [layer.detach() for layer in self.layers]
