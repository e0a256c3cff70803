"""The result of choosing among subsets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from gpcalib import plots
from gpcalib.data.display import Tabular
from gpcalib.planning.candidates import Candidates
from gpcalib.planning.choose.race import RESOLUTION
from gpcalib.planning.forecast.forecaster import Forecaster
from gpcalib.planning.forecast.result import Forecast
from gpcalib.planning.knowledge import Subset
from gpcalib.planning.lists import MeasurementList
from gpcalib.plots.types import Panel

__all__ = ["Entry", "Ranking", "Selection", "in_words", "rank"]

_MOST_PLOTTED, _MOST_NAMED = 25, 3
_OF_VARIANCES = "trace", "determinant", "max_eigenvalue"
_AS_SDS = {
    "trace": "expected sds over the prior's, added in squares",
    "max_eigenvalue": "expected sd of the worst direction, over the prior's",
    "prediction variance": "expected sd of the prediction, over its spread",
    "variance over the target's": "expected sd, over the target",
}

Chosen = tuple[Any, ...]
"""The names of responses, or the labels of items."""


def in_words(chosen: Chosen) -> str:
    return " + ".join(map(str, chosen))


@dataclass(frozen=True, eq=False)
class Entry:
    """One subset that was forecast. `tied` says that it is within 2% of the best."""

    forecast: Forecast
    value: float
    stderr: float
    tied: bool
    cost: float | None
    screen: float
    items: Chosen = ()  # where they are not simply the responses

    @property
    def chosen(self) -> Chosen:
        return self.items or self.forecast.responses


@dataclass(frozen=True, repr=False, eq=False)
class Ranking(Tabular):
    """Subsets of responses, best first.

    Attributes:
        screened: the screen's score of the leading subsets, forecast or not.
    """

    criterion: str
    entries: tuple[Entry, ...]
    screened: dict[Chosen, float]
    column: ClassVar[str] = "responses"

    @property
    def best(self) -> Chosen:
        return self.entries[0].chosen

    @property
    def tied(self) -> list[Chosen]:
        """The best subset, and those whose criterion is within 2% of its own."""
        return [entry.chosen for entry in self.entries if entry.tied]

    @property
    def forecasts(self) -> dict[Chosen, Forecast]:
        return {entry.chosen: entry.forecast for entry in self.entries}

    def to_frame(self) -> pd.DataFrame:
        """One row for each subset that was forecast, with every uncertain parameter's audit.

        By default `criterion` also draws on the screen and on the gap to the best, so it is
        sharper than the subset's own forecast, whose Monte Carlo error is `stderr`. The audit
        rests on `replicates` calibrations that never saw the truth.
        """
        rows = []
        for entry in self.entries:
            forecast = entry.forecast
            row: dict[str, Any] = {self.column: entry.chosen}
            row |= {} if entry.cost is None else {"cost": entry.cost}
            row |= {"criterion": entry.value, "stderr": entry.stderr, "tied": entry.tied}
            audit = forecast.uncertain
            for column in ("sd", "rmse", "coverage"):
                row |= {f"{column}[{name}]": value for name, value in audit[column].items()}
            rows.append(row | {"screen": entry.screen, "replicates": forecast.replicates})
        return pd.DataFrame(rows, index=pd.RangeIndex(1, len(rows) + 1, name="rank"))

    def plot(self, ax: "Panel | None" = None) -> Panel:
        """What the leading subsets would achieve, with two standard errors, and what each costs."""
        entries = self.entries[:_MOST_PLOTTED]
        value, stderr, label = self.in_users_terms(entries)
        notes = []
        for entry, own in zip(entries, value, strict=True):
            sds = entry.forecast.uncertain["sd"]
            sds[:] = own if self._lone_parameter else sds
            words = [f"{name} to ± {float(f'{sd:.2g}'):g}" for name, sd in sds.items()] * (
                len(sds) <= _MOST_NAMED
            )
            notes.append(
                ", ".join(words + ([] if entry.cost is None else [f"cost {entry.cost:g}"]))
            )
        chosen, tied = [e.chosen for e in entries], np.array([e.tied for e in entries])
        return plots.ranking(chosen, value, stderr, tied, notes, label, ax)

    @property
    def _lone_parameter(self) -> dict[str, float] | None:
        """Its prior's sd, if the criterion is simply the variance of the only parameter."""
        sds = self.entries[0].forecast.uncertain["prior_sd"]
        return sds.to_dict() if len(sds) == 1 and self.criterion in _OF_VARIANCES else None

    def in_users_terms(self, entries: Sequence[Entry]) -> tuple[np.ndarray, np.ndarray, str]:
        """Their criteria as sds where they are variances, with errors, and words for an axis."""
        value, stderr = np.array([(entry.value, entry.stderr) for entry in entries]).T
        if lone := self._lone_parameter:
            ((name, unit),) = lone.items()
            words = f"{name} to ± this (the expected sd)"
        elif self.criterion in _AS_SDS:
            unit, words = 1, _AS_SDS[self.criterion]
        else:
            return value, stderr, f"{self.criterion} (smaller is better)"
        return unit * value**0.5, unit * stderr / (2 * value**0.5), words

    def _shown(self) -> pd.DataFrame:
        """With many parameters, the audit is cut down to the worst coverage."""
        table = self.to_frame().drop(columns=["screen"])
        table[self.column] = table[self.column].map(in_words)
        audit = [name for name in table if name.endswith("]")]
        if len(audit) <= 6:
            return table
        worst = table[[name for name in audit if name.startswith("coverage[")]].min(axis=1)
        return table.drop(columns=audit).assign(least_coverage=worst)

    def _caption(self) -> str:
        return f"Measure {in_words(self.best)} (by {self.criterion}; smaller is better)"


@dataclass(frozen=True, repr=False, eq=False)
class Selection(Ranking):
    """Subsets of a list of measurements, best first, each as its items or row labels."""

    rows: dict[str, list[Any]]
    column: ClassVar[str] = "items"

    @property
    def measurements(self) -> pd.DataFrame:
        """The candidates' rows in the best subset. Add a column `value`, and calibrate."""
        return pd.DataFrame(self.rows["data"], self.rows["index"], self.rows["columns"])

    @property
    def forecast(self) -> Forecast:
        """Of the best subset."""
        return self.entries[0].forecast

    def _shown(self) -> pd.DataFrame:
        return self.measurements

    def _caption(self) -> str:
        sds = self.forecast.uncertain["sd"]
        expected = ", ".join(f"{name} ± {sd:.3g}" for name, sd in sds.items())
        price = "" if (cost := self.entries[0].cost) is None else f", at a cost of {cost:g}"
        return f"Measure these{price}, and expect {expected}"


def rank(
    forecaster: Forecaster,
    candidates: Candidates,
    values: dict[Subset, float],
    screen: dict[Subset, float],
) -> Ranking:
    """Of the subsets that have `values` of the criterion."""
    best = min(values.values())
    experiment = forecaster.experiment
    label, is_list = experiment.label, isinstance(experiment, MeasurementList)
    entries = [
        Entry(
            forecaster.forecast(subset),
            value,
            forecaster.stderr(subset),
            value - best <= RESOLUTION * abs(best),
            candidates.cost(subset) if candidates.priced else None,
            screen[subset],
            label(subset) if is_list else (),
        )
        for subset, value in values.items()
    ]
    entries.sort(key=lambda entry: (entry.value, -entry.forecast.replicates))
    leading = sorted(screen, key=screen.__getitem__)[:1000]
    found = forecaster.criterion.name, tuple(entries), {label(s): screen[s] for s in leading}
    if not isinstance(experiment, MeasurementList):
        return Ranking(*found)
    best_subset = next(subset for subset in values if label(subset) == entries[0].items)
    return Selection(*found, experiment.rows(best_subset).to_dict("split"))
