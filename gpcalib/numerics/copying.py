"""Private copies of users' objects, so that neither side sees the other's later changes."""

import io
import pickle
from functools import lru_cache
from types import FunctionType
from typing import Any, TypeVar

import cloudpickle
from torch import Tensor

__all__ = ["snapshot"]

Item = TypeVar("Item")
_CACHED = type(lru_cache(print))


def snapshot(item: Item) -> Item:
    """A deep copy that also freezes the variables which a lambda or a notebook's function uses.

    Functions that can be imported stay as they are, and so does anything that cannot be copied,
    such as a connection to a solver.
    """
    copier = _Copier(stream := io.BytesIO())
    try:
        copier.dump(item)
    except (AttributeError, TypeError, ValueError, RuntimeError, pickle.PicklingError):
        return item
    reader = _Reader(io.BytesIO(stream.getvalue()))
    reader.shared = copier.shared
    return reader.load()


class _Copier(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.shared: dict[int, Any] = {}
        self.originals: list[Tensor] = []

    def reducer_override(self, item: Any) -> Any:
        # A cached function would travel by name, and go on seeing later changes.
        if isinstance(item, _CACHED):
            return lru_cache(**item.cache_parameters()), (item.__wrapped__,)
        return super().reducer_override(item)

    def persistent_id(self, item: Any) -> int | None:
        # Copying a class would overwrite its methods with the copies.
        if isinstance(item, type):
            self.shared[id(item)] = item
        elif type(item) is Tensor and id(item) not in self.shared:  # far quicker than pickling it
            self.shared[id(item)] = item.detach().clone()
            self.originals.append(item)  # so that no other object takes its id
        # An empty container holds nothing to protect: it is a log or cache to be filled.
        elif isinstance(item, FunctionType):
            used = [item.__globals__.get(name) for name in item.__code__.co_names]
            used += [cell.cell_contents for cell in item.__closure__ or ()]
            self.shared |= {id(v): v for v in used if type(v) in (list, dict, set) and not v}
        return id(item) if id(item) in self.shared else None


class _Reader(pickle.Unpickler):
    shared: dict[int, Any]

    def persistent_load(self, key: int) -> Any:
        return self.shared[key]
