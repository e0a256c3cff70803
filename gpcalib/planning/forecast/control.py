"""A control variate: the variances that θ would have if it entered linearly and φ were known.

Their average over a replicate's posterior follows that posterior's own variances closely. The
expectation of that average is their average over the prior, which needs no replicates at all. So
the replicates have only to measure the gap, and a solver's errors in φ cancel too.
"""

from torch import Tensor

from gpcalib.model import cost
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.priors import Values
from gpcalib.model.term import Grid
from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import psd_root
from gpcalib.planning.knowledge import Knowledge
from gpcalib.planning.screen.linearised import updated_covariance

__all__ = ["Control"]

_DRAWS = 512, 8192  # the fewest and the most
_DRAWS_PER_REPLICATE = 16


class Control:
    """In units of the prior's sds. Any function of θ and φ serves, so terms' means are ignored."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood, model = likelihood, likelihood.model
        self.root = psd_root(model.scaled(model.prior_covariance))

    def covariance(self, grid: Grid, gaussian: Gaussian) -> Tensor:
        """`... x r x r`, where the likelihood's own parts are at hand."""
        model = self.likelihood.model
        white = self.likelihood.white_slopes(grid, gaussian) * model.sd_over_range(grid.theta)
        return updated_covariance(self.root, white)

    def over_the_prior(
        self, knowledge: Knowledge, replicates: int, seed: int
    ) -> tuple[Tensor, Tensor]:
        """At enough draws to serve so many replicates, with the draws' weights."""
        count = min(
            max(_DRAWS_PER_REPLICATE << (replicates - 1).bit_length(), _DRAWS[0]), _DRAWS[1]
        )
        values, weight = knowledge.weighted_draws(count, seed)
        return self.at(values), weight

    def at(self, values: Values) -> Tensor:
        """The same at `count x length` values."""

        def some(own: Values) -> Tensor:
            grid = self.likelihood.emulate(own["theta"])
            return self.covariance(grid, self.likelihood.gaussian(own, grid))

        return in_chunks(some, cost.chunk(self.likelihood), values)
