"""Running many tasks on one large object, in other processes or on other machines."""

import hashlib
import pickle
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

import cloudpickle
import torch

from gpcalib.numerics.parallel import run_tasks

__all__ = ["map_shared"]

Item = TypeVar("Item")
Result = TypeVar("Result")

_KEPT = 2  # functions that a worker remembers
_known: OrderedDict[str, Callable[[Any], Any]] = OrderedDict()


def map_shared(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    executor: Executor | None,
    on_done: Callable[[], object],
) -> list[Result]:
    """`function` at each item, in order. Workers get the function about once each, and keep it.

    Everything travels as bytes: executors' own pickling refuses lambdas, and opens a file for
    every tensor.
    """
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        tasks = [partial(function, item) for item in items]
        return run_tasks(tasks, executor=executor, on_done=on_done)
    payload, sent = cloudpickle.dumps(function), 0
    key = hashlib.sha256(payload).hexdigest()
    running: dict[Future, tuple[int, int]] = {}
    results: dict[int, Result] = {}

    def submit(index: int, attempt: int) -> None:
        # An executor does not say how many workers it has, so the number of copies on their way
        # doubles for as long as tasks come back from a worker that lacks one.
        nonlocal sent
        enclosed = payload if attempt and sent < 2**attempt else None
        sent += enclosed is not None
        task = partial(_run, key, enclosed, pickle.dumps(items[index]), attempt)
        running[executor.submit(task)] = index, attempt

    try:
        for index in range(len(items)):
            submit(index, 0)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, attempt = running.pop(future)
                if (found := future.result()) is None:
                    submit(index, attempt + 1)
                else:
                    results[index] = pickle.loads(found)
                    on_done()
    finally:
        for future in running:
            future.cancel()
    return [results[index] for index in range(len(items))]


def _run(key: str, payload: bytes | None, item: bytes, attempt: int) -> bytes | None:
    """`None` asks for the function. `attempt` keeps Dask from reusing that answer."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a forked worker would hang in its parent's thread pool
    try:
        if (function := _known.get(key)) is None:
            if payload is None:
                return None
            function = _known[key] = pickle.loads(payload)
            if len(_known) > _KEPT:
                _known.popitem(last=False)
        return pickle.dumps(function(pickle.loads(item)))
    finally:
        torch.set_num_threads(threads)
