"""Plots of draws."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import gaussian_filter1d

from gpcalib.plots.canvas import ACCENT, MAIN, MUTED, legend, panels, plain

__all__ = ["marginals", "pairs", "replicate_sds"]

_MARGIN, _BINS, _QUANTILES = 0.5, 36, 64


def _window(posterior: np.ndarray, prior: np.ndarray) -> tuple[float, float]:
    """Where the posterior's mass is. Long, thin tails would make a sliver of the rest."""
    least, low, high, most = np.quantile(posterior, [0.002, 0.025, 0.975, 0.998])
    low, high = low - _MARGIN * (high - low), high + _MARGIN * (high - low)
    first, last = np.quantile(prior, [0, 1])
    slack = 0.03 * (high - low)  # so that an end of the prior shows as one
    return max(low, min(least, first - slack)), min(high, max(most, last + slack))


def _marginal(ax: Any, posterior: np.ndarray, prior: np.ndarray) -> dict[str, Any]:
    window = _window(posterior, prior)
    low, high = np.clip(window, posterior.min(), posterior.max())  # no bar may straddle a bound
    share = np.full(len(posterior), _BINS / len(posterior) / (high - low))
    bars = ax.hist(posterior, _BINS, range=(low, high), weights=share, color=MAIN, alpha=0.85)[2]
    # The density is the inverse slope of the quantiles, which suits bounded and long tails alike.
    quantiles = np.quantile(prior, np.linspace(0, 1, _QUANTILES + 1))
    density = 1 / _QUANTILES / np.exp(gaussian_filter1d(np.log(np.diff(quantiles) + 1e-300), 1.5))
    places = np.r_[quantiles[[0, 0]], (quantiles[1:] + quantiles[:-1]) / 2, quantiles[[-1, -1]]]
    (line,) = ax.plot(places, np.r_[0, density[0], density, density[-1], 0], color=MUTED, lw=1.8)
    ax.set(xlim=window, yticks=[], ylim=(0, None))
    return {"posterior": bars[0], "prior": line}


def marginals(posterior: np.ndarray, prior: np.ndarray, names: Sequence[str], axes: Any) -> Any:
    """`draws x r` from each."""
    axes = panels(axes, len(names))
    for ax, name, own, before in zip(axes, names, posterior.T, prior.T, strict=True):
        key = _marginal(ax, own, before)
        ax.set_xlabel(plain(name))
        ax.spines["left"].set_visible(False)
    legend(axes, key)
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
    legend(axes, dict(zip(*axes[0].get_legend_handles_labels()[::-1], strict=True)))
    return axes
