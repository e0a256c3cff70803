"""The errors that all the specimens share, δ and the emulator's, by their values at a few knots."""

import torch
from torch import Tensor

from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design
from gpcalib.model.logs.knots import Family, Pool, candidates_among, find_knots
from gpcalib.model.specimens.pieces import Pieces

__all__ = ["common_knots", "design_at"]

_DRAWS, _MOST_KNOTS = 64, 40
_FIRST_ERROR = 3e-3  # of δ's sd; it is relaxed for as long as it needs too many knots
_NO_NOISE = 1e-12


def common_knots(model: CalibrationModel, pieces: Pieces) -> tuple[Tensor, Tensor, Tensor]:
    """The knots' unit-scale settings and responses, and the basis `pieces x cells x knots`."""
    x = pieces.x.repeat(1, len(pieces.responses), 1)
    settings, responses, bases = [], [], []
    for j in pieces.responses.tolist():
        own = pieces.valid & (pieces.response == j)
        distinct, which = distinct_rows(x[own])
        rows, basis = _knots(Pool(model, distinct, which.new_full((len(distinct),), j)))
        bases.append(x.new_zeros(*own.shape, len(rows)).index_put((own,), basis[which]))
        settings.append(distinct[rows])
        responses.append(torch.full_like(rows, j))
    return torch.cat(settings), torch.cat(responses), torch.cat(bases, -1)


def _knots(pool: Pool) -> tuple[Tensor, Tensor]:
    every, zeros = torch.arange(len(pool.x), device=pool.x.device), pool.x.new_zeros(len(pool.x))
    if len(every) == 1 or pool.model.independent_errors:
        return every[:1], zeros[:, None] + 1
    values, error = pool.model.draw(_DRAWS, 0), _FIRST_ERROR
    # An emulator's errors resemble the simulator's own curves.
    relative = zeros.new_full((_DRAWS,), 1e9 if pool.model.emulator.exact else 3.0)
    while True:
        family = Family(pool, values, zeros, zeros + 1, relative * error, _NO_NOISE, error)
        if knots := find_knots([family], candidates_among(every), _MOST_KNOTS):
            return knots
        error *= 2


def design_at(x: Tensor, response: Tensor) -> Design:
    """The knots, as entries that are known without noise."""
    (settings, setting), ones = distinct_rows(x), x.new_ones(len(x))
    return Design(settings, response, setting, ones, _NO_NOISE * ones, 0 * ones)
