"""Progress bars."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from gpcalib.numerics.parallel import at_checkpoints

__all__ = ["Progress", "progress_bar", "progress_in_stages"]

_HALFWAY = 5.0  # seconds, after which a task that is still running is shown as half done


def progress_bar(
    description: str, total: int | None, progress: bool | None, **options: Any
) -> tqdm:
    """One bar for a call. With `progress=None` it appears once the call has proved long."""
    automatic = progress is None
    return tqdm(
        desc=description,
        total=total,
        disable=None if automatic else not progress,
        delay=1 if automatic else 0,
        leave=not automatic,
        **options,
    )


class Progress:
    """For work whose amount emerges as it goes. Each stage takes a share of what is left."""

    def __init__(self, bar: tqdm | None = None) -> None:
        self.bar, self.reached, self.lock = bar, 0.0, threading.Lock()
        self.stage(0.0)

    def stage(self, share: float, tasks: int = 1) -> None:
        self.each, self.since = share * (100 - self.reached) / max(tasks, 1), time.monotonic()

    def finish_task(self) -> None:
        self.reached, self.since = self.reached + self.each, time.monotonic()
        self.show()

    def show(self) -> None:
        if self.bar is not None:
            waited = time.monotonic() - self.since
            position = min(100, self.reached + self.each * waited / (waited + _HALFWAY))
            with self.lock:  # two threads could otherwise make the same advance, and overshoot
                self.bar.update(max(0, position - self.bar.n))


@contextmanager
def progress_in_stages(description: str, progress: bool | None) -> Iterator[Progress]:
    layout = "{l_bar}{bar}| {elapsed}"
    with progress_bar(description, 100, progress, bar_format=layout, miniters=0) as bar:
        stages = Progress(bar)
        with at_checkpoints(stages.show):
            yield stages
        bar.update(100 - bar.n)
