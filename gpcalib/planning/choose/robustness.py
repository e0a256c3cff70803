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
from gpcalib.data.display import Tabular
from gpcalib.data.names import Names
from gpcalib.data.tables import PerName, TableLike
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.discrepancy.beliefs import Discrepancy
from gpcalib.model.known_noise import NoiseCovariance
from gpcalib.numerics.progress import Progress, progress_in_stages
from gpcalib.numerics.random import resolve_seed
from gpcalib.planning.acquisitions import ResponseSubsetAcquisition
from gpcalib.planning.candidates import Candidates
from gpcalib.planning.choose.shortlist import shortlist_of
from gpcalib.planning.criteria import CriterionLike
from gpcalib.plots.types import Panel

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

    def plot(self, ax: "Panel | None" = None) -> Panel:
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
    costs: PerName[float] = None,
    budget: float | None = None,
    required: Names = (),
    excluded: Names = (),
    criterion: CriterionLike = "trace",
    parameters: Names | None = None,
    noise_covariance: NoiseCovariance = None,
    replicates: int | None = None,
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
    candidates = Candidates(model.responses, size, costs, budget, required, excluded)
    seed = resolve_seed(seed)
    lengths = list(lengthscale) if len(model.emulator.input_space) else list(lengthscale)[:1]
    scenarios = tuple(itertools.product(map(float, sd), map(float, lengths)))
    acquisitions = []
    for share, length in scenarios:
        stated: dict[str, Any] = {
            "sd": (share * model.emulator.scale).tolist(),
            "lengthscale": length,
        }
        discrepancy = dataclasses.replace(model.discrepancy or Discrepancy(), **stated)
        acquisitions.append(
            ResponseSubsetAcquisition(
                model.replace(discrepancy=discrepancy),
                x,
                criterion=criterion,
                parameters=parameters,
                noise_covariance=noise_covariance,
                replicates=replicates,
                seed=seed,
                executor=executor,
            )
        )

    with progress_in_stages("Varying the beliefs", progress) as stages:
        stages.stage(0.3, len(scenarios))
        listed = set()
        for each in acquisitions:
            listed |= set(shortlist_of(each, candidates, shortlist, Progress()).subsets)
            stages.finish_task()
        subsets, shares = sorted(listed), (1 / left for left in range(len(scenarios), 0, -1))
        found = [each.evaluate(subsets, stages, next(shares)) for each in acquisitions]
    values = torch.tensor(found, dtype=torch.float64).mT
    loss = (values - values.amin(0)) / values.amin(0).abs()
    order = loss.amax(-1).argsort(stable=True)
    return Robustness(tuple(candidates.label(subsets[i]) for i in order), scenarios, loss[order])
