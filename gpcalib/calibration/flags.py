"""Signs of trouble that take no time to find, so that a printed posterior can carry them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.data.names import listing
from gpcalib.kernels.kronecker import Cells
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.measurements import Tables
from gpcalib.numerics.linalg import covariance_of
from gpcalib.numerics.random import even_share

__all__ = ["Flag", "directions", "quick_flags", "unidentified"]

_POOR = 0.15  # of a response's spread: the emulator's sd where θ is likely
_EDGE, _MOST_AT_EDGE = 0.05, 0.3  # of the range, and of the posterior
_UNIDENTIFIED = 0.7  # of the prior's sd
_PART = 0.35  # of a direction's unit vector, from which a parameter is named in it
_DRAWS, _SETTINGS, _RESPONSES = 8, 16, 32


class Flag(NamedTuple):
    """Something that is wrong with a calibration.

    Attributes:
        kind: `"emulator"`, `"edge"`, `"unidentified"`, `"responses"`, `"noise"` or `"scatter"`.
        words, remedy: what was seen, and what to do about it.
        parameters: those that it puts in doubt.
    """

    kind: str
    words: str
    remedy: str
    parameters: tuple[str, ...]


@torch.no_grad()
def quick_flags(model: CalibrationModel, samples: Tensor, tables: Tables) -> list[Flag]:
    return [
        *_poor_emulator(model, samples, tables),
        *_edges(model, samples),
        *unidentified(model, *directions(model, samples)),
    ]


def _poor_emulator(model: CalibrationModel, samples: Tensor, tables: Tables) -> Iterator[Flag]:
    if (emulator := model.emulator).exact:
        return
    measured, x, theta = (
        whole[even_share(len(whole), most)]
        for whole, most in (
            (tables.y.isfinite().any(0).nonzero()[:, 0], _RESPONSES),
            (emulator.input_space.to_unit(tables.x), _SETTINGS),
            (emulator.parameter_space.to_unit(samples), _DRAWS),
        )
    )
    moments = emulator.moments(x, theta.unsqueeze(-2), measured.tolist())
    cells = Cells.crossing(torch.arange(len(measured), device=x.device)[:, None], len(x))
    variance = moments.covariance(cells, cells).diagonal(dim1=-2, dim2=-1)
    sd, worst = variance.reshape(-1, len(measured), len(x)).nanmean((0, 2)).sqrt().max(0)
    if sd > _POOR:
        yield Flag(
            "emulator",
            f"the emulator is poor, with errors in {model.responses[measured[worst]]!r} of "
            f"{sd:.0%} of its spread",
            "Seek bad runs in emulator.cross_validate(), and add gc.next_runs(posterior, count).",
            tuple(model.parameters[i] for i in model.free),
        )


def _edges(model: CalibrationModel, samples: Tensor) -> Iterator[Flag]:
    space, levels = model.emulator.parameter_space, samples.new_tensor([_EDGE, 1 - _EDGE])
    limits = {
        "simulated range": space.from_unit(levels[:, None].expand(2, len(space))),
        "prior": model.prior_samples.quantile(levels, dim=0),
    }
    for i in model.free:
        name, found = model.parameters[i], []
        for what, (low, high) in limits.items():
            for end, beyond in (
                ("lower", samples[:, i] < low[i]),
                ("upper", samples[:, i] > high[i]),
            ):
                if (share := float(beyond.double().mean())) > _MOST_AT_EDGE:
                    words = f"{share:.0%} of {name!r} lies at or beyond the {end} end of its {what}"
                    remedy = f"Its true value may lie further out, so widen the {what}."
                    found.append(Flag("edge", words, remedy, (name,)))
        yield from found[:1]


def directions(model: CalibrationModel, samples: Tensor) -> tuple[Tensor, Tensor]:
    """Combinations of the parameters as columns, worst known first, and their sds over the prior's.

    Each parameter counts on the scale on which its prior is even.
    """
    posterior, prior = (
        model.local.warped(t)[:, model.free] for t in (samples, model.prior_samples)
    )
    variances, axes = torch.linalg.eigh(covariance_of(posterior / prior.std(0)))
    return axes.flip(-1), variances.flip(-1).clamp_min(0).sqrt() / (
        prior / prior.std(0) @ axes.flip(-1)
    ).std(0)


def unidentified(
    model: CalibrationModel, axes: Tensor, sds: Tensor, most: float = _UNIDENTIFIED
) -> Iterator[Flag]:
    """From some `directions` with their sds."""
    if not (is_vague := sds > most).any():
        return
    part = axes[:, is_vague].norm(dim=-1)
    names = [
        model.parameters[i]
        for i, own in zip(model.free, part, strict=True)
        if own >= min(_PART, part.max())
    ]
    what = (
        listing(names) if len(names) <= is_vague.sum() else f"some combination of {listing(names)}"
    )
    yield Flag(
        "unidentified",
        f"the measurements say little about {what}",
        "Narrow the prior, or let gc.select_measurements seek other settings or responses.",
        tuple(names),
    )
