"""Measurements with one row for each value."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from gpcalib.data.categories import label_of
from gpcalib.data.names import lookalike
from gpcalib.data.tables import read_columns

__all__ = ["spread_out"]

_MAX_CELLS = 50_000_000


def spread_out(y: Any, responses: Sequence[str], noise_sd: Any) -> tuple[Any, Any]:
    """A table with `response`, `value` and perhaps `sd` as `y` and `noise_sd`, on the same rows.

    Any other table comes back as it is.
    """
    if isinstance(y, list) and y and isinstance(y[0], Mapping):
        y = pd.DataFrame(y)
    columns = list(map(str, y)) if isinstance(y, pd.DataFrame | Mapping) else []
    if "response" in responses or not ("response" in columns or lookalike("response", columns)):
        return y, noise_sd
    if "value" not in columns and not set(columns).isdisjoint(responses):
        return y, noise_sd
    has_sd = "sd" in columns or lookalike("sd", columns)
    if has_sd and noise_sd is not None:
        raise ValueError("y has a column 'sd', and noise_sd is given too; give only one")
    names = ["response", "value", "sd"][: 2 + bool(has_sd)]
    table = read_columns(
        y, names, "y", levels={"response": tuple(label_of(r) or r for r in responses)}
    )
    measured = table.values[:, 1].isfinite()
    table.refuse(
        table.values.isnan() & measured[:, None] & (torch.arange(len(names)) == 0),
        "but its value needs one",
    )
    if len(measured) * len(responses) > _MAX_CELLS:
        raise ValueError(f"y's rows times the emulator's responses may be at most {_MAX_CELLS}")
    cells = measured.nonzero()[:, 0].numpy(), table.values[measured, 0].long().numpy()

    def wide(column: int) -> pd.DataFrame:
        values = np.full((len(measured), len(responses)), np.nan)
        values[cells] = table.values[measured, column].numpy()
        return pd.DataFrame(values, table.labels, responses)

    if not has_sd and np.ndim(noise_sd) == 1 and len(noise_sd) == len(measured) != len(responses):
        raise ValueError("noise_sd has one value for each row of y; make it y's column 'sd'")
    return wide(1), wide(2) if has_sd else noise_sd
