"""Axes, colours and labels that the plots share."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

__all__ = ["ACCENT", "MAIN", "MUTED", "joined", "legend", "panels", "plain", "single"]

MAIN, ACCENT, MUTED = "#1f6fb2", "#d9541e", "#9aa0a6"
_OURS = "gpcalib"


def plain(name: str, width: int = 26) -> str:
    """A user's name as text: wrapped, and with no dollar sign to start a formula."""
    return textwrap.fill(name, width).replace("$", r"\$")


def joined(names: Sequence[str]) -> str:
    return plain(" + ".join(map(str, names)), 46)


def legend(axes: Any, key: Mapping[str, Any]) -> None:
    """Clear of the data: under a figure of our own, or else under the user's first axes."""
    first = np.ravel(axes)[0]
    style = {"frameon": False, "fontsize": "small", "handles": [*key.values()], "labels": [*key]}
    if first.figure.get_gid() == _OURS:
        widest = 0.55 + 0.07 * max(len(line) for label in key for line in label.splitlines())
        columns = max(1, int(first.figure.get_figwidth() / widest))
        first.figure.set_figheight(
            first.figure.get_figheight() + 0.22 * math.ceil(len(key) / columns)
        )
        first.figure.legend(loc="outside lower center", ncols=columns, **style)
    else:
        first.legend(loc="upper left", bbox_to_anchor=(0, -0.22), ncols=2, **style)


def single(ax: Any, size: tuple[float, float]) -> Any:
    return _grid(1, 1, size)[0, 0] if ax is None else ax


def _grid(rows: int, columns: int, size: tuple[float, float]) -> Any:
    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
    figure.set_gid(_OURS)
    return axes


def panels(axes: Any, count: int) -> Any:
    """A flat array of `count` axes: the user's, or a new grid."""
    if axes is None:
        columns = count if count <= 3 else min(6, math.ceil(math.sqrt(1.4 * count)))
        rows = math.ceil(count / columns)
        width, height = (4.2, 3.0) if count <= 2 else (3.0, 2.4) if count <= 12 else (2.4, 2.0)
        size = width * columns, height * rows
        axes = _grid(rows, columns, size)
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
