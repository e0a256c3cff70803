"""Many replicates' posteriors from one set of (θ, φ) nodes: how many nodes to spend, and on whom.

A posterior much narrower than the proposal would have its variance silently underestimated, so
such replicates are left for another solver.
"""

import torch
from torch import Tensor

from gpcalib.model import cost
from gpcalib.planning.forecast.node_sums import NodeSums
from gpcalib.planning.forecast.outcomes import Outcomes, Solved
from gpcalib.planning.forecast.replicates import Replicates
from gpcalib.planning.forecast.tempering import tempering_work

__all__ = ["solve_on_shared_nodes"]

_AMPLE = 30  # effective nodes for a replicate
_FEWEST = 12  # once most replicates have ample, since the errors of a few rough ones average out
_FIRST_NODES, _FIRST_GOOD_NODES = 1024, 256  # the second for nodes that are even or nested
_SHARED_TOLERANCE = 0.015  # of the average variance
_MOST_FOR_ALL, _MOST_NODES = 2**15, 2**20
_TEMPERING_OVERHEAD = 2e7  # the work of a call to tempering, however few its replicates
_PRODUCTS_PER_ENTRY = 250  # a matrix product does this many for the work of one entry elsewhere
_WEIGHING = 50  # the products that are as much work as turning one logarithm into a weight


def solve_on_shared_nodes(batch: Replicates, seed: int) -> Solved:
    """Doubles the nodes for the replicates that have too few effective ones, while that pays."""
    sums, likelihood, dimension = NodeSums(batch), batch.likelihood, batch.proposal.unknowns.size
    inner, blocks = sums.source.inner, sums.source.blocks
    # Sobol nodes in one or two dimensions are far more accurate than their number suggests.
    even = batch.proposal.even and dimension <= 2
    ample = _FEWEST * dimension if even else _AMPLE
    node_work = cost.work(likelihood) + (2 * inner - 1) * likelihood.layout.matrix_size
    pair_work = inner * (sums.features[0].numel() + _WEIGHING * blocks) / _PRODUCTS_PER_ENTRY
    alternative = tempering_work(batch)
    everyone = active = torch.arange(len(batch.truth), device=batch.truth.device)
    used, added, work = 0, _FIRST_GOOD_NODES if even or inner > 1 else _FIRST_NODES, 0.0
    while sums.add(added, seed, used, active):
        work += added * (node_work + len(active) * pair_work)
        added = used = used + added
        effective = sums.totals.effective_nodes()
        needed = min(ample, _FEWEST) if effective.median() >= ample else ample
        active, solved = everyone[effective < needed], everyone[effective >= needed]
        outcomes = sums.outcomes(solved, work)
        if (
            used < _MOST_FOR_ALL
            and 4 * len(active) < len(everyone)
            and _unsettled(outcomes, solved)
        ):
            active = everyone
            continue
        # Doubling again is worth it if the replicates that it would finish cost more to temper.
        finishing = (2 * (effective[active] / needed) ** 1.5).clamp_max(1).sum()
        saved = finishing * (alternative + _TEMPERING_OVERHEAD / max(len(active), 1))
        if added * (node_work + len(active) * pair_work) >= saved or used >= _MOST_NODES:
            return Solved(outcomes, active)
    return Solved(sums.outcomes(everyone[:0], work), everyone)


def _unsettled(outcomes: Outcomes, solved: Tensor) -> bool:
    """Whether the error that all the replicates share is still too large."""
    shared = (outcomes.shared_error.mean(0) / len(outcomes.error)).diagonal().sqrt()
    return bool((shared > _SHARED_TOLERANCE * outcomes.covariance[solved].mean(0).diagonal()).any())
