"""Running chains for as long, and exploring as widely, as their diagnostics demand."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gpcalib.numerics.errors import ConvergenceError
from gpcalib.samplers.convergence import diagnose
from gpcalib.samplers.exploration import MOST_MISSED, Exploration, explore
from gpcalib.samplers.target import Target

__all__ = ["Converged", "Runner", "SamplerRecord", "converge"]

_MAX_ROUNDS = 20
_KEPT_ROUNDS = 3  # earlier ones had the poorest proposals, and can hold long spells in one place
_NUISANCE_R_HAT = 1.05
_STUCK_R_HAT = 1.5  # after two rounds, chains this far apart will not meet without a better map
_R_HAT = 1.01  # as Vehtari and others (2021) advise
_CHANCE_R_HAT = 16  # over the effective sample size: what chance alone adds among 32 half chains
_NEARLY = 1.6  # a shortfall that longer chains make up sooner than better ones
_MARGIN = 1.05  # on the draws that seem to be needed, so that one more round usually ends it
_GROWTH = 0.15, 1.0  # the least and the most that a round adds, against the draws so far
_LONGEST_ROUND = 32  # first rounds


@dataclass(frozen=True)
class SamplerRecord:
    """What ran, and what it measured. A field that does not apply to the sampler is `None`.

    Attributes:
        sampler: `"chains"`, `"nuts"` or `"quadrature"`.
        seed: the seed that was used, also where a fresh one was drawn.
        evaluations: of the density, in all.
        populations, particles: how many independent populations searched for modes, and the size
            at which they agreed.
        missed: the share of the posterior that the average population lacked; at most 0.05.
        chains, moves: how many Markov chains ran, and what moved them.
        error: how far two independent quadrature rules differ in a mean or sd, in posterior sds.
    """

    sampler: str
    seed: int
    evaluations: int
    populations: int | None = None
    particles: int | None = None
    missed: float | None = None
    chains: int | None = None
    moves: str | None = None
    error: float | None = None


class Runner(Protocol):
    """Chains that have been started from an exploration."""

    name: str
    count: int

    @property
    def moves(self) -> str: ...

    @property
    def position(self) -> Tensor:
        """Each chain's unconstrained coordinates."""

    def first_length(self, ess: int) -> int: ...

    def run(self, length: int) -> Tensor:
        """The target's values, `starts x copies x length x values`."""

    def adapt(self, round_: int, shortfall: float) -> None: ...

    def missed(self) -> float:
        """The `missed_mass` of the populations, against what the chains have seen."""


class Converged(NamedTuple):
    draws: Tensor  # chains x draws x values
    ess: Tensor
    r_hat: Tensor
    record: SamplerRecord
    runner: Runner


def converge(
    target: Target,
    start: Callable[[Exploration], Runner],
    labels: list[str],
    main: Tensor,
    ess: int,
    seed: int,
    on_step: Callable[[], object],
) -> Converged:
    """Explore and run chains, again with larger populations whenever the chains show the need.

    Args:
        labels: a name for each of the target's values.
        main: marks the values that must reach `ess`, and an R-hat of max(1.01, 1 + 16/`ess`).
    """
    limit = max(_R_HAT, 1 + _CHANCE_R_HAT / ess)
    limits = torch.where(main, limit, max(limit, _NUISANCE_R_HAT))
    exploration, has_stumbled = None, False
    while True:
        exploration = explore(target, seed, on_step, exploration)
        try:
            runner = start(exploration)
        except ConvergenceError:  # chains fell into a narrow place, which more particles may enter
            if has_stumbled:
                raise
            has_stumbled = True
            continue
        kept: list[Tensor] = []
        length, is_new = runner.first_length(ess), True
        for round_ in range(_MAX_ROUNDS):
            kept = [*kept, runner.run(length)]
            kept = kept[-_KEPT_ROUNDS:] if is_new else [*kept[:-2], torch.cat(kept[-2:], 2)]
            # Copies from one start, joined end to end, give Margossian and others' nested R-hat.
            draws = torch.cat(kept, 2).flatten(1, 2)
            sizes, r_hat = diagnose(draws)
            needs = torch.maximum((r_hat - 1) / (limits - 1), main * ess / sizes)
            worst = int(needs.nan_to_num_(math.inf).argmax())
            shortfall = float(needs[worst])
            if shortfall <= 1 or (round_ >= 2 and r_hat.max() > _STUCK_R_HAT):
                break
            so_far = sum(part.shape[2] for part in kept)
            length = math.ceil(so_far * min(max(_MARGIN * shortfall - 1, _GROWTH[0]), _GROWTH[1]))
            length = min(length, _LONGEST_ROUND * runner.first_length(ess))
            if is_new := shortfall > _NEARLY:
                runner.adapt(round_, shortfall)
        else:
            raise ConvergenceError(
                f"the chains did not mix: {labels[worst]} has effective sample size "
                f"{sizes[worst]:.0f} and R-hat {r_hat[worst]:.3f}. The posterior may be a very "
                "thin curved ridge; hold one of the parameters that trade off fixed, or narrow "
                "its prior"
            )
        if shortfall <= 1 and (missed := runner.missed()) <= MOST_MISSED:
            found = len(exploration.populations), exploration.particles, missed
            ran = runner.count, runner.moves
            record = SamplerRecord(runner.name, seed, target.evaluations, *found, *ran)
            return Converged(draws, sizes, r_hat, record, runner)
