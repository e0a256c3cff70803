"""Predictions and residuals against one input, with a colour for each experiment."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from gpcalib.plots.canvas import ACCENT, MAIN, MUTED, legend, panels, plain

__all__ = ["Axis", "Series", "bands", "residuals"]

_MOST_COLOURS = 10
_DECADES = 100  # the ratio from which positive bands go on a log scale


class Axis(NamedTuple):
    """The horizontal one. Its `name` is empty if there are no inputs."""

    name: str
    simulated: tuple[float, float] | None  # the range of the runs
    levels: Sequence[str] = ()


class Series(NamedTuple):
    """Rows `along` the axis, each of one `experiment`, with values `kinds x rows x m`."""

    along: np.ndarray
    experiment: np.ndarray
    values: np.ndarray


def _colours(experiments: Sequence[str], lone: str) -> list[str]:
    if 1 < len(experiments) <= _MOST_COLOURS:
        return [f"C{number}" for number in range(len(experiments))]
    return [lone] * len(experiments)


def _key(colour: str, marker: str) -> Line2D:
    return Line2D([], [], color=colour, marker=marker, ms=4, linestyle="")


def _marks(count: int) -> dict[str, Any]:
    """A long log would hide the rest."""
    return {"ms": 3.5} if count < 500 else {"ms": 0.6, "zorder": 0.5, "rasterized": True}


def _finish(
    axes: Any, axis: Axis, names: Sequence[str], key: dict[str, Any], experiments: Sequence[str]
) -> Any:
    for ax, name in zip(axes, names, strict=True):
        ax.set(xlabel=plain(axis.name), ylabel=plain(name, 20))
        left, right = ax.get_xlim()
        if axis.levels:
            ax.set_xticks(range(len(axis.levels)), [plain(level, 12) for level in axis.levels])
            ax.set_xlim(-0.5, len(axis.levels) - 0.5)
        elif axis.simulated is None:
            ax.set(xticks=[], xlim=(-0.5, 0.5))
        else:
            low, high = axis.simulated
            for is_beyond, ends in (
                (ax.dataLim.x0 < low, (left, low)),
                (ax.dataLim.x1 > high, (high, right)),
            ):
                if is_beyond:
                    shade: dict[str, Any] = {"facecolor": MUTED, "alpha": 0.2, "zorder": 0}
                    ax.axvspan(*ends, **shade)
                    key["beyond the runs"] = Patch(**shade)
            ax.set_xlim(left, right)
    if 1 < len(experiments) <= _MOST_COLOURS:
        key |= {plain(name): Patch(color=f"C{i}") for i, name in enumerate(experiments)}
    legend(axes, key)
    return axes


def bands(
    predicted: Series,
    measured: Series,
    experiments: Sequence[str],
    axis: Axis,
    names: Sequence[str],
    label: str,
    axes: Any,
) -> Any:
    """`predicted` holds the mean, the interval's ends, and perhaps the simulator alone."""
    axes, colours = panels(axes, len(names)), _colours(experiments, MAIN)
    order, marks = np.argsort(predicted.along), _colours(experiments, ACCENT)
    for j, ax in enumerate(axes):
        for number, colour in enumerate(colours):
            rows = order[predicted.experiment[order] == number]
            along, (mean, lower, upper, *alone) = (
                predicted.along[rows],
                predicted.values[:, rows, j],
            )
            if is_curve := len(rows) > 1 and not axis.levels:
                ax.fill_between(along, lower, upper, color=colour, alpha=0.25, linewidth=0)
            else:
                ax.vlines(along, lower, upper, color=colour)
            ax.plot(along, mean, "-" if is_curve else "_", color=colour)
            for simulated in alone:
                ax.plot(along, simulated, "--" if is_curve else "x", color=colour, linewidth=1)
        for number, colour in enumerate(marks):
            own = measured.experiment == number
            ax.plot(
                measured.along[own],
                measured.values[0, own, j],
                "o",
                color=colour,
                **_marks(len(own)),
            )
        if 0 < _DECADES * predicted.values[..., j].min() < predicted.values[..., j].max():
            ax.set_yscale("log")
    tone = MAIN if len(set(colours)) == 1 else "black"
    key: dict[str, Any] = {label: Patch(color=tone, alpha=0.25) if is_curve else _key(tone, "|")}
    if len(predicted.values) > 3:
        key["simulator alone"] = (
            Line2D([], [], color=tone, ls="--", lw=1) if is_curve else _key(tone, "x")
        )
    if np.isfinite(measured.values).any():
        key["measured"] = _key(ACCENT if tone == MAIN else tone, "o")
    return _finish(axes, axis, names, key, experiments)


def residuals(
    found: Series, experiments: Sequence[str], axis: Axis, names: Sequence[str], axes: Any
) -> Any:
    """`found` holds the measurements less reality, and less the simulator alone."""
    axes, key = panels(axes, len(names)), {}
    kinds = ("reality", "o", MAIN), ("simulator", "x", ACCENT)
    for values, (words, marker, lone) in zip(found.values, kinds, strict=True):
        colours = _colours(experiments, lone)
        key[f"measured − {words}"] = _key(lone if len(set(colours)) == 1 else "black", marker)
        for (j, ax), (number, colour) in product(enumerate(axes), enumerate(colours)):
            own = found.experiment == number
            ax.plot(found.along[own], values[own, j], marker, color=colour, **_marks(len(own)))
    for ax in axes:
        ax.axhline(0, color=MUTED, linewidth=1, zorder=0)
    return _finish(axes, axis, names, key, experiments)
