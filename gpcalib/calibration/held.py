"""Doing without the emulator's covariance, which costs the most and often matters the least."""

from typing import NamedTuple

from torch import Tensor

from gpcalib.calibration.modular import average_emulator
from gpcalib.model import cost
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.random import Stream

__all__ = ["DRAWS", "Held", "hold"]

DRAWS = 64
_MOST_DRAWS, _LARGEST_ERROR = 0.75, 0.4  # nats; weights that vary so much keep 85% of the particles
_NEARLY_ALL, _NO_ERROR = 0.9, 0.03


class Held(NamedTuple):
    """A likelihood whose emulator's covariance is held at its average, if that will serve."""

    surrogate: Likelihood | None  # it scores simulated data so nearly alike that weights correct it
    needs_weights: bool = True


def hold(likelihood: Likelihood, values: Values) -> Held:
    """Try that on data that are simulated with the real covariance.

    Args:
        values: `DRAWS` of the unknowns.
    """
    if likelihood.model.emulator.exact:
        return Held(None)
    cheap = likelihood.holding(average_emulator(likelihood, values["theta"]).covariance)

    def error(own: Values, scores: Tensor) -> Tensor:
        exact = likelihood.gaussian(own)
        y = exact.sample(scores)
        return (exact.log_prob(y) - cheap.gaussian(own).log_prob(y)).sum(-1)

    scores = Stream(0, likelihood.model.device).normal(DRAWS, *likelihood.layout.entries.shape)
    errors = in_chunks(error, cost.chunk(likelihood), values, scores).abs()
    is_near = errors.quantile(_MOST_DRAWS) < _LARGEST_ERROR
    return Held(cheap if is_near else None, not errors.quantile(_NEARLY_ALL) < _NO_ERROR)
