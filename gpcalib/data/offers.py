"""Reading a table of the measurements that could be made, with their costs."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib.data.categories import label_of
from gpcalib.data.columns import Space
from gpcalib.data.names import lookalike
from gpcalib.data.tables import read_columns

__all__ = ["Offers", "is_list", "read_offers"]

_ARGUMENT = "candidates"


class Offers(NamedTuple):
    """The table's rows, and the items that they make up."""

    table: pd.DataFrame
    x: Tensor  # in the user's units
    response: Tensor
    sd: Tensor  # NaN where the model's noise applies
    item: Tensor  # each row's, by its position among the `labels`
    labels: tuple[Hashable, ...]
    costs: list[float] | None  # of each item
    sensors: list[frozenset[str]]  # that each item needs


def is_list(x: Any, space: Space) -> bool:
    """Whether a table names a response in each row, and so is no plain table of settings."""
    columns = x[0] if isinstance(x, list) and x else x
    is_named = isinstance(columns, pd.DataFrame | Mapping)
    return is_named and "response" in columns and "response" not in space.names


def read_offers(candidates: Any, space: Space, responses: Sequence[str]) -> Offers:
    if not isinstance(candidates, pd.DataFrame | Mapping | list):
        raise TypeError(
            "candidates must be a table with the inputs' columns and 'response', not a "
            f"{type(candidates).__name__}"
        )
    table = pd.DataFrame(candidates).dropna(how="all").rename(columns=str)
    if table.empty:
        raise ValueError("candidates is empty; list at least one measurement")
    own = [column for column in table if column not in space.names]
    for name in ("cost", "sd", "item", "sensor"):
        if name not in own and (twin := lookalike(name, own)):
            raise ValueError(f"candidates has a column {twin!r}; did you mean {name!r}?")
    for column in own:
        word = re.split(r"[\W_]", column.strip().casefold())[0]
        if word in ("cost", "costs", "price") and "cost" not in own:
            raise ValueError(f"candidates has a column {column!r}; name it 'cost', or drop it")
        if word.startswith("install"):
            raise ValueError(f"candidates has a column {column!r}; drop it, and pass install=")
    every = torch.ones(len(table), dtype=torch.bool)
    levels = {"response": tuple(label_of(name) or name for name in responses)}
    response = read_columns(table, ["response"], _ARGUMENT, levels=levels)
    response.refuse(response.values.isnan(), "but every row must name a response")
    x = space.read(table if space.names else None, _ARGUMENT, len(table))
    x.require_complete(every)
    numbers = read_columns(
        table[own].reindex(columns=["cost", "sd"]), ["cost", "sd"], _ARGUMENT, subset=True
    )
    numbers.refuse(numbers.values < 0, "but it cannot be negative")
    numbers.refuse((numbers.values == 0) & torch.tensor([False, True]), "but it must be positive")

    item, labels = _items(table, "item" in own)
    costs = None
    if "cost" in own:
        total = pd.Series(numbers.values[:, 0].numpy()).groupby(item).sum(min_count=1)
        unpriced = torch.tensor(total.isna().to_numpy()[item])
        numbers.refuse(torch.stack([unpriced, ~every], -1), "but each item needs a cost")
        costs = total.tolist()
    position = response.values[:, 0].long()
    needed = pd.Series(np.array(responses, dtype=object)[position.numpy()])
    if "sensor" in own:
        needed = pd.Series(map(label_of, table["sensor"]), dtype=object).fillna(needed)
    position, sd, owner = (
        each.to(space.low.device) for each in (position, numbers.values[:, 1], torch.tensor(item))
    )
    sensors = [*needed.groupby(item).agg(frozenset)]
    return Offers(table, x.values, position, sd, owner, labels, costs, sensors)


def _items(table: pd.DataFrame, is_bundled: bool) -> tuple[np.ndarray, tuple[Hashable, ...]]:
    if not is_bundled:
        if table.index.has_duplicates:
            label = table.index[table.index.duplicated()].tolist()[0]
            raise ValueError(
                f"candidates has several rows labelled {label!r}, so a choice could not name "
                "them; use reset_index(drop=True)"
            )
        return np.arange(len(table)), tuple(table.index.tolist())
    item, _ = pd.factorize(table["item"].astype(object).map(label_of))
    if (item < 0).any():
        raise ValueError(
            f"candidates: column 'item', row {table.index[item < 0].tolist()[0]!r} is empty; give "
            "a row that is bought alone an item of its own"
        )
    # An empty row in a file turns whole numbers into floats.
    labels = table["item"].iloc[np.unique(item, return_index=True)[1]].convert_dtypes()
    return item, tuple(labels.tolist())
