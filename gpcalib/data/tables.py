"""Reading tables as people hold them into float64 tensors."""

from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise, product
from numbers import Real
from typing import Any, NamedTuple, TypeAlias, TypeVar, Union, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib.data.categories import Levels, levels_in, positions_of
from gpcalib.data.names import check_distinct, listing, locate, lookalike

__all__ = [
    "CellError",
    "PerName",
    "Table",
    "TableLike",
    "align",
    "by_name",
    "is_named",
    "named",
    "own_columns",
    "read_columns",
    "read_grid_values",
    "read_matrix",
    "read_per_cell",
    "read_table",
]

Item = TypeVar("Item")

TableLike: TypeAlias = (
    pd.DataFrame | pd.Series | Mapping[Any, Any] | np.ndarray | Tensor | Sequence[Any] | None
)
"""A DataFrame, Series or mapping (matched by name); an array, tensor or list (by position)."""

PerName: TypeAlias = Union[  # noqa: UP007 (only this form can be subscripted)
    Item, Mapping[str, Item], Sequence[Item], pd.DataFrame, pd.Series, np.ndarray, Tensor, None
]
"""One value for all the names, a mapping for some of them, or one value for each in order."""


class CellError(ValueError):
    """One cell's value was refused."""

    argument: str
    row: str


class Table(NamedTuple):
    """Numbers with their column names and row labels; NaN marks an empty cell."""

    argument: str
    values: Tensor
    names: tuple[str, ...]
    labels: pd.Index | None
    levels: Levels = {}  # noqa: RUF012 (it is never changed)

    def label(self, row: int) -> str:
        return repr(row if self.labels is None else self.labels.tolist()[row])

    def rows(self, kept: Tensor, device: torch.device) -> "Table":
        """Those in a mask, which keep their labels."""
        labels = pd.RangeIndex(len(kept)) if self.labels is None else self.labels
        values = self.values.to(device)[kept.to(device)]
        return self._replace(values=values, labels=labels[kept.cpu().numpy()])

    def refuse(self, bad: Tensor, problem: str) -> None:
        """Raise for the first cell marked in `bad`."""
        if bad.any():
            row, column = bad.nonzero()[0].tolist()
            error = CellError(
                f"{self.argument}: column {self.names[column]!r}, row {self.label(row)} is "
                f"{float(self.values[row, column]):g}, {problem}"
            )
            error.argument, error.row = self.argument, self.label(row)
            raise error

    def require_complete(self, rows: Tensor) -> None:
        missing = self.values.isnan() & rows.to(self.values.device)[:, None]
        self.refuse(missing, "but it must be a finite number")


def read_table(data: TableLike, argument: str, prefix: str, *, categories: bool = False) -> Table:
    """All the columns of `data`. Unnamed ones become `prefix0`, `prefix1`, ..."""
    frame, has_names = _as_frame(data, argument, ())
    names = [str(c) if has_names else f"{prefix}{i}" for i, c in enumerate(frame.columns)]
    columns = frame.set_axis(names, axis=1).items() if categories else ()
    levels = {name: own for name, column in columns if (own := levels_in(column, argument))}
    return _convert(data, frame, names, argument, levels)


def read_grid_values(data: Any, argument: str) -> Table:
    """One row for each run, of an array of any shape. It may have very many columns."""
    if not isinstance(data, pd.DataFrame):
        if (array := _as_array(data, argument)).ndim < 2:
            raise ValueError(
                f"{argument} must be a table of runs x points, not shape {array.shape}"
            )
        frame = pd.DataFrame(array.reshape(len(array), -1))
    else:
        frame = data
    return _convert(data, frame, [f"point {i}" for i in range(frame.shape[1])], argument)


def read_columns(
    data: TableLike,
    names: Sequence[str],
    argument: str,
    *,
    subset: bool = False,
    levels: Levels | None = None,
) -> Table:
    """The columns `names`, in that order. With `subset`, absent ones are left empty."""
    frame, has_names = _as_frame(data, argument, names)
    if not has_names:
        if frame.shape[1] != len(names):
            advice = " (fill unmeasured ones with NaN, or name the columns)" if subset else ""
            raise ValueError(
                f"{argument} has {frame.shape[1]} column(s), but needs {len(names)}: "
                f"{listing(names)}{advice}"
            )
        return _convert(data, frame, names, argument, levels)

    columns = [str(column) for column in frame.columns]
    absent = [name for name in names if name not in columns]
    for name in absent:
        if twin := lookalike(name, set(columns) - set(names)):
            raise ValueError(f"{argument} has a column {twin!r}; did you mean {name!r}?")
    if absent and (not subset or len(absent) == len(names)):
        raise ValueError(
            f"{argument} has no column {listing(absent)}; its columns are {listing(columns)}"
        )
    frame = frame.set_axis(columns, axis=1).loc[:, [column in names for column in columns]]
    check_distinct(list(frame.columns), argument)
    return _convert(data, frame.reindex(columns=list(names)), names, argument, levels)


def read_matrix(data: TableLike, names: Sequence[str], argument: str) -> Tensor:
    """A square table with one row and one column for each name."""
    table = read_columns(data, names, argument)
    table.require_complete(torch.ones(len(table.values), dtype=torch.bool))
    if table.labels is not None and not isinstance(table.labels, pd.RangeIndex):
        return table.values[locate(names, list(map(str, table.labels)), argument, "row")].cpu()
    if len(table.values) != len(names):
        raise ValueError(f"{argument} has {len(table.values)} rows, but needs {len(names)}")
    return table.values.cpu()


def is_named(data: TableLike) -> bool:
    """Whether its columns carry names."""
    return data is not None and _as_frame(data, "x", ())[1]


def own_columns(source: TableLike, table: Table) -> Sequence[str]:
    """Those of a table's columns that its `source` has, in the order that they have there."""
    frame, has_names = _as_frame(source, table.argument, table.names)
    return [str(c) for c in frame.columns if str(c) in table.names] if has_names else table.names


def read_per_cell(data: TableLike, like: Table, source: TableLike, argument: str) -> Table:
    """A value for each cell of `like`, from one number, one row, or a whole table.

    Columns with no names go with those of `source`, the table that `like` was read from.
    """
    if data is None or isinstance(data, Real) or getattr(data, "ndim", None) == 0:
        data = dict.fromkeys(like.names, np.nan if data is None else float(cast(Any, data)))
    if isinstance(data, Mapping):
        locate(list(data), like.names, argument, "response")
    own = own_columns(source, like)
    frame, has_names = _as_frame(data, argument, own)
    lone = isinstance(data, pd.Series) and len(frame) > 1 and str(data.name) not in like.names
    if (lone or not has_names) and frame.shape[1] == len(own):
        frame = frame.set_axis(list(own), axis=1)
    columns = set(map(str, frame.columns))
    for name, column in product(set(own) - columns, columns - set(like.names)):
        if column.startswith(name):
            raise ValueError(f"{argument} has a column {column!r}; name it {name!r}, like y's")
    table = read_columns(frame, like.names, argument, subset=True)
    if not _has_labels(data):
        table = table._replace(labels=None)
    if len(table.values) != 1:
        align(like, table)
    return table._replace(values=table.values.to(like.values).expand_as(like.values))


def align(*tables: Table) -> None:
    """Rows pair up by position, so refuse tables whose lengths or labels say otherwise."""
    for before, after in pairwise(tables):
        if len(before.values) != len(after.values):
            raise ValueError(
                f"{before.argument} has {len(before.values)} rows, "
                f"but {after.argument} has {len(after.values)}"
            )
    labelled = [(table.argument, table.labels) for table in tables if table.labels is not None]
    for (one, labels), (other, rival) in combinations(labelled, 2):
        _check_labels(one, labels, other, rival)


def _check_labels(one: str, labels: pd.Index, other: str, rival: pd.Index) -> None:
    """Labels with nothing in common are no evidence, and nor are repeats beside a plain count."""
    if labels.equals(rival) or set(labels).isdisjoint(rival):
        return
    pair = labels, rival
    counted = any(each.equals(pd.RangeIndex(len(each))) for each in pair)
    if counted and any(each.has_duplicates for each in pair):
        return
    row = next((i for i, (a, b) in enumerate(zip(labels, rival, strict=True)) if a != b), None)
    if row is None:
        return
    how = "the same row labels in different orders" if set(labels) == set(rival) else "other rows"
    raise ValueError(
        f"{one} and {other} have {how}: row {labels.tolist()[row]!r} of {one} would be paired with "
        f"row {rival.tolist()[row]!r} of {other}. Take both from one table, after any sorting or "
        "dropna; or reset their indexes to pair the rows as they stand"
    )


def by_name(stated: Any, names: Sequence[str], argument: str, kind: str) -> list[Any]:
    """One item for each name, from one value, a sequence or a mapping; `None` where unstated."""
    if isinstance(stated, pd.DataFrame):
        if len(stated) != 1:
            raise ValueError(f"{argument} must have one row, not {len(stated)}")
        stated = stated.iloc[0]
    if isinstance(stated, pd.Series):
        check_distinct(list(stated.index), argument)
        stated = stated.tolist() if isinstance(stated.index, pd.RangeIndex) else stated.to_dict()
    if isinstance(stated, np.ndarray | Tensor):
        stated = stated.squeeze().tolist()
    if isinstance(stated, Mapping):
        positions = locate(list(stated), names, argument, kind)
        found = dict(zip(positions, stated.values(), strict=True))
        return [found.get(position) for position in range(len(names))]
    if not isinstance(stated, list | tuple):
        return [stated] * len(names)
    if len(stated) != len(names):
        raise ValueError(f"{argument} has {len(stated)} values for {len(names)} {kind}s")
    return list(stated)


def named(stated: Any, names: Sequence[str], argument: str, kind: str) -> Any:
    """What `by_name` reads, as one value for all or a mapping of only what was stated."""
    items = by_name(stated, names, argument, kind)
    if not isinstance(stated, Mapping | list | tuple) and not getattr(stated, "ndim", 0):
        return stated
    return {name: item for name, item in zip(names, items, strict=True) if item is not None}


def _as_frame(data: TableLike, argument: str, names: Sequence[str]) -> tuple[pd.DataFrame, bool]:
    """The data as a frame, and whether its columns carry names."""
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        data = pd.DataFrame(data)
    if isinstance(data, Mapping):
        columns = {
            name: value if isinstance(value, pd.Series) else _as_array(value, argument)
            for name, value in data.items()
        }
        lengths = {len(column) for column in columns.values() if column.ndim}
        if len(lengths) > 1:
            raise ValueError(f"{argument} has columns of different lengths")
        rows = max(lengths, default=1)
        labelled = [
            (f"{argument}[{n!r}]", c.index) for n, c in columns.items() if hasattr(c, "index")
        ]
        if len(labelled) < sum(column.ndim > 0 for column in columns.values()):
            for one, other in pairwise(labelled):  # plain columns can only go by position
                _check_labels(*one, *other)
        data = pd.DataFrame({n: c if c.ndim else np.full(rows, c) for n, c in columns.items()})
    if isinstance(data, pd.Series):
        is_row = any(str(label) in names for label in data.index) and str(data.name) not in names
        data = data.to_frame().T if is_row else data.to_frame()
    if isinstance(data, pd.DataFrame):
        default = list(data.columns) == list(range(data.shape[1]))
        return data, not default
    array = _as_array(data, argument)
    if array.ndim > 2 or data is None:
        found = "None" if data is None else f"shape {array.shape}"
        raise ValueError(f"{argument} must be a table of rows and columns, not {found}")
    if array.ndim < 2:
        array = array.reshape(1, -1) if len(names) == array.size else array.reshape(-1, 1)
    return pd.DataFrame(array), False


def _has_labels(data: TableLike) -> bool:
    parts = data.values() if isinstance(data, Mapping) else [data]
    return any(isinstance(part, pd.DataFrame | pd.Series) for part in parts)


def _as_array(data: Any, argument: str) -> np.ndarray:
    if isinstance(data, Tensor):
        return data.detach().cpu().double().numpy()
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.filled(data.astype(float), np.nan)
    try:
        return np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{argument} has rows of different lengths") from error


def _convert(
    data: TableLike,
    frame: pd.DataFrame,
    names: Sequence[str],
    argument: str,
    levels: Levels | None = None,
) -> Table:
    """A tensor holds a category's positions, and any other table its labels."""
    check_distinct(names, argument)
    levels, values = levels or {}, np.empty(frame.shape)
    is_plain = not levels and all(
        isinstance(d, np.dtype) and d.kind in "fiub" for d in set(frame.dtypes)
    )
    if is_plain:  # which is far quicker for many columns
        values[:] = frame.to_numpy()
    for position, (name, (_, column)) in enumerate(
        () if is_plain else zip(names, frame.items(), strict=True)
    ):
        if name in levels:
            own = levels[name]
            own = tuple(map(str, range(len(own)))) if isinstance(data, Tensor) else own
            column = positions_of(column.rename(name), own, argument)
        if column.dtype.kind in "mMc":
            raise ValueError(f"{argument}: column {name!r} holds {column.dtype}, not real numbers")
        if column.dtype.kind not in "fiub":
            column = column.astype(object).map(lambda cell: None if not str(cell).strip() else cell)
            text = pd.to_numeric(column, errors="coerce").isna() & column.notna()
            if text.any():
                raise ValueError(
                    f"{argument}: column {name!r}, row {column.index[text].tolist()[0]!r} is "
                    f"{column[text].iloc[0]!r}, not a number"
                )
            column = pd.to_numeric(column)
        values[:, position] = column.to_numpy(dtype=float, na_value=np.nan)
    device = data.device if isinstance(data, Tensor) else "cpu"
    labels = frame.index if _has_labels(data) else None
    table = Table(argument, torch.from_numpy(values).to(device), tuple(names), labels, levels)
    table.refuse(table.values.isinf(), "but it must be finite")
    return table
