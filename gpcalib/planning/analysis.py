"""Steps 2b and 2c: the posterior of every replicate, found without looking at its truth."""

import torch
from torch import Tensor

from gpcalib.calibration.grid import decode_cube
from gpcalib.calibration.likelihood import Likelihood
from gpcalib.calibration.modular import Module2
from gpcalib.calibration.priors import Unknowns, Values
from gpcalib.numerics.gaussian import log_density
from gpcalib.numerics.quadrature import integrate
from gpcalib.numerics.random import substream
from gpcalib.planning.adaptive import solve_by_tempering, tempering_work
from gpcalib.planning.criteria import Criterion
from gpcalib.planning.experiment import Experiment, Proposal, simulate
from gpcalib.planning.outcomes import Outcomes
from gpcalib.planning.problem import Problem
from gpcalib.planning.shared_nodes import SharedNodes

__all__ = ["analyse"]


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
    unknowns = model.unknowns(likelihood.responses, design.noisy)
    unknowns = Unknowns({"theta": model.priors["theta"]}) if modular else unknowns
    proposal = Proposal(experiment, unknowns)
    scaled = experiment.scaled(truth["theta"])
    problem = Problem(experiment, likelihood, targets, proposal, replicates.data, scaled)

    if modular:
        module2 = Module2(likelihood)
        problem = problem._replace(errors=module2.errors(module2.fit(replicates.data)))
        if len(model.free) == 1 and targets is None:
            return _by_quadrature(problem)
        return solve_by_tempering(problem, substream(seed, 1))

    shared = SharedNodes(problem, replicates)
    outcomes, left = shared.solve(substream(seed, 1), rival_work=tempering_work(problem))
    if len(left):
        outcomes.overwrite(left, solve_by_tempering(problem.rows(left), substream(seed, 2)))
    return outcomes


def _by_quadrature(problem: Problem) -> Outcomes:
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
    return Outcomes.of(
        variance.unsqueeze(-1), error, expected(share.clamp(0, 1)), 100 * count * likelihood.work
    )
