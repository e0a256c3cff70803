"""How much memory and time a likelihood takes, judged from its sizes so that it is reproducible."""

from gpcalib.model.likelihood import Likelihood
from gpcalib.numerics.batching import chunk_size

__all__ = ["batch", "check_finishes", "chunk", "held", "work"]

_FIXED_WORK = 200  # decoding and bookkeeping, whatever the size
_LARGER_CHUNKS = 3  # than the cache holds, since a call has hundreds of small operations
_CALL_WORK = 1.2e6  # which take about this much, where the emulator has several groups
_CUBIC_FROM = 200  # the side at which a factorisation costs as much as filling its matrix


def _sizes(likelihood: Likelihood) -> tuple[int, list[int]]:
    return likelihood.design.x.shape[-2], likelihood.responses


def _simulations(likelihood: Likelihood) -> int:
    return sum(term.simulations for term in likelihood.terms)


def held(likelihood: Likelihood) -> int:
    """Roughly how many numbers one evaluation holds at once."""
    emulator, sizes = likelihood.model.emulator, _sizes(likelihood)
    own = emulator.mean_cost(*sizes) if likelihood.is_holding else emulator.cost(*sizes)
    emulation = own + _simulations(likelihood) * emulator.mean_cost(*sizes)
    return likelihood.matrix_size + emulation // 2 + emulator.num_outputs


def check_finishes(likelihood: Likelihood, longest: int, task: str) -> None:
    """Refuse more factoring than one block of side `longest` takes: it would last hours."""
    blocks, side = likelihood.layout.entries.shape
    if not likelihood.independent and blocks * side**3 > longest**3:
        groups = f", in each of {blocks} groups" * (blocks > 1)
        raise ValueError(
            f"{side} distinct measurements depend on one another{groups}, and the limit for {task} "
            f"is {int(longest / blocks ** (1 / 3))}; use fewer responses, or part them with "
            "Discrepancy(correlation=0). A long log is condensed by itself, unless its errors' "
            "correlation is stated or its curves are too intricate"
        )


def chunk(likelihood: Likelihood, extra: int = 0) -> int:
    """How many values of θ to evaluate at once, with `extra` more numbers held for each."""
    return chunk_size((held(likelihood) + extra) // _LARGER_CHUNKS, likelihood.model.device)


def batch(likelihood: Likelihood, extra: int = 0) -> int:
    """About how many values of θ take as long as a call's own overhead."""
    by_size = chunk(likelihood, extra) // _LARGER_CHUNKS
    return max(1, min(by_size, round(_CALL_WORK / work(likelihood))))


def work(likelihood: Likelihood) -> float:
    """Roughly one evaluation's time, in that of handling one matrix entry."""
    layout, emulator, sizes = likelihood.layout, likelihood.model.emulator, _sizes(likelihood)
    own = emulator.mean_work(*sizes) if likelihood.is_holding else emulator.work(*sizes)
    emulation = own + _simulations(likelihood) * emulator.mean_work(*sizes)
    factoring = 0 if likelihood.independent else layout.entries.shape[-1] / _CUBIC_FROM
    return _FIXED_WORK + likelihood.matrix_size * (1 + factoring) + emulation
