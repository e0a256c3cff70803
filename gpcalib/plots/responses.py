"""Plots with one panel for each response."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpcalib.plots.canvas import ACCENT, MAIN, MUTED, panels, plain

__all__ = ["bands", "held_out", "indices_along", "label_levels", "main_effects"]


_MOST_MARKS = 4999


def held_out(
    simulated: np.ndarray, predicted: np.ndarray, sd: np.ndarray, names: Sequence[str], axes: Any
) -> Any:
    """Three `rows x m` arrays."""
    axes, shown = panels(axes, len(names)), slice(None, None, 1 + len(sd) // _MOST_MARKS)
    simulated, predicted, sd = simulated[shown], predicted[shown], sd[shown]
    size = 3 if len(simulated) < 200 else 1
    for j, (ax, name) in enumerate(zip(axes, names, strict=True)):
        ax.errorbar(
            simulated[:, j], predicted[:, j], 1.96 * sd[:, j],
            fmt="o", ms=size, color=MAIN, ecolor=MUTED, elinewidth=size / 4, rasterized=True,
        )  # fmt: skip
        ax.axline((np.nanmean(simulated[:, j]),) * 2, slope=1, color=ACCENT, linewidth=1, zorder=3)
        ax.set(xlabel=plain(f"simulated {name}"), ylabel="held-out prediction")
    return axes


def bands(
    x: np.ndarray,
    band: Sequence[np.ndarray],
    measured: tuple[np.ndarray, np.ndarray],
    column: int,
    names: Sequence[str],
    labels: tuple[str, str],
    axes: Any,
) -> Any:
    """The mean, lower and upper ends (each `n x m`) against one `column` of x.

    Settings that agree in the other columns make one curve; a lone setting gets an error bar.
    """
    axes = panels(axes, len(names))
    curve = np.unique(np.delete(x, column, 1), axis=0, return_inverse=True)[1].ravel()
    order = np.argsort(x[:, column])
    # A long log would hide the bands.
    marks = {"ms": 3} if len(measured[0]) < 500 else {"ms": 0.6, "zorder": 0.5, "rasterized": True}
    for j, (ax, name) in enumerate(zip(axes, names, strict=True)):
        for number in range(curve.max() + 1):
            rows, label = order[curve[order] == number], None if number else labels[1]
            along, (mean, lower, upper) = x[rows, column], (part[rows, j] for part in band)
            if len(rows) > 1:
                ax.fill_between(
                    along, lower, upper, color=MAIN, alpha=0.25, linewidth=0, label=label
                )
                ax.plot(along, mean, color=MAIN)
            else:
                ax.vlines(along, lower, upper, color=MAIN, label=label)
                ax.plot(along, mean, "_", color=MAIN)
        if np.isfinite(measured[1][:, j]).any():
            ax.plot(
                measured[0][:, column],
                measured[1][:, j],
                "o",
                color=ACCENT,
                label="measured",
                **marks,
            )
        ax.set(xlabel=plain(labels[0]), ylabel=plain(name, 20))
        if not labels[0]:
            ax.set(xticks=[], xlim=(-0.2, 1))
    max(axes, key=lambda ax: len(ax.get_legend_handles_labels()[1])).legend(
        frameon=False, fontsize="small"
    )
    return axes


def label_levels(axes: Any, levels: Sequence[str]) -> Any:
    """Where the horizontal axis is a category."""
    for ax in axes if levels else ():
        ax.set_xticks(range(len(levels)), [plain(level, 12) for level in levels])
        ax.set_xlim(-0.5, len(levels) - 0.5)
    return axes


def indices_along(
    along: np.ndarray,
    indices: np.ndarray,
    columns: Sequence[str],
    names: Sequence[str],
    label: str,
    axes: Any,
) -> Any:
    """`columns x levels x m` Sobol indices against one input."""
    return _curves(
        along, indices, indices.max(1), columns, [f"share of {n}" for n in names], label, axes
    )


def main_effects(
    effects: np.ndarray, columns: Sequence[str], names: Sequence[str], axes: Any
) -> Any:
    """`columns x levels x m` curves."""
    level = np.linspace(0, 1, effects.shape[1])
    return _curves(level, effects, effects.std(1), columns, names, "share of the range", axes)


def _curves(
    level: np.ndarray,
    effects: np.ndarray,
    strength: np.ndarray,
    columns: Sequence[str],
    names: Sequence[str],
    label: str,
    axes: Any,
) -> Any:
    """The strongest five in each panel have colour."""
    axes, lines = panels(axes, len(names)), {}
    for j, (ax, name) in enumerate(zip(axes, names, strict=True)):
        strongest = np.argsort(-strength[:, j])[:5]
        ax.plot(level, np.delete(effects[..., j], strongest, 0).T, color=MUTED, linewidth=0.6)
        for i in strongest:
            style = ("-", "--", ":")[i // 10 % 3]
            (lines[i],) = ax.plot(level, effects[i, :, j], style, color=f"C{i % 10}")
        ax.set(xlabel=plain(label), ylabel=plain(name, 20))
    handles, labels = zip(*((lines[i], plain(columns[i])) for i in sorted(lines)), strict=True)
    axes[0].figure.legend(handles, labels, frameon=False, loc="outside right upper")
    return axes
