"""The angle between a discrepancy and the simulator's curves, after Loeppky et al. (2007)."""

import torch
from torch import Tensor

from gpcalib.calibration.posterior import Posterior
from gpcalib.data.tables import TableLike, align, read_table
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import chunk_size, in_chunks
from gpcalib.numerics.linalg import psd_root
from gpcalib.numerics.random import Stream, evenly_spread, resolve_seed

__all__ = ["RANK_TOLERANCE", "posterior_similarity", "project", "similarity_angle"]

RANK_TOLERANCE = 1e-3
_CURVES = 128
_MAX_POINTS = 1000


def project(curves: Tensor, delta: Tensor, tolerance: float = RANK_TOLERANCE) -> Tensor:
    """Pδ for `n x curves` and `... x n`; `tolerance` is as in `similarity_angle`."""
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must lie in [0, 1), not {tolerance!r}")
    basis, values, _ = torch.linalg.svd(curves, full_matrices=False)
    basis = basis[:, values > max(tolerance, 1e-14) * values[0]]
    return delta @ basis @ basis.mT


def _angle(curves: Tensor, delta: Tensor, tolerance: float) -> Tensor:
    inside = project(curves, delta, tolerance)
    return torch.atan2((delta - inside).norm(dim=-1), inside.norm(dim=-1)).rad2deg()


def similarity_angle(
    curves: TableLike, delta: TableLike, *, tolerance: float = RANK_TOLERANCE
) -> Tensor:
    """φ in degrees, with cos φ = ‖Pδ‖/‖δ‖: 0 if the curves can mimic δ, and 90 if they cannot.

    Args:
        curves: the simulator at n settings, with one column for each θ.
        delta: the discrepancy at the same settings; several columns give several angles.
        tolerance: singular values of `curves` below this share of the largest do not count.
    """
    tables = read_table(curves, "curves", "curve"), read_table(delta, "delta", "delta")
    align(*tables)
    for table in tables:
        table.require_complete(torch.ones(len(table.values), dtype=torch.bool))
    columns = tables[1].values.mT.to(tables[0].values)
    if not columns.any(-1).all() or not tables[0].values.any():
        raise ValueError("delta and curves must not be zero, which has no direction")
    return _angle(tables[0].values, columns, tolerance).squeeze(0)


@torch.no_grad()
def posterior_similarity(
    posterior: Posterior,
    x: TableLike = None,
    *,
    tolerance: float = RANK_TOLERANCE,
    draws: int = 200,
    seed: int | None = 0,
) -> Tensor:
    """Posterior draws of the fitted discrepancy's `similarity_angle`, in degrees.

    The measured responses are standardised and stacked, and the curves are the emulator's at draws
    of θ from the prior. Any part of δ that equals a shift in θ has been taken for that shift, so
    the angle tends to be larger than the true one.

    Args:
        x: the settings to compare at; by default up to 26 for each input, evenly spread.
    """
    model, seed = posterior.model, resolve_seed(seed)
    if not any(term.part_of_reality for term in model.all_terms):
        raise ValueError("posterior comes from a model without discrepancy")
    emulator, responses = model.emulator, posterior.data.design.responses
    space = emulator.input_space
    if x is None:
        count = max(1, min(26 * len(space), 300 // len(responses)))
        x = space.from_unit(evenly_spread(count, len(space), seed).to(space.low))
    else:
        x = space.settings(x)
    size = len(x) * len(responses)
    if size > _MAX_POINTS:
        raise ValueError(
            f"x times the measured responses is {size} points; the limit is {_MAX_POINTS}"
        )
    theta = emulator.parameter_space.to_unit(model.prior_samples[:_CURVES]).unsqueeze(-2)
    curves = emulator.mean(space.to_unit(x), theta, responses).mT.flatten(1).mT
    predictor = posterior.predictor(draws)
    sites = predictor.draws

    def draw(values: Values, scores: Tensor) -> Tensor:
        delta = predictor.at(values).components(x, responses, "discrepancy", size)
        return delta.mean[:, 0] + (psd_root(delta.covariance[:, 0]) @ scores).squeeze(-1)

    scores = Stream(seed, x.device).normal(len(sites["theta"]), size, 1)
    return _angle(
        curves, in_chunks(draw, chunk_size(size**2 // 16, x.device), sites, scores), tolerance
    )
