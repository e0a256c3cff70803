"""Steps 2b and 2c: the posterior of every replicate, found without looking at its truth."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.calibration.conditional import Targets
from gpcalib.calibration.grid import decode_cube
from gpcalib.calibration.likelihood import Errors, Likelihood
from gpcalib.calibration.measurements import Measurements
from gpcalib.calibration.modular import Module2
from gpcalib.calibration.priors import Unknowns, Values
from gpcalib.numerics.gaussian import covariance_of, log_density
from gpcalib.numerics.parallel import run_tasks
from gpcalib.numerics.quadrature import integrate
from gpcalib.numerics.random import Stream, substream
from gpcalib.numerics.tempering import temper
from gpcalib.planning.criteria import Criterion
from gpcalib.planning.experiment import Experiment, Proposal, select, simulate
from gpcalib.planning.outcomes import Outcomes
from gpcalib.planning.shared_nodes import SharedNodes

__all__ = ["analyse"]

_PARTICLES_AT_ONCE = 2**13


class _Problem(NamedTuple):
    """A batch of replicates. `errors` holds their own estimates of φ under the modular method."""

    experiment: Experiment
    likelihood: Likelihood
    targets: Targets | None
    proposal: Proposal
    data: Measurements
    truth: Tensor
    errors: Errors | None = None

    def rows(self, index: Tensor | tuple[Tensor, None]) -> "_Problem":
        data = self.data._replace(means=self.data.means[index], squares=self.data.squares[index])
        errors = self.errors and Errors(*(t if t is None else t[index] for t in self.errors))
        return self._replace(data=data, truth=self.truth[index], errors=errors)


@torch.no_grad()
def analyse(
    experiment: Experiment,
    subset: tuple[int, ...],
    criterion: Criterion,
    method: str,
    truth: Values,
    seed: int,
) -> Outcomes:
    """Simulate measuring `subset` at each row of `truth`, and calibrate on each data set."""
    model, design, modular = experiment.model, experiment.design(subset), method == "modular"
    targets = criterion.targets(design, coupled=modular)
    likelihood = targets.likelihood if targets else Likelihood(model, design, coupled=modular)
    likelihood.check_size()
    replicates = simulate(experiment, likelihood, truth, substream(seed, 0))
    unknowns = model.unknowns(design.responses, design.noisy)
    unknowns = Unknowns({"theta": model.priors["theta"]}) if modular else unknowns
    proposal = Proposal(experiment, unknowns)
    scaled = experiment.scaled(truth["theta"])
    problem = _Problem(experiment, likelihood, targets, proposal, replicates.data, scaled)

    if modular:
        module2 = Module2(likelihood)
        problem = problem._replace(errors=module2.errors(module2.fit(replicates.data)))
        if len(model.free) == 1 and targets is None:
            return _by_quadrature(problem)
        return _by_tempering(problem, substream(seed, 1))

    shared = SharedNodes(experiment, likelihood, targets, proposal, replicates, scaled)
    outcomes, left = shared.solve(substream(seed, 1), rival_cost=_tempering_cost(unknowns.size))
    if len(left):
        outcomes.overwrite(left, _by_tempering(problem.rows(left), substream(seed, 2)))
    return outcomes


def _by_quadrature(problem: _Problem) -> Outcomes:
    """For one parameter. The emulator runs once for each panel, whichever replicates use it."""
    likelihood, unknowns, count = problem.likelihood, problem.proposal.unknowns, len(problem.truth)
    assert problem.errors is not None
    error_covariance = likelihood.error_covariance(problem.errors)
    y = likelihood.layout.arrange(problem.data.means)

    def density(cube: Tensor, panel: Tensor, replicate: Tensor) -> Tensor:
        theta, log_prior = decode_cube(unknowns, cube)
        step = max(1, likelihood.chunk() // cube.shape[1])
        means, covariances = zip(
            *(likelihood.emulated(likelihood.moments(piece)) for piece in theta.split(step)),
            strict=True,
        )
        mean = torch.cat(means)
        covariance = torch.cat(
            [c.expand(*m.shape, -1) for m, c in zip(means, covariances, strict=True)]
        )
        pieces = [
            log_density(y[i, None] - mean[p], covariance[p].add_(error_covariance[i, None])).sum(-1)
            for p, i in zip(panel.split(step), replicate.split(step), strict=True)
        ]
        return likelihood.constrained(torch.cat(pieces) + log_prior[panel], theta[panel])

    panels = integrate(density, count, 1, y.device, order=6, tolerance=1e-2)

    def scaled(cube: Tensor) -> Tensor:
        return problem.experiment.scaled(decode_cube(unknowns, cube.clamp(1e-16, 1 - 1e-16))[0])

    def expected(values: Tensor) -> Tensor:
        sums = (panels.log_mass.exp().unsqueeze(-1) * values).sum(1)
        return sums.new_zeros(count, 1).index_add(0, panels.problem, sums)

    truth = problem.truth[panels.problem].unsqueeze(1)
    offset = scaled(panels.nodes) - truth
    error = expected(offset)
    variance = expected((offset - error[panels.problem].unsqueeze(1)).square())
    low, high = scaled(panels.lows), scaled(panels.lows + panels.widths)
    share = (truth - torch.minimum(low, high)) / (high - low).abs().clamp_min(1e-300)
    return Outcomes.of(variance.unsqueeze(-1), error, expected(share.clamp(0, 1)))


def _particles(dimension: int) -> int:
    return 16 * max(4, (2 * dimension + 2) // 3)


def _tempering_cost(dimension: int) -> float:
    """Roughly how many likelihoods a replicate takes."""
    return _particles(dimension) * (20 + 6 * dimension)


def _by_tempering(problem: _Problem, seed: int) -> Outcomes:
    particles = _particles(problem.proposal.unknowns.size)
    batches = torch.arange(len(problem.truth)).split(max(1, _PARTICLES_AT_ONCE // particles))
    tasks = [
        partial(_temper_batch, problem.rows(rows), particles, substream(seed, number))
        for number, rows in enumerate(batches)
    ]
    return Outcomes.join(run_tasks(tasks))


@torch.no_grad()
def _temper_batch(problem: _Problem, particles: int, seed: int) -> Outcomes:
    likelihood, proposal, count = problem.likelihood, problem.proposal, len(problem.truth)

    def log_likelihood(own: _Problem, values: Values) -> Tensor:
        emulated = likelihood.emulated(likelihood.moments(values["theta"]))
        score = likelihood.score(own.data, emulated, own.errors or likelihood.errors(values))
        return likelihood.constrained(score, values["theta"])

    def bridge(z: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        values, log_base, excess = proposal.decode(z)
        return log_base, excess + _in_chunks(log_likelihood, problem, rows, values)

    start = proposal.draw(count * particles, seed).view(count, particles, -1)
    z = temper(bridge, start, Stream(seed, start.device), snapshots=2)
    values = proposal.unknowns.decode(z.flatten(1, 2))[0]
    theta = problem.experiment.scaled(values["theta"])
    # Particles in one snapshot are independent, so each snapshot's covariance is unbiased.
    covariance = covariance_of(theta.unflatten(1, z.shape[1:3])).mean(1)
    below = (theta < problem.truth[:, None]).double().sum(1)
    rank = (below + 0.5) / (theta.shape[1] + 1)
    outcomes = Outcomes.of(covariance, theta.mean(1) - problem.truth, rank)
    if problem.targets is None:
        return outcomes
    both = _in_chunks(_predict, problem, torch.arange(count), values)
    return outcomes._replace(prediction=(both[..., 0].var(1) + both[..., 1].mean(1)).mean(-1))


def _predict(problem: _Problem, values: Values) -> Tensor:
    """The targets' conditional means and variances, stacked in the last dimension."""
    likelihood, targets = problem.likelihood, problem.targets
    assert targets is not None
    moments, errors = (
        likelihood.moments(values["theta"]),
        problem.errors or likelihood.errors(values),
    )
    mean, covariance = targets.predict(
        moments, errors, likelihood.layout.arrange(problem.data.means)
    )
    return torch.stack([mean[..., 0], covariance[..., 0, 0]], -1)


def _in_chunks(
    function: Callable[[_Problem, Values], Tensor], problem: _Problem, rows: Tensor, values: Values
) -> Tensor:
    """`function` at `len(rows) x particles` values, each against its own replicate."""
    particles, size = values["theta"].shape[1], problem.likelihood.chunk()
    step, results = max(1, size // particles), []
    for start in range(0, len(rows), step):
        own = problem.rows((rows[start : start + step], None))
        pieces = [
            function(own, select(values, (slice(start, start + step), slice(first, first + size))))
            for first in range(0, particles, size)
        ]
        results.append(torch.cat(pieces, 1))
    return torch.cat(results)
