"""Every replicate's importance-weighted sums over shared nodes, each of which is factored once."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.model import cost
from gpcalib.model.priors import Values
from gpcalib.model.term import Grid
from gpcalib.numerics.batching import chunk_size, chunks, in_chunks
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import covariance_of
from gpcalib.planning.forecast.nodes import NodeSource
from gpcalib.planning.forecast.outcomes import Outcomes
from gpcalib.planning.forecast.replicates import Replicates
from gpcalib.samplers.importance import QuadraticFeatures, WeightedSums, log_sum_exp

__all__ = ["NodeSums"]

_ENVELOPE_DRAWS = 64
_SETS = 4  # of nodes, whose disagreement measures their error
_DRAWN_AT_ONCE = 2**12
_ROUNDING = 0.02  # nats, at the worst node


class _LinearPrediction(NamedTuple):
    """The targets given one node, for each node. Their mean is linear in the whitened data."""

    level: Tensor
    slope: Tensor
    variance: Tensor


class _Nodes(NamedTuple):
    coefficients: Tensor  # blocks x (inner · nodes) x features
    rounding: float  # the error that cancellation leaves in a log weight
    theta: Tensor  # scaled
    control: Tensor
    prediction: _LinearPrediction | None


class NodeSums:
    """A log weight is a replicate's features times a node's coefficients: one product for all."""

    def __init__(self, batch: Replicates) -> None:
        self.batch, likelihood, layout = batch, batch.likelihood, batch.likelihood.layout
        self.source = NodeSource(
            batch.proposal, likelihood, nest=not (batch.targets or batch.control)
        )
        self.envelope, y = _envelope(batch), layout.arrange(batch.data.means)
        self.quadratic = QuadraticFeatures(self.envelope)
        self.white, features = self.envelope.scores(y).flatten(1), self.quadratic.features(y)
        self.magnitude = max(1.0, float(self.white.square().mean()))  # large if past data misfit
        if likelihood.has_repeats:
            features = torch.cat([layout.arrange(batch.data.squares), features], -1)
        self.features = features.reshape(len(y), self.source.blocks, -1)
        r = batch.truth.shape[-1]
        targets = batch.targets.flat.response.numel() if batch.targets else 0
        # The weight, θ, θθᵀ, the control, the mass below the truth, and the predictions' moments.
        self.sizes = [1, r, r * r, r, r, targets, targets]
        self.totals = WeightedSums(_SETS, len(y), sum(self.sizes), y)

    def add(self, count: int, seed: int, skip: int, active: Tensor) -> bool:
        """False if rounding would spoil the weights, as it does when the noise is minute."""
        likelihood, features, per_set = self.batch.likelihood, self.features[active], count // _SETS
        held = cost.held(likelihood) + (self.source.inner - 1) * likelihood.matrix_size
        held += self.white.shape[-1] * self.sizes[-1]
        step, done = 2 ** (chunk_size(held // 2, active.device).bit_length() - 1), 0
        while done < count:
            values, log_weight = self.source.draw(min(count, _DRAWN_AT_ONCE), seed, skip + done)
            for weights, own in chunks(step, log_weight, values):
                if (nodes := self._nodes(own, weights)).rounding >= _ROUNDING:
                    return False
                sets = range(done // per_set, (done + len(weights) - 1) // per_set + 1)
                self._accumulate(nodes, features, active, sets)
                done += len(weights)
        return True

    def _nodes(self, values: Values, log_weight: Tensor) -> _Nodes:
        likelihood = self.batch.likelihood
        grid = likelihood.emulate(values["theta"])
        gaussian = likelihood.gaussian(values, grid)
        coefficients, size = self.quadratic.coefficients(gaussian)
        if likelihood.has_repeats:
            slope, level = map(likelihood.layout.arrange, likelihood.scatter_terms(values, grid))
            coefficients[..., -1] += level.sum(-1)
            coefficients = torch.cat([slope.expand(*coefficients.shape[:-1], -1), coefficients], -1)
        level = likelihood.model.constrained(coefficients[..., -1], values["theta"].unsqueeze(-2))
        level[..., : self.source.blocks] += log_weight
        coefficients[..., -1] = level.clamp_min(-1e30)
        coefficients = coefficients.nan_to_num_(0, 0, 0).reshape(*log_weight.shape, -1)
        theta, control = self.batch.experiment.scaled(values["theta"][:, 0]), self.batch.control
        return _Nodes(
            coefficients.transpose(0, 2).flatten(1, 2),
            self.magnitude * float(size.nan_to_num(0).max()) * torch.finfo(size.dtype).eps,
            theta,
            control.covariance(grid, gaussian)[:, 0].diagonal(dim1=-2, dim2=-1)
            if control
            else torch.ones_like(theta),
            self._predict(values, grid, gaussian),
        )

    def _predict(self, values: Values, grid: Grid, data: Gaussian) -> _LinearPrediction | None:
        if (targets := self.batch.targets) is None:
            return None
        cross = targets.cross(values, grid, targets.likelihood.layout)
        envelope = self.envelope
        central = data.condition(envelope.mean, targets.prior(values, grid), cross)
        level = central.mean[..., 0]
        slope = (self.quadratic.root.mT @ data.solve(cross)).flatten(-3, -2)
        parts = (
            level,
            slope.expand(len(level), 1, -1, -1),
            central.variance[..., 0].expand_as(level),
        )
        return _LinearPrediction(*(part[:, 0].nan_to_num() for part in parts))

    def _accumulate(self, nodes: _Nodes, features: Tensor, active: Tensor, sets: range) -> None:
        theta, shape = nodes.theta, (len(sets), len(nodes.theta) // len(sets))
        powers = torch.cat(
            [torch.ones_like(theta[:, :1]), theta, _outer(theta).flatten(1), nodes.control], -1
        )
        powers, columns = powers.unflatten(0, shape), theta.mT.contiguous().unflatten(1, shape)
        held = nodes.coefficients[..., 0].numel() * (1 + self.sizes[-1])
        for rows, own in chunks(chunk_size(held // 2, theta.device), active, features):
            log_weight = own.transpose(0, 1) @ nodes.coefficients.mT
            if self.source.inner > 1:
                log_weight = log_sum_exp(log_weight.unflatten(-1, (-1, len(theta))), -2).sum(
                    0, True
                )
            weight = self.totals.weigh(rows, log_weight[0]).unflatten(-1, shape)
            parts = [(weight.transpose(0, 1) @ powers).transpose(0, 1)]
            for column, truth in zip(columns, self.batch.truth[rows].mT, strict=True):
                signed = (truth[:, None, None] - column).sign_().mul_(weight)
                parts.append((signed.sum(-1, keepdim=True) + parts[0][..., :1]) / 2)
            if nodes.prediction is not None:
                level, slope, variance = nodes.prediction
                mean = level + torch.einsum("rn,snt->rst", self.white[rows], slope)
                for moment in (mean, mean.square() + variance):
                    parts.append((weight.unsqueeze(-1) * moment.unflatten(1, shape)).sum(2))
            self.totals.sums[rows, sets.start : sets.stop] += torch.cat(parts, -1)

    def outcomes(self, solved: Tensor, work: float) -> Outcomes:
        """From the sums so far. Only the `solved` rows are to be trusted."""
        sums, truth = self.totals.sums, self.batch.truth
        shares = (sums / sums[..., :1].sum(1, keepdim=True)).split(self.sizes, -1)
        weight, first, second, control, below, predicted, squared = shares
        mean = first.sum(1)
        mixed = (first - weight * mean[:, None])[..., None] * mean[:, None, None]
        scatter = (
            second.view_as(mixed) - weight[..., None] * _outer(mean)[:, None] - mixed - mixed.mT
        )
        covariance, share = scatter.sum(1), self.batch.weight[solved, None, None, None]
        # How far each set pulls the batch's covariance from the others measures the nodes' error.
        drift = (share * (scatter - weight[..., None] * covariance[:, None])[solved]).sum(0)
        squares = drift.square().sum(0)
        if self.batch.control is not None:  # which undoes as much as it drifts alike
            total, own = control.sum(1, keepdim=True), covariance.diagonal(dim1=-2, dim2=-1)
            alike = ((control - weight * total) * own[:, None] / total)[solved] * share[..., 0]
            left = (drift.diagonal(dim1=-2, dim2=-1) - alike.sum(0)).square().sum(0)
            squares.diagonal().copy_(squares.diagonal().minimum(left))
        shared = torch.zeros_like(covariance)
        shared[solved] = _SETS / (_SETS - 1) * squares / max(len(solved), 1)
        variance = (squared.sum(1) - predicted.sum(1).square()).sum(-1) / max(self.sizes[-1], 1)
        outcomes = Outcomes.of(covariance, mean - truth, below.sum(1), work)
        return outcomes._replace(
            prediction=variance,
            shared_error=shared,
            control=control.sum(1) if self.batch.control else outcomes.control,
        )


def _envelope(batch: Replicates) -> Gaussian:
    """One that roughly covers all the data sets."""
    likelihood = batch.likelihood

    def moments(values: Values) -> tuple[Tensor, Tensor]:
        each = likelihood.gaussian(values)
        return each.mean, each.covariance.expand(*each.mean.shape, -1)

    count = min(_ENVELOPE_DRAWS, max(2, 4 * chunk_size(likelihood.matrix_size, batch.truth.device)))
    mean, within = in_chunks(moments, cost.chunk(likelihood), batch.experiment.draw(count, 0))
    y = likelihood.layout.arrange(batch.data.means)
    between = covariance_of(torch.cat([y, mean.nan_to_num()]).transpose(0, 1))
    return Gaussian(y.mean(0), within.nanmean(0) + between)


def _outer(vectors: Tensor) -> Tensor:
    return vectors.unsqueeze(-1) * vectors.unsqueeze(-2)
