"""Axes, colours and labels that the plots share."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

__all__ = ["ACCENT", "MAIN", "MUTED", "joined", "panels", "plain", "single"]

MAIN, ACCENT, MUTED = "#1f6fb2", "#d9541e", "#9aa0a6"


def plain(name: str, width: int = 26) -> str:
    """A user's name as text: wrapped, and with no dollar sign to start a formula."""
    return textwrap.fill(name, width).replace("$", r"\$")


def joined(names: Sequence[str]) -> str:
    return plain(" + ".join(map(str, names)), 46)


def single(ax: Any, size: tuple[float, float]) -> Any:
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def panels(axes: Any, count: int) -> Any:
    """A flat array of `count` axes: the user's, or a new grid."""
    if axes is None:
        columns = count if count <= 3 else min(6, math.ceil(math.sqrt(1.4 * count)))
        rows = math.ceil(count / columns)
        width, height = (4.2, 3.0) if count <= 2 else (3.0, 2.4) if count <= 12 else (2.4, 2.0)
        size = width * columns, height * rows
        axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)[1]
        for spare in axes.flat[count:]:
            spare.remove()
    axes = np.ravel(axes)[:count]
    if len(axes) < count:
        raise ValueError(f"axes holds {len(axes)}, but this plot needs {count}")
    for ax in axes:
        ax.ticklabel_format(scilimits=(-3, 4))
        ax.locator_params(nbins=4)
        ax.spines[["top", "right"]].set_visible(False)
    return axes
