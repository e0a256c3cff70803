"""`cost_front`: what each level of spending buys."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass

import pandas as pd

from gpcalib import plots
from gpcalib.data.display import Tabular
from gpcalib.data.names import Names, check_count
from gpcalib.data.tables import PerName, TableLike
from gpcalib.model.known_noise import NoiseCovariance
from gpcalib.numerics.progress import progress_in_stages
from gpcalib.planning.acquisitions import ResponseSubsetAcquisition
from gpcalib.planning.candidates import MAX_SIZE, Candidates
from gpcalib.planning.choose.ranking import Ranking, rank
from gpcalib.planning.choose.search import pareto_front
from gpcalib.planning.choose.shortlist import screen_searches
from gpcalib.planning.criteria import CriterionLike
from gpcalib.planning.knowledge import ModelOrPosterior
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

    def best_within(self, budget: float) -> tuple[str, ...]:
        """The best subset on the front that costs no more than `budget`."""
        table = self.to_frame()
        affordable = table[table["cost"] <= budget * (1 + 1e-9)]
        if affordable.empty:
            raise ValueError(
                f"budget {budget:g} is too small: the front starts at {table['cost'].min():g}"
            )
        return affordable["responses"].iloc[-1]

    def plot(self, ax: "Panel | None" = None) -> Panel:
        """The criterion against cost."""
        table = self.to_frame()
        cost, value = table["cost"].to_numpy(), table["criterion"].to_numpy()
        return plots.front(list(table["responses"]), cost, value, self.ranking.criterion, ax)

    def _shown(self) -> pd.DataFrame:
        table = self.to_frame()[["responses", "cost", "criterion", "stderr"]]
        return table.assign(responses=table["responses"].map(" + ".join))

    def _caption(self) -> str:
        return f"Cost against {self.ranking.criterion}"


def cost_front(
    model: ModelOrPosterior,
    x: TableLike,
    *,
    costs: PerName[float] = 1.0,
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
    """
    acquisition = ResponseSubsetAcquisition(
        model,
        x,
        criterion=criterion,
        parameters=parameters,
        noise_covariance=noise_covariance,
        replicates=replicates,
        seed=seed,
        executor=executor,
    )
    names, largest = acquisition.model.responses, check_count(largest, "largest", 1, MAX_SIZE)
    candidates = Candidates(names, None, costs, budget, required, excluded, largest)
    with progress_in_stages("Tracing the front", progress) as stages:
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
