"""`cost_front`: what each level of spending buys."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpcalib import plots
from gpcalib.data.display import Tabular
from gpcalib.data.names import check_count
from gpcalib.data.tables import TableLike
from gpcalib.numerics.parallel import progress_bar
from gpcalib.numerics.random import resolve_seed
from gpcalib.planning.criteria import Criterion, CriterionLike
from gpcalib.planning.experiment import Experiment, Source
from gpcalib.planning.options import MAX_SIZE, Options
from gpcalib.planning.ranking import Ranking, rank
from gpcalib.planning.search import SubsetSearch
from gpcalib.planning.selection import screen_search
from gpcalib.planning.study import Study, check_replicates

__all__ = ["Front", "cost_front"]

_MOST_POINTS = 16


@dataclass(frozen=True, repr=False, eq=False)
class Front(Tabular):
    """The subsets that no cheaper one matches. `ranking` holds all that were forecast."""

    ranking: Ranking

    def to_frame(self) -> pd.DataFrame:
        """Cheapest first."""
        table = self.ranking.to_frame().sort_values(["cost", "criterion"])
        beaten = table["criterion"] >= table["criterion"].cummin().shift(fill_value=math.inf)
        kept = table[~beaten].drop(columns=["tied", "screen", "replicates"])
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

    def plot(self, ax: Any = None) -> Any:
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
    model: Source,
    x: TableLike,
    *,
    costs: Any = 1.0,
    budget: float = math.inf,
    largest: int = 12,
    required: Any = (),
    excluded: Any = (),
    criterion: CriterionLike = "trace",
    parameters: Any = None,
    replicates: int = 200,
    seed: int | None = 0,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Front:
    """The best subset at each cost, over all sizes up to `largest` and costs up to `budget`.

    The screens propose the front, thinned to at most 26 points, and forecasts
    on common random numbers settle it. The arguments are those of `select_responses`.
    """
    experiment, seed = Experiment(model, x), resolve_seed(seed)
    largest = check_count(largest, "largest", 1, MAX_SIZE)
    options = Options(experiment.model.responses, None, costs, budget, required, excluded, largest)
    judged = Criterion(experiment, criterion, parameters)
    study = Study(experiment, judged, "bayes", seed, executor=executor)
    count = check_replicates(replicates) or 200
    with progress_bar("Tracing the front", None, progress) as bar:
        screen, search = screen_search(experiment, judged, options, seed)
        wide = SubsetSearch(options, screen.confusion, effort=200)
        subsets = set()
        for each, most in ((search, _MOST_POINTS), (wide, _MOST_POINTS // 2)):
            each.run(every_size=True, exchange=False)
            front = each.front(each.scores)
            # Cheap subsets differ most from one another, so keep more of them.
            steps = {round(len(front) ** (i / most)) - 1 for i in range(most + 1)}
            subsets |= set(front) if len(front) <= most else {front[i] for i in steps}
        search.visit(subsets)
        study.extend(sorted(subsets), count, bar)
    return Front(rank(study, options, sorted(subsets), search.scores))
