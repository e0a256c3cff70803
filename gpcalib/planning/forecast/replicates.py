"""Step 2a: the hypothetical data sets that an experiment could give."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Chi2

from gpcalib.model import cost
from gpcalib.model.conditional import Targets
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.measurements import Measurements
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import in_chunks, select
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.random import Stream, seeded, substream
from gpcalib.planning.experiments import Experiment
from gpcalib.planning.forecast.control import Control
from gpcalib.planning.forecast.proposal import Proposal
from gpcalib.planning.knowledge import Subset

__all__ = ["Replicates", "simulate"]


class Replicates(NamedTuple):
    """A batch of simulated data sets, with all that is needed to calibrate on them.

    Attributes:
        truth: the generating θ, scaled. It serves the audit, and no analysis may use it.
        weight: of each replicate in the forecast.
        estimates: each replicate's own φ, under the modular method.
        surrogate: a cheaper likelihood to temper, so close that weights usually correct it.
    """

    experiment: Experiment
    likelihood: Likelihood
    targets: Targets | None
    proposal: Proposal
    data: Measurements
    truth: Tensor
    weight: Tensor
    estimates: Values
    control: Control | None = None
    surrogate: Likelihood | None = None

    def rows(self, index: Tensor) -> "Replicates":
        data, estimates = self.data.rows(index), select(self.estimates, index)
        return self._replace(
            data=data, truth=self.truth[index], weight=self.weight[index], estimates=estimates
        )

    def log_likelihood(self, values: Values, rows: Tensor) -> Tensor:
        """Of `len(rows) x count x length` values, each against its own replicate."""
        return self._each(self.likelihood.log_prob, values, rows)

    def predictions(self, values: Values, rows: Tensor) -> Tensor:
        """The same for the targets' means and variances, stacked in the last dimension."""

        def predict(data: Measurements, values: Values) -> Tensor:
            assert self.targets is not None
            found = self.targets.given(values, self.likelihood.emulate(values["theta"]), data.means)
            return torch.cat(torch.broadcast_tensors(found.mean, found.variance), -1)

        return self._each(predict, values, rows)

    def _each(
        self, function: Callable[[Measurements, Values], Tensor], values: Values, rows: Tensor
    ) -> Tensor:
        count, size = values["theta"].shape[1], cost.chunk(self.likelihood)

        def of_replicates(own: Tensor, values: Values) -> Tensor:
            data, estimates = self.data.rows((own, None)), select(self.estimates, (own, None))
            if count <= size:
                return function(data, values | estimates)
            # One replicate's values alone fill several chunks.
            return in_chunks(
                lambda some: function(data, some | estimates)[0], size, select(values, 0)
            )[None]

        return in_chunks(of_replicates, max(1, size // count), rows, values)


def simulate(
    experiment: Experiment, subset: Subset, likelihood: Likelihood, truth: Values, seed: int
) -> Measurements:
    """Eq. 9 at each row of `truth`, given any past measurements.

    An item's random numbers depend only on the seed and its position, so subsets share them.
    """
    model, design, layout = experiment.model, likelihood.design, likelihood.layout
    count, old = len(truth["theta"]), experiment.past_entries
    scores = [Stream(substream(seed, 0), model.device).normal(count, old)]
    squares = [scores[0] * 0]
    dofs = design.repeat_dof[old:].split([experiment.lengths[item] for item in subset])
    for item, dof in zip(subset, dofs, strict=True):
        scores.append(Stream(substream(seed, 1, item), model.device).normal(count, len(dof)))
        with seeded(substream(seed, 3, item), model.device):
            squares.append(Chi2(dof.clamp_min(1e-9)).sample((count,)) * (dof > 0))
    past, is_old = experiment.past, layout.masked(layout.entries < old)
    seen = torch.zeros_like(design.known)
    seen[:old] = 0 if past is None else past.means

    def draw(
        white: Tensor, of_noise: Tensor, squares: Tensor, values: Values
    ) -> tuple[Tensor, Tensor]:
        grid = likelihood.emulate(values["theta"])
        gaussian, y, errors = likelihood.gaussian(values, grid), layout.arrange(seen), None
        if likelihood.has_log_errors:
            errors = likelihood.log_errors(values, grid, gaussian)
            gaussian, y, _ = errors.stand_in(y, is_old)
        y = gaussian.sample(white) if past is None else _agreeing_with(y, is_old, gaussian, white)
        y = layout.restore(y if errors is None else errors.with_noise(y, layout.arrange(of_noise)))
        squares = squares * likelihood.noise(values, grid) * design.repeats
        if past is not None:
            y[:, :old], squares[:, :old] = past.means, past.squares
        return y, squares

    white = torch.cat(scores, -1)[:, layout.entries]
    further = Stream(substream(seed, 2), model.device).normal(
        count, len(seen) * likelihood.has_log_errors
    )
    random = white, further, torch.cat(squares, -1)
    y, scatter = in_chunks(draw, cost.chunk(likelihood), *random, truth)
    if not y.isfinite().all():
        raise ValueError("the simulator or a term is undefined for part of the prior; narrow it")
    return Measurements(design, y, scatter)


def _agreeing_with(seen: Tensor, old: Tensor, joint: Gaussian, scores: Tensor) -> Tensor:
    """Matheron's rule: conditioning a Gaussian centred on a joint draw gives a conditional draw."""
    # The blocks are independent, so each is conditioned on its own.
    drawn = Gaussian(joint.sample(scores).unsqueeze(-2), joint.covariance.unsqueeze(-3))
    cross = drawn.covariance * old[:, None, :, None]
    found = drawn.masked(old[:, None]).condition((seen * old).unsqueeze(-2), drawn, cross)
    return found.mean.squeeze(-2)
