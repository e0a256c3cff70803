"""Module 3 by Gauss–Legendre quadrature, for low-dimensional θ."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpcalib.calibration.program import Program
from gpcalib.model.priors import Prior, Unknowns, Values
from gpcalib.numerics.batching import in_chunks, select
from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.quadrature import Panels, integrate
from gpcalib.numerics.random import Stream, sobol_normal, substream
from gpcalib.samplers.adaptive import SamplerRecord

__all__ = ["Integrated", "decode_cube", "integrate_theta", "quadrature"]

_MAX_DIMENSION = 3
_MAX_EVALUATIONS = 2**25
_TOLERANCE = 0.01  # of the posterior sd
_FIRST_NODES = 256  # for the hyperparameters
_ORDER = (12, 10, 8)  # of a panel's rule, by dimension
# The first panels of each rule, by dimension. No two grids share an inner edge or a node.
_SPLITS = ((32, 47, 67, 97, 137, 193, 277, 389), (7, 11, 17, 23, 31, 43), (4, 5, 7, 9, 11))
_PROPOSALS_PER_DRAW = 8


class Integrated(NamedTuple):
    """Draws, with θ's mean and covariance from the rule itself."""

    draws: Values
    mean: Tensor
    covariance: Tensor
    ess: float  # of the draws
    record: SamplerRecord


class Rules(NamedTuple):
    """Quadrature rules over θ for a batch of posteriors."""

    panels: Panels
    mean: Tensor  # problems x r
    covariance: Tensor


def decode_cube(prior: Prior, cube: Tensor) -> tuple[Tensor, Tensor]:
    """θ at points of the unit cube, and the prior's log density there."""
    z = torch.special.ndtri(cube.clamp(1e-16, 1 - 1e-16))
    theta, log_density = prior.decode(z)
    return theta, log_density + 0.5 * z.square().sum(-1)


def integrate_theta(
    prior: Prior,
    log_likelihood: Callable[[Tensor, Tensor, Tensor], Tensor],
    problems: int,
    **options: Any,
) -> Rules:
    """`log_likelihood` and `options` are as in `integrate`, but with θ in the user's units."""

    def log_density(cube: Tensor, panel: Tensor, problem: Tensor) -> Tensor:
        theta, log_prior = decode_cube(prior, cube)
        return log_prior[panel] + log_likelihood(theta, panel, problem)

    panels = integrate(log_density, problems, prior.size, prior.device, **options)
    # Differences from a typical value make a fixed parameter's mean exact and its variance zero.
    theta = decode_cube(prior, panels.nodes)[0] - prior.typical
    mean = panels.expectation(theta)
    centred = theta - mean[panels.problem, None]
    covariance = panels.expectation(centred.unsqueeze(-1) * centred.unsqueeze(-2))
    return Rules(panels, prior.typical + mean, covariance)


def quadrature(program: Program, ess: int, seed: int) -> Integrated:
    """Integrate on ever finer independent rules, until two in a row agree.

    Uncertain hyperparameters are summed over Sobol nodes, which double from one rule to the next.
    """
    dimension = program.unknowns.sizes[0]
    if dimension > _MAX_DIMENSION or program.sampled:
        raise ValueError(
            f"sampler='quadrature' serves up to {_MAX_DIMENSION} parameters, and not method='full'"
        )
    uncertain, coarse, evaluations = program.unknowns.size > dimension, None, 0
    for level, splits in enumerate(_SPLITS[dimension - 1]):
        nodes, splits = (_FIRST_NODES * 2**level, 4 + level) if uncertain else (1, splits)
        rule = _Rule(program, nodes, splits, substream(seed, level), evaluations)
        if coarse is not None and (error := rule.distance(coarse)) <= _TOLERANCE:
            draws, size = rule.draw(2 * ess, Stream(seed, rule.mean.device))
            if size >= ess:
                record = SamplerRecord("quadrature", seed, rule.evaluations, error=error)
                return Integrated(draws, rule.mean, rule.covariance, size, record)
        coarse, evaluations = rule, rule.evaluations
    raise ConvergenceError("independent quadrature rules disagree here; use the default sampler")


class _Rule:
    def __init__(self, program: Program, nodes: int, splits: int, seed: int, spent: int) -> None:
        self.program, unknowns, device = program, program.unknowns, program.model.device
        others = Unknowns({name: p for name, p in unknowns.priors.items() if name != "theta"})
        scores = sobol_normal(nodes, others.size, substream(seed, 0)).to(device)
        self.others = others.decode(others.draw(scores, substream(seed, 1)))[0]
        self.nodes, self.evaluations, self.prior = nodes, spent, unknowns.priors["theta"]

        def log_likelihood(theta: Tensor, panel: Tensor, _: Tensor) -> Tensor:
            totals = self._in_chunks(lambda t: self._table(t).logsumexp(-1), theta.flatten(0, 1))
            return totals.view(theta.shape[:2])[panel]

        order, most = _ORDER[self.prior.size - 1], _MAX_EVALUATIONS // 8
        rules = integrate_theta(
            self.prior, log_likelihood, 1, order=order, splits=splits, max_nodes=most
        )
        self.panels, self.mean, self.covariance = rules.panels, rules.mean[0], rules.covariance[0]

    def distance(self, other: "_Rule") -> float:
        """The largest difference in a mean or an sd, in posterior sds."""
        sd, other_sd = (each.covariance.diagonal().sqrt() for each in (self, other))
        change = torch.maximum((self.mean - other.mean).abs(), (sd - other_sd).abs()) / sd
        return float(change[self.program.model.free].nan_to_num(math.inf).max())

    def _in_chunks(self, function: Callable[[Tensor], Tensor], theta: Tensor) -> Tensor:
        self.evaluations += len(theta) * self.nodes
        if self.evaluations > _MAX_EVALUATIONS:
            raise ConvergenceError("quadrature needs too many nodes here; use the default sampler")
        return in_chunks(function, math.ceil(self.program.chunk / self.nodes), theta)

    def _table(self, theta: Tensor) -> Tensor:
        """The log likelihood at each θ with every hyperparameter node."""

        def some(nodes: Tensor) -> Tensor:
            return self.program.log_likelihood(
                select(self.others, nodes) | {"theta": theta[:, None]}
            ).mT

        return in_chunks(some, self.program.chunk, torch.arange(self.nodes)).mT

    def draw(self, count: int, stream: Stream) -> tuple[Values, float]:
        """Propose evenly within the nodes' cells, then resample by the exact density.

        Also returns the effective size of the result, which both steps reduce.
        """
        proposals = _PROPOSALS_PER_DRAW * count
        cell = stream.resample(self.panels.log_mass.flatten(), proposals)
        distinct, which = cell.unique(return_inverse=True)
        theta, at_nodes = decode_cube(self.prior, self.panels.nodes.flatten(0, 1)[distinct])
        table = self._in_chunks(self._table, theta)
        cumulative = table.softmax(-1).cumsum(-1) + torch.arange(len(table)).to(table)[:, None]
        node = torch.searchsorted(cumulative.flatten(), which + stream.uniform(proposals))
        node = (node - which * self.nodes).clamp(0, self.nodes - 1)
        low, width = (t.flatten(0, 1)[cell] for t in (self.panels.lows, self.panels.widths))
        theta, log_prior = decode_cube(self.prior, low + width * stream.uniform(*low.shape))
        values = select(self.others, node) | {"theta": theta}
        exact = log_prior + self.program.log_likelihood(values)
        log_weight = exact - table[which, node] - at_nodes[which]
        kept = stream.resample(log_weight, count)[stream.uniform(count).argsort()]
        return select(values, kept), 1 / (1 / count + float(log_weight.softmax(0).square().sum()))
