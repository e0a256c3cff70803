"""Making a journal's unfinished runs, here or through an executor."""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pandas as pd

from gpcalib.planning.runs.journal import Journal

__all__ = ["Job", "make_runs"]

_SUSPECT = 2  # crashes


class Job(NamedTuple):
    """The user's function of one run, and the shape of each of its responses."""

    simulator: Callable[[np.ndarray, np.ndarray], Any]
    inputs: int
    responses: Sequence[str]
    points: int  # the most in a response; 1 unless it is a curve

    def run(self, point: list[float]) -> dict[str, Any]:
        """As the journal records it. A value that is not finite becomes `None`."""
        try:
            x, theta = np.array(point[: self.inputs]), np.array(point[self.inputs :])
            rows = self._by_response(self.simulator(x, theta))
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}
        return {"values": np.where(np.isfinite(rows), rows, np.array(None)).tolist()}

    def _by_response(self, found: Any) -> np.ndarray:
        count = len(self.responses)
        is_labelled = isinstance(found, pd.Series) and found.index.dtype.kind == "O"
        if is_labelled or isinstance(found, Mapping | pd.DataFrame):
            found = [found[name] for name in self.responses]
        values = np.asarray(found).astype(float, casting="same_kind")
        is_ordered = (
            values.size == count or count == 1 or (values.ndim > 1 and len(values) == count)
        )
        if not is_ordered or values.size > count * self.points:
            raise ValueError(
                f"it gave values of shape {values.shape} for {count} response(s). Give each one's "
                + ("number in turn" if self.points == 1 else "curve on the grid in turn")
            )
        if not np.isfinite(values).any():
            raise ValueError("it gave no finite value")
        return values.reshape(count, -1)


def _run_elsewhere(job: bytes, point: list[float]) -> dict[str, Any]:
    return pickle.loads(job).run(point)


def make_runs(
    job: Job, journal: Journal, executor: Executor | None, on_run: Callable[[], object]
) -> None:
    """Each is recorded as soon as it ends.

    A run can take its process down with it. Those that were under way in two such crashes are
    made one at a time, and one that crashes again has failed.
    """
    groups: list[list[int]] = [[]]
    for number in journal.unfinished:
        if journal.deaths[number] > _SUSPECT:
            journal.write(run=number, error="its process died three times")
            on_run()
        elif executor is None or journal.deaths[number] == _SUSPECT:
            groups.append([number])
        else:
            groups[0].append(number)
    for group in filter(None, groups):
        journal.write(started=group)
        try:
            if executor is None:
                journal.write(run=group[0], **job.run(journal.points[group[0]]))
                on_run()
            else:
                _together(job, journal, group, executor, on_run)
        except BaseException as error:
            if not isinstance(error, SystemExit) and not _is_death(error):
                journal.write(stopped=group)
            raise


def _is_death(error: BaseException) -> bool:
    """Of a worker: the standard pools' way of saying so, or Dask's."""
    return isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"


def _together(
    job: Job, journal: Journal, group: list[int], executor: Executor, on_run: Callable[[], object]
) -> None:
    # Executors' own pickling refuses a lambda, or a function from a notebook.
    is_local = isinstance(executor, ThreadPoolExecutor)
    call: tuple[Any, ...] = (job.run,) if is_local else (_run_elsewhere, cloudpickle.dumps(job))
    running: dict[Future, int] = {}

    def collect(*, strictly: bool) -> None:
        for future in as_completed([future for future in running if not future.cancelled()]):
            # Ctrl-C also reaches the programs that runs have started, so such errors do not count.
            if strictly or (not future.exception() and "values" in future.result()):
                journal.write(run=running[future], **future.result())
                del running[future]
                on_run()

    try:
        for number in group:
            running[executor.submit(*call, journal.points[number])] = number
        collect(strictly=True)
    except BaseException:
        # Dask's futures never say that they have begun, and cancelling one drops its result.
        if any(future.running() for future in running):
            for future in running:
                future.cancel()
        if journal.path is not None and not all(future.done() for future in running):
            print("Saving the runs that are under way; Ctrl-C abandons them.", file=sys.stderr)
        if journal.path is not None:
            collect(strictly=False)
        raise
    finally:
        for future in running:
            future.cancel()
