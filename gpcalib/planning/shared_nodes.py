"""Many replicates' posteriors from one set of (θ, φ) nodes, each factored once."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.calibration.priors import Values
from gpcalib.kernels.kronecker import take
from gpcalib.numerics.batching import chunk_size, select
from gpcalib.numerics.parallel import checkpoint
from gpcalib.planning.experiment import Replicates
from gpcalib.planning.nodes import NodeSource
from gpcalib.planning.outcomes import Outcomes
from gpcalib.planning.problem import Problem
from gpcalib.samplers.importance import QuadraticFeatures, WeightedSums, log_sum_exp

__all__ = ["SharedNodes"]

_SETS = 4  # of nodes, whose disagreement measures their error
_EFFECTIVE, _FEWEST = 30, 12
_SHARED_TOLERANCE = 0.015  # of the average variance
_MOST_FOR_ALL = 2**15
_MOST_NODES = 2**20
_DRAWN_AT_ONCE = 2**12
_CALL_WORK = 2e7  # that the rival spends however few replicates it gets
_ROUNDING = 0.02  # nats, at the worst node


class _Nodes(NamedTuple):
    coefficients: Tensor  # blocks x (inner · nodes) x features
    size: float  # of the terms that cancel in a log weight
    theta: Tensor  # scaled
    prediction: tuple[Tensor, ...] | None = None  # level, slope in the whitened data, variance


class SharedNodes:
    """Doubles the nodes for the replicates that have too few effective ones, while that pays.

    A posterior much narrower than the proposal would have its variance silently underestimated,
    so such replicates are handed back unsolved.
    """

    def __init__(self, problem: Problem, replicates: Replicates) -> None:
        self.problem, self.truth, likelihood = problem, problem.truth, problem.likelihood
        self.source = NodeSource(problem.proposal, likelihood, nest=problem.targets is None)
        # Sobol nodes in one or two dimensions are far more accurate than their number suggests.
        self.even = problem.proposal.even and problem.proposal.unknowns.size <= 2
        self.quadratic = QuadraticFeatures(replicates.centre, replicates.factor)
        y = likelihood.layout.arrange(replicates.data.means)
        self.white, features = self.quadratic.white(y).flatten(1), self.quadratic.features(y)
        self.reach = max(1.0, float(self.white.square().mean()))  # large if past data misfit
        if likelihood.replicated:
            squares = likelihood.by_block(take(replicates.data.squares, likelihood.index))
            features = torch.cat([squares, features], -1)
        self.features = features.reshape(len(y), self.source.blocks, -1)
        r = self.truth.shape[-1]
        targets = problem.targets.flat.response.numel() if problem.targets else 0
        # The weight, θ, θθᵀ, the mass below the truth, and each prediction's first two moments.
        self.sizes = [1, r, r * r, r, targets, targets]
        self.totals = WeightedSums(_SETS, len(y), sum(self.sizes), y)

    def solve(self, seed: int, rival_work: float) -> tuple[Outcomes, Tensor]:
        """The outcomes, and the replicates left for a method that takes `rival_work` for each."""
        likelihood, inner = self.problem.likelihood, self.source.inner
        ample = 12 * self.problem.proposal.unknowns.size if self.even else _EFFECTIVE
        node_work = likelihood.work + (2 * inner - 1) * likelihood.layout.values
        pair_work = inner * (self.features[0].numel() + 50 * self.source.blocks) / 250
        everyone = active = torch.arange(len(self.truth), device=self.truth.device)
        used, added, work = 0, 256 if self.even or inner > 1 else 1024, 0.0
        while True:
            if not self._add(added, seed, used, active):
                return self._outcomes(everyone[:0], work), everyone
            work += added * (node_work + len(active) * pair_work)
            added = used = used + added
            effective = self.totals.effective_nodes()
            # Once most replicates are well served, the errors of a few rougher ones average out.
            needed = min(ample, _FEWEST) if effective.median() >= ample else ample
            active, solved = everyone[effective < needed], everyone[effective >= needed]
            outcomes = self._outcomes(solved, work)
            if (
                used < _MOST_FOR_ALL
                and 4 * len(active) < len(everyone)
                and _unsettled(outcomes, solved)
            ):
                active = everyone
                continue
            # Doubling again is worth it if the replicates that it would finish cost more otherwise.
            finishing = (2 * (effective[active] / needed) ** 1.5).clamp_max(1).sum()
            saved = finishing * (rival_work + _CALL_WORK / max(len(active), 1))
            if added * (node_work + len(active) * pair_work) >= saved or used >= _MOST_NODES:
                return outcomes, active

    def _add(self, count: int, seed: int, skip: int, active: Tensor) -> bool:
        """False if rounding would spoil the weights, as it does when the noise is minute."""
        likelihood, inner = self.problem.likelihood, self.source.inner
        held = likelihood.cost + (inner - 1) * likelihood.layout.values
        held += self.white.shape[-1] * self.sizes[-1]
        step = 2 ** (chunk_size(held // 2, active.device).bit_length() - 1)
        # A lower setting would let torch multiply float32 with fewer bits than it has.
        single = [torch.float32] * (torch.get_float32_matmul_precision() == "highest")
        features = {dtype: self.features[active].to(dtype) for dtype in (*single, torch.float64)}
        for first in range(0, count, _DRAWN_AT_ONCE):
            values, log_weight = self.source.draw(min(count, _DRAWN_AT_ONCE), seed, skip + first)
            for start in range(0, len(log_weight), step):
                checkpoint()
                own = slice(start, start + step)
                nodes = self._nodes(select(values, own), log_weight[own])
                # Single precision halves the work, and serves where the weights stay accurate.
                safe = [t for t in features if nodes.size * torch.finfo(t).eps < _ROUNDING]
                if not safe:
                    return False
                begin, per_set = first + start, count // _SETS
                sets = range(begin // per_set, (begin + len(nodes.theta) - 1) // per_set + 1)
                self._accumulate(nodes, features[safe[0]], active, sets)
        return True

    def _nodes(self, values: Values, log_weight: Tensor) -> _Nodes:
        likelihood, targets = self.problem.likelihood, self.problem.targets
        moments, errors = likelihood.moments(values["theta"]), likelihood.errors(values)
        mean, factor = likelihood.factored(moments, errors)
        coefficients, size = self.quadratic.coefficients(mean, factor)
        if likelihood.replicated:
            slope, level = map(likelihood.by_block, likelihood.replicate_terms(errors))
            coefficients[..., -1] += level.sum(-1)
            coefficients = torch.cat([slope.expand(*coefficients.shape[:-1], -1), coefficients], -1)
        level = likelihood.constrained(coefficients[..., -1], values["theta"].unsqueeze(-2))
        level[..., : self.source.blocks] += log_weight
        coefficients[..., -1] = level.clamp_min(-1e30)
        coefficients = coefficients.nan_to_num_(0, 0, 0).reshape(*log_weight.shape, -1)
        theta = self.problem.experiment.scaled(values["theta"][:, 0])
        nodes = _Nodes(
            coefficients.transpose(0, 2), self.reach * float(size.nan_to_num(0).max()), theta
        )
        if targets is None:
            return nodes
        conditional = targets.given(moments, errors, factor)
        weights = torch.linalg.solve_triangular(factor.mT, conditional.gain, upper=True)
        shift = ((self.quadratic.centre - mean).unsqueeze(-1) * weights).sum((-3, -2))
        slope = (self.quadratic.factor.mT @ weights).flatten(-3, -2).expand(len(theta), 1, -1, -1)
        variance = conditional.variance[..., 0].expand_as(shift)
        linear = conditional.prior_mean[..., 0] + shift, slope, variance
        return nodes._replace(prediction=tuple(part[:, 0].nan_to_num() for part in linear))

    def _accumulate(self, nodes: _Nodes, features: Tensor, active: Tensor, sets: range) -> None:
        coefficients = nodes.coefficients.to(
            features, memory_format=torch.contiguous_format
        ).flatten(1, 2)
        theta, shape = nodes.theta, (len(sets), len(nodes.theta) // len(sets))
        powers = torch.cat([torch.ones_like(theta[:, :1]), theta, _outer(theta).flatten(1)], -1)
        powers, columns = powers.unflatten(0, shape), theta.mT.to(features).unflatten(1, shape)
        batch = chunk_size(coefficients[..., 0].numel() * (1 + self.sizes[-1]) // 2, theta.device)
        for rows, own in zip(active.split(batch), features.split(batch), strict=True):
            log_weight = own.transpose(0, 1) @ coefficients.mT
            if self.source.inner > 1:
                log_weight = log_sum_exp(log_weight.unflatten(-1, (-1, len(theta))), -2).sum(
                    0, True
                )
            weight = self.totals.weigh(rows, log_weight[0]).unflatten(-1, shape)
            parts = [(weight.double().transpose(0, 1) @ powers).transpose(0, 1)]
            for column, truth in zip(columns, self.truth[rows].to(weight).mT, strict=True):
                signed = (truth[:, None, None] - column).sign_().mul_(weight)
                parts.append((signed.sum(-1, keepdim=True) + parts[0][..., :1]) / 2)
            if nodes.prediction is not None:
                level, slope, variance = nodes.prediction
                mean = level + torch.einsum("rn,snt->rst", self.white[rows], slope)
                for moment in (mean, mean.square() + variance):
                    parts.append((weight.unsqueeze(-1) * moment.unflatten(1, shape)).sum(2))
            self.totals.sums[rows, sets.start : sets.stop] += torch.cat(parts, -1)

    def _outcomes(self, solved: Tensor, work: float) -> Outcomes:
        sums, r, correction = self.totals.sums, self.truth.shape[-1], _SETS / (_SETS - 1)
        shares = (sums / sums[..., :1].sum(1, keepdim=True)).split(self.sizes, -1)
        weight, first, second, below, predicted, squared = shares
        mean = first.sum(1)
        pull = first - weight * mean[:, None]
        mixed = pull[..., None] * mean[:, None, None]
        scatter = (
            second.unflatten(-1, (r, r))
            - weight[..., None] * _outer(mean)[:, None]
            - mixed
            - mixed.mT
        )
        covariance = scatter.sum(1)
        # How far each set pulls the batch's covariance from the others measures the nodes' error.
        drift = (scatter - weight[..., None] * covariance[:, None])[solved].sum(0)
        shared = torch.zeros_like(covariance)
        shared[solved] = correction * drift.square().sum(0) / max(len(solved), 1)
        variance = squared.sum(1) - predicted.sum(1).square()
        # A continuity correction: few scattered nodes would put too many truths beyond them all.
        gap = 0 if self.even else 0.3 / (self.totals.effective_nodes()[:, None] + 1)
        outcomes = Outcomes.of(
            covariance, mean - self.truth, below.sum(1) * (1 - gap) + gap / 2, work
        )
        return outcomes._replace(
            prediction=variance.sum(-1) / max(self.sizes[-1], 1), shared_error=shared
        )


def _unsettled(outcomes: Outcomes, solved: Tensor) -> bool:
    """Whether the error that all the replicates share is still too large."""
    shared = (outcomes.shared_error.mean(0) / len(outcomes.error)).diagonal().sqrt()
    return bool((shared > _SHARED_TOLERANCE * outcomes.covariance[solved].mean(0).diagonal()).any())


def _outer(vectors: Tensor) -> Tensor:
    return vectors.unsqueeze(-1) * vectors.unsqueeze(-2)
