"""`calibrate`: from measurements to the posterior of θ (Modules 2 and 3)."""

from typing import Any

import torch
from torch import Tensor

from gpcalib.calibration.correction import sample_population, sample_program
from gpcalib.calibration.population import PopulationProgram
from gpcalib.calibration.population_posterior import PopulationPosterior
from gpcalib.calibration.posterior import Estimates, Posterior
from gpcalib.calibration.program import Program
from gpcalib.calibration.quadrature import quadrature
from gpcalib.data.experiments import Labels
from gpcalib.data.names import check_choice, check_count
from gpcalib.data.tables import TableLike
from gpcalib.model import cost
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.known_noise import NoiseCovariance
from gpcalib.model.measurements import KnownNoise, read_measurements
from gpcalib.model.priors import Values
from gpcalib.model.specimens.pieces import read_specimens
from gpcalib.numerics.linalg import covariance_of
from gpcalib.numerics.random import Stream, resolve_seed, substream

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
    specimens: Labels = None,
) -> Program:
    """The Pyro model that `calibrate` samples, with the same arguments.

    Use it with `sample` or any of Pyro's algorithms, alone or inside your own model. To extend the
    model and still get a `Posterior`, write a `Term`.
    """
    if not isinstance(model, CalibrationModel):
        raise TypeError(f"model must be a CalibrationModel, not {type(model).__name__}")
    if (specimens is None) == bool(model.varying):
        raise ValueError(
            "specimens and the model's varying go together: give a label for each row, and the "
            "parameters that differ between those"
        )
    tables, rows = read_measurements(model, x, y, noise_sd, noise_covariance)
    if specimens is None:
        return Program(model, tables, method)
    check_choice(method, ["bayes"], "method, with specimens,")
    return PopulationProgram(model, tables, read_specimens(specimens, (x, y), rows))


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
    specimens: Labels = None,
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
        specimens: for a model with `varying`, a label for each row, or the name of a column of
            them. The result is then a `PopulationPosterior`.
        sampler: `"chains"`, Pyro's `"nuts"`, or `"quadrature"` for up to three parameters.
        ess: the least effective sample size for every parameter.

    Raises:
        ConvergenceError: if independent populations, chains or quadrature rules cannot be made to
            agree.
    """
    check_choice(sampler, ("chains", "nuts", "quadrature"), "sampler")
    ess, seed = check_count(ess, "ess", 100, 1_000_000), resolve_seed(seed)
    known: dict[str, Any] = {"noise_sd": noise_sd, "noise_covariance": noise_covariance}
    program = calibration_program(model, x, y, method=method, specimens=specimens, **known)
    return posterior_of(program, sampler, ess, seed, progress)


@torch.inference_mode(False)
@torch.no_grad()
def posterior_of(
    program: Program, sampler: str, ess: int, seed: int, progress: bool | None
) -> Posterior:
    if isinstance(program, PopulationProgram):
        return _population_posterior(program, sampler, ess, seed, progress)
    if sampler == "quadrature":
        values, mean, covariance, size, record = quadrature(program, ess, seed)
        draws = {name: v.unflatten(0, (2, -1)) if v.dim() > 1 else v for name, v in values.items()}
        unmeasured = torch.full_like(mean, torch.nan)  # there are no chains to compare
        estimates = Estimates(mean, covariance, torch.full_like(mean, size), unmeasured)
    else:
        cost.check_finishes(program.likelihood, _LONGEST_SIDE, "sampling")
        draws, sizes, r_hat, record = sample_program(program, sampler, ess, seed, progress)
        estimates = _estimates(draws["theta"], sizes["theta"], r_hat["theta"])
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


def _estimates(chains: Tensor, ess: Tensor, r_hat: Tensor) -> Estimates:
    theta = chains.flatten(0, 1)
    # Differences from a draw make a fixed parameter's mean exact and its variance zero.
    return Estimates(
        theta[0] + (theta - theta[0]).mean(0), covariance_of(theta - theta[0]), ess, r_hat
    )


def _population_posterior(
    program: PopulationProgram, sampler: str, ess: int, seed: int, progress: bool | None
) -> Posterior:
    check_choice(sampler, ("chains", "nuts"), "sampler, with specimens,")
    chains = sample_population(program, sampler, ess, seed, progress)
    draws = _completed(program, chains.draws, seed)
    draws = program.with_specimens(draws, Stream(substream(seed, 3), program.model.device))
    estimates = _estimates(draws["theta"], chains.ess["theta"], chains.r_hat["theta"])
    given = program.model, program.tables, draws, estimates, chains.record
    return PopulationPosterior(*given, program.specimens, program.marginal.knots)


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
