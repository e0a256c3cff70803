"""Many replicates' posteriors from one set of (θ, φ) nodes: how many nodes to spend, and on whom.

A posterior much narrower than the proposal would have its variance silently underestimated, so
such replicates are left for another solver.
"""

import torch
from torch import Tensor

from gpcalib.model import cost
from gpcalib.planning.forecast.control import Control
from gpcalib.planning.forecast.node_sums import NodeSums
from gpcalib.planning.forecast.outcomes import Outcomes, Solved
from gpcalib.planning.forecast.replicates import Replicates
from gpcalib.planning.forecast.tempering import TEMPERING_OVERHEAD, tempering_work

__all__ = ["replicates_to_repay_nodes", "solve_on_shared_nodes"]

_AMPLE = 32  # effective nodes for a replicate; half serve where a control cancels their errors
_EVEN_AMPLE = 12  # for each dimension, where the nodes are even
_FIRST_NODES, _FIRST_GOOD_NODES = 1024, 256  # the second for nodes that are even or nested
_TRIAL_DRAWS = 32
_SHARED_TOLERANCE = 0.015  # of the average variance
_SCATTER = 0.25  # that replicates have anyway, relative to it; a smaller shared error is no gain
_MOST_FOR_ALL, _MOST_NODES = 2**15, 2**20
_PRODUCTS_PER_ENTRY = 250  # a matrix product does this many for the work of one entry elsewhere
_WEIGHING = 50  # the products that are as much work as turning one logarithm into a weight


def replicates_to_repay_nodes(batch: Replicates, control: Control) -> float:
    """At the least. The control's covariances at some draws show how narrow θ will be."""
    likelihood, entries = batch.likelihood, batch.likelihood.layout.entries
    linearised = control.at(batch.experiment.draw(_TRIAL_DRAWS, 0))
    shrinking = linearised.slogdet()[1] - batch.experiment.covariance.slogdet()[1]
    share = float((shrinking / 2).exp().clamp(1e-30, 1).median())
    node_work = cost.work(likelihood) + 2 * entries.numel() * entries.shape[-1]
    work = max(_FIRST_GOOD_NODES, _EVEN_AMPLE / share) * node_work
    return (work - TEMPERING_OVERHEAD) / _tempering_work(batch)


def _tempering_work(batch: Replicates) -> float:
    return tempering_work(batch.proposal.unknowns, batch.surrogate or batch.likelihood)


def solve_on_shared_nodes(batch: Replicates, seed: int) -> Solved:
    """Doubles the nodes for the replicates that have too few effective ones, while that pays."""
    sums, likelihood, dimension = NodeSums(batch), batch.likelihood, batch.proposal.unknowns.size
    inner, blocks = sums.source.inner, sums.source.blocks
    # Sobol nodes in one or two dimensions are far more accurate than their number suggests.
    even = batch.proposal.even and dimension <= 2
    ample = _EVEN_AMPLE * dimension if even else _AMPLE // (1 + (batch.control is not None))
    fewest = _EVEN_AMPLE if even else ample // 3
    node_work = cost.work(likelihood) + (2 * inner - 1) * likelihood.matrix_size
    pair_work = inner * (sums.features[0].numel() + _WEIGHING * blocks) / _PRODUCTS_PER_ENTRY
    alternative = _tempering_work(batch)
    everyone = active = torch.arange(len(batch.truth), device=batch.truth.device)
    used, added, work = 0, _FIRST_GOOD_NODES if even or inner > 1 else _FIRST_NODES, 0.0
    while sums.add(added, seed, used, active):
        work += added * len(active) * pair_work
        added = used = used + added
        effective = sums.totals.effective_nodes()
        # Once most replicates have ample nodes, the errors of a few rough ones average out.
        needed = fewest if effective.median() >= ample else ample
        active, solved = everyone[effective < needed], everyone[effective >= needed]
        outcomes = sums.outcomes(solved, work)
        outcomes.shared_work.fill_(used * node_work)
        if (
            used < _MOST_FOR_ALL
            and 4 * len(active) < len(everyone)
            and _unsettled(outcomes, solved, batch.weight)
        ):
            active = everyone
            continue
        # Doubling again is worth it if the replicates that it would finish cost more to temper.
        finishing = (2 * ((effective[active] - 1).clamp_min(0) / needed) ** 1.5).clamp_max(1)
        saved = finishing.sum() * alternative + finishing.prod() * TEMPERING_OVERHEAD
        work_again = added * (node_work + len(active) * pair_work)
        if not len(active) or work_again >= saved or used >= _MOST_NODES:
            return Solved(outcomes, active)
    return Solved(sums.outcomes(everyone[:0], work), everyone)


def _unsettled(outcomes: Outcomes, solved: Tensor, weight: Tensor) -> bool:
    """Whether the error that all the replicates share is still too large."""
    count = len(weight)
    shared = (outcomes.shared_error.mean(0) / count).diagonal().sqrt()
    mean = weight[solved] @ outcomes.variances[solved] / weight[solved].sum()
    return bool((shared > max(_SHARED_TOLERANCE, _SCATTER / count**0.5) * mean).any())
