"""Making a journal's unfinished runs, here or through an executor."""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from gpcalib.planning.runs.journal import Journal

__all__ = ["Job", "make_runs"]


class Job(NamedTuple):
    """The user's function of one run, and the shape of each of its responses."""

    simulator: Callable[[np.ndarray, np.ndarray], Any]
    inputs: int
    responses: Sequence[str]
    is_curve: bool

    def run(self, point: list[float]) -> dict[str, Any]:
        """As the journal records it. A value that is not finite becomes `None`."""
        try:
            found = self.simulator(np.array(point[: self.inputs]), np.array(point[self.inputs :]))
            if isinstance(found, Mapping):
                found = [found[name] for name in self.responses]
            values = np.asarray(found).astype(float, casting="same_kind")
            if (values.size % len(self.responses)) or (
                values.size > len(self.responses) and not self.is_curve
            ):
                raise ValueError(
                    f"it gave {values.size} value(s) for {len(self.responses)} response(s)"
                )
            if not np.isfinite(values).any():
                raise ValueError("it gave no finite value")
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}
        rows = values.reshape(len(self.responses), -1)
        return {"values": np.where(np.isfinite(rows), rows, np.array(None)).tolist()}


def _run_elsewhere(job: bytes, point: list[float]) -> dict[str, Any]:
    return pickle.loads(job).run(point)


def make_runs(
    job: Job, journal: Journal, executor: Executor | None, on_run: Callable[[], object]
) -> None:
    """Each is recorded as soon as it ends."""
    if executor is None:
        for number in journal.unfinished:
            journal.write(run=number, **job.run(journal.points[number]))
            on_run()
        return
    # Executors' own pickling refuses a lambda, or a function from a notebook.
    is_local = isinstance(executor, ThreadPoolExecutor)
    call: tuple[Any, ...] = (job.run,) if is_local else (_run_elsewhere, cloudpickle.dumps(job))
    running: dict[Future, int] = {}

    def collect(*, strictly: bool) -> None:
        for future in as_completed([future for future in running if not future.cancelled()]):
            if strictly or not future.exception():
                journal.write(run=running[future], **future.result())
                del running[future]
                on_run()

    try:
        for number in journal.unfinished:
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
