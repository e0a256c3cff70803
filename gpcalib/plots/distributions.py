"""Plots of draws."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from gpcalib.plots.canvas import ACCENT, MAIN, MUTED, panels, plain

__all__ = ["marginals", "pairs", "replicate_sds"]


def _window(posterior: np.ndarray, prior: np.ndarray) -> tuple[float, float]:
    """The prior's range, cut down if the posterior would be a sliver in it."""
    low, high = np.quantile(posterior, [0.001, 0.999])
    ends, width = np.quantile(prior, [0.002, 0.998]), high - low
    return min(low, max(ends[0], low - 3 * width)), max(high, min(ends[1], high + 3 * width))


def _marginal(ax: Any, posterior: np.ndarray, prior: np.ndarray) -> None:
    window = _window(posterior, prior)
    ax.hist(posterior, 30, density=True, color=MAIN, alpha=0.85, label="posterior")
    low, high = np.quantile(prior, [0.002, 0.998])
    height, edges = np.histogram(prior, 24, (low, high), density=True)
    ax.stairs(height, edges, color=MUTED, linewidth=1.8, label="prior")
    ax.set(xlim=window, yticks=[])


def marginals(posterior: np.ndarray, prior: np.ndarray, names: Sequence[str], axes: Any) -> Any:
    """`draws x r` from each."""
    axes = panels(axes, len(names))
    for ax, name, own, before in zip(axes, names, posterior.T, prior.T, strict=True):
        _marginal(ax, own, before)
        ax.set_xlabel(plain(name))
        ax.spines["left"].set_visible(False)
    axes[0].legend(frameon=False, fontsize="small")
    return axes


def pairs(posterior: np.ndarray, prior: np.ndarray, names: Sequence[str], axes: Any) -> Any:
    """The lower triangle of an `r x r` grid."""
    r = len(names)
    if axes is None:
        side = max(3.2, min(2.0 * r, 6 + 0.8 * r))
        axes = plt.subplots(r, r, figsize=(side, side), squeeze=False)[1]
        axes[0, 0].figure.subplots_adjust(0.9 / side, 0.9 / side, 0.98, 0.98, 0.08, 0.08)
    axes = np.reshape(axes, (r, r))
    windows = [_window(own, before) for own, before in zip(posterior.T, prior.T, strict=True)]
    shown = posterior[:: max(1, len(posterior) // 800)]
    for (row, column), ax in np.ndenumerate(axes):
        if column > row:
            ax.set_visible(False)
            continue
        if column == row:
            _marginal(ax, posterior[:, row], prior[:, row])
        else:
            for draws, colour in ((prior[:800], MUTED), (shown, MAIN)):
                ax.plot(
                    *draws[:, [column, row]].T, ".", ms=2, color=colour, alpha=0.3, rasterized=True
                )
            ax.set(xlim=windows[column], ylim=windows[row])
            ax.locator_params("y", nbins=3)
        ax.locator_params("x", nbins=3)
        ax.tick_params(labelsize="x-small", labelbottom=row == r - 1, labelleft=column == 0)
        ax.tick_params("x", rotation=45 * (r > 4))
        ax.xaxis.offsetText.set_visible(row == r - 1)
        ax.yaxis.offsetText.set_visible(column == 0)
        ax.set_xlabel(plain(names[column], 14) if row == r - 1 else "")
        ax.set_ylabel(plain(names[row], 14) if column == 0 and row else "")
    return axes


def replicate_sds(
    sds: np.ndarray, weights: np.ndarray, forecast: np.ndarray, names: Sequence[str], axes: Any
) -> Any:
    """`replicates x r` posterior sds, with the forecast marked."""
    axes = panels(axes, len(names))
    for ax, name, own, mean in zip(axes, names, sds.T, forecast, strict=True):
        ax.hist(
            own,
            40,
            range=(0, 1.05 * own.max()),
            weights=weights,
            color=MAIN,
            alpha=0.85,
            label="replicates",
        )
        ax.axvline(mean, color=ACCENT, label="forecast")
        ax.set_xlabel(plain(f"posterior sd of {name}"))
    axes[0].legend(frameon=False, fontsize="small")
    return axes
