"""Sequential Monte Carlo for many densities at once, from cold starts and without gradients.

Each problem moves from a base density to base × ratio along its own temperatures. A stage raises
the temperature, resamples, and sweeps Metropolis moves over the particles until they have
travelled far enough. Each half of a population takes its proposals from the other half.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.parallel import checkpoint
from gpcalib.numerics.random import Stream
from gpcalib.samplers.mixture import Mixture, resolve_modes
from gpcalib.samplers.proposals import crank_nicolson, differential_evolution, within_mixture

__all__ = ["Bridge", "Gibbs", "Tempered", "temper"]

Bridge = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps points `b x particles x dimension`, and their `b` problems, to log base and log ratio."""

_KEPT_SHARE = 0.5  # of the effective sample size, at each rise in temperature
_TRAVEL_PER_STAGE = 0.6  # in autocorrelation times
_CLIMB = 0.3  # in sds of the log density: a population that rose by more has not yet settled
_ACCEPTANCE = 0.22  # near the optimum for a random walk
_SHORT_STEP = -0.7  # a logarithm; one Student t that needs shorter steps fits the target badly
# Until the last stage a mode's share of the particles is its weight ** (1 - _LEVELLING).
# Otherwise a light mode dwindles, as few particles make a poor fit, though it may yet grow heavy.
_LEVELLING = 0.7
_SWEEPS_PER_REFRESH = 3
_MAX_SWEEPS = 20_000
_LEAST_SHARE = 0.1  # of the proposals for either move, so that its pace is still measured
_PACE_UPDATE = 0.3  # the weight of the latest sweep
_LEAST_LOG_STEP = -12


class Gibbs(NamedTuple):
    """The caller's own move for some of the coordinates, which the population's moves then skip.

    `refresh(points, problems, powers)` must leave each tempered density invariant. It returns the
    new points, with their log base and log ratio.
    """

    others: Tensor  # the coordinates that it leaves alone
    refresh: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


class Tempered(NamedTuple):
    """One row for each problem."""

    draws: Tensor  # problems x snapshots x particles x dimension
    log_evidence: Tensor  # the logarithm of the ratio's mean under the base
    ruggedness: Tensor  # the greatest `Mixture.separation` at any stage
    mixtures: dict[int, Mixture]  # by problem, for those that still needed one at the end


@dataclass
class _State:
    """The problems that are still running; every field has one row for each."""

    problem: Tensor
    points: Tensor
    log_base: Tensor
    log_ratio: Tensor
    log_weight: Tensor  # which makes up for the levelling
    power: Tensor
    log_step: Tensor  # of the two moves
    pace: Tensor  # recent travel per proposal of the two moves
    travel: Tensor  # in this spell of moves
    sweeps: Tensor  # in this spell
    origin: Tensor  # the points when this spell began
    level: Tensor  # and their log densities
    taken: Tensor  # snapshots

    def log_density(self) -> Tensor:
        return self.log_base + self.power[:, None] * self.log_ratio

    def select(self, index: Tensor) -> "_State":
        return _State(*(getattr(self, field.name)[index] for field in fields(self)))


def temper(
    bridge: Bridge,
    start: Tensor,
    stream: Stream,
    *,
    snapshots: int = 1,
    patience: int = 2000,
    travel: float = _TRAVEL_PER_STAGE,
    follow_modes: Tensor | None = None,
    gibbs: Gibbs | None = None,
    tied: Tensor | None = None,
    on_stage: Callable[[Tensor, Tensor, Tensor], None] | None = None,
) -> Tempered:
    """Draws from each target, starting with `problems x particles x dimension` from the base.

    Args:
        travel: how far the particles move at each temperature, in autocorrelation times.
        snapshots: how many times to record each population once it has arrived. They lie about one
            autocorrelation time apart, or `patience` sweeps where the moves are slower than that.
        follow_modes: a `Target.main`. Where one Student t fits badly, proposals then come from a
            mixture with a component for each mode. It is fitted to the particles that it moves,
            which biases them a little.
        tied: as in `crank_nicolson`.
        on_stage: gets the points, log densities and powers of the problems about to be resampled.
    """
    free = torch.arange(start.shape[-1], device=start.device) if gibbs is None else gibbs.others
    tied = tied if tied is None else tied[free]
    state = _initial_state(bridge, start, len(free))
    draws = start.new_empty(len(start), snapshots, *start.shape[1:])
    mixtures: dict[int, Mixture] = {}
    result = Tempered(draws, start.new_zeros(len(start)), start.new_zeros(len(start)), mixtures)
    for sweep in range(_MAX_SWEEPS):
        checkpoint()
        arrived = state.power == 1
        needed = torch.where(arrived, 1.0 + 0.5 * (state.taken == 0), 0.0).clamp_min(travel)
        rested = (state.travel >= needed) | (state.sweeps >= patience)
        if rested.any():
            state.travel[rested], state.sweeps[rested] = 0, 0
            settled = rested & ~_climbing(state, rested, mixtures)
            if follow_modes is not None:
                _refit(state, rested, follow_modes, mixtures, result.ruggedness)
            if len(index := (settled & ~arrived).nonzero().squeeze(-1)):
                if on_stage is not None:
                    on_stage(state.points[index], state.log_density()[index], state.power[index])
                result.log_evidence[state.problem[index]] += _raise_power(
                    state, index, mixtures, stream
                )
            state.level = torch.where(rested[:, None], state.log_density(), state.level)
            state.origin[rested] = state.points[rested]
            ready = settled & arrived
            draws[state.problem[ready], state.taken[ready]] = state.points[ready]
            state.taken += ready
            if (state.taken == snapshots).any():
                state = state.select(state.taken < snapshots)
                if not len(state.problem):
                    return result
        if gibbs is not None and sweep % _SWEEPS_PER_REFRESH == 0:
            refreshed = gibbs.refresh(state.points, state.problem, state.power)
            state.points, state.log_base, state.log_ratio = refreshed
        _tune(state, _sweep(bridge, state, free, tied, mixtures, stream))
    raise ConvergenceError(f"tempering did not reach the posterior in {_MAX_SWEEPS} sweeps")


def _initial_state(bridge: Bridge, start: Tensor, dimension: int) -> _State:
    count = len(start)
    problem = torch.arange(count, device=start.device)
    log_base, log_ratio = _evaluate(bridge, start, problem)
    if not log_ratio.isfinite().any(-1).all():
        raise ConvergenceError("the likelihood is zero or undefined at every draw from the prior")
    return _State(
        problem,
        start.clone(),
        log_base,
        log_ratio,
        log_weight=torch.zeros_like(log_base),
        power=start.new_zeros(count),
        log_step=start.new_tensor([1.0, 1.7 / dimension**0.5]).clamp_max(1).log().repeat(count, 1),
        pace=start.new_tensor([0.5, 0.05]).repeat(count, 1),
        travel=start.new_full((count,), torch.inf),
        sweeps=start.new_zeros(count),
        origin=start.clone(),
        level=torch.full_like(log_base, torch.inf),
        taken=torch.zeros_like(problem),
    )


def _evaluate(bridge: Bridge, points: Tensor, problem: Tensor) -> tuple[Tensor, Tensor]:
    log_base, log_ratio = bridge(points, problem)
    return log_base, log_ratio.masked_fill(~(log_base + log_ratio).isfinite(), -torch.inf)


def _refit(
    state: _State, rested: Tensor, main: Tensor, mixtures: dict[int, Mixture], ruggedness: Tensor
) -> None:
    """Before resampling, while the particles are still distinct and a little too widely spread."""
    for row in rested.nonzero().flatten().tolist():
        problem = int(state.problem[row])
        if problem in mixtures or state.log_step[row, 0] < _SHORT_STEP:
            mixture = resolve_modes(state.points[row], mixtures.pop(problem, None))
            if len(mixture) > 1:
                mixtures[problem] = mixture
            if not mixture.is_one_funnel(main):
                ruggedness[problem] = max(mixture.separation(), float(ruggedness[problem]))


def _climbing(state: _State, rested: Tensor, mixtures: dict[int, Mixture]) -> Tensor:
    """Whether a population, or any one of its modes, still lags behind its target.

    A narrow mode takes longer to descend its funnel as an unknown noise shrinks, and would be
    weighed before it had arrived.
    """
    density = state.log_density()
    rise = (density - state.level).nan_to_num(0, 0, 0)
    climbing = rise.mean(-1) > _CLIMB * density.std(-1)
    for row in rested.nonzero().flatten().tolist() if mixtures else ():
        if mixture := mixtures.get(int(state.problem[row])):
            both = torch.cat([state.origin[row], state.points[row]])
            before, after = mixture.log_components(both).argmax(-1).chunk(2)
            own = rise[row] * (before == after)  # moves into a component's core always rise
            scores = after.bincount(own) / after.bincount(own.square()).sqrt()
            # The bound is about the most that chance gives among so many standard scores.
            climbing[row] |= (scores > (2 * math.log(len(mixture))) ** 0.5).any()
    return climbing


def _raise_power(
    state: _State, index: Tensor, mixtures: dict[int, Mixture], stream: Stream
) -> Tensor:
    """Take the largest step that keeps a share of the effective sample size, and resample.

    Returns the logarithm of the mean weight.
    """
    log_ratio, left = state.log_ratio[index], 1 - state.power[index]
    relative = log_ratio - log_ratio.amax(-1, keepdim=True)
    wanted = _KEPT_SHARE * relative.isfinite().sum(-1, keepdim=True)
    rise = left.clone()
    # Three ever finer geometric ladders bracket the step, over 38 decades, to within 19%.
    for spacing, levels in ((256.0, 16), (2.0, 8), (2**0.25, 4)):
        ladder = spacing ** -torch.arange(levels + 1, dtype=left.dtype, device=left.device)
        weight = ((rise[:, None] * ladder)[:, :, None] * relative[:, None]).clamp_min(-99).exp()
        too_far = (weight.sum(-1).square() / weight.square().sum(-1) < wanted).sum(-1)
        chosen = rise * ladder[too_far.clamp_max(levels)]
        rise = rise * ladder[(too_far - 1).clamp_min(0)]
    state.power[index] = torch.where(chosen == left, 1.0, state.power[index] + chosen)
    log_weight = state.log_weight[index].log_softmax(-1) + chosen[:, None] * relative
    boost = torch.zeros_like(log_weight)
    for own, row in enumerate(index.tolist() if mixtures else ()):
        if mixture := mixtures.get(int(state.problem[row])):
            component = mixture.log_components(state.points[row]).argmax(-1)
            mass = torch.bincount(component, log_weight[own].softmax(-1))
            boost[own] = -_LEVELLING * mass[component].clamp_min(1e-300).log()
    parents = stream.resample(log_weight + boost, relative.shape[-1])
    for values in (state.points, state.log_base, state.log_ratio):
        values[index] = values[index[:, None], parents]
    state.log_weight[index] = -boost.gather(-1, parents)
    return chosen * log_ratio.amax(-1) + log_weight.logsumexp(-1)


def _sweep(
    bridge: Bridge,
    state: _State,
    free: Tensor,
    tied: Tensor | None,
    mixtures: dict[int, Mixture],
    stream: Stream,
) -> Tensor:
    """One Metropolis step of every particle, by one of the two moves.

    Returns how many each move proposed and had accepted, and how far those travelled.
    """
    half = state.points.shape[1] // 2
    tally = state.pace.new_zeros(3, *state.pace.shape)
    first_share = (state.pace[:, :1] / state.pace.sum(-1, keepdim=True)).clamp(
        _LEAST_SHARE, 1 - _LEAST_SHARE
    )
    step = state.log_step.exp()
    for moving, resting in ((slice(half), slice(half, None)), (slice(half, None), slice(half))):
        whole, guides = state.points[:, moving], state.points[:, resting, free]
        points = whole[..., free]
        one = crank_nicolson(points, guides, step[:, :1], stream, tied)
        other = differential_evolution(points, guides, step[:, 1:], stream)
        for row, problem in enumerate(state.problem.tolist() if mixtures else ()):
            if problem in mixtures:
                arrived = bool(state.power[row] == 1)
                moved = within_mixture(
                    points[row], mixtures[problem], step[row, :1], arrived, stream
                )
                one.points[row], one.log_correction[row] = moved.points, moved.log_correction
        first = stream.uniform(*points.shape[:2]) < first_share
        trial = whole.clone()
        trial[..., free] = torch.where(first.unsqueeze(-1), one.points, other.points)
        log_base, log_ratio = _evaluate(bridge, trial, state.problem)
        gain = log_base - state.log_base[:, moving] + torch.where(first, one.log_correction, 0.0)
        gain += state.power[:, None] * (log_ratio - state.log_ratio[:, moving])
        accept = stream.uniform(*gain.shape).log() < gain
        state.points[:, moving] = torch.where(accept.unsqueeze(-1), trial, whole)
        state.log_base[:, moving] = torch.where(accept, log_base, state.log_base[:, moving])
        state.log_ratio[:, moving] = torch.where(accept, log_ratio, state.log_ratio[:, moving])
        distance = torch.where(first, one.distance, other.distance)
        outcome = torch.stack([torch.ones_like(distance), accept, accept * distance])
        tally += torch.stack([(outcome * first).sum(-1), (outcome * ~first).sum(-1)], -1)
    return tally


def _tune(state: _State, tally: Tensor) -> None:
    """Steer each move's step towards its acceptance rate, and favour the move that travels."""
    proposed, accepted, travelled = tally
    state.log_step += 2 * (accepted - _ACCEPTANCE * proposed) / (proposed + 8)
    state.log_step.clamp_(_LEAST_LOG_STEP, 0)
    state.pace = state.pace.lerp((travelled + 1e-6) / (proposed + 1), _PACE_UPDATE)
    state.travel += travelled.sum(-1) / state.points.shape[1]
    state.sweeps += 1
