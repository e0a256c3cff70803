"""`ranking_robustness`: how the advice depends on beliefs about the discrepancy."""

import dataclasses
import itertools
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from gpcalib import plots
from gpcalib.calibration.discrepancy import Discrepancy
from gpcalib.calibration.model import CalibrationModel
from gpcalib.data.display import Tabular
from gpcalib.data.names import check_count
from gpcalib.data.tables import TableLike
from gpcalib.numerics.parallel import progress_bar
from gpcalib.numerics.random import resolve_seed
from gpcalib.planning.criteria import Criterion, CriterionLike
from gpcalib.planning.experiment import Experiment
from gpcalib.planning.options import Options
from gpcalib.planning.selection import shortlisted
from gpcalib.planning.study import Study, check_replicates

__all__ = ["Robustness", "ranking_robustness"]

_NEAR = 0.1


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Robustness(Tabular):
    """Subsets in order of their worst loss.

    Attributes:
        scenarios: each one's discrepancy sd, as a share of the spread, and length scale.
        loss: `subsets x scenarios`: how far the criterion exceeds the scenario's best, as a share.
    """

    subsets: tuple[tuple[str, ...], ...]
    scenarios: tuple[tuple[float, float], ...]
    loss: Tensor

    @property
    def best(self) -> tuple[str, ...]:
        """The subset with the smallest worst loss."""
        return self.subsets[0]

    def to_frame(self) -> pd.DataFrame:
        """Each subset's worst and mean loss, and the share of scenarios where it is within 10%."""
        columns = {
            "responses": self.subsets,
            "worst_loss": self.loss.amax(-1).tolist(),
            "mean_loss": self.loss.mean(-1).tolist(),
            "near_best": (self.loss <= _NEAR).double().mean(-1).tolist(),
        }
        return pd.DataFrame(columns, index=pd.RangeIndex(1, len(self.subsets) + 1, name="rank"))

    def plot(self, ax: Any = None) -> Any:
        """The loss of the leading subsets in every scenario."""
        labels = [f"sd {sd:.0%} ℓ={length:g}" for sd, length in self.scenarios]
        return plots.heatmap(self.loss[:15].cpu().numpy(), self.subsets[:15], labels, ax)

    def _shown(self) -> pd.DataFrame:
        return self.to_frame().assign(responses=[" + ".join(subset) for subset in self.subsets])

    def _caption(self) -> str:
        return f"Loss against the best, over {len(self.scenarios)} beliefs about the discrepancy"


def ranking_robustness(
    model: CalibrationModel,
    x: TableLike,
    *,
    sd: Sequence[float] = (0.03, 0.1, 0.3),
    lengthscale: Sequence[float] = (0.2, 0.6, 2.0),
    size: int | None = None,
    costs: Any = None,
    budget: float | None = None,
    required: Any = (),
    excluded: Any = (),
    criterion: CriterionLike = "trace",
    parameters: Any = None,
    replicates: int = 200,
    shortlist: int = 4,
    seed: int | None = 0,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Robustness:
    """Rank the subsets again for each fixed magnitude and length scale of the discrepancy.

    Every subset that any scenario shortlists is forecast in all of them.

    Args:
        sd: magnitudes, as shares of each response's spread.
        lengthscale: as shares of each input's range. The rest is as in `select_responses`.
    """
    if not isinstance(model, CalibrationModel):
        raise TypeError(f"model must be a CalibrationModel, not {type(model).__name__}")
    if not len(sd) or not len(lengthscale):
        raise ValueError("sd and lengthscale must each list at least one value")
    options = Options(model.responses, size, costs, budget, required, excluded)
    seed = resolve_seed(seed)
    shortlist = check_count(shortlist, "shortlist", 1, 1000)
    count = check_replicates(replicates) or 200
    lengths = list(lengthscale) if len(model.emulator.input_space) else list(lengthscale)[:1]
    scenarios = tuple(itertools.product(map(float, sd), map(float, lengths)))
    studies = []
    for share, length in scenarios:
        stated: dict[str, Any] = {
            "sd": (share * model.emulator.scale).tolist(),
            "lengthscale": length,
        }
        discrepancy = dataclasses.replace(model.resolved_discrepancy() or Discrepancy(), **stated)
        experiment = Experiment(model.replace(discrepancy=discrepancy), x)
        judged = Criterion(experiment, criterion, parameters)
        studies.append(Study(experiment, judged, "bayes", seed, executor=executor))

    with progress_bar("Varying the beliefs", None, progress) as bar:
        lists = [
            shortlisted(s.experiment, s.criterion, options, shortlist, seed)[0] for s in studies
        ]
        subsets = sorted(set(itertools.chain(*lists)))
        for study in studies:
            study.extend(subsets, count, bar)
    values = torch.tensor(
        [[s.value(subset) for s in studies] for subset in subsets], dtype=torch.float64
    )
    loss = (values - values.amin(0)) / values.amin(0).abs()
    order = loss.amax(-1).argsort(stable=True)
    return Robustness(tuple(options.label(subsets[i]) for i in order), scenarios, loss[order])
