"""Plots with one panel for each response."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from gpcalib.plots.canvas import ACCENT, MAIN, MUTED, panels, plain

__all__ = ["correlations", "held_out", "indices_along", "main_effects"]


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


def correlations(matrices: Mapping[str, np.ndarray], names: Sequence[str], axes: Any) -> Any:
    """Between the responses, in each of the things that the keys name."""
    if axes is None:
        side = 2.6 + 0.3 * len(names)
        size = side * len(matrices) + 1.4, side + 0.3
        axes = plt.subplots(1, len(matrices), figsize=size, layout="compressed")[1]
    axes, labels = np.ravel(axes), [plain(name, 16) for name in names]
    for ax, (title, matrix) in zip(axes, matrices.items(), strict=False):
        image = ax.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1)
        ax.set_xticks(range(len(names)), labels, rotation=45, ha="right", fontsize="small")
        ax.set_yticks(range(len(names)), labels if ax is axes[0] else [], fontsize="small")
        ax.set_title(f"In the {title}", fontsize="medium")
        for (row, column), value in np.ndenumerate(matrix if len(names) <= 8 else np.empty((0, 0))):
            tone = "white" if abs(value) > 0.6 else "black"
            ax.text(
                column, row, f"{value:.2f}", ha="center", va="center", color=tone, size="x-small"
            )
    axes[0].figure.colorbar(image, ax=list(axes), shrink=0.7, label="correlation")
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
