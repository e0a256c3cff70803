"""The likelihood of a population: each specimen's θ and the common errors, integrated out.

Gauss–Newton steps find their joint mode, with one small solve for each specimen and one for what
the specimens share. Laplace's approximation there can be corrected by importance nodes for each
specimen. So the cost is linear in the specimens, and no sampler sees their parameters.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.emulation.base import Moments
from gpcalib.model import cost
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.likelihood import Likelihood, add_means
from gpcalib.model.priors import Values
from gpcalib.model.specimens.common import common_knots, design_at
from gpcalib.model.specimens.pieces import Pieces
from gpcalib.model.term import Grid
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import eye_like
from gpcalib.numerics.random import Stream, sobol_normal

__all__ = ["Effort", "Marginal"]

_WIDENING = 2.0  # sds are stretched by this more, over the root of the varying parameters
_DRAWN_FROM = 8, 48  # nodes: where Laplace's approximation serves, and where it does not
_TRIED, _FIRST_STEPS = 128, 20
_LOOSE = 0.3  # in the prior's ranges: the scatter that the specimens' first fits allow


class Effort(NamedTuple):
    steps: int  # that simulate again, after one from the stored linearisation
    nodes: int  # for each specimen; 1 is Laplace's approximation


class _Linear(NamedTuple):
    """The simulator about each specimen's θ."""

    place: Tensor  # ... x specimens x r
    mean: Tensor  # ... x pieces x cells
    slopes: Tensor  # ... x pieces x cells x r


class _Noise(NamedTuple):
    """Whitens `batch x pieces x cells x columns`. Cells without a value become zero."""

    weight: Tensor
    carried: Tensor | None  # multiplies the reading before, under autocorrelation
    before: Tensor | None

    def __call__(self, columns: Tensor) -> Tensor:
        white = columns * self.weight.unsqueeze(-1)
        if self.carried is None or self.before is None:
            return white
        earlier = columns.flatten(-3, -2).index_select(-2, self.before).view(columns.shape)
        return torch.addcmul(white, earlier, self.carried.unsqueeze(-1), value=-1)


class _Mode(NamedTuple):
    """The linearised posterior. Each Gaussian holds a precision in place of its covariance."""

    own: Gaussian  # of each specimen's scores, were the common scores zero
    response: Tensor  # batch x specimens x v x knots: how those follow the common scores
    common: Gaussian

    def scores(self, common: Tensor) -> Tensor:
        return self.own.mean - (self.response @ common[:, None, :, None]).squeeze(-1)


class _Problem(NamedTuple):
    """What stays the same from one step to the next."""

    values: Values
    noise: _Noise
    basis: Tensor  # whitened
    root: Tensor  # of the common errors' covariance at the knots


class Marginal:
    """Every method takes values with one leading batch, in which `theta` has it."""

    def __init__(self, model: CalibrationModel, pieces: Pieces, theta: Tensor) -> None:
        """`theta` is a first guess at the population's mean."""
        assert model.scatter is not None
        self.model, self.pieces, self.scatter = model, pieces, model.scatter
        x, response, self.basis = common_knots(model, pieces)
        self.knots = x, response
        self.likelihood = Likelihood(model, design_at(*self.knots), coupled=True)
        self.grid = Grid(model.emulator, pieces.x, pieces.responses)
        self.typical = {name: prior.typical for name, prior in model.priors.items()}
        self.stored = self._linearise(self.typical, self._first_fits(theta)[None])
        self.curves = self.stored.mean  # to which any proportional noise is held

    def held(self, effort: Effort) -> int:
        """Roughly how many numbers one evaluation holds at once."""
        pieces, (count, rows, _) = self.pieces, self.pieces.x.shape
        emulation = count * self.model.emulator.mean_cost(rows, pieces.responses.tolist())
        simulations = effort.steps * (1 + len(self.model.free)) + effort.nodes
        return (
            cost.held(self.likelihood)
            + self.basis.numel()
            + simulations * (emulation + pieces.y.numel()) // 4
        )

    def _simulate(self, values: Values, theta: Tensor) -> tuple[Grid, Tensor]:
        """At `batch x ... x specimens x r`, with the terms' means added."""
        emulator, theta = self.model.emulator, theta[..., self.pieces.specimen, :]
        unit = emulator.parameter_space.to_unit(theta).unsqueeze(-2)
        grid = self.grid.at(
            theta, Moments(emulator.mean(self.pieces.x, unit, self.grid.responses.tolist()))
        )
        wider = (slice(None), *[None] * (theta.dim() - 2))
        values = {name: v[wider] if v.dim() > 1 else v for name, v in values.items()}
        mean = add_means(self.model.terms, values | {"theta": theta}, grid, grid.simulated)
        return grid, mean.flatten(-2)

    def _linearise(self, values: Values, theta: Tensor) -> _Linear:
        grid, mean = self._simulate(values, theta)
        slopes = self.model.local.slopes(grid).flatten(-2).mT
        return _Linear(self.scatter.place(theta), mean.where(self.pieces.valid, 0.0), slopes)

    def _relinearise(self, values: Values, scores: Tensor) -> _Linear:
        """In the varying parameters alone, since the others stay as they are in `values`."""
        scatter = self.scatter
        grid, mean = self._simulate(values, theta := scatter.theta(values, scores))
        varying = self.model.local.slopes_by(grid, scatter.positions).flatten(-2).mT
        slopes = varying @ eye_like(place := scatter.place(theta))[scatter.among_free]
        return _Linear(place, mean.where(self.pieces.valid, 0.0), slopes)

    def _first_fits(self, theta: Tensor) -> Tensor:
        """Each specimen's least squares, by damped steps from the best of some draws."""
        pieces, scatter = self.pieces, self.scatter
        spread = pieces.valid / pieces.known.where(pieces.known > 0, 1e-3).sqrt()

        def loss(change: Tensor) -> Tensor:
            misfit = (
                self._simulate(self.typical, scatter.moved(theta, change))[1] - pieces.y
            ) * spread
            squares = pieces.by_specimen(misfit.where(pieces.valid, 0.0).square().sum(-1), -1)
            return (squares + (change / _LOOSE).square().sum(-1)).nan_to_num(torch.inf)

        def best_of(changes: Tensor) -> Tensor:
            best = torch.cat([loss(some) for some in changes.split(16)]).argmin(0)
            return changes[best, torch.arange(pieces.count)]

        tried = sobol_normal(_TRIED, len(scatter.positions), 0).to(theta) * _LOOSE
        change = best_of(
            (tried * torch.linspace(0, 1, _TRIED).to(theta)[:, None])[:, None].expand(
                -1, pieces.count, -1
            )
        )
        lengths = theta.new_tensor([0, 0.03, 0.1, 0.3, 1])[:, None, None]
        for _ in range(_FIRST_STEPS):
            _, mean, slopes = self._linearise(self.typical, scatter.moved(theta, change))
            slopes = slopes[..., scatter.among_free] * spread.unsqueeze(-1)
            pull = pieces.by_specimen(slopes.mT @ ((pieces.y - mean) * spread).unsqueeze(-1), 0)
            precision = pieces.by_specimen(slopes.mT @ slopes, 0) + eye_like(change) / _LOOSE**2
            step = torch.linalg.solve(precision, pull.squeeze(-1) - change / _LOOSE**2)
            change = best_of(change + lengths * step.nan_to_num())
        return scatter.moved(theta, change)

    def noise_variance(self, values: Values, mean: Tensor) -> Tensor:
        """Of each cell, where the simulator gives `mean`."""
        curves = Moments(mean.unflatten(-1, (len(self.grid.responses), -1)))
        wider = {name: v.unsqueeze(1) if v.dim() > 1 else v for name, v in values.items()}
        variance = torch.add(
            *self.model.noise.variances(wider, self.grid.at(wider["theta"], curves))
        ).flatten(-2)
        return variance.where(self.pieces.known == 0, self.pieces.known).expand(
            len(values["theta"]), *self.pieces.y.shape
        )

    def _problem(self, values: Values) -> _Problem:
        pieces = self.pieces
        weight = self.noise_variance(values, self.curves).rsqrt() * pieces.valid
        noise = _Noise(weight, None, None)
        if pieces.gaps is not None:
            kept = (-pieces.gaps / values["noise_memory"].unsqueeze(-1)).exp()
            fresh = (1 - kept.square()).rsqrt()
            earlier = weight.flatten(1)[:, pieces.before].view_as(weight)
            noise = _Noise(weight * fresh, kept * fresh * earlier, pieces.before)
        common = self.likelihood.gaussian(values)
        root = common.colour(eye_like(self.basis)).squeeze(-3)
        return _Problem(values, noise, noise(self.basis), root)

    def _mode(self, problem: _Problem, effort: Effort) -> _Mode:
        (values, noise, basis, root), pieces, scatter = problem, self.pieces, self.scatter
        shared = basis.flatten(1, 2).mT @ basis.flatten(1, 2)
        shared, linear = root.mT @ shared @ root + eye_like(root), self.stored
        centre, spread = scatter.place(scatter.median(values)).unsqueeze(1), scatter.root(values)
        for step in range(effort.steps + 1):
            back = (linear.place - centre)[:, pieces.specimen].unsqueeze(-1)
            residual = (pieces.y - linear.mean).unsqueeze(-1) + linear.slopes @ back
            slopes = linear.slopes[..., scatter.among_free] @ spread.unsqueeze(1)
            white = noise(torch.cat([slopes, residual], -1))
            within = pieces.by_specimen(white.mT @ white, 1)[..., :-1, :]
            across = pieces.by_specimen(white.mT @ basis, 1).flatten(1, 2) @ root
            across, pull = across.unflatten(1, (pieces.count, -1)).tensor_split([-1], -2)
            own = Gaussian(within[..., -1], within[..., :-1] + eye_like(spread))
            solved = own.solve(torch.cat([across, within[..., -1:]], -1))
            taken = across.flatten(1, 2).mT @ solved.flatten(1, 2)
            common = Gaussian(pull.sum((1, 2)) - taken[..., -1], shared - taken[..., :-1])
            own.mean = solved[..., -1]
            common.mean = common.solve(common.mean.unsqueeze(-1)).squeeze(-1)
            mode = _Mode(own, solved[..., :-1], common)
            if step < effort.steps:
                linear = self._relinearise(values, mode.scores(common.mean).nan_to_num())
        return mode

    def _weigh(
        self, problem: _Problem, mode: _Mode, common: Tensor, nodes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Scores at `... x specimens x v x count` standard nodes, and each one's log weight."""
        (values, noise, basis, root), pieces = problem, self.pieces
        scores = mode.scores(common).unsqueeze(-1) + mode.own.unwhiten(nodes)
        theta = self.scatter.theta(values, scores.movedim(-1, 1).flatten(1, 2).nan_to_num())
        mean = self._simulate(values, theta.unflatten(1, (-1, pieces.count)))[1]
        misfit = noise((pieces.y - mean).where(pieces.valid, 0.0).movedim(1, -1))
        misfit = misfit - basis @ (root @ common.unsqueeze(-1)).unsqueeze(1)
        squares = pieces.by_specimen(misfit.square().sum(-2), 1) + (
            scores.square() - nodes.square()
        ).sum(-2)
        return scores, (-squares / 2).nan_to_num(-torch.inf, neginf=-torch.inf)

    def log_prob(self, values: Values, effort: Effort) -> Tensor:
        """Up to a constant. Steps that have not converged can only lower it."""
        mode = self._mode(problem := self._problem(values), effort)
        nodes, log_share = _widened(self._nodes(effort.nodes), effort.nodes > 1)
        log_weight = self._weigh(problem, mode, mode.common.mean, nodes)[1] + log_share
        total = (log_weight.logsumexp(-1) - mode.own.half_log_det).sum(-1)
        total = total - mode.common.half_log_det - mode.common.mean.square().sum(-1) / 2
        total = total + problem.noise.weight.where(self.pieces.valid, 1.0).log().sum((1, 2))
        return self.model.constrained(total, values["theta"])

    def _nodes(self, count: int) -> Tensor:
        """In opposite pairs, and other ones for each specimen so that their errors average out."""
        shape = self.pieces.count, max(1, count // 2), len(self.scatter.positions)
        half = sobol_normal(shape[0] * shape[1], shape[2], 0).to(self.basis).view(shape).mT
        return torch.stack([half, -half], -1).flatten(-2) if count > 1 else 0 * half

    def settle(self, values: Values, effort: Effort) -> None:
        """Store the linearisation at the specimens' modes, for one row of values."""
        mode = self._mode(self._problem(values), effort)
        found = self._linearise(values, self.scatter.theta(values, mode.scores(mode.common.mean)))
        if all(part.isfinite().all() for part in found):
            self.stored = found

    def draw(self, values: Values, effort: Effort, stream: Stream) -> tuple[Tensor, Tensor]:
        """Each specimen's scores, and the common errors at the knots."""
        mode = self._mode(problem := self._problem(values), effort)
        common = (
            mode.common.mean
            + mode.common.unwhiten(stream.normal(*mode.common.mean.shape, 1))[..., 0]
        )
        is_wide = effort.nodes > 1
        count = max(effort.nodes, _DRAWN_FROM[is_wide])
        nodes, log_share = _widened(stream.normal(*mode.own.mean.shape, count), is_wide)
        scores, log_weight = self._weigh(problem, mode, common, nodes)
        log_weight = log_weight + log_share
        chosen = stream.resample(log_weight.clamp_min(-1e300), 1).unsqueeze(-2)
        return scores.take_along_dim(chosen, -1)[..., 0], (problem.root @ common.unsqueeze(-1))[
            ..., 0
        ]

    def readings(self, values: Values, scores: Tensor, common: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's mean and sd, given a `draw` and any reading just before it."""
        noise, pieces = self._problem(values).noise, self.pieces
        mean = self._simulate(values, self.scatter.theta(values, scores))[1]
        mean = mean + (self.basis @ common[:, None, :, None]).squeeze(-1)
        white = noise((pieces.y - mean).where(pieces.valid, 0.0).unsqueeze(-1)).squeeze(-1)
        return pieces.y - white / noise.weight, 1 / noise.weight


def _widened(nodes: Tensor, is_wide: bool) -> tuple[Tensor, Tensor]:
    """Half the standard normal nodes stretched, for long tails, and the log weights that undo it.

    Those sum to one, so the result stays exact for a linear simulator.
    """
    size, count = nodes.shape[-2:]
    stretch = 1 + _WIDENING * is_wide / size**0.5
    nodes = nodes * torch.where(torch.arange(count).to(nodes) < count / 2, 1.0, stretch)
    wide = nodes.square().sum(-2) * (1 - stretch**-2) / 2 - size * math.log(stretch)
    return nodes, (-torch.nn.functional.softplus(wide)).log_softmax(-1)
