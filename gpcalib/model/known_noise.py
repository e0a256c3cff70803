"""Reading `noise_covariance`: the known covariance of the measurements' errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from gpcalib.data.names import check_distinct, locate
from gpcalib.data.tables import TableLike, read_matrix, read_table

__all__ = ["NoiseCovariance", "read_noise_covariance"]

NoiseCovariance = TableLike | Mapping[str, TableLike]

_ARGUMENT = "noise_covariance"
_MAX_CELLS = 5000
_ASYMMETRY = 1e-5  # in correlations, which a matrix printed to six digits stays within


def read_noise_covariance(
    stated: NoiseCovariance,
    responses: Sequence[str],
    columns: Sequence[str],
    wanted: Tensor,
    labels: pd.Index | None = None,
) -> Tensor:
    """Among the cells marked in `wanted`, row by row. It is zero for those that it does not cover.

    Args:
        columns: the responses that the user's table has, in its order.
        wanted: `rows x responses`.
        labels: of the table's rows.
    """
    count, wanted = int(wanted.sum()), wanted.cpu()
    if count > _MAX_CELLS:
        raise ValueError(f"{_ARGUMENT} serves up to {_MAX_CELLS} values, and there are {count}")
    place = torch.full(wanted.shape, -1).masked_scatter_(wanted, torch.arange(count))
    total = torch.zeros(count, count, dtype=torch.float64)
    for argument, matrix, cells in _blocks(stated, responses, columns, place, labels):
        kept = cells >= 0
        matrix = _positive_definite(matrix[kept][:, kept], argument)
        total[cells[kept, None], cells[kept]] = matrix
    return total


def _blocks(
    stated: Any, responses: Sequence[str], columns: Sequence[str], place: Tensor, labels: Any
) -> list[tuple[str, Tensor, Tensor]]:
    """Each matrix, with its name and the places of the cells that it covers."""
    if isinstance(stated, Mapping):
        blocks = []
        positions = locate(list(stated), responses, _ARGUMENT, "response")
        for position, (name, own) in zip(positions, stated.items(), strict=True):
            inner = f"{_ARGUMENT}[{name!r}]"
            blocks += _along_rows(own, inner, place[:, position, None], labels)
        return blocks
    if isinstance(stated, pd.DataFrame) and stated.columns.nlevels > 1:
        return [_by_cell(stated, responses, place, labels)]
    if isinstance(stated, pd.DataFrame) and set(map(str, stated.columns)) & set(responses):
        own = locate(list(map(str, stated.columns)), responses, _ARGUMENT, "response")
        matrix = read_matrix(stated, [responses[j] for j in own], _ARGUMENT)
        return [(_ARGUMENT, matrix, row) for row in place[:, own]]
    return _along_rows(stated, _ARGUMENT, place[:, locate(columns, responses, "", "")], labels)


def _by_cell(
    stated: pd.DataFrame, responses: Sequence[str], place: Tensor, labels: pd.Index | None
) -> tuple[str, Tensor, Tensor]:
    """Labelled by row and response, in either order, as `y.stack()` and `y.unstack()` are."""
    rows = list(map(str, range(len(place)) if labels is None else labels))
    check_distinct(rows, f"the table of {_ARGUMENT}'s rows")
    keys = [tuple(map(str, key)) for key in stated.columns]
    if stated.columns.nlevels != 2 or set(stated.index) != set(stated.columns):
        raise ValueError(f"{_ARGUMENT} must have the same (row, response) labels on both sides")
    keys = keys if keys[0][1] in responses else [key[::-1] for key in keys]
    cells = [
        place[locate(row, rows, _ARGUMENT, "row"), locate(name, responses, _ARGUMENT, "response")]
        for row, name in keys
    ]
    matrix = read_table(stated.loc[stated.columns].to_numpy(), _ARGUMENT, "column").values
    return _ARGUMENT, matrix, torch.cat(cells)


def _along_rows(
    stated: Any, argument: str, place: Tensor, labels: pd.Index | None
) -> list[tuple[str, Tensor, Tensor]]:
    if isinstance(stated, pd.DataFrame) and labels is not None and labels.is_unique:
        # Labels that are the table's own say which row is which. A CSV file turns some to text.
        text, rows = stated.rename(index=str, columns=str), list(map(str, labels))
        if place.shape[1] == 1 and set(text.index) == set(text.columns) >= set(rows):
            stated = text.loc[rows, rows]
    matrix, cells = read_table(stated, argument, "column").values.cpu(), place.flatten()
    for covered in ([cells], [cells[cells >= 0]], list(place) * (place.shape[1] > 1)):
        if covered and matrix.shape == (len(covered[0]),) * 2:
            return [(argument, matrix, each) for each in covered]
    raise ValueError(
        f"{argument} is {' x '.join(map(str, matrix.shape))}, but needs a row and a column for "
        f"each of {len(cells)} values, taken row by row"
    )


def _positive_definite(matrix: Tensor, argument: str) -> Tensor:
    sd = matrix.diagonal().sqrt()
    correlation = matrix / sd[:, None] / sd
    if not matrix.isfinite().all():
        raise ValueError(f"{argument} must hold only finite numbers")
    if ((correlation - correlation.mT).abs() > _ASYMMETRY).any():
        raise ValueError(f"{argument} is not symmetric")
    factor, failed = torch.linalg.cholesky_ex(correlation)
    if failed or not (factor.diagonal() > 1e-7).all():
        raise ValueError(
            f"{argument} is not positive definite. An error that the readings share needs their "
            "own variances beside it, on the diagonal"
        )
    return (matrix + matrix.mT) / 2
