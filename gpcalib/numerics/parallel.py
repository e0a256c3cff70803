"""Spread independent tasks over the cores, or over a user's executor."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import TypeVar

import torch

__all__ = ["LIBRARY_LOCK", "at_checkpoints", "checkpoint", "run_tasks"]

Result = TypeVar("Result")

_worker = threading.local()

LIBRARY_LOCK = threading.RLock()
"""Held around calls into GPyTorch and Pyro, which switch process-wide state while they work."""


@contextmanager
def at_checkpoints(report: Callable[[], object]) -> Iterator[None]:
    """Have this thread, and the workers that it starts, call `report` in their long loops."""
    before, _worker.report = getattr(_worker, "report", None), report
    try:
        yield
    finally:
        _worker.report = before


def checkpoint() -> None:
    """Called in long loops, so that worker threads stop soon after Ctrl-C or an error."""
    stop = getattr(_worker, "stop", None)
    if stop is not None and stop.is_set():
        raise CancelledError
    if report := getattr(_worker, "report", None):
        report()


@contextmanager
def _threads(count: int) -> Iterator[Executor]:
    """Single-threaded workers: batched factorisations gain little from torch's own threads."""
    stop, report = threading.Event(), getattr(_worker, "report", None)

    def start() -> None:
        _worker.stop, _worker.report = stop, report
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
