"""`select_measurements`: the best choice from any list of measurements."""

import math
from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import Executor

import torch

from gpcalib.data.names import Names
from gpcalib.data.tables import PerName, TableLike, by_name
from gpcalib.numerics.progress import progress_in_stages
from gpcalib.planning.acquisitions import MeasurementAcquisition
from gpcalib.planning.candidates import MAX_SIZE, Candidates, check_cost
from gpcalib.planning.choose.cheapest import cheapest_that_meets
from gpcalib.planning.choose.ranking import Selection, rank
from gpcalib.planning.choose.selection import decide
from gpcalib.planning.choose.sifting import sift
from gpcalib.planning.criteria import CriterionLike, Shortfall
from gpcalib.planning.knowledge import ModelOrPosterior

__all__ = ["on_offer", "select_measurements"]


@torch.inference_mode(False)
def select_measurements(
    model: ModelOrPosterior,
    candidates: TableLike,
    *,
    size: int | None = None,
    budget: float | None = None,
    target_sd: Mapping[str, float] | None = None,
    install: PerName[float] = None,
    required: Hashable | Iterable[Hashable] = (),
    excluded: Hashable | Iterable[Hashable] = (),
    criterion: CriterionLike = "trace",
    parameters: Names | None = None,
    replicates: int | None = None,
    shortlist: int | None = None,
    seed: int | None = 0,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Selection:
    """Choose from a list of the measurements that could be made, each at its own setting.

    Args:
        model: a `CalibrationModel`, or a `Posterior` to choose what to measure next.
        candidates: one row for each possible reading, with the inputs and a column `response`.
            List a row twice if it could be repeated. Optional columns are `item`, whose rows are
            bought together; `cost`, which is summed over an item's rows and is otherwise 1 for
            each item; `sd`, where the noise is known; and `sensor`, for `install`.
        size, budget: how many items to buy, and the most to spend. Without a column `item`, each
            row is one, and is named by its label.
        target_sd: in place of `size`, the sds that some parameters must reach. The result is the
            cheapest plan that is expected to reach them, within any `budget`.
        install: what each sensor costs once, if any of its rows is bought. A row's sensor is its
            response, unless it has a `sensor`.
        required, excluded: items that every subset, or none, must hold.
        criterion, parameters, replicates, shortlist, executor: as in `select_responses`.

    Raises:
        ValueError: if no plan reaches `target_sd`. It says how near the best one comes.
    """
    if target_sd is not None:
        if size is not None or parameters is not None or criterion != "trace":
            raise ValueError("target_sd takes the place of size, criterion and parameters")
        criterion, budget = Shortfall(target_sd), math.inf if budget is None else budget
    elif size is None and budget is None:
        raise ValueError("give a size, a budget or a target_sd")
    acquisition = MeasurementAcquisition(
        model,
        candidates,
        criterion=criterion,
        parameters=parameters,
        replicates=replicates,
        seed=seed,
        executor=executor,
    )
    largest = None if target_sd is None else MAX_SIZE
    offered = on_offer(acquisition, install, size, budget, required, excluded, largest)
    with progress_in_stages("Choosing", progress) as stages:
        if target_sd is None:
            pool, known = sift(acquisition, offered, stages)
            values, scores = decide(acquisition, pool, shortlist, stages, known)
        else:
            offered.priced = True
            values, scores = cheapest_that_meets(acquisition, offered, stages)
    found = rank(acquisition.forecaster, offered, values, scores)
    assert isinstance(found, Selection)
    return found


def on_offer(
    acquisition: MeasurementAcquisition,
    install: PerName[float],
    size: int | None,
    budget: float | None,
    required: Hashable | Iterable[Hashable],
    excluded: Hashable | Iterable[Hashable],
    largest: int | None,
) -> Candidates:
    offers, installs = acquisition.experiment.offers, []
    if install is not None:
        sensors = sorted(frozenset().union(*offers.sensors))
        if isinstance(install, list | tuple):
            raise TypeError("install must be one number, or map sensors' names to their costs")
        stated = zip(sensors, by_name(install, sensors, "install", "sensor"), strict=True)
        prices = {name: price for name, price in stated if price is not None}
        for name, price in prices.items():
            check_cost(price, name, "install")
        installs = [{n: prices[n] for n in own if n in prices} for own in offers.sensors]

    def names(stated: Hashable | Iterable[Hashable]) -> list[str]:
        is_one = isinstance(stated, str) or not isinstance(stated, Iterable)
        return [str(label) for label in ([stated] if is_one else stated)]  # type: ignore[union-attr]

    limits = size, offers.costs, budget, names(required), names(excluded), largest
    return Candidates(acquisition.experiment.items, *limits, installs, "item")
