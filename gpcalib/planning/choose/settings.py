"""`plan_experiment`: choose the responses and the settings together."""

import warnings
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import pandas as pd
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.exceptions import BotorchWarning
from botorch.optim import optimize_acqf
from torch import Tensor

from gpcalib.data.categories import Levels
from gpcalib.data.columns import frame_of
from gpcalib.data.display import Tabular
from gpcalib.data.names import Names, check_count
from gpcalib.data.tables import PerName
from gpcalib.numerics.parallel import LIBRARY_LOCK
from gpcalib.numerics.progress import progress_in_stages
from gpcalib.numerics.random import evenly_spread, resolve_seed, sobol, substream
from gpcalib.planning.acquisitions import DesignAcquisition, ResponseSubsetAcquisition
from gpcalib.planning.candidates import Candidates
from gpcalib.planning.choose.shortlist import shortlist_of
from gpcalib.planning.criteria import CriterionLike
from gpcalib.planning.forecast.result import Forecast
from gpcalib.planning.knowledge import Knowledge, ModelOrPosterior, Subset

__all__ = ["Plan", "plan_experiment"]

_TRIED_STARTS, _RESTARTS, _ITERATIONS, _EXCHANGES = 64, 4, 40, 3


@dataclass(frozen=True, repr=False, eq=False)
class Plan(Tabular):
    """Responses to measure, the `settings` (`n x d`) at which to measure them, and the forecast.

    In `settings`, a category is its position among the `levels`.
    """

    inputs: tuple[str, ...]
    settings: Tensor
    forecast: Forecast
    levels: Levels = field(default_factory=dict)

    @property
    def responses(self) -> tuple[str, ...]:
        return self.forecast.responses

    def to_frame(self) -> pd.DataFrame:
        """The settings, ready to pass as `x`."""
        return frame_of(self.settings, self.inputs, self.levels)

    def _caption(self) -> str:
        return f"Measure {' + '.join(self.responses)} at"


@torch.inference_mode(False)
def plan_experiment(
    model: ModelOrPosterior,
    settings: int,
    *,
    size: int | None = None,
    costs: PerName[float] = None,
    budget: float | None = None,
    required: Names = (),
    excluded: Names = (),
    criterion: CriterionLike = "trace",
    parameters: Names | None = None,
    replicates: int | None = None,
    shortlist: int = 3,
    seed: int | None = 0,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Plan:
    """Choose the responses, and the number `settings` of settings at which to measure them all.

    Screens the subsets on evenly spread settings, optimises the settings of the best `shortlist`
    with `DesignAcquisition`, screens again at the best of those, and lets forecasts on common
    random numbers decide. The other arguments are those of `select_responses`.
    """
    knowledge, seed = Knowledge(model), resolve_seed(seed)
    space = knowledge.model.emulator.input_space
    if not len(space):
        raise ValueError("the emulator has no inputs to set; use select_responses with x=None")
    candidates = Candidates(knowledge.model.responses, size, costs, budget, required, excluded)
    count = check_count(settings, "settings", 1, 200)
    shortlist = check_count(shortlist, "shortlist", 1, 100)
    judging: dict[str, Any] = {"criterion": criterion, "parameters": parameters, "seed": seed}
    even = space.from_unit(evenly_spread(count, len(space), seed).to(space.low))

    def at(x: Tensor) -> ResponseSubsetAcquisition:
        return ResponseSubsetAcquisition(
            model, x, replicates=replicates, executor=executor, **judging
        )

    def leaders(x: Tensor, many: int) -> list[Subset]:
        return shortlist_of(at(x), candidates, many, stages).subsets

    def optimised(subset: Subset) -> tuple[float, Subset, Tensor]:
        stages.stage(0.5 / shortlist)
        acquisition = DesignAcquisition(model, candidates.label(subset), **judging)
        x, value = _optimise(acquisition, even, substream(seed, 3))
        stages.finish_task()
        return value, subset, x

    with progress_in_stages("Planning", progress) as stages:
        first = leaders(even, shortlist)
        found = [optimised(subset) for subset in first]
        found += [
            optimised(s) for s in leaders(max(found, key=lambda f: f[0])[2], 2) if s not in first
        ]
        # The linearisation can mislead, so the even spread competes too.
        finalists = []
        for subset, x in [*(f[1:] for f in found), (first[0], even)]:
            (value,) = (acquisition := at(x)).evaluate([subset], stages, 0.4)
            finalists.append((value, x, acquisition.forecaster.forecast(subset)))
    _, x, forecast = min(finalists, key=lambda finalist: finalist[0])
    return Plan(space.names, x[x[:, 0].argsort()], forecast, space.levels)


class _OnUnitScale(AcquisitionFunction):
    """The optimiser's tolerances are absolute, so it must not see the user's units."""

    def __init__(self, inner: DesignAcquisition) -> None:
        super().__init__(inner.model)
        self.inner = inner

    def forward(self, X: Tensor) -> Tensor:
        return self.inner(self.inner.space.from_unit(X))


def _optimise(acquisition: DesignAcquisition, start: Tensor, seed: int) -> tuple[Tensor, float]:
    space = acquisition.space
    # Starts of our own spare BoTorch the global generator.
    scattered = sobol(_TRIED_STARTS, start.numel(), seed).view(-1, *start.shape).to(start)
    scattered = scattered * (space.high > space.low)
    with torch.no_grad():
        best = acquisition(space.from_unit(scattered)).topk(_RESTARTS).indices
    x, value = _climb(acquisition, torch.cat([space.to_unit(start)[None], scattered[best]]))
    for _ in range(_EXCHANGES * bool(space.levels)):
        if (exchanged := _exchange_levels(acquisition, x)).equal(x):
            break
        x, value = _climb(acquisition, space.to_unit(exchanged)[None])
    return x, value


def _climb(acquisition: DesignAcquisition, starts: Tensor) -> tuple[Tensor, float]:
    """Along the gradient, which leaves the categories as they are."""
    space = acquisition.space
    if len(space.levels) == len(space):
        value, best = acquisition(x := space.from_unit(starts)).max(0)
        return x[best], float(value)
    with LIBRARY_LOCK, torch.enable_grad(), warnings.catch_warnings():
        # A start that ends on a flat stretch only loses to the others.
        warnings.simplefilter("ignore", BotorchWarning)
        unit, value = optimize_acqf(
            _OnUnitScale(acquisition),
            torch.stack([0 * space.low, (space.high > space.low).to(space.low)]),
            q=starts.shape[1],
            num_restarts=len(starts),
            batch_initial_conditions=starts,
            options={"maxiter": _ITERATIONS},
            retry_on_optimization_warning=False,
        )
    return space.from_unit(unit.detach()), float(value)


@torch.no_grad()
def _exchange_levels(acquisition: DesignAcquisition, x: Tensor) -> Tensor:
    """Give each setting in turn the best level of each category."""
    for row, (column, count) in product(range(len(x)), enumerate(acquisition.space.level_counts)):
        if count:
            trials = x.repeat(count, 1, 1)
            trials[:, row, column] = (x[row, column] + torch.arange(count).to(x)) % count
            x = trials[acquisition(trials).argmax()]
    return x
