"""Nested values as JSON, with their tensors set aside."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["flatten", "unflatten"]

Fields = dict[str, Any]


def flatten(
    item: Any, tensors: dict[str, Tensor], describe: Callable[[Any], tuple[str, Fields]]
) -> Any:
    """Anything but a number, string or list becomes `{"kind": ..., "value": ...}`."""

    def each(items: Any) -> list[Any]:
        return [flatten(member, tensors, describe) for member in items]

    if isinstance(item, np.generic | np.ndarray):
        return item.tolist()
    if item is None or isinstance(item, int | float | str):
        return item
    if isinstance(item, list):
        return each(item)
    if isinstance(item, Tensor):
        name = str(len(tensors))
        tensors[name] = item.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"kind": "tensor", "value": name}
    if isinstance(item, tuple):
        return {"kind": "tuple", "value": each(item)}
    if isinstance(item, dict):
        return {"kind": "dict", "value": [each(pair) for pair in item.items()]}
    kind, fields = describe(item)
    return {"kind": kind, "value": dict(zip(fields, each(fields.values()), strict=True))}


def unflatten(node: Any, tensors: dict[str, Tensor], rebuild: Callable[[str, Fields], Any]) -> Any:
    if isinstance(node, list):
        return [unflatten(member, tensors, rebuild) for member in node]
    if not isinstance(node, dict):
        return node
    kind, value = node["kind"], node["value"]
    if kind == "tensor":
        return tensors[value]
    if kind in ("tuple", "dict"):
        return (tuple if kind == "tuple" else dict)(unflatten(value, tensors, rebuild))
    return rebuild(kind, {name: unflatten(v, tensors, rebuild) for name, v in value.items()})
