"""The one loop that cuts a large batch into chunks."""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from gpcalib.numerics.parallel import checkpoint

__all__ = ["chunk_size", "chunks", "in_chunks", "select", "sum_of_chunks"]

Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])

# Temporaries of this many float64 values stay near the processor's cache.
_CHUNK_VALUES = 2**18
_LARGE_BLOCK = 30 * 2**20  # bytes; glibc learns nothing from blocks over 32 MB
_ACCELERATOR_FACTOR = 32  # an accelerator has no such cache, and needs large batches


@cache
def _keep_freed_memory() -> None:
    """Allocate and free one large block, as any large computation would.

    Until glibc has seen that, it hands every chunk's temporaries back to the system and faults them
    in afresh, which nearly doubles a calibration's time. The block is never touched.
    """
    torch.empty(_LARGE_BLOCK, dtype=torch.uint8, device="cpu")


def chunk_size(values_per_item: int, device: torch.device) -> int:
    """How many items to process at once."""
    _keep_freed_memory()
    values = _CHUNK_VALUES if device.type == "cpu" else _ACCELERATOR_FACTOR * _CHUNK_VALUES
    return max(1, values // max(1, values_per_item))


def _length(batch: Any) -> int:
    return len(batch if isinstance(batch, Tensor) else max(batch.values(), key=Tensor.dim))


def select(batch: Any, rows: Any) -> Any:
    """Some rows of a batch: a tensor, or a mapping of tensors whose vectors serve every row."""
    if isinstance(batch, Tensor):
        return batch[rows]
    return {name: value[rows] if value.dim() > 1 else value for name, value in batch.items()}


def chunks(size: int, *batches: Any) -> Iterator[list[Any]]:
    """The batches side by side, `size` rows at a time."""
    for start in range(0, _length(batches[0]), size):
        checkpoint()
        yield [select(batch, slice(start, start + size)) for batch in batches]


def in_chunks(function: Callable[..., Result], size: int, *batches: Any) -> Result:
    """`function(*batches)`, which gives a tensor or a tuple of them, with a row for each row."""
    if (count := _length(batches[0])) <= size:
        return function(*batches)
    # Results go straight into their final place. Small ones kept between large temporaries would
    # pin the heap, which then grows by gigabytes.
    whole: list[Tensor] = []
    for number, chunk in enumerate(chunks(size, *batches)):
        found: Any = function(*chunk)
        parts = [found] if isinstance(found, Tensor) else found
        whole = whole or [part.new_empty(count, *part.shape[1:]) for part in parts]
        for result, part in zip(whole, parts, strict=True):
            result[number * size : (number + 1) * size] = part
    join: Any = itemgetter(0) if isinstance(found, Tensor) else getattr(found, "_make", tuple)
    return join(whole)


def sum_of_chunks(function: Callable[..., Tensor], size: int, *batches: Any) -> Tensor:
    return reduce(torch.add, (function(*chunk) for chunk in chunks(size, *batches)))
