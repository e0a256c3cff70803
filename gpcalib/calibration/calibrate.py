"""`calibrate`: from measurements to the posterior of θ (Modules 2 and 3)."""

from typing import Any

import torch

from gpcalib.calibration.posterior import Estimates, Posterior
from gpcalib.calibration.program import Program
from gpcalib.calibration.quadrature import quadrature
from gpcalib.calibration.sampling import sample
from gpcalib.data.names import check_choice, check_count
from gpcalib.data.tables import TableLike
from gpcalib.model import cost
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.known_noise import NoiseCovariance
from gpcalib.model.measurements import KnownNoise, read_measurements
from gpcalib.model.priors import Values
from gpcalib.numerics.linalg import covariance_of
from gpcalib.numerics.random import resolve_seed, substream

__all__ = ["calibrate", "calibration_program", "posterior_of"]

_LONGEST_SIDE = 1000


@torch.inference_mode(False)
def calibration_program(
    model: CalibrationModel,
    x: TableLike,
    y: TableLike = None,
    *,
    method: str = "bayes",
    noise_sd: KnownNoise = None,
    noise_covariance: NoiseCovariance = None,
) -> Program:
    """The Pyro model that `calibrate` samples, with the same arguments.

    Use it with `sample` or any of Pyro's algorithms, alone or inside your own model. To extend the
    model and still get a `Posterior`, write a `Term`.
    """
    if not isinstance(model, CalibrationModel):
        raise TypeError(f"model must be a CalibrationModel, not {type(model).__name__}")
    return Program(model, read_measurements(model, x, y, noise_sd, noise_covariance), method)


@torch.inference_mode(False)
@torch.no_grad()
def calibrate(
    model: CalibrationModel,
    x: TableLike,
    y: TableLike = None,
    *,
    method: str = "bayes",
    noise_sd: KnownNoise = None,
    noise_covariance: NoiseCovariance = None,
    sampler: str = "chains",
    ess: int = 1600,
    seed: int | None = 0,
    progress: bool | None = None,
) -> Posterior:
    """The posterior of θ given measurements (Eq. 8).

    Args:
        x: the setting of each row of `y`, or `None` if there are no inputs. Settings may repeat.
        y: any of the responses, with NaN where nothing was measured. Or one row for each value,
            with the columns `response`, `value` and perhaps `sd`. By default those columns of `x`.
        method: `"bayes"` integrates over the uncertain hyperparameters of the discrepancy and the
            noise. `"modular"` is the paper's method: Σ⊗R and constant noise, at their maximum
            likelihood estimates. Its intervals are too narrow. `"full"` also samples the
            emulator's hyperparameters.
        noise_sd: known sds, laid out like `y`, or one number or row for all its rows. Where it is
            NaN or absent, the model's noise applies.
        noise_covariance: the known covariance of the errors, in place of any other noise. A matrix
            over `y`'s values, taken row by row or labelled like `y.stack()`; or over its columns,
            for each row alike; or a mapping from some responses to matrices over the rows.
        sampler: `"chains"`, Pyro's `"nuts"`, or `"quadrature"` for up to three parameters.
        ess: the least effective sample size for every parameter.

    Raises:
        ConvergenceError: if independent populations, chains or quadrature rules cannot be made to
            agree.
    """
    check_choice(sampler, ("chains", "nuts", "quadrature"), "sampler")
    ess, seed = check_count(ess, "ess", 100, 1_000_000), resolve_seed(seed)
    known: dict[str, Any] = {"noise_sd": noise_sd, "noise_covariance": noise_covariance}
    program = calibration_program(model, x, y, method=method, **known)
    return posterior_of(program, sampler, ess, seed, progress)


@torch.inference_mode(False)
@torch.no_grad()
def posterior_of(
    program: Program, sampler: str, ess: int, seed: int, progress: bool | None
) -> Posterior:
    if sampler == "quadrature":
        values, mean, covariance, size, record = quadrature(program, ess, seed)
        draws = {name: v.unflatten(0, (2, -1)) if v.dim() > 1 else v for name, v in values.items()}
        unmeasured = torch.full_like(mean, torch.nan)  # there are no chains to compare
        estimates = Estimates(mean, covariance, torch.full_like(mean, size), unmeasured)
    else:
        cost.check_finishes(program.likelihood, _LONGEST_SIDE, "sampling")
        surrogate = None if program.sampled else program.surrogate
        options: dict[str, Any] = {"likeness": surrogate, "chunk": max(program.chunk, 256)}
        draws, sizes, r_hat, record = sample(
            program, sampler=sampler, ess=ess, seed=seed, progress=progress, **options
        )
        theta = draws["theta"].flatten(0, 1)
        # Differences from a draw make a fixed parameter's mean exact and its variance zero.
        moments = theta[0] + (theta - theta[0]).mean(0), covariance_of(theta - theta[0])
        estimates = Estimates(*moments, sizes["theta"], r_hat["theta"])
    draws = _completed(program, draws, seed)
    model, method = program.model, program.method
    return Posterior(
        model,
        program.tables,
        method,
        draws,
        estimates,
        record,
        program.data.offset,
        program.condensed,
    )


def _completed(program: Program, draws: Values, seed: int) -> Values:
    """Add the fixed sites, prior draws for what the measurements did not involve, and the sds."""
    model, shape = program.model, draws["theta"].shape[:2]
    priors = program.unknowns.priors
    draws = {
        name: draws.get(name, prior.typical).expand(*shape, -1) for name, prior in priors.items()
    }
    untouched = {
        name: sorted(set(prior.free) - set(priors[name].free))
        for name, prior in model.priors.items()
    }
    if program.method != "modular" and any(untouched.values()):
        fresh = model.draw(shape.numel(), substream(seed, 2))
        for name, columns in untouched.items():
            draws[name] = draws[name].clone()
            draws[name][..., columns] = fresh[name].unflatten(0, shape)[..., columns]
    for noise in program.condensed.noise if program.condensed else ():
        draws = model.noise.learned(draws, noise.response, noise.constant, noise.proportion)
    return model.derived(draws)
