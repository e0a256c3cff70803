"""Module 3 by Gauss–Legendre quadrature, for low-dimensional θ."""

import math

import torch
from torch import Tensor

from gpcalib.calibration.priors import Unknowns, Values
from gpcalib.calibration.program import Program
from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.quadrature import integrate
from gpcalib.numerics.random import Stream, sobol_normal, substream

__all__ = ["decode_cube", "quadrature"]

_MAX_DIMENSION = 3
_MAX_EVALUATIONS = 2**25
_TOLERANCE = 0.01  # of the posterior sd


def decode_cube(unknowns: Unknowns, cube: Tensor) -> tuple[Tensor, Tensor]:
    """θ at points of the unit cube, and the prior's log density there."""
    z = torch.special.ndtri(cube)
    theta, log_density = unknowns.priors["theta"].decode(z)
    return theta, log_density + 0.5 * z.square().sum(-1)


def quadrature(program: Program, count: int, seed: int) -> tuple[Values, Tensor, Tensor]:
    """`count` draws, with θ's mean and covariance from the rule itself.

    Uncertain hyperparameters are summed over Sobol nodes, doubled until the result settles.
    """
    dimension = program.unknowns.sizes[0]
    if dimension > _MAX_DIMENSION or program.sampled:
        raise ValueError(
            f"sampler='quadrature' serves up to {_MAX_DIMENSION} parameters, and not method='full'"
        )
    nodes = 256 if program.unknowns.size > dimension else 1
    rule = _Rule(program, nodes, seed)
    while nodes > 1:
        nodes *= 2
        coarse, rule = rule, _Rule(program, nodes, seed)
        sd, coarse_sd = (each.covariance.diagonal().sqrt() for each in (rule, coarse))
        change = torch.maximum((rule.mean - coarse.mean).abs(), (sd - coarse_sd).abs())
        if (change <= _TOLERANCE * sd)[program.model.free].all():
            break
    return rule.draw(count, Stream(seed, rule.mean.device)), rule.mean, rule.covariance


class _Rule:
    def __init__(self, program: Program, nodes: int, seed: int) -> None:
        self.program, unknowns, device = program, program.unknowns, program.model.device
        others = Unknowns({name: p for name, p in unknowns.priors.items() if name != "theta"})
        scores = sobol_normal(nodes, others.size, substream(seed, 0)).to(device)
        values = others.decode(others.draw(scores, substream(seed, 1)))[0]
        self.others = {name: value.expand(nodes, -1) for name, value in values.items()}
        self.nodes, self.evaluations = nodes, 0

        def log_density(cube: Tensor, panel: Tensor, _: Tensor) -> Tensor:
            table = self._table(cube.flatten(0, 1), total=True)
            return table.view(cube.shape[:2])[panel]

        order = (12, 10, 8)[unknowns.sizes[0] - 1]
        self.panels = integrate(log_density, 1, unknowns.sizes[0], device, order=order)
        self.mass = self.panels.log_mass.flatten().exp()
        theta = decode_cube(unknowns, self.panels.nodes.flatten(0, 1))[0]
        self.mean = self.mass @ theta
        self.covariance = (self.mass * (theta - self.mean).mT) @ (theta - self.mean)

    def _log_density(self, cube: Tensor, others: Values) -> Tensor:
        theta, log_prior = decode_cube(self.program.unknowns, cube)
        return log_prior + self.program.log_likelihood(others | {"theta": theta})

    def _table(self, cube: Tensor, *, total: bool) -> Tensor:
        """The density at each point with every hyperparameter node, or its sum over the nodes."""
        self.evaluations += len(cube) * self.nodes
        if self.evaluations > _MAX_EVALUATIONS:
            raise ConvergenceError("quadrature needs too many nodes here; use the default sampler")
        size, rows = self.program.chunk, []
        for piece in cube.split(math.ceil(size / self.nodes)):
            batches = (
                {name: value[start : start + size] for name, value in self.others.items()}
                for start in range(0, self.nodes, size)
            )
            row = torch.cat([self._log_density(piece[:, None], batch) for batch in batches], -1)
            rows.append(row.logsumexp(-1) if total else row)
        return torch.cat(rows)

    def draw(self, count: int, stream: Stream) -> Values:
        """Propose evenly within the nodes' cells, then resample by the exact density."""
        proposals = 8 * count
        cell = stream.resample(self.mass.log(), proposals)
        distinct, which = cell.unique(return_inverse=True)
        table = self._table(self.panels.nodes.flatten(0, 1)[distinct], total=False)
        cumulative = table.softmax(-1).cumsum(-1) + torch.arange(len(table)).to(table)[:, None]
        node = torch.searchsorted(cumulative.flatten(), which + stream.uniform(proposals))
        node = (node - which * self.nodes).clamp(0, self.nodes - 1)
        low, width = (t.flatten(0, 1)[cell] for t in (self.panels.lows, self.panels.widths))
        cube = low + width * stream.uniform(*low.shape)
        parts = zip(cube.split(self.program.chunk), node.split(self.program.chunk), strict=True)
        exact = [self._log_density(c, {n: v[i] for n, v in self.others.items()}) for c, i in parts]
        kept = stream.resample(torch.cat(exact) - table[which, node], count)
        kept = kept[stream.uniform(count).argsort()]
        theta = decode_cube(self.program.unknowns, cube[kept])[0]
        return {"theta": theta} | {name: value[node[kept]] for name, value in self.others.items()}
