"""Sampling a cheaper likelihood than the real one, and reweighting the draws to make up for it."""

import copy
import math

import torch

from gpcalib.calibration.population import PopulationProgram
from gpcalib.calibration.program import Program
from gpcalib.calibration.sampling import Chains, sample
from gpcalib.numerics.random import Stream, substream

__all__ = ["sample_population", "sample_program"]

_MARGIN = 1.3  # on the effective sample size, for what the weights will take


def _run(program: Program, sampler: str, ess: float, seed: int, progress: bool | None) -> Chains:
    is_plain = not (program.sampled or program.model.varying or program.likelihood.is_holding)
    return sample(
        program,
        sampler=sampler,
        ess=min(round(ess), 1_000_000),
        seed=seed,
        progress=progress,
        likeness=program.surrogate if is_plain else None,
        chunk=max(program.chunk, 256),
    )


def sample_program(
    program: Program, sampler: str, ess: int, seed: int, progress: bool | None
) -> Chains:
    if sampler == "chains" and (rough := program.rough()):
        chains = _run(rough, sampler, _MARGIN * ess, seed, progress)
        if corrected := _corrected(chains, rough, program, ess, seed):
            return corrected
    return _run(program, sampler, ess, seed, progress)


def sample_population(
    program: PopulationProgram, sampler: str, ess: int, seed: int, progress: bool | None
) -> Chains:
    """With the least effort for each specimen that the draws show to be enough."""
    while True:
        chains = _run(rough := copy.copy(program), sampler, _MARGIN * ess, seed, progress)
        if program.is_accurate(chains.draws):
            return chains
        if corrected := _corrected(chains, rough, program, ess, seed):
            return corrected


def _corrected(
    chains: Chains, rough: Program, exact: Program, ess: int, seed: int
) -> Chains | None:
    """`None` if the weights leave too small an effective sample."""
    values, shape = exact.of_draws(chains.draws), chains.draws["theta"].shape[:2]
    log_weight = (exact.log_likelihood(values) - rough.log_likelihood(values)).nan_to_num(
        -math.inf, neginf=-math.inf
    )
    # Kish's share is lost to the weights, and at most as much again to the resampling.
    share = (log_weight.softmax(0).square().sum() * shape.numel()) ** -2
    sizes = {name: size * share for name, size in chains.ess.items()}
    if not torch.cat([sizes[name] for name in exact.reported if name in sizes]).min() >= ess:
        return None
    kept = Stream(substream(seed, 4), exact.model.device).resample(log_weight, shape.numel())
    draws = {name: value.flatten(0, 1)[kept].view_as(value) for name, value in chains.draws.items()}
    return chains._replace(draws=draws, ess=sizes)
