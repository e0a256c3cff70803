"""Doing without the emulator's covariance, which costs the most and often matters the least."""

from torch import Tensor

from gpcalib.calibration.modular import average_emulator
from gpcalib.model import cost
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.random import Stream

__all__ = ["DRAWS", "surrogate_of"]

DRAWS = 64
_MOST_DRAWS, _LARGEST_ERROR = 0.75, 0.4  # nats; weights that vary so much keep 85% of the particles


def surrogate_of(likelihood: Likelihood, values: Values) -> Likelihood | None:
    """With that covariance held at its average, if it then scores simulated data nearly alike.

    Args:
        values: `DRAWS` of the unknowns.
    """
    if likelihood.model.emulator.exact:
        return None
    cheap = likelihood.holding(average_emulator(likelihood, values["theta"]).covariance)

    def error(own: Values, scores: Tensor) -> Tensor:
        exact = likelihood.gaussian(own)
        y = exact.sample(scores)
        return (exact.log_prob(y) - cheap.gaussian(own).log_prob(y)).sum(-1)

    scores = Stream(0, likelihood.model.device).normal(DRAWS, *likelihood.layout.entries.shape)
    errors = in_chunks(error, cost.chunk(likelihood), values, scores)
    return cheap if errors.abs().quantile(_MOST_DRAWS) < _LARGEST_ERROR else None
