"""Sequential Monte Carlo for many densities at once, from cold starts and without gradients.

Each problem moves from a base density to base × ratio along its own temperatures. Particles move by
t-preconditioned Crank–Nicolson steps, which are nearly independent draws from a unimodal target,
and by differential evolution, which scales itself within separated modes and jumps between them.
Each half of a population takes its proposals from the other half, so the moves are exact.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.gaussian import cholesky, covariance_of, inverse_root
from gpcalib.numerics.parallel import checkpoint
from gpcalib.numerics.random import Stream

__all__ = ["Bridge", "Gibbs", "temper"]

Bridge = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps points `b x particles x dimension`, and their `b` problems, to log base and log ratio."""

_DOF = 8
_KEPT_SHARE = 0.5  # of the effective sample size, at each rise in temperature
_TRAVEL_PER_STAGE = 0.6  # in autocorrelation times
_CLIMB = 0.3  # in sds of the log density
_SWEEPS_PER_REFRESH = 3
_MAX_SWEEPS = 20_000


class Gibbs(NamedTuple):
    """The caller's own move for some of the coordinates, which the population's moves then skip.

    `refresh(points, problems, powers)` must leave each tempered density invariant. It returns the
    new points, with their log base and log ratio.
    """

    others: Tensor  # the coordinates that it leaves alone
    refresh: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


@dataclass
class _Populations:
    """The problems that are still running; every field has one row for each."""

    problem: Tensor
    points: Tensor
    log_base: Tensor
    log_ratio: Tensor
    power: Tensor
    log_step: Tensor  # of the two moves
    pace: Tensor  # recent travel per proposal of the two moves
    travel: Tensor
    sweeps: Tensor
    taken: Tensor
    level: Tensor  # the mean log density when this spell of moves began

    def log_density(self) -> Tensor:
        return self.log_base + self.power[:, None] * self.log_ratio

    def select(self, index: Tensor) -> "_Populations":
        return _Populations(*(getattr(self, field.name)[index] for field in fields(self)))


def temper(
    bridge: Bridge,
    start: Tensor,
    stream: Stream,
    *,
    snapshots: int = 1,
    patience: int = 2000,
    gibbs: Gibbs | None = None,
) -> Tensor:
    """Draws from each target, `problems x snapshots x particles x dimension`.

    `start` holds draws from the base, `problems x particles x dimension`. Snapshots lie about one
    autocorrelation time apart, or `patience` sweeps where the moves are slower than that.
    """
    free = torch.arange(start.shape[-1], device=start.device) if gibbs is None else gibbs.others
    count, dimension = len(start), len(free)
    problem = torch.arange(count, device=start.device)
    log_base, log_ratio = _evaluate(bridge, start, problem)
    if not log_ratio.isfinite().any(-1).all():
        raise ConvergenceError("the likelihood is zero or undefined at every draw from the prior")
    zeros = start.new_zeros(count)
    steps = start.new_tensor([1.0, 1.7 / dimension**0.5]).clamp_max(1).log().repeat(count, 1)
    pace = start.new_tensor([0.5, 0.05]).repeat(count, 1)
    state = _Populations(
        problem, start.clone(), log_base, log_ratio, zeros.clone(), steps, pace,
        zeros + torch.inf, zeros.clone(), torch.zeros_like(problem), zeros + torch.inf,
    )  # fmt: skip
    draws = start.new_empty(count, snapshots, *start.shape[1:])

    for sweep in range(_MAX_SWEEPS):
        checkpoint()
        arrived = state.power == 1
        needed = torch.where(arrived, 1.0 + 0.5 * (state.taken == 0), _TRAVEL_PER_STAGE)
        rested = (state.travel >= needed) | (state.sweeps >= patience)
        if rested.any():
            state.travel[rested], state.sweeps[rested] = 0, 0
            # A population whose density is still climbing lags behind its target, and moves on.
            density = state.log_density()
            lagging = density.mean(-1) > state.level + _CLIMB * density.std(-1)
            _raise_power(state, (rested & ~lagging & ~arrived).nonzero().squeeze(-1), stream)
            state.level = torch.where(rested, state.log_density().mean(-1), state.level)
            ready = rested & ~lagging & arrived
            draws[state.problem[ready], state.taken[ready]] = state.points[ready]
            state.taken += ready
            if (state.taken == snapshots).any():
                state = state.select(state.taken < snapshots)
                if not len(state.problem):
                    return draws
        if gibbs is not None and sweep % _SWEEPS_PER_REFRESH == 0:
            refreshed = gibbs.refresh(state.points, state.problem, state.power)
            state.points, state.log_base, state.log_ratio = refreshed
        _sweep(bridge, state, free, stream)
    raise ConvergenceError(f"tempering did not reach the posterior in {_MAX_SWEEPS} sweeps")


def _evaluate(bridge: Bridge, points: Tensor, problem: Tensor) -> tuple[Tensor, Tensor]:
    log_base, log_ratio = bridge(points, problem)
    return log_base, log_ratio.masked_fill(~(log_base + log_ratio).isfinite(), -torch.inf)


def _raise_power(state: _Populations, index: Tensor, stream: Stream) -> None:
    """Take the largest step that keeps a share of the effective sample size, and resample."""
    if not len(index):
        return
    log_ratio, left = state.log_ratio[index], 1 - state.power[index]
    log_ratio = log_ratio - log_ratio.amax(-1, keepdim=True)
    wanted = _KEPT_SHARE * log_ratio.isfinite().sum(-1, keepdim=True)
    rise = left.clone()
    for spacing, levels in ((256.0, 16), (2.0, 8), (2**0.25, 4)):
        ladder = spacing ** -torch.arange(levels + 1, dtype=left.dtype, device=left.device)
        weight = ((rise[:, None] * ladder)[:, :, None] * log_ratio[:, None]).clamp_min(-99).exp()
        too_far = (weight.sum(-1).square() / weight.square().sum(-1) < wanted).sum(-1)
        chosen = rise * ladder[too_far.clamp_max(levels)]
        rise = rise * ladder[(too_far - 1).clamp_min(0)]
    state.power[index] = torch.where(chosen == left, 1.0, state.power[index] + chosen)
    parents = stream.resample(chosen[:, None] * log_ratio, log_ratio.shape[-1])
    for values in (state.points, state.log_base, state.log_ratio):
        values[index] = values[index[:, None], parents]


def _sweep(bridge: Bridge, state: _Populations, free: Tensor, stream: Stream) -> None:
    """One Metropolis step of every particle, then tune the two moves and their shares."""
    half = state.points.shape[1] // 2
    tally = state.pace.new_zeros(3, *state.pace.shape)  # proposed, accepted, travelled
    first_share = (state.pace[:, :1] / state.pace.sum(-1, keepdim=True)).clamp(0.1, 0.9)
    step = state.log_step.exp()
    for moving, resting in ((slice(half), slice(half, None)), (slice(half, None), slice(half))):
        whole, guides = state.points[:, moving], state.points[:, resting, free]
        points = whole[..., free]
        blended, correction = _crank_nicolson(points, guides, step[:, :1], stream)
        shifted, reach = _differential(points, guides, step[:, 1:], stream)
        first = stream.uniform(*points.shape[:2]) < first_share
        trial = whole.clone()
        trial[..., free] = torch.where(first.unsqueeze(-1), blended, shifted)
        log_base, log_ratio = _evaluate(bridge, trial, state.problem)
        gain = log_base - state.log_base[:, moving] + torch.where(first, correction, 0.0)
        gain += state.power[:, None] * (log_ratio - state.log_ratio[:, moving])
        accept = stream.uniform(*gain.shape).log() < gain
        state.points[:, moving] = torch.where(accept.unsqueeze(-1), trial, whole)
        state.log_base[:, moving] = torch.where(accept, log_base, state.log_base[:, moving])
        state.log_ratio[:, moving] = torch.where(accept, log_ratio, state.log_ratio[:, moving])
        distance = torch.where(first, 1 - (1 - step[:, :1].square()).sqrt(), reach.square())
        outcome = torch.stack([torch.ones_like(distance), accept, accept * distance])
        tally += torch.stack([(outcome * first).sum(-1), (outcome * ~first).sum(-1)], -1)

    proposed, accepted, travelled = tally
    state.log_step += 2 * (accepted - 0.22 * proposed) / (proposed + 8)
    state.log_step.clamp_(-12, 0)
    state.pace = 0.7 * state.pace + 0.3 * (travelled + 1e-6) / (proposed + 1)
    state.travel += travelled.sum(-1) / state.points.shape[1]
    state.sweeps += 1


def _crank_nicolson(
    points: Tensor, guides: Tensor, step: Tensor, stream: Stream
) -> tuple[Tensor, Tensor]:
    """A proposal that is reversible for a Student t fitted to `guides`, and its log correction."""
    dimension = points.shape[-1]
    centre, covariance = guides.mean(-2, keepdim=True), covariance_of(guides)
    covariance.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-12).add_(1e-30)
    factor = cholesky(covariance)
    white = (points - centre) @ inverse_root(factor).mT
    radius = _DOF + white.square().sum(-1)
    scale = step * (radius / stream.chi_squared(dimension + _DOF, *radius.shape)).sqrt()
    white = (1 - step.square()).sqrt()[..., None] * white
    white += scale[..., None] * stream.normal(*points.shape)
    correction = (dimension + _DOF) / 2 * ((_DOF + white.square().sum(-1)) / radius).log()
    return centre + white @ factor.mT, correction


def _differential(
    points: Tensor, guides: Tensor, step: Tensor, stream: Stream
) -> tuple[Tensor, Tensor]:
    """Add a multiple of the gap between two guides; a whole gap carries a point to another mode."""
    count, size = guides.shape[:2]
    one = stream.integers(size, *points.shape[:2])
    other = (one + 1 + stream.integers(size - 1, *points.shape[:2])) % size
    rows = torch.arange(count, device=points.device)[:, None]
    chance = stream.uniform(*points.shape[:2])
    reach = torch.where(chance < 0.1, 1.0, step * (0.4 + 0.6 * chance))
    return points + reach[..., None] * (guides[rows, one] - guides[rows, other]), reach
