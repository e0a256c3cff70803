"""Module 1 for curves: which components to keep, and how far off their sum tends to be."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.data.columns import Outputs, Space
from gpcalib.emulation.curves.gaps import completed
from gpcalib.emulation.gp.estimation import Group, Recipe, Training, estimate
from gpcalib.emulation.gp.fitted import FittedEmulator
from gpcalib.emulation.log_scales import Labels
from gpcalib.numerics.linalg import principal_components

__all__ = ["Expansion", "Reliability", "expand", "held_out"]

_MOST_COMPONENTS, _MOST_ERRORS = 64, 32
_BANDS = 2, 8  # the components between these share their length scales; later ones are rougher
_NEGLIGIBLE = 0.005  # of the held-out squared error, which further components would have to save
_FLOOR = 1e-20  # of the variance of standardised curves


class Reliability(NamedTuple):
    """The errors' variance at a run, against their usual one: `own` + `scale` × a band's own."""

    band: int
    scale: float
    own: float


class Expansion(NamedTuple):
    """Tables of `points x m x ...`, on the scale on which the curves were fitted."""

    basis: Tensor  # the mean curve, then each component for one unit of its score
    errors: Tensor  # the held-out errors' own components, each for one sd
    leftover: Tensor  # points x m: the variance beyond those
    reliability: Reliability

    @property
    def variance(self) -> Tensor:
        """Of the held-out errors as a rule, `points x m`."""
        return self.errors.square().sum(-1) + self.leftover


def expand(
    runs: Training,
    spaces: tuple[Space, Space],
    recipe: Recipe,
    name: str,
    on_done: Callable[[], object],
) -> tuple[FittedEmulator, Expansion]:
    """The scores' emulator, and what makes curves of them. `runs.y` is `runs x m x points`."""
    count, shape, y = len(runs.y), runs.y.shape[1:], runs.y.flatten(1)
    full, of_gaps = completed(y, torch.cat([runs.x, runs.theta], -1))
    centre = full.mean(0)
    scores, basis = principal_components(full - centre, _MOST_COMPONENTS)
    sd = scores.square().mean(0).sqrt().clamp_min(_FLOOR)
    basis, training = basis * sd[:, None], runs._replace(y=scores / sd)
    bands = [band.tolist() for band in torch.arange(len(sd)).tensor_split(_BANDS) if len(band)]
    fits = estimate(training, recipe._replace(groups=bands), [name] * len(sd), on_done)

    def emulator_of(fits: list[Group]) -> FittedEmulator:
        outputs = Outputs(tuple(f"score {k}" for k in range(len(sd))), 0 * sd, torch.ones_like(sd))
        return FittedEmulator(
            Labels(*spaces, outputs), training, recipe._replace(groups=bands), fits
        )

    emulator = emulator_of(fits)
    missed = emulator.cross_validate().errors.square().nanmean(0) * sd.square()
    dropped = (full - centre).square().sum() / count - sd.square().cumsum(0)
    loss = missed.cumsum(0) + dropped.clamp_min(0)
    kept = 1 + int((loss <= (1 + _NEGLIGIBLE) * loss.min()).byte().argmax())
    emulator = emulator.subset_output(range(kept))
    basis, missed = torch.cat([centre[None], basis[:kept]]), missed[:kept]

    band = int(torch.stack([missed[fit.responses].sum() for fit in emulator.fits]).argmax())
    share = float(missed.sum() / loss[kept - 1].clamp_min(_FLOOR))
    usual = float(_unscaled_variance(emulator.fits[band], count).nanmean())
    reliability = Reliability(band, share / usual, 1 - share)
    errors, factor = held_out(emulator, basis, y, reliability)
    reached = errors.isfinite().sum(0).clamp_min(1)
    # As for any emulator, the hyperparameters have seen these errors (Akaike's correction).
    fitted = (reached / 3).clamp_max(len(fits[band].process.raw))
    errors = errors.nan_to_num_().mul_(factor.nan_to_num(1).rsqrt()[:, None])
    errors *= ((reached + fitted) / (reached - fitted) / reached).sqrt()
    weights, shapes = principal_components(errors, min(_MOST_ERRORS, max(1, count // 2)))
    shapes = shapes * weights.norm(dim=0)[:, None]
    leftover = (errors.square_().sum(0) - shapes.square().sum(0)).clamp_min(_FLOOR)
    shapes = torch.cat([shapes, of_gaps.sqrt()[None]]) if of_gaps.any() else shapes
    tables = (t.view(-1, *shape).permute(2, 1, 0).contiguous() for t in (basis, shapes, leftover))
    return emulator, Expansion(next(tables), next(tables), next(tables)[..., 0], reliability)


def held_out(
    scores: FittedEmulator, basis: Tensor, y: Tensor, reliability: Reliability
) -> tuple[Tensor, Tensor]:
    """Each run's errors when it is left out, `runs x cells`, and its factor on their variance."""
    found = scores.cross_validate()
    errors = torch.addmm(y, found.simulated - found.errors, basis[1:], alpha=-1).sub_(basis[0])
    variance = _unscaled_variance(scores.fits[reliability.band], len(y))
    return errors, reliability.own + reliability.scale * variance


def _unscaled_variance(fit: Group, count: int) -> Tensor:
    variance, row = fit.process.held_out()[1][1], fit.process.runs.row
    return variance.new_full((count,), torch.nan).index_copy(0, row[row >= 0], variance[row >= 0])
