"""Plots that compare subsets of responses."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpcalib.plots.canvas import ACCENT, MAIN, MUTED, joined, legend, plain, single

__all__ = ["front", "heatmap", "ranking"]

Subsets = Sequence[Sequence[str]]


def _height(labels: Sequence[str]) -> float:
    return 1.3 + len(labels) * (0.1 + 0.18 * max(label.count("\n") + 1 for label in labels))


def ranking(
    subsets: Subsets,
    value: np.ndarray,
    stderr: np.ndarray,
    tied: np.ndarray,
    notes: Sequence[str],
    label: str,
    ax: Any,
) -> Any:
    """Each subset's `notes` stand to the right of its row."""
    labels, notes = [joined(subset) for subset in subsets], [plain(note, 34) for note in notes]
    ax = single(ax, (8, 0.2 + max(_height(labels), _height(notes))))
    rows, key = np.arange(len(labels)), {}
    for shown, colour, words in ((tied, ACCENT, "best, or tied with it"), (~tied, MAIN, "others")):
        if shown.any():
            key[words] = ax.errorbar(
                value[shown], rows[shown], xerr=2 * stderr[shown], fmt="o", color=colour
            )
    ax.set_yticks(rows, labels)
    for row, note in enumerate(notes):
        ax.text(1.02, row, note, transform=ax.get_yaxis_transform(), va="center", fontsize="small")
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=plain(label, 50))
    ax.ticklabel_format(axis="x", scilimits=(-3, 4))
    ax.locator_params("x", nbins=5)
    ax.grid(axis="y", color=MUTED, alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    legend(ax, key)
    return ax


def front(subsets: Subsets, cost: np.ndarray, value: np.ndarray, words: str, ax: Any) -> Any:
    """Points carry numbers, and the legend their subsets, so that long names stay legible."""
    labels = [f"{number}: {joined(subset)}" for number, subset in enumerate(subsets, 1)]
    ax = single(ax, (8.5, max(3.5, 0.7 + 0.17 * sum(label.count("\n") + 1 for label in labels))))
    ax.step(cost, value, where="post", color=MUTED)
    for number, (point, label) in enumerate(
        zip(zip(cost, value, strict=True), labels, strict=True), 1
    ):
        ax.plot(*point, "o", color=MAIN, label=label)
        ax.annotate(number, point, (4, 4), textcoords="offset points", fontsize="small")
    ax.set(xlabel="cost", ylabel=plain(words, 34))
    if value.min() > 0 and value.max() > 10 * value.min():
        ax.set_yscale("log")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(
        frameon=False,
        fontsize="small",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        markerscale=0,
        handlelength=0,
    )
    return ax


def heatmap(loss: np.ndarray, subsets: Subsets, scenarios: Sequence[str], ax: Any) -> Any:
    """Each subset's loss against the best, `subsets x scenarios`."""
    labels = [joined(subset) for subset in subsets]
    ax = single(ax, (3.8 + 0.6 * len(scenarios), 0.4 + _height(labels)))
    ax.imshow(loss, cmap="Oranges", vmin=0, vmax=1.5, aspect="auto")
    for (row, column), value in np.ndenumerate(loss):
        colour = "white" if value > 1 else "black"
        ax.text(
            column, row, f"{value:.0%}", ha="center", va="center", fontsize="small", color=colour
        )
    ax.set_yticks(range(len(labels)), labels)
    ax.set_xticks(range(len(scenarios)), [plain(name, 7) for name in scenarios], fontsize="small")
    ax.set_title("Loss against each scenario's best", fontsize="medium")
    return ax
