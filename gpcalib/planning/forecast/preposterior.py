"""`preposterior`: the posterior covariance to expect from an experiment not yet done."""

from concurrent.futures import Executor

import torch

from gpcalib.data.names import Names
from gpcalib.data.tables import TableLike
from gpcalib.model.known_noise import NoiseCovariance
from gpcalib.numerics.progress import progress_in_stages
from gpcalib.numerics.random import resolve_seed
from gpcalib.planning.criteria import Criterion
from gpcalib.planning.experiments import Crossing
from gpcalib.planning.forecast.forecaster import Forecaster, check_replicates
from gpcalib.planning.forecast.result import Forecast
from gpcalib.planning.forecast.specimens import forecast_specimens
from gpcalib.planning.knowledge import ModelOrPosterior, Subset

__all__ = ["preposterior"]

_FIRST_WORK, _LEAST_REPLICATES, _MOST_REPLICATES = 1e9, 64, 6400


@torch.inference_mode(False)
def preposterior(
    model: ModelOrPosterior,
    x: TableLike,
    responses: Names,
    *,
    method: str = "bayes",
    replicates: int | None = None,
    specimens: int | None = None,
    theta: TableLike = None,
    noise_covariance: NoiseCovariance = None,
    seed: int | None = 0,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Forecast:
    """Simulate the experiment many times, calibrate each, and average (Fig. 3, Eq. 10).

    Args:
        model: a `CalibrationModel`, or a `Posterior` to add measurements to.
        x: the planned settings, which may repeat, or `None` if there are no inputs.
        responses: the names of those to measure at every setting.
        method: `"bayes"` or `"modular"`, as in `calibrate`. Under `"modular"` the model's stated
            hyperparameters only generate the data.
        replicates: by default, from 64 up to 6400 until each sd's Monte Carlo error is under 2%.
        specimens: for a model with `varying`, how many new specimens to measure, each at every
            setting. A replicate is then a whole calibration, so there are 16 by default.
        theta: generate the data at this θ, or at these rows in turn, as in Fig. 8.
        noise_covariance: as in `calibrate`, for a table with `x`'s rows and these responses.
        executor: runs the batches of replicates; by default this process's threads do.
    """
    if specimens is not None:
        if method != "bayes" or theta is not None or noise_covariance is not None:
            raise ValueError("specimens takes the default method, and no theta or noise_covariance")
        counts = specimens, check_replicates(replicates)
        return forecast_specimens(
            model, x, responses, *counts, resolve_seed(seed), progress, executor
        )
    experiment = Crossing(model, x, noise_covariance, responses)
    subset = experiment.locate_responses(responses)
    fixed = (
        None
        if theta is None
        else experiment.model.emulator.parameter_space.settings(theta, "theta")
    )
    criterion = Criterion(experiment, "trace")
    forecaster = Forecaster(
        experiment, criterion, method, resolve_seed(seed), executor=executor, theta=fixed
    )
    replicates = check_replicates(replicates)

    def worst_error(subset: Subset) -> float:
        found = forecaster.forecast(subset)
        return float((2 * found.sd_stderr / found.sd).nan_to_num().max())

    with progress_in_stages("Forecasting", progress) as stages:
        if replicates:
            forecaster.extend({subset: replicates}, stages, 1.0)
        else:
            first = forecaster.affordable(subset, _FIRST_WORK, _LEAST_REPLICATES)
            forecaster.refine({subset: first}, _MOST_REPLICATES, stages, error=worst_error)
    return forecaster.forecast(subset)
