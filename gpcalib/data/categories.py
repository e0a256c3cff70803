"""Inputs that are categories, such as a material. Inside the package a level is its position."""

import re
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import pandas as pd

from gpcalib.data.names import listing, locate

__all__ = ["MAX_LEVELS", "Levels", "label_of", "levels_in", "positions_of", "stated_levels"]

Levels = dict[str, tuple[str, ...]]
"""The labels of each input that is a category."""

MAX_LEVELS = 100
_NUMBER_LIKE = re.compile(r"[-+−]?[.,]?\d")


def label_of(cell: Any) -> str | None:
    """As text, or `None` if empty. A file can turn the label 2 into 2.0, which is the same one."""
    if pd.isna(cell) or not (text := str(cell).strip()):
        return None
    is_whole = isinstance(cell, Real) and not isinstance(cell, bool) and float(cell).is_integer()
    return str(int(float(cell))) if is_whole else text


def levels_in(column: pd.Series, argument: str) -> tuple[str, ...] | None:
    """Those of a column of words, or of pandas's category type. Otherwise it should hold numbers.

    Text such as "1,5" or "3 kN" is a number that needs mending, and so is no word.
    """
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    if column.dtype.kind != "O" and not is_declared:
        return None
    labels = sorted({label_of(cell) or "" for cell in column.unique()} - {""})
    numbers = pd.to_numeric(pd.Series(labels, dtype=object), errors="coerce")
    if is_declared and numbers.notna().all() and (numbers % 1).any():
        return None
    if not labels or (not is_declared and any(map(_NUMBER_LIKE.match, labels))):
        return None
    if len(labels) > min(MAX_LEVELS, max(1, column.count() // 2)):
        raise ValueError(
            f"{argument}: column {column.name!r} has {len(labels)} different labels, such as "
            f"{labels[0]!r}. A category needs at most {MAX_LEVELS}, and two rows for each on "
            "average; drop the column if it only names the runs"
        )
    return tuple(labels)


def stated_levels(stated: Any, argument: str) -> tuple[str, ...] | None:
    """From a list of words or a `pd.Categorical`, in the user's order. A range gives `None`."""
    is_declared = isinstance(stated, pd.Categorical)
    if isinstance(stated, str) or not isinstance(stated, Iterable):
        return None
    if not is_declared and not all(isinstance(item, str) for item in stated):
        return None
    labels = tuple(label_of(item) or "" for item in stated)
    if not 0 < len(set(labels) - {""}) == len(labels) <= MAX_LEVELS:
        raise ValueError(
            f"{argument} must list 1 to {MAX_LEVELS} different levels: {listing(labels)}"
        )
    return labels


def positions_of(column: pd.Series, levels: Sequence[str], argument: str) -> pd.Series:
    """Of each cell's label, with NaN where it is empty."""
    positions = {}
    for row, cell in column.drop_duplicates().items():
        if (label := label_of(cell)) is not None:
            place = f"{argument}: column {column.name!r}, row {row!r}"
            (positions[cell],) = locate(label, levels, place, "level")
    return column.astype(object).map(positions).astype(float)
