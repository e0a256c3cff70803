"""Many replicates' posteriors from one set of (θ, φ) nodes, each factored once."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.kernels.kronecker import take
from gpcalib.numerics.importance import QuadraticFeatures, WeightedSums
from gpcalib.numerics.parallel import checkpoint, chunk_size
from gpcalib.planning.experiment import Replicates
from gpcalib.planning.outcomes import Outcomes
from gpcalib.planning.problem import Problem

__all__ = ["SharedNodes"]

_SETS = 4  # of nodes, whose disagreement measures their error
_SHARED_TOLERANCE = 0.015  # of the average variance
_MOST_FOR_ALL = 2**15
_MOST_NODES = 2**20
_ROUNDING = 0.02  # nats, at the worst node


class _Nodes(NamedTuple):
    coefficients: Tensor
    size: float  # of the terms that cancel in a log weight
    theta: Tensor  # scaled
    prediction: tuple[Tensor, ...] | None = None  # level, slope in the whitened data, variance


class SharedNodes:
    """Doubles the nodes for the replicates that have too few effective ones, while that pays.

    A posterior much narrower than the proposal would have its variance silently underestimated,
    so such replicates are handed back unsolved.
    """

    def __init__(self, problem: Problem, replicates: Replicates) -> None:
        self.experiment, self.likelihood, self.targets, self.proposal = problem[:4]
        likelihood, targets, self.truth = problem.likelihood, problem.targets, problem.truth
        truth = self.truth
        # Sobol nodes in one or two dimensions are far more accurate than their number suggests.
        self.even = self.proposal.even and self.proposal.unknowns.size <= 2
        self.quadratic = QuadraticFeatures(replicates.centre, replicates.factor)
        y = likelihood.layout.arrange(replicates.data.means)
        self.features = self.quadratic.features(y)
        if likelihood.replicated:
            self.features = torch.cat(
                [take(replicates.data.squares, likelihood.index), self.features], -1
            )
        self.white = self.quadratic.white(y).flatten(1)
        r, predictions = truth.shape[-1], len(targets.cells.response) if targets else 0
        # The weight, θ, θθᵀ, the mass below the truth, and each prediction's first two moments.
        self.sizes = [1, r, r * r, r, predictions, predictions]
        self.totals = WeightedSums(_SETS, len(truth), sum(self.sizes), truth)

    def solve(self, seed: int, rival_cost: float) -> tuple[Outcomes, Tensor]:
        """The outcomes, and the replicates left for a method of `rival_cost` likelihoods each."""
        size = self.proposal.unknowns.size
        needed, added = (12 * size, 256) if self.even else (32, 1024)
        pair_cost = (100 + self.features.shape[-1]) / (500 * (300 + self.likelihood.cost))
        everyone = active = torch.arange(len(self.truth), device=self.truth.device)
        used = 0
        while True:
            if not self._add(*self.proposal.nodes(added, seed, used), active):
                return self._outcomes(everyone[:0]), everyone
            added = used = used + added
            effective = self.totals.effective_nodes()
            active, solved = everyone[effective < needed], everyone[effective >= needed]
            outcomes = self._outcomes(solved)
            shared = (outcomes.shared_error.mean(0) / len(everyone)).diagonal().sqrt()
            level = outcomes.covariance[solved].mean(0).diagonal()
            if not len(active) or 4 * len(active) < len(everyone):
                if used < _MOST_FOR_ALL and (shared > _SHARED_TOLERANCE * level).any():
                    active = everyone
                    continue
            hopeless = used >= 1024 and effective[active].mean() < 1.1
            cost = added * (1 / max(len(active), 1) + pair_cost)
            if not len(active) or hopeless or cost > rival_cost / 3 or used >= _MOST_NODES:
                return outcomes, active

    def _add(self, z: Tensor, excess: Tensor, active: Tensor) -> bool:
        """False if rounding would spoil the weights, as it does when the noise is minute."""
        per_set, exact = len(z) // _SETS, self.features[active]
        features = {torch.float64: exact, torch.float32: exact.float()}
        held = self.likelihood.cost + self.white.shape[-1] * self.sizes[-1]
        step = 2 ** (chunk_size(held, z.device).bit_length() - 1)
        for start in range(0, len(z), step):
            checkpoint()
            nodes = self._nodes(z[start : start + step], excess[start : start + step])
            # Single precision halves the work, and serves where the log weights keep their accuracy.
            safe = [
                t
                for t in (torch.float32, torch.float64)
                if nodes.size * torch.finfo(t).eps < _ROUNDING
            ]
            if not safe:
                return False
            coefficients, sets = nodes.coefficients.to(safe[0]), max(1, len(nodes.theta) // per_set)
            batch = chunk_size(len(coefficients) * (1 + self.sizes[-1]) // 2, z.device)
            for rows, own in zip(active.split(batch), features[safe[0]].split(batch), strict=True):
                weight = self.totals.weigh(rows, own @ coefficients.mT).view(len(rows), sets, -1)
                first = start // per_set
                self.totals.sums[rows, first : first + sets] += self._sums(weight, nodes, rows)
        return True

    def _sums(self, weight: Tensor, nodes: _Nodes, rows: Tensor) -> Tensor:
        """The statistics of `sizes`, summed over each set: `rows x sets x statistics`."""
        theta, shape = nodes.theta, weight.shape[1:]
        powers = torch.cat([torch.ones_like(theta[:, :1]), theta, _outer(theta).flatten(1)], -1)
        parts = [(weight.double().transpose(0, 1) @ powers.unflatten(0, shape)).transpose(0, 1)]
        for column, truth in zip(theta.mT.to(weight), self.truth[rows].to(weight).mT, strict=True):
            signed = (truth[:, None, None] - column.reshape(shape)).sign_().mul_(weight)
            parts.append((signed.sum(-1, keepdim=True) + parts[0][..., :1]) / 2)
        if nodes.prediction is not None:
            level, slope, variance = nodes.prediction
            mean = level + torch.einsum("rn,snt->rst", self.white[rows], slope)
            for moment in (mean, mean.square() + variance):
                parts.append((weight.unsqueeze(-1) * moment.unflatten(1, shape)).sum(2))
        return torch.cat(parts, -1)

    def _nodes(self, z: Tensor, excess: Tensor) -> _Nodes:
        likelihood, values = self.likelihood, self.proposal.unknowns.decode(z)[0]
        moments, errors = likelihood.moments(values["theta"]), likelihood.errors(values)
        mean, factor = likelihood.factored(moments, errors)
        coefficients, size = self.quadratic.coefficients(mean, factor)
        if likelihood.replicated:
            slope, level = likelihood.replicate_terms(errors)
            coefficients = torch.cat([slope.expand(len(z), -1), coefficients], -1)
            excess = excess + level
        level = likelihood.constrained(coefficients[:, -1] + excess, values["theta"])
        coefficients[:, -1] = level.clamp_min(-1e30)
        theta = self.experiment.scaled(values["theta"])
        nodes = _Nodes(coefficients.nan_to_num_(0, 0, 0), float(size.nan_to_num(0).max()), theta)
        if self.targets is None:
            return nodes
        conditional = self.targets.given(moments, errors, factor)
        weights = torch.linalg.solve_triangular(factor.mT, conditional.gain, upper=True)
        shift = ((self.quadratic.centre - mean).unsqueeze(-1) * weights).sum((-3, -2))
        slope = (self.quadratic.factor.mT @ weights).flatten(-3, -2).expand(len(z), -1, -1)
        linear = conditional.prior_mean[..., 0] + shift, slope, conditional.variance[..., 0]
        return nodes._replace(prediction=tuple(t.nan_to_num() for t in linear))

    def _outcomes(self, solved: Tensor) -> Outcomes:
        sums, r = self.totals.sums, self.truth.shape[-1]
        shares = (sums / sums[..., :1].sum(1, keepdim=True)).split(self.sizes, -1)
        weight, first, second, below, predicted, squared = shares
        mean = first.sum(1)
        # Each set's pull on the mean; their scatter is what the plain variance leaves out.
        pull = first - weight * mean[:, None]
        scatter = second.unflatten(-1, (r, r)) - weight[..., None] * _outer(mean)[:, None]
        mixed = pull[..., None] * mean[:, None, None]
        scatter = scatter - mixed - mixed.mT
        plain = scatter.sum(1)
        covariance = plain + _SETS / (_SETS - 1) * _outer(pull).sum(1)
        drift = (scatter - weight[..., None] * plain[:, None])[solved].sum(0)
        shared = torch.zeros_like(covariance)
        shared[solved] = _SETS / (_SETS - 1) * drift.square().sum(0) / max(len(solved), 1)
        pull = predicted - weight * predicted.sum(1, keepdim=True)
        variance = (
            squared.sum(1) - predicted.sum(1).square() + _SETS / (_SETS - 1) * pull.square().sum(1)
        )
        prediction = variance.sum(-1) / max(self.sizes[-1], 1)
        # A continuity correction: few scattered nodes would put too many truths beyond them all.
        gap = 0 if self.even else 0.5 / (self.totals.effective_nodes()[:, None] + 1)
        rank = below.sum(1) * (1 - gap) + gap / 2
        return Outcomes(covariance, mean - self.truth, rank, prediction, shared)


def _outer(vectors: Tensor) -> Tensor:
    return vectors.unsqueeze(-1) * vectors.unsqueeze(-2)
