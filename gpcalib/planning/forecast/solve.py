"""Steps 2b and 2c: the posterior of every replicate, found without looking at its truth."""

from collections.abc import Callable

import torch

from gpcalib.calibration.modular import Module2, classical
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.conditional import Targets
from gpcalib.model.design import check_side
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.priors import Unknowns, Values
from gpcalib.numerics.random import substream
from gpcalib.planning.criteria import Criterion
from gpcalib.planning.forecast.outcomes import Outcomes, Solved
from gpcalib.planning.forecast.proposal import Proposal
from gpcalib.planning.forecast.quadrature import solve_by_quadrature
from gpcalib.planning.forecast.replicates import Replicates, simulate
from gpcalib.planning.forecast.shared_nodes import solve_on_shared_nodes
from gpcalib.planning.forecast.tempering import solve_by_tempering
from gpcalib.planning.knowledge import Experiment, Subset

__all__ = ["Solver", "simulate_and_solve"]

Solver = Callable[[Replicates, int], Solved]
"""Takes a batch of replicates and a seed. What it leaves goes to the next solver."""


@torch.no_grad()
def simulate_and_solve(
    experiment: Experiment,
    subset: Subset,
    criterion: Criterion,
    method: str,
    truth: Values,
    seed: int,
) -> Outcomes:
    """Simulate measuring `subset` at each row of `truth`, and calibrate on each data set."""
    model, design, modular = experiment.model, experiment.design(subset), method == "modular"

    def likelihood_under(own: CalibrationModel) -> tuple[Likelihood, Targets | None]:
        targets = criterion.targets(design, own, coupled=modular)
        return targets.likelihood if targets else Likelihood(own, design, coupled=modular), targets

    likelihood, targets = likelihood_under(model)
    check_side(likelihood.layout.entries.shape[-1])
    data, envelope = simulate(experiment, likelihood, truth, substream(seed, 0))

    unknowns, estimates = model.unknowns(likelihood.responses, design.noisy), {}
    solvers: list[Solver] = [solve_on_shared_nodes, solve_by_tempering]
    if likelihood.has_log_errors:  # shared nodes need a density that is Gaussian in the data
        solvers = [solve_by_tempering]
    if modular:
        likelihood, targets = likelihood_under(classical(model))
        module2 = Module2(likelihood)
        unknowns = Unknowns({"theta": model.priors["theta"]})
        estimates = module2.values(module2.fit(data))
        solvers = [
            solve_by_quadrature if len(model.free) == 1 and not targets else solve_by_tempering
        ]

    proposal, scaled = Proposal(experiment, unknowns), experiment.scaled(truth["theta"])
    batch = Replicates(experiment, likelihood, targets, proposal, data, envelope, scaled, estimates)
    outcomes, left = solvers[0](batch, substream(seed, 1))
    for number, solver in enumerate(solvers[1:], 2):
        if len(left):
            more, still = solver(batch.rows(left), substream(seed, number))
            outcomes.overwrite(left, more)
            left = left[still]
    return outcomes
