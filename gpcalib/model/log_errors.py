"""Errors that act on a response's logarithm, beside noise that adds: y = η·exp(δ/η) + ε.

The likelihood's Gaussian is that of η + δ + ε, which is right to first order. Here the exponential
is linearised about a better point: near the reading where that is well above its noise, and near η
where it is not. So a clear reading is in effect replaced by its logarithm, and a faint one may be
negative.
"""

from typing import NamedTuple

from torch import Tensor

from gpcalib.numerics.gaussian import Gaussian

__all__ = ["LogErrors", "StandIn", "exponentiate"]

_FURTHEST = 100.0  # e-folds, which keeps the prior's far tail finite
_LEAST = 1e-100  # of a standardised response, whose square must not underflow
_ROUNDING = 1e-10  # of the noise's variance
_BENEFIT = 4.0  # nats, so that the weights decide wherever the two explanations are close
_FAINT = 1e-4  # the share of the noise that stays in a noiseless Gaussian, to keep it definite


class StandIn(NamedTuple):
    """The measured means as `y`, a draw from `gaussian`, and the derivative of `y` by them."""

    gaussian: Gaussian
    y: Tensor
    slope: Tensor


class LogErrors(NamedTuple):
    """All in `... x blocks x side`. Where it `applies`, the Gaussian's mean is η, from zero."""

    applies: Tensor
    gaussian: Gaussian
    noise: Gaussian  # the part of `gaussian` that adds

    def stand_in(self, y: Tensor, measured: Tensor | bool = True) -> StandIn:
        """The entries that are not `measured` are left without their noise, for `with_noise`."""
        simulated = self.gaussian.mean.clamp_min(_LEAST)
        shift = self._shift(simulated, y.clamp_min(_LEAST)).where(self.applies & (y > 0), 0.0)
        slope = (-shift).exp().where(~self.applies | measured, _FAINT)
        moved = (simulated * shift + y * slope).where(self.applies, y)
        change = self.noise.covariance * (slope.unsqueeze(-1) * slope.unsqueeze(-2) - 1)
        return StandIn(
            Gaussian(self.gaussian.mean, self.gaussian.covariance + change), moved, slope
        )

    def _shift(self, simulated: Tensor, y: Tensor) -> Tensor:
        """The point's logarithm, less η's: a precision-weighted mean of η's and the reading's."""
        noise = self.noise.variance
        rest = self.gaussian.variance - noise
        ratio = (y / simulated).log().clamp(-_FURTHEST, _FURTHEST)
        of_error = (rest.where(rest > _ROUNDING * noise, 0.0) * (2 * ratio).exp()).clamp_max(1e200)
        # A reading that its noise alone explains better stays with η, however far their ratio is.
        misfits = (y - simulated).square() / noise - (ratio * y).square() / (of_error + noise)
        return ratio * of_error / (of_error + noise) * (misfits / 2 + _BENEFIT).sigmoid()

    def with_noise(self, drawn: Tensor, scores: Tensor) -> Tensor:
        """Measured means, from a draw without noise and some standard normal scores."""
        simulated = self.gaussian.mean
        # Far below the noise, its faint remnant in the draw must not be taken for δ.
        base = simulated.hypot(100 * _FAINT * self.noise.variance.sqrt())
        error = exponentiate(self.applies, base, drawn - simulated)[0]
        return simulated + error + self.noise.sample(scores) * self.applies


def exponentiate(applies: Tensor, simulated: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """The error that a Gaussian one stands for, and its derivative."""
    simulated = simulated.clamp_min(_LEAST)
    ratio = (error / simulated).clamp(-_FURTHEST, _FURTHEST).exp()
    return (simulated * (ratio - 1)).where(applies, error), ratio.where(applies, 1.0)
