"""The record of a loop's runs, kept on disk line by line so that an interruption loses none."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

__all__ = ["Journal"]


class Journal:
    """Each line of the file is one JSON object. docs/architecture.md describes them.

    Attributes:
        points: every run that was planned, with its inputs and parameters in the user's units.
        values, errors: what each finished run gave, or why it failed, by its number.
        shares: the emulator's share of θ's variance, by the number of runs behind it.
        deaths: how often each unfinished run was started, and its process died.
    """

    def __init__(self, path: str | os.PathLike[str] | None, header: dict[str, Any]) -> None:
        self.path = None if path is None else Path(path)
        self.points: list[list[float]] = []
        self.values: dict[int, np.ndarray] = {}
        self.errors: dict[int, str] = {}
        self.shares: dict[int, float] = {}
        self.deaths = Counter[int]()
        header = json.loads(json.dumps({"gpcalib_runs": 1} | header))
        content = self.path.read_bytes() if self.path and self.path.exists() else b""
        if not content:
            self._append(header)
            return
        assert self.path is not None
        if not content.startswith(b'{"gpcalib_runs": 1'):
            raise ValueError(f"path {str(path)!r} exists, and is no record of runs; choose another")
        whole = content[: content.rfind(b"\n") + 1]  # a crash may have left half a line
        first, *records = map(json.loads, whole.splitlines())
        for name, value in header.items():
            if first.get(name) != value:
                raise ValueError(
                    f"path {str(path)!r} holds runs with other {name}: {first.get(name)!r:.200}. "
                    "State them as they were, or choose another path"
                )
        os.truncate(self.path, len(whole))
        for record in records:
            self._take(record)

    @property
    def unfinished(self) -> list[int]:
        done = self.values.keys() | self.errors.keys()
        return [number for number in range(len(self.points)) if number not in done]

    def write(self, **record: Any) -> None:
        self._append(record)
        self._take(record)

    def _append(self, record: dict[str, Any]) -> None:
        if self.path is not None:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
                file.flush()
                os.fsync(file.fileno())

    def _take(self, record: dict[str, Any]) -> None:
        if "planned" in record:
            self.points += record["planned"]
        elif "values" in record:
            self.values[record["run"]] = np.array(record["values"], dtype=float)
        elif "started" in record:
            self.deaths.update(record["started"])
        elif "stopped" in record:
            self.deaths.subtract(record["stopped"])
        elif "retry" in record:
            self.deaths.clear()
            self.errors.clear()
        elif "error" in record:
            self.errors[record["run"]] = record["error"]
            self.values.pop(record["run"], None)  # if they were refused afterwards
        else:
            # Another share for the same runs means other measurements, which earlier ones lacked.
            if abs(self.shares.get(record["runs"], record["share"]) - record["share"]) > 1e-6:
                self.shares.clear()
            self.shares[record["runs"]] = record["share"]
