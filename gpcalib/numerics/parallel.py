"""Spread independent tasks over the cores, or over a user's executor."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import TypeVar

import torch
from tqdm.auto import tqdm

__all__ = ["LIBRARY_LOCK", "checkpoint", "progress_bar", "run_tasks"]

Result = TypeVar("Result")

_worker = threading.local()

LIBRARY_LOCK = threading.RLock()
"""Held around calls into GPyTorch and Pyro, which switch process-wide state while they work."""


def progress_bar(description: str, total: int | None, progress: bool | None) -> tqdm:
    """One bar for a call. With `progress=None` it appears once the call has proved long."""
    automatic = progress is None
    return tqdm(
        desc=description,
        total=total,
        disable=None if automatic else not progress,
        delay=2 if automatic else 0,
        leave=not automatic,
    )


def checkpoint() -> None:
    """Called in long loops, so that worker threads stop soon after Ctrl-C or an error."""
    stop = getattr(_worker, "stop", None)
    if stop is not None and stop.is_set():
        raise CancelledError


@contextmanager
def _threads(count: int) -> Iterator[Executor]:
    """Single-threaded workers: batched factorisations gain little from torch's own threads."""
    stop = threading.Event()

    def start() -> None:
        _worker.stop = stop
        torch.get_num_threads()  # or torch's lazy set-up would undo the next line
        torch.set_num_threads(1)

    pool = ThreadPoolExecutor(count, initializer=start)
    try:
        yield pool
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(count)


def run_tasks(
    tasks: Sequence[Callable[[], Result]],
    *,
    executor: Executor | None = None,
    on_done: Callable[[], object] = lambda: None,
) -> list[Result]:
    """Results in the tasks' order. Without an executor, uses as many threads as torch has."""
    if executor is None and (len(tasks) < 2 or torch.get_num_threads() == 1):
        results = []
        for task in tasks:
            results.append(task())
            on_done()
        return results
    if executor is None:
        with _threads(torch.get_num_threads()) as pool:
            return run_tasks(tasks, executor=pool, on_done=on_done)
    futures = []
    try:
        for task in tasks:
            futures.append(executor.submit(task))
        for future in as_completed(futures):
            future.result()
            on_done()
    except BaseException:
        for future in futures:
            future.cancel()
        raise
    return [future.result() for future in futures]
