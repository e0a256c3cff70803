"""What is known before an experiment, and the hypothetical data that it could give (Step 2a)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpcalib.calibration.likelihood import Likelihood
from gpcalib.calibration.measurements import Design, Measurements
from gpcalib.calibration.model import CalibrationModel
from gpcalib.calibration.posterior import Posterior
from gpcalib.calibration.priors import Unknowns, Values
from gpcalib.data.names import locate
from gpcalib.data.tables import TableLike
from gpcalib.emulation.runs import distinct_rows
from gpcalib.numerics.batching import select
from gpcalib.numerics.gaussian import cholesky, covariance_of, eye_like
from gpcalib.numerics.random import Stream, sobol_normal, substream
from gpcalib.samplers.mixture import fit_mixture

__all__ = ["Experiment", "Knowledge", "Proposal", "Replicates", "Source", "simulate"]

_MAX_ROWS = 20_000

Source = CalibrationModel | Posterior


class Knowledge:
    """A model's prior, or a posterior with the measurements behind it.

    Planning works with the uncertain parameters in units of the prior's sds, about their mean.
    """

    def __init__(self, source: Source) -> None:
        if not isinstance(source, CalibrationModel | Posterior):
            raise TypeError(f"model must be a CalibrationModel or a Posterior, not {source!r}")
        self.posterior = source if isinstance(source, Posterior) else None
        self.model = model = source.model if isinstance(source, Posterior) else source
        model.emulator.check_unchanged()
        if self.posterior and self.posterior.method != "bayes":
            raise ValueError("to plan from a posterior, calibrate it with method='bayes'")
        self.past = self.posterior.data if self.posterior else None
        self.samples = self.posterior.samples if self.posterior else model.prior_samples
        self.centre = self.samples.mean(0)[model.free]
        self.unit = model.free_sd
        covariance = self.posterior.covariance if self.posterior else model.prior_covariance
        self.covariance = model.scaled(covariance)

    def scaled(self, theta: Tensor) -> Tensor:
        return (theta[..., self.model.free] - self.centre) / self.unit

    def widen(self, values: Tensor, dimensions: int, fill: float = 0.0) -> Tensor:
        """Make room for the fixed parameters in the last one or two dimensions."""
        free = torch.tensor(self.model.free, device=values.device)
        for dim in range(-dimensions, 0):
            shape = list(values.shape)
            shape[dim] = len(self.model.parameters)
            values = values.new_full(shape, fill).index_copy(dim, free, values)
        return values

    def locate_responses(self, responses: Any) -> tuple[int, ...]:
        if not (found := locate(responses, self.model.responses, "responses", "response")):
            raise ValueError("responses is empty; name at least one")
        return tuple(sorted(found))

    def draw(self, count: int, seed: int, skip: int = 0) -> Values:
        """Values of every unknown. Sites that the model fixes have no batch."""
        if self.posterior is None:
            values = self.model.draw(count, seed, skip=skip)
        else:
            order = Stream(seed, self.model.device).uniform(len(self.samples)).argsort()
            rows = order[torch.arange(skip, skip + count, device=order.device) % len(order)]
            values = {
                name: value.flatten(0, 1)[rows] for name, value in self.posterior.draws.items()
            }
        priors = self.model.priors
        return {
            name: v if priors[name].size else priors[name].typical for name, v in values.items()
        }

    def after(self, design: Design) -> Design:
        """The past measurements' design, followed by a new one."""
        return design if self.past is None else self.past.design.followed_by(design)

    @property
    def past_entries(self) -> int:
        return 0 if self.past is None else len(self.past.means)


class Experiment(Knowledge):
    """The same, with the settings at which each chosen response will be measured."""

    def __init__(self, source: Source, x: TableLike) -> None:
        super().__init__(source)
        space = self.model.emulator.input_space
        self.settings, row = distinct_rows(space.to_unit(space.settings(x)))
        self.count = torch.bincount(row)
        if len(row) > _MAX_ROWS:
            raise ValueError(f"x has {len(row)} rows; the limit for a plan is {_MAX_ROWS}")

    def side(self, size: int) -> int:
        """The number of entries when `size` responses are measured."""
        return self.past_entries + size * len(self.settings)

    def design(self, responses: Sequence[int]) -> Design:
        return self.after(Design.crossing(self.settings, responses, self.count))


class Proposal:
    """Where a replicate's analysis starts: the prior, or a mixture fitted to the posterior."""

    def __init__(self, knowledge: Knowledge, unknowns: Unknowns) -> None:
        self.model, self.unknowns, self.mixture = knowledge.model, unknowns, None
        if knowledge.posterior is not None:
            self.mixture = fit_mixture(unknowns.encode(knowledge.posterior.thinned(4096)))

    @property
    def even(self) -> bool:
        """Whether the draws are quasi-random."""
        return self.mixture is None and all(p.exact for p in self.unknowns.priors.values())

    def draw(self, count: int, seed: int, skip: int = 0) -> Tensor:
        if self.mixture is not None:
            return self.mixture.sample(count, Stream(substream(seed, skip), self.model.device))
        scores = sobol_normal(count, self.unknowns.size, seed, skip).to(self.model.device)
        return self.unknowns.draw(scores, substream(seed, skip))

    def feasible_draws(self, count: int, seed: int) -> Tensor:
        """Draws that meet the model's constraint, so that a small population cannot start empty."""
        kept: list[Tensor] = []
        while sum(len(part) for part in kept) < count:
            z = self.draw(count, seed, len(kept) * count)
            kept.append(z[self.model.feasible(self.unknowns.decode(z)[0]["theta"])])
        return torch.cat(kept)[:count]

    def decode(self, z: Tensor) -> tuple[Values, Tensor, Tensor]:
        """The values, the proposal's log density, and the prior's excess over it."""
        values, log_prior = self.unknowns.decode(z)
        if self.mixture is None:
            return values, log_prior, torch.zeros_like(log_prior)
        log_density = self.mixture.log_prob(z)
        return values, log_density, log_prior - log_density


class Replicates(NamedTuple):
    """Hypothetical data sets, with a Gaussian that roughly covers them all."""

    data: Measurements
    centre: Tensor  # blocks x side
    factor: Tensor


def simulate(
    experiment: Experiment, likelihood: Likelihood, truth: Values, seed: int
) -> Replicates:
    """Eq. 9 at each row of `truth`, given any past measurements.

    A response's random numbers depend only on the seed and its position, so subsets share them.
    """
    model, design, layout = experiment.model, likelihood.design, likelihood.layout
    count, old, n = len(truth["theta"]), experiment.past_entries, len(experiment.settings)
    scores = [Stream(substream(seed, 0), model.device).normal(count, old)]
    squares = design.x.new_zeros(count, len(model.responses))
    for j in design.response[old::n].tolist():
        normal = Stream(substream(seed, 1, j), model.device).normal(
            count, int(experiment.count.sum())
        )
        noise = truth["noise_sd"][..., j] / model.emulator.scale[j]
        squares[:, j] = normal[:, n:].square().sum(-1) * noise.square()
        scores.append(normal[:, :n].clone())
    white = torch.cat(scores, -1)[:, layout.entries]

    pieces, means, average = [], [], white.new_zeros(())
    for rows in torch.arange(count, device=model.device).split(likelihood.chunk()):
        values = select(truth, rows)
        mean, covariance = likelihood.emulated(likelihood.moments(values["theta"]))
        covariance = covariance + likelihood.error_covariance(likelihood.errors(values))
        y = mean + (cholesky(covariance) * white[rows].unsqueeze(-2)).sum(-1)
        if experiment.past is not None:
            y = _agree_with(experiment.past, likelihood, y, covariance)
        pieces.append(y)
        means.append(mean)
        average = average + covariance.expand(*mean.shape, -1).sum(0) / count

    y, mean = torch.cat(pieces), torch.cat(means)
    if not y.isfinite().all():
        raise ValueError("the simulator is undefined for part of the prior; narrow the prior")
    kept = (
        torch.ones_like(layout.entries, dtype=torch.bool) if layout.valid is None else layout.valid
    )
    entries = y[:, kept][:, layout.entries[kept].argsort()]
    squares = squares if experiment.past is None else squares + experiment.past.squares
    factor = cholesky(average + covariance_of(mean.transpose(0, 1)).nan_to_num())
    return Replicates(Measurements(design, entries, squares), mean.mean(0), factor)


def _agree_with(
    past: Measurements, likelihood: Likelihood, y: Tensor, covariance: Tensor
) -> Tensor:
    """Matheron's rule turns a joint draw into one conditioned on the past measurements."""
    layout, new = likelihood.layout, len(likelihood.local) - len(past.means)
    old = layout.masked(layout.entries < len(past.means))
    seen = layout.arrange(torch.nn.functional.pad(past.means, (0, new)))
    among = torch.where(old[:, :, None] & old[:, None, :], covariance, eye_like(covariance))
    weights = torch.cholesky_solve(((seen - y) * old).unsqueeze(-1), cholesky(among))
    return torch.where(old, seen, y + (covariance @ weights).squeeze(-1))
