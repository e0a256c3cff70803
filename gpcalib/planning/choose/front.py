"""`cost_front`: what each level of spending buys."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpcalib import plots
from gpcalib.data.display import Tabular
from gpcalib.data.names import Names, check_count
from gpcalib.data.offers import is_list
from gpcalib.data.tables import PerName, TableLike
from gpcalib.model.known_noise import NoiseCovariance
from gpcalib.numerics.progress import progress_in_stages
from gpcalib.planning.acquisitions import (
    MeasurementAcquisition,
    ResponseSubsetAcquisition,
    SubsetAcquisition,
)
from gpcalib.planning.candidates import MAX_SIZE, Candidates
from gpcalib.planning.choose.measurements import on_offer
from gpcalib.planning.choose.ranking import Chosen, Ranking, in_words, rank
from gpcalib.planning.choose.search import pareto_front
from gpcalib.planning.choose.shortlist import screen_searches
from gpcalib.planning.choose.sifting import sift
from gpcalib.planning.criteria import CriterionLike
from gpcalib.planning.knowledge import Knowledge, ModelOrPosterior
from gpcalib.plots.types import Panel

__all__ = ["Front", "cost_front"]

_MOST_POINTS = 16


@dataclass(frozen=True, repr=False, eq=False)
class Front(Tabular):
    """The subsets that no cheaper one matches. `ranking` holds all that were forecast."""

    ranking: Ranking

    def to_frame(self) -> pd.DataFrame:
        """Cheapest first."""
        table = self.ranking.to_frame()
        rows = pareto_front(table.index, table["cost"].get, table["criterion"].get)
        kept = table.loc[rows].drop(columns=["tied", "screen", "replicates"])
        return kept.set_axis(pd.RangeIndex(1, len(kept) + 1))

    def best_within(self, budget: float) -> Chosen:
        """The best subset on the front that costs no more than `budget`."""
        table = self.to_frame()
        affordable = table[table["cost"] <= budget * (1 + 1e-9)]
        if affordable.empty:
            raise ValueError(
                f"budget {budget:g} is too small: the front starts at {table['cost'].min():g}"
            )
        return affordable[self.ranking.column].iloc[-1]

    def plot(self, ax: "Panel | None" = None) -> Panel:
        """What each subset on the front would achieve, against its cost."""
        table, entries = self.to_frame(), {entry.chosen: entry for entry in self.ranking.entries}
        chosen = list(table[self.ranking.column])
        value, _, words = self.ranking.in_users_terms([entries[each] for each in chosen])
        return plots.front(chosen, table["cost"].to_numpy(), value, words, ax)

    def _shown(self) -> pd.DataFrame:
        column = self.ranking.column
        table = self.to_frame()[[column, "cost", "criterion", "stderr"]]
        return table.assign(**{column: table[column].map(in_words)})

    def _caption(self) -> str:
        return f"Cost against {self.ranking.criterion}"


def cost_front(
    model: ModelOrPosterior,
    x: TableLike,
    *,
    costs: PerName[float] = None,
    install: PerName[float] = None,
    budget: float = math.inf,
    largest: int = 12,
    required: Names = (),
    excluded: Names = (),
    criterion: CriterionLike = "trace",
    parameters: Names | None = None,
    noise_covariance: NoiseCovariance = None,
    replicates: int | None = None,
    seed: int | None = 0,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Front:
    """The best subset at each cost, over all sizes up to `largest` and costs up to `budget`.

    The screens propose the front, thinned to at most 26 points, and forecasts
    on common random numbers settle it. The arguments are those of `select_responses`, but
    that by default the `replicates` grow until every point's criterion is known to 4%.

    If `x` has a column `response`, it is a list of candidates as in `select_measurements`, and
    `install` applies.
    """
    largest = check_count(largest, "largest", 1, MAX_SIZE)
    options: dict[str, Any] = {"criterion": criterion, "parameters": parameters, "seed": seed}
    options |= {"replicates": replicates, "executor": executor}
    acquisition: SubsetAcquisition
    if is_list(x, Knowledge(model).model.emulator.input_space):
        if costs is not None or noise_covariance is not None:
            raise ValueError(
                "a list takes no costs or noise_covariance; give it the columns 'cost' and 'sd'"
            )
        acquisition = listed = MeasurementAcquisition(model, x, **options)
        candidates = on_offer(listed, install, None, budget, required, excluded, largest)
        candidates.priced = True
    else:
        if install is not None:
            raise ValueError("install is for a list of measurements, with a column 'response'")
        acquisition = ResponseSubsetAcquisition(
            model, x, noise_covariance=noise_covariance, **options
        )
        names, costs = acquisition.model.responses, 1.0 if costs is None else costs
        candidates = Candidates(names, None, costs, budget, required, excluded, largest)
    with progress_in_stages("Tracing the front", progress) as stages:
        if isinstance(acquisition, MeasurementAcquisition):
            candidates = sift(acquisition, candidates, stages, every_size=True)[0]
        stages.stage(0.2, 2)
        local, confusion = screen_searches(acquisition, candidates)
        subsets = set()
        for search, most in ((local, _MOST_POINTS), (confusion, _MOST_POINTS // 2)):
            search.run(every_size=True, exchange=False)
            front = search.front(search.scores)
            # Cheap subsets differ most from one another, so keep more of them.
            steps = {round(len(front) ** (i / most)) - 1 for i in range(most + 1)}
            subsets |= set(front) if len(front) <= most else {front[i] for i in steps}
            stages.finish_task()
        local.visit(subsets)
        ordered = sorted(subsets)
        values = dict(zip(ordered, acquisition.evaluate(ordered, stages), strict=True))
    return Front(rank(acquisition.forecaster, candidates, values, local.scores))
