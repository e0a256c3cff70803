"""Step 2a: the hypothetical data sets that an experiment could give."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.model import cost
from gpcalib.model.conditional import Targets
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.measurements import Measurements
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import in_chunks, select
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import covariance_of
from gpcalib.numerics.random import Stream, substream
from gpcalib.planning.forecast.proposal import Proposal
from gpcalib.planning.knowledge import Experiment

__all__ = ["Replicates", "simulate"]


class Replicates(NamedTuple):
    """A batch of simulated data sets, with all that is needed to calibrate on them.

    Attributes:
        envelope: a Gaussian that roughly covers all the data sets.
        truth: the generating θ, scaled. It serves the audit, and no analysis may use it.
        estimates: each replicate's own φ, under the modular method.
    """

    experiment: Experiment
    likelihood: Likelihood
    targets: Targets | None
    proposal: Proposal
    data: Measurements
    envelope: Gaussian
    truth: Tensor
    estimates: Values

    def rows(self, index: Tensor) -> "Replicates":
        data, estimates = self.data.rows(index), select(self.estimates, index)
        return self._replace(data=data, truth=self.truth[index], estimates=estimates)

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
    experiment: Experiment, likelihood: Likelihood, truth: Values, seed: int
) -> tuple[Measurements, Gaussian]:
    """Eq. 9 at each row of `truth`, given any past measurements; and the data sets' envelope.

    A response's random numbers depend only on the seed and its position, so subsets share them.
    """
    model, design, layout = experiment.model, likelihood.design, likelihood.layout
    count, old, n = len(truth["theta"]), experiment.past_entries, len(experiment.settings)
    scores = [Stream(substream(seed, 0), model.device).normal(count, old)]
    squares = design.x.new_zeros(count, len(model.responses))
    noise = model.noise.variance(truth, likelihood.grid)
    for j in design.response[old::n].tolist():
        normal = Stream(substream(seed, 1, j), model.device).normal(
            count, int(experiment.count.sum())
        )
        squares[:, j] = normal[:, n:].square().sum(-1) * noise[..., likelihood.responses.index(j)]
        scores.append(normal[:, :n].clone())
    within = design.x.new_zeros(*layout.entries.shape, layout.entries.shape[-1])

    def draw(white: Tensor, values: Values) -> tuple[Tensor, Tensor]:
        gaussian = likelihood.gaussian(values)
        within.add_(gaussian.covariance.expand(*white.shape, -1).sum(0) / count)
        if experiment.past is None:
            return gaussian.sample(white), gaussian.mean
        return _agreeing_with(experiment.past, likelihood, gaussian, white), gaussian.mean

    white = torch.cat(scores, -1)[:, layout.entries]
    y, mean = in_chunks(draw, cost.chunk(likelihood), white, truth)
    if not y.isfinite().all():
        raise ValueError("the simulator or a term is undefined for part of the prior; narrow it")
    squares = squares if experiment.past is None else squares + experiment.past.squares
    envelope = Gaussian(mean.mean(0), within + covariance_of(mean.transpose(0, 1)).nan_to_num())
    return Measurements(design, layout.restore(y), squares), envelope


def _agreeing_with(
    past: Measurements, likelihood: Likelihood, joint: Gaussian, scores: Tensor
) -> Tensor:
    """Matheron's rule: conditioning a Gaussian centred on a joint draw gives a conditional draw."""
    layout, new = likelihood.layout, len(likelihood.local) - len(past.means)
    old = layout.masked(layout.entries < len(past.means))
    seen = layout.arrange(torch.nn.functional.pad(past.means, (0, new)))
    # The blocks are independent, so each is conditioned on its own.
    drawn = Gaussian(joint.sample(scores).unsqueeze(-2), joint.covariance.unsqueeze(-3))
    cross = drawn.covariance * old[:, None, :, None]
    found = drawn.masked(old[:, None]).condition((seen * old)[:, None], drawn, cross)
    return torch.where(old, seen, found.mean.squeeze(-2))
