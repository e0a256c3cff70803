"""Plots with one panel for each response."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpcalib.plots.canvas import ACCENT, MAIN, MUTED, panels, plain

__all__ = ["bands", "held_out", "main_effects"]


def held_out(
    simulated: np.ndarray, predicted: np.ndarray, sd: np.ndarray, names: Sequence[str], axes: Any
) -> Any:
    """Three `rows x m` arrays."""
    axes = panels(axes, len(names))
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
                measured[0][:, column], measured[1][:, j], "o", ms=3, color=ACCENT, label="measured"
            )
        ax.set(xlabel=plain(labels[0]), ylabel=plain(name, 20))
        if not labels[0]:
            ax.set(xticks=[], xlim=(-0.2, 1))
    max(axes, key=lambda ax: len(ax.get_legend_handles_labels()[1])).legend(
        frameon=False, fontsize="small"
    )
    return axes


def main_effects(
    effects: np.ndarray, columns: Sequence[str], names: Sequence[str], axes: Any
) -> Any:
    """`columns x levels x m` curves. The strongest five in each panel have colour."""
    axes = panels(axes, len(names))
    level, lines = np.linspace(0, 1, effects.shape[1]), {}
    for j, (ax, name) in enumerate(zip(axes, names, strict=True)):
        strongest = np.argsort(-effects[..., j].std(1))[:5]
        ax.plot(level, np.delete(effects[..., j], strongest, 0).T, color=MUTED, linewidth=0.6)
        for i in strongest:
            style = ("-", "--", ":")[i // 10 % 3]
            (lines[i],) = ax.plot(level, effects[i, :, j], style, color=f"C{i % 10}")
        ax.set(xlabel="share of the range", ylabel=plain(name, 20))
    handles, labels = zip(*((lines[i], plain(columns[i])) for i in sorted(lines)), strict=True)
    axes[0].figure.legend(handles, labels, frameon=False, loc="outside right upper")
    return axes
