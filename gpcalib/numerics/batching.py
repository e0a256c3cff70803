"""The one loop that cuts a large batch into chunks."""

from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from gpcalib.numerics.parallel import checkpoint

__all__ = ["chunk_size", "in_chunks", "select"]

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


def in_chunks(function: Callable[..., Result], size: int, *batches: Any) -> Result:
    """`function(*batches)`, computed `size` rows at a time.

    A batch is a tensor, or a mapping of tensors in which vectors are shared by all the rows. The
    function returns a tensor or a tuple of them, each with one row for each row that it was given.
    """
    first = batches[0]
    count = len(first if isinstance(first, Tensor) else max(first.values(), key=Tensor.dim))
    if count <= size:
        return function(*batches)
    # Results go straight into their final place. Small ones kept between large temporaries would
    # pin the heap, which then grows by gigabytes.
    whole: list[Tensor] = []
    for start in range(0, count, size):
        checkpoint()
        rows = slice(start, start + size)
        found: Any = function(*(select(batch, rows) for batch in batches))
        parts = [found] if isinstance(found, Tensor) else found
        whole = whole or [part.new_empty(count, *part.shape[1:]) for part in parts]
        for result, part in zip(whole, parts, strict=True):
            result[rows] = part
    join: Any = itemgetter(0) if isinstance(found, Tensor) else getattr(found, "_make", tuple)
    return join(whole)


def select(batch: Any, rows: Any) -> Any:
    """Some rows of a batch, as `in_chunks` defines it."""
    if isinstance(batch, Tensor):
        return batch[rows]
    return {name: value[rows] if value.dim() > 1 else value for name, value in batch.items()}
