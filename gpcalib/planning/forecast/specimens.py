"""What more specimens would buy: simulate them, and calibrate the whole population each time."""

import math
from concurrent.futures import Executor
from functools import partial

import torch
from torch import Tensor

from gpcalib.calibration.calibrate import posterior_of
from gpcalib.calibration.population import PopulationProgram
from gpcalib.calibration.population_posterior import PopulationPosterior
from gpcalib.data.names import Names, check_count, locate
from gpcalib.data.tables import TableLike
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.conditional import Targets
from gpcalib.model.design import Design, check_side
from gpcalib.model.discrepancy.drift import DriftDiscrepancy
from gpcalib.model.measurements import Tables
from gpcalib.model.priors import Values
from gpcalib.model.specimens.common import design_at
from gpcalib.model.specimens.pieces import MAX_SPECIMENS, Specimens
from gpcalib.numerics.executors import map_shared
from gpcalib.numerics.linalg import psd_root
from gpcalib.numerics.progress import progress_bar
from gpcalib.numerics.random import Stream, substream
from gpcalib.planning.forecast.result import Forecast
from gpcalib.planning.knowledge import ModelOrPosterior

__all__ = ["forecast_specimens"]

_REPLICATES, _ESS = 16, 100


def forecast_specimens(
    source: ModelOrPosterior,
    x: TableLike,
    responses: Names,
    specimens: int,
    replicates: int | None,
    seed: int,
    progress: bool | None,
    executor: Executor | None,
) -> Forecast:
    """For the population's mean. The arguments are those of `preposterior`."""
    past = source if isinstance(source, PopulationPosterior) else None
    model = past.model if past else source
    if not isinstance(model, CalibrationModel) or not model.varying:
        raise ValueError("specimens needs a model with varying, or its posterior")
    count = check_count(specimens, "specimens", 1 if past else 2, MAX_SPECIMENS)
    subset = sorted(locate(responses, model.responses, "responses", "response"))
    if not subset:
        raise ValueError("responses is empty; name at least one")
    settings, replicates = model.emulator.input_space.settings(x), replicates or _REPLICATES
    check_side(len(settings) * len(subset))
    truths = past.thinned(replicates) if past else model.draw(replicates, seed)
    rows = [
        ({n: v[i % len(v), None] for n, v in truths.items()}, substream(seed, i))
        for i in range(replicates)
    ]
    with progress_bar("Forecasting", replicates, progress) as bar:
        replicate = partial(_replicate, model, past, settings, subset, count)
        found = map_shared(replicate, rows, executor, bar.update)
    covariance, errors, ranks = map(torch.stack, zip(*found, strict=True))
    return Forecast(
        model.parameters,
        tuple(model.responses[j] for j in subset),
        model.prior_covariance.diagonal().sqrt(),
        covariance.mean(0),
        covariance.std(0) / math.sqrt(replicates),
        covariance.diagonal(dim1=-2, dim2=-1),
        errors,
        ranks,
        errors.new_ones(replicates),
    )


@torch.no_grad()
def _replicate(
    model: CalibrationModel,
    past: PopulationPosterior | None,
    x: Tensor,
    subset: list[int],
    count: int,
    case: tuple[Values, int],
) -> tuple[Tensor, Tensor, Tensor]:
    (truth, seed), before = case, len(past.specimens) if past else 0
    y = x.new_full((count * len(x), len(model.responses)), math.nan)
    y[:, subset] = _simulate(model, past, x, subset, count, truth, Stream(seed, x.device))
    tables = Tables(x.repeat(count, 1), y, y * math.nan)
    of_row = before + torch.arange(count).repeat_interleave(len(x))
    if past:
        tables = Tables(*map(torch.cat, zip(past.tables[:3], tables[:3], strict=True)))
        of_row = torch.cat([past.membership.of_row, of_row])
    program = PopulationProgram(
        model, tables, Specimens(tuple(map(str, range(before + count))), of_row)
    )
    posterior, theta = posterior_of(program, "chains", _ESS, seed, False), truth["theta"][0]
    rank = ((theta - posterior.samples).sign().mean(0) + 1) / 2
    return posterior.covariance, posterior.mean - theta, rank


def _simulate(
    model: CalibrationModel,
    past: PopulationPosterior | None,
    x: Tensor,
    subset: list[int],
    count: int,
    truth: Values,
    stream: Stream,
) -> Tensor:
    """Rows of the new specimens' measurements, which share one draw of δ."""
    scatter, emulator, unit = model.scatter, model.emulator, model.emulator.input_space.to_unit(x)
    assert scatter is not None
    theta = truth.get("drifted_theta", truth["theta"])
    if not past and isinstance(model.delta, DriftDiscrepancy):
        theta = scatter.moved(
            theta, model.delta.shift_sd(truth) * stream.normal(len(model.free)), model.free
        )
    design = design_at(*past.knots) if past else Design.crossing(unit[:1], subset[:1])
    targets = Targets(model, design, unit, subset, "measurement", size=len(x) * len(subset))
    values, likelihood = truth | {"theta": theta}, targets.likelihood
    grid = likelihood.emulate(theta)
    common = targets.prior(values, grid)
    if past:
        at_knots = (
            likelihood.mean(values, grid)[:, likelihood.local, design.setting] + truth["common"]
        )
        cross = targets.cross(values, grid, likelihood.layout)
        at_knots = likelihood.layout.arrange(at_knots)
        common = likelihood.gaussian(values, grid).condition(at_knots, common, cross)
    shared = (psd_root(common.covariance) @ stream.normal(common.mean.shape[-1])).flatten()
    shared = shared + (common.mean - targets.mean(values, grid)).flatten()
    values |= {"theta": scatter.theta(values, stream.normal(1, count, len(scatter.names)))[0]}
    grid = likelihood.simulate(values["theta"])
    mean = targets.mean(values, grid)
    variance = targets.cells.read(torch.add(*model.noise.variances(values, grid)))
    y = (mean + shared + variance.sqrt() * stream.normal(*mean.shape)).view(-1, len(subset))
    if not y.isfinite().all():
        raise ValueError(
            "the simulator is undefined for some of the specimens that the model allows"
        )
    return emulator.outputs.select(subset).from_unit(y)
