"""From the tables of some curves to their emulator."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gpcalib.data.columns import NOT_POSITIVE, Outputs, Space
from gpcalib.data.tables import Table
from gpcalib.emulation.curves.emulator import CurveEmulator, Curves
from gpcalib.emulation.curves.expansion import Expansion, expand
from gpcalib.emulation.curves.reading import CurveTables
from gpcalib.emulation.failures import refuse_failures
from gpcalib.emulation.gp.estimation import Recipe, Training
from gpcalib.emulation.gp.fitted import FittedEmulator
from gpcalib.emulation.log_scales import Labels, spans_decades

__all__ = ["fit_curves"]

_GAIN = 0.5  # nats for each value, for a logarithm, which extrapolates worse


def fit_curves(
    tables: CurveTables,
    spaces: Sequence[Space],
    recipe: Recipe,
    choose_logs: bool,
    check_runs: bool,
    on_done: Callable[[], object],
) -> CurveEmulator:
    """`spaces` are those of the other inputs, the parameters and the grid."""
    (others, parameters, along), names, y = spaces, tables.responses, tables.y
    x, theta = others.to_unit(tables.x.values), parameters.to_unit(tables.theta.values)
    if check_runs:
        refuse_failures(x, theta, _at(tables, _suspects(y)))
    log = [name for name in names if name in recipe.log]
    for response in map(names.index, log):
        lowest = int(y[:, response].nan_to_num(1).amin(0).argmin())
        table = _at(tables, [(response, lowest)])
        table.refuse(table.values <= 0, NOT_POSITIVE)

    def fitted(
        some: list[int], log: list[str]
    ) -> tuple[Outputs, Tensor, FittedEmulator, Expansion]:
        own = y if len(some) == len(names) else y[:, some]
        outputs = Outputs.spanning(tuple(names[j] for j in some), own.mT.flatten(0, 1), log)
        runs = Training(x, theta, outputs.to_unit(own.mT).mT.contiguous())
        return outputs, runs.y, *expand(runs, (others, parameters), recipe, names[0], on_done)

    def log_sds(response: int, log: list[str]) -> Tensor:
        """Of each point's held-out errors, in the user's units."""
        outputs, _, _, expansion = fitted([response], log)
        stretch = outputs.stretch(y[:, response, :, None])[..., 0].log().nanmean(0)
        return expansion.variance[:, 0].log() / 2 + stretch

    for j, name in enumerate(names if choose_logs else ()):
        if (
            spans_decades(y[:, j].flatten())
            and (log_sds(j, []) - log_sds(j, [name])).median() > _GAIN
        ):
            log.append(name)
    outputs, standardised, scores, expansion = fitted(list(range(len(names))), log)
    space = others.joined(replace(along, strict=along.names), tables.inputs)
    curves = Curves(along.to_unit(tables.grid.values), standardised)
    return CurveEmulator(Labels(space, parameters, outputs), curves, scores, expansion, recipe.log)


def _suspects(y: Tensor) -> list[tuple[int, int]]:
    """Each response's point with the furthest value, and its last, where failures are marked."""
    middle = y.nanmedian(0).values
    furthest = (y - middle).abs_().nan_to_num_(0).amax(0).argmax(-1).tolist()
    return sorted({(j, p) for j, own in enumerate(furthest) for p in (own, y.shape[-1] - 1)})


def _at(tables: CurveTables, cells: list[tuple[int, int]]) -> Table:
    """Some responses, each at one point, as plain columns."""
    values = torch.stack([tables.y[:, response, point] for response, point in cells], -1)
    return Table("y", values, tuple(tables.label(*cell) for cell in cells), tables.theta.labels)
