"""A few entries of a long design, from which the model's values at all the others follow.

This is empirical interpolation (Barrault and others 2004), by a pivoted Cholesky factorisation of
the covariance among curves that the model could give. Each curve is scaled by the error that can be
allowed in it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.emulation.base import Moments
from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.kernels.kronecker import Cells
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.likelihood import add_covariances, add_means
from gpcalib.model.priors import Values
from gpcalib.model.term import Grid
from gpcalib.numerics.batching import chunk_size, in_chunks, select
from gpcalib.numerics.linalg import pivots

__all__ = [
    "DISCREPANCY_ERROR",
    "LONG",
    "MOST_KNOTS",
    "Family",
    "Knots",
    "Pool",
    "candidates_among",
    "find_knots",
]

LONG = 80
"""The most distinct settings of a response that are left as they are."""

MOST_KNOTS, DISCREPANCY_ERROR = 400, 3e-3

_CANDIDATES = 768
_DISCREPANCY_DRAWS = 6
_ROWS_AT_ONCE = 160  # a term's covariance is built among them all


class Pool(NamedTuple):
    """Entries that are condensed together: one response's, or those of many at few settings."""

    model: CalibrationModel
    x: Tensor  # on the unit scale, one row for each entry
    response: Tensor

    def _grid(self, values: Values, rows: Tensor) -> tuple[Grid, Cells]:
        emulator = self.model.emulator
        responses, local = self.response[rows].unique(return_inverse=True)
        x, setting = self.x[rows], torch.arange(len(rows), device=rows.device)
        if len(responses) > 1:
            x, setting = distinct_rows(x)
        theta = emulator.parameter_space.to_unit(values["theta"]).unsqueeze(-2)
        moments = Moments(emulator.mean(x, theta, responses.tolist()))
        return Grid(emulator, x, responses).at(values["theta"], moments), Cells(
            local[None], setting[None]
        )

    def means(self, values: Values, rows: Tensor) -> Tensor:
        """Standardised, `rows x draws`, with the terms' own."""

        def some(own: Tensor) -> Tensor:
            grid, cells = self._grid(values, own)
            return cells.read(add_means(self.model.all_terms, values, grid, grid.simulated))[
                :, 0
            ].mT

        held = len(values["theta"]) * (self.model.emulator.bounds.shape[-1] + 4) // 4
        return in_chunks(some, min(2048, chunk_size(held, rows.device)), rows)

    def emulator_sd(self, values: Values, rows: Tensor) -> Tensor:
        """At one θ."""
        emulator = self.model.emulator
        theta = emulator.parameter_space.to_unit(values["theta"])
        grid, cells = self._grid(values, rows)
        moments = emulator.moments(grid.x, theta, grid.responses.tolist())
        return moments.covariance(cells, cells)[0].diagonal().clamp_min(0).sqrt()

    def covariances(self, values: Values, rows: Tensor, columns: Tensor | None = None) -> Tensor:
        """Of δ and the other terms that are part of reality: `draws x rows x columns`."""
        grid, cells = self._grid(values, rows if columns is None else torch.cat([rows, columns]))
        one, other = cells, cells
        if columns is not None:
            parts = slice(len(rows)), slice(len(rows), None)
            one, other = (Cells(cells.response[:, part], cells.setting[:, part]) for part in parts)
        terms = [term for term in self.model.all_terms if term.part_of_reality]
        found = add_covariances(terms, values, grid, one, other)[..., 0, :, :]
        return found.expand(len(values["theta"]), -1, -1).nan_to_num(0, 0, 0)


class Family(NamedTuple):
    """The curves of a pool that the knots must tell apart, as differences from a `centre`.

    Attributes:
        values: draws of the unknowns, of which the first few also serve for δ.
        weight: of each entry, which brings its noise to one size.
        relative, absolute: the root mean square error that each draw may have, once weighted.
        of_discrepancy: the same for δ, as a share of its own sd.
    """

    pool: Pool
    values: Values
    centre: Tensor
    weight: Tensor
    relative: Tensor
    absolute: float
    of_discrepancy: float = DISCREPANCY_ERROR

    def curves(self, rows: Tensor) -> Tensor:
        """`rows x draws`. Where the simulator is undefined, a draw asks for nothing."""
        curves = (self.pool.means(self.values, rows) - self.centre[rows, None]) * self.weight[
            rows, None
        ]
        return curves.nan_to_num(0, 0, 0)

    def allowed(self, curves: Tensor) -> Tensor:
        return (self.relative * curves.square().mean(0).sqrt()).clamp_min(self.absolute)


class _Kernel:
    """One family's covariance, in units of the squared errors that are allowed."""

    def __init__(self, family: Family, candidates: Tensor) -> None:
        self.family, curves = family, family.curves(candidates)
        self.allowed = family.allowed(curves)
        self.curves = curves / self.allowed
        self.values = select(family.values, slice(_DISCREPANCY_DRAWS))
        each = family.pool.covariances(self.values, candidates)
        each = each * family.weight[candidates, None] * family.weight[candidates]
        sizes = each.diagonal(dim1=-2, dim2=-1).mean(-1)
        self.shares = (1 / (sizes * family.of_discrepancy**2 * len(sizes))).nan_to_num(0, 0)
        self.among = self.curves @ self.curves.mT / 4 + torch.tensordot(self.shares, each, 1)

    def with_knots(self, knots: Tensor, places: Tensor) -> Tensor:
        """Of every entry with the `knots`, which have these `places` among the candidates."""
        pool, weight = self.family.pool, self.family.weight
        at_knots = (self.curves[places] / self.allowed / 4).mT

        def of_means(rows: Tensor) -> Tensor:
            return self.family.curves(rows) @ at_knots

        def of_discrepancy(rows: Tensor) -> Tensor:
            return torch.tensordot(self.shares, pool.covariances(self.values, rows, knots), 1)

        every = torch.arange(len(weight), device=weight.device)
        cross = in_chunks(of_means, 2048, every)
        if self.shares.any():
            cross += (
                in_chunks(of_discrepancy, _ROWS_AT_ONCE, every) * weight[:, None] * weight[knots]
            )
        return cross


class Knots(NamedTuple):
    rows: Tensor
    basis: Tensor  # entries x knots: weighted values at the knots give those at every entry


def candidates_among(order: Tensor, count: int = _CANDIDATES) -> Tensor:
    """Some entries: irregular, so that no period can hide, and denser where a log begins."""
    steps = torch.arange(count, dtype=torch.float64, device=order.device)
    even = (steps + steps * 0.618034 % 1) / count * len(order)
    early = len(order) ** (steps[::8] / count) - 1
    return order[torch.cat([even, early, even.new_tensor([len(order) - 1])]).long().unique()]


def find_knots(families: Sequence[Family], candidates: Tensor, most: int) -> Knots | None:
    """That serve all these families of the same settings, or `None` if `most` are too few."""
    kernels = [_Kernel(family, candidates) for family in families]
    among = sum((kernel.among for kernel in kernels[1:]), kernels[0].among)
    if len(places := pivots(among, 1.0, most + 1)) > most:
        return None
    knots = candidates[places]
    cross = kernels[0].with_knots(knots, places)
    for kernel in kernels[1:]:
        cross += kernel.with_knots(knots, places)
    return Knots(knots, torch.linalg.solve(cross[knots], cross, left=False))
