"""How much memory and time a likelihood takes, judged from its sizes so that it is reproducible."""

from gpcalib.model.likelihood import Likelihood
from gpcalib.numerics.batching import chunk_size

__all__ = ["chunk", "held", "work"]

_FIXED_WORK = 200  # decoding and bookkeeping, whatever the size
_CUBIC_FROM = 200  # the side at which a factorisation costs as much as filling its matrix


def _means(likelihood: Likelihood) -> int:
    """The cost of the further simulations that the terms need."""
    each = likelihood.model.emulator.mean_cost(likelihood.design.x.shape[-2], likelihood.responses)
    return each * sum(term.simulations for term in likelihood.terms)


def held(likelihood: Likelihood) -> int:
    """Roughly how many numbers one evaluation holds at once."""
    model, settings = likelihood.model, likelihood.design.x.shape[-2]
    emulation = model.emulator.cost(settings, likelihood.responses)
    return (
        likelihood.layout.matrix_size + (emulation + _means(likelihood)) // 2 + len(model.responses)
    )


def chunk(likelihood: Likelihood, extra: int = 0) -> int:
    """How many values of θ to evaluate at once, with `extra` more numbers held for each."""
    return chunk_size(held(likelihood) + extra, likelihood.model.device)


def work(likelihood: Likelihood) -> float:
    """Roughly one evaluation's time, in that of handling one matrix entry."""
    layout, settings = likelihood.layout, likelihood.design.x.shape[-2]
    emulation = likelihood.model.emulator.work(settings, likelihood.responses) + _means(likelihood)
    return (
        _FIXED_WORK + layout.matrix_size * (1 + layout.entries.shape[-1] / _CUBIC_FROM) + emulation
    )
