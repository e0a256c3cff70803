"""Telling which rows of measurements make up one experiment, where the user has not said."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from gpcalib.data.categories import Levels
from gpcalib.data.tables import TableLike

__all__ = ["Experiments", "Labels", "along", "conditions", "experiments_in"]

Labels: TypeAlias = TableLike | str


class Experiments(NamedTuple):
    of_row: np.ndarray  # each row's position among the labels
    labels: list[str]


def along(x: np.ndarray) -> int:
    """The input that experiments sweep: it leaves the fewest sets of the other inputs."""

    def merit(column: int) -> tuple[int, int]:
        return -len(np.unique(np.delete(x, column, 1), axis=0)), len(np.unique(x[:, column]))

    return max(range(x.shape[1]), key=merit)


def conditions(x: np.ndarray, names: Sequence[str], levels: Levels) -> Experiments:
    """The rows that agree in all these inputs."""
    distinct, of_row = np.unique(x, axis=0, return_inverse=True)

    def words(name: str, value: float) -> str:
        return levels[name][round(value)] if name in levels else f"{name} = {value:.4g}"

    return Experiments(of_row.ravel(), [", ".join(map(words, names, row)) for row in distinct])


def experiments_in(x: np.ndarray, names: Sequence[str], levels: Levels, swept: int) -> Experiments:
    """A sweep under one set of the other inputs. One that revisits its settings is a repeat."""
    others = [name for column, name in enumerate(names) if column != swept]
    condition, labels = conditions(np.delete(x, swept, 1), others, levels)
    setting = pd.Series(np.unique(x, axis=0, return_inverse=True)[1].ravel())
    if 2 * len(labels) > setting.nunique():  # scattered settings make no sweeps
        condition, labels = 0 * condition, [""]
    repeat = setting.groupby(setting).cumcount().to_numpy()
    pairs, of_row = np.unique(np.c_[condition, repeat], axis=0, return_inverse=True)
    return Experiments(
        of_row.ravel(),
        [
            ", ".join(filter(None, [labels[c], f"repeat {k + 1}" * bool(repeat.any())]))
            for c, k in pairs
        ],
    )
