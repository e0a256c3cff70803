"""Steps 2b and 2c: the posterior of every replicate, found without looking at its truth."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gpcalib.calibration.held import DRAWS, hold
from gpcalib.calibration.modular import Module2, classical
from gpcalib.model import cost
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.conditional import Targets
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.priors import Unknowns, Values
from gpcalib.numerics.random import substream
from gpcalib.planning.criteria import Criterion
from gpcalib.planning.experiments import Experiment
from gpcalib.planning.forecast.control import Control
from gpcalib.planning.forecast.nodes import NodeSource
from gpcalib.planning.forecast.outcomes import Outcomes, Solved
from gpcalib.planning.forecast.proposal import Proposal
from gpcalib.planning.forecast.quadrature import solve_by_quadrature
from gpcalib.planning.forecast.replicates import Replicates, simulate
from gpcalib.planning.forecast.shared_nodes import replicates_to_repay_nodes, solve_on_shared_nodes
from gpcalib.planning.forecast.tempering import solve_by_tempering, tempering_work
from gpcalib.planning.knowledge import Subset

__all__ = ["LONGEST_SIDE", "Solver", "replicate_work", "simulate_and_solve"]

LONGEST_SIDE = 500
_USUAL_BATCH = 64

Solver = Callable[[Replicates, int], Solved]
"""Takes a batch of replicates and a seed. What it leaves goes to the next solver."""


@torch.no_grad()
def simulate_and_solve(
    experiment: Experiment,
    subset: Subset,
    criterion: Criterion,
    method: str,
    truth: Values,
    weight: Tensor,
    seed: int,
    is_controlled: bool,
) -> Outcomes:
    """Simulate measuring `subset` at each row of `truth`, and calibrate on each data set.

    Args:
        is_controlled: whether the truths follow the analyses' own prior, as `Control` needs.
    """
    model, design, modular = experiment.model, experiment.design(subset), method == "modular"

    def likelihood_under(own: CalibrationModel) -> tuple[Likelihood, Targets | None]:
        targets = criterion.targets(design, own, coupled=modular)
        return targets.likelihood if targets else Likelihood(own, design, coupled=modular), targets

    likelihood, targets = likelihood_under(model)
    cost.check_finishes(likelihood, LONGEST_SIDE, "a forecast")
    data = simulate(experiment, subset, likelihood, truth, substream(seed, 0))

    unknowns, estimates = model.unknowns(likelihood.responses, design.noisy), {}
    if modular:
        likelihood, targets = likelihood_under(classical(model))
        module2 = Module2(likelihood)
        unknowns = Unknowns({"theta": model.priors["theta"]})
        estimates = module2.values(module2.fit(data))

    proposal, scaled = Proposal(experiment, unknowns), experiment.scaled(truth["theta"])
    batch = Replicates(experiment, likelihood, targets, proposal, data, scaled, weight, estimates)
    if modular:
        solver = solve_by_quadrature if len(model.free) == 1 and not targets else solve_by_tempering
        return solver(batch, substream(seed, 1)).outcomes._replace(weight=weight)

    surrogate, needs_weights = hold(likelihood, experiment.draw(DRAWS, 0))
    if surrogate is None or needs_weights or targets:
        batch = batch._replace(surrogate=surrogate)
    else:
        batch = batch._replace(likelihood=surrogate)
    return _solve_fully(batch, seed, is_controlled)._replace(weight=weight)


def _solve_fully(batch: Replicates, seed: int, is_controlled: bool) -> Outcomes:
    """With φ unknown to the analyses, as well as θ."""
    likelihood, count = batch.likelihood, len(batch.truth)
    control = Control(likelihood)
    solvers: list[Solver] = [solve_by_tempering, _temper_exactly]
    # Shared nodes need a density that is Gaussian in the data.
    fewest = math.inf if likelihood.has_log_errors else replicates_to_repay_nodes(batch, control)
    if count >= fewest:
        solvers.insert(0, solve_on_shared_nodes)
    # Nested nodes have no control. All of a subset's batches must choose alike, of any size.
    if (
        fewest <= _USUAL_BATCH
        and NodeSource(batch.proposal, likelihood, nest=not batch.targets).inner > 1
    ):
        is_controlled = False
    if not is_controlled:
        return _in_turn(solvers, batch, seed)
    outcomes = _in_turn(solvers, batch._replace(control=control), seed)
    return outcomes.controlled(*control.over_the_prior(batch.experiment, count, substream(seed, 2)))


def _temper_exactly(batch: Replicates, seed: int) -> Solved:
    return solve_by_tempering(batch._replace(surrogate=None), seed)


def _in_turn(solvers: list[Solver], batch: Replicates, seed: int) -> Outcomes:
    outcomes, left = solvers[0](batch, substream(seed, 1, 0))
    for number, solver in enumerate(solvers[1:], 1):
        if len(left):
            more, still = solver(batch.rows(left), substream(seed, 1, number))
            outcomes.overwrite(left, more)
            left = left[still]
    return outcomes


def replicate_work(experiment: Experiment, subset: Subset) -> float:
    """Roughly what one replicate takes if it must be tempered, in the units of `cost.work`."""
    likelihood = Likelihood(experiment.model, design := experiment.design(subset))
    return tempering_work(experiment.model.unknowns(design.responses, design.noisy), likelihood)
