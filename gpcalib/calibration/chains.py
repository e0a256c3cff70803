"""The default sampler: a Pyro kernel that runs many chains at once and tunes itself."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from gpcalib.calibration.potential import Potential
from gpcalib.numerics.hamiltonian import trajectory
from gpcalib.numerics.mixture import fit_mixture
from gpcalib.numerics.random import Stream, resolve_seed, substream
from gpcalib.numerics.tempering import temper

__all__ = ["STARTS", "Likeness", "ManyChains", "explore"]

Likeness = Callable[[dict[str, Tensor]], Callable[[], Any]]

STARTS = 16
_PARTICLES = 512
_JUMPS_AHEAD = 512
_MAX_JUMPS = 20
_MAX_LEAPFROGS = 48
_LIKENESS_ERROR = 0.6  # nats


def explore(
    potential: Potential, stream: Stream, seed: int, on_sweep: Callable[[], object]
) -> Tensor:
    """Particles that cover the posterior's modes, by tempering from the prior."""

    def bridge(points: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        on_sweep()
        log_prior, log_likelihood, _ = potential(points[0])
        return log_prior[None], log_likelihood[None]

    dear = potential.chunk < 64 and potential.size < 20
    start = potential.draw(_PARTICLES // 2 if dear else _PARTICLES, seed)[None]
    draws = temper(bridge, start, stream, snapshots=2, patience=8)[0]
    return draws.transpose(0, 1).flatten(0, 1)


class ManyChains(MCMCKernel):
    """Use as `MCMC(ManyChains(model), num_samples, warmup_steps)`; draws are `draw x chain x ...`.

    Set-up tempers a population from the prior and fits a mixture to it. Each step then proposes
    jumps to fresh draws from the mixture, which also move between modes. Where jumps are seldom
    accepted, each step also follows a Hamiltonian trajectory.

    Args:
        model: a Pyro model whose sites broadcast over one leading batch dimension.
        copies: how many chains leave each of 16 starting points. Joined end to end, they make one
            chain for the diagnostics, which is Margossian and others' nested R-hat.
        chunk: the largest batch to give the model.
        likeness: given posterior draws by site, returns a cheaper model with the same sites. It
            may steer the trajectories; the model itself still accepts or rejects them.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        copies: int = 1,
        seed: int | None = 0,
        chunk: int = 256,
        device: torch.device | str = "cpu",
        likeness: Likeness | None = None,
        on_step: Callable[[], object] = lambda: None,
    ) -> None:
        self.likeness = likeness
        self.model, self.chains, self.chunk, self.on_step = model, STARTS * copies, chunk, on_step
        self.seed, self.device = resolve_seed(seed), torch.device(device)
        self.stream = Stream(substream(self.seed, 0), self.device)
        self.transforms: dict[str, Any] = {}
        self.hamiltonian, self.log_step = False, 0.0
        self.history: list[Tensor] = []
        self._jumps: list[tuple[Tensor, Tensor]] = []

    @property
    def position(self) -> Tensor:
        """Each chain's unconstrained coordinates."""
        return self.state[:, 2 : 2 + self.potential.size]

    @property
    def initial_params(self) -> dict[str, Tensor]:
        return self.potential.unpack(self.state[:, self.potential.size + 2 :])

    @initial_params.setter
    def initial_params(self, _: Any) -> None:
        raise ValueError("ManyChains finds its own starting points, by tempering")

    @torch.no_grad()
    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        """A second run continues the chains of the first."""
        if self.history:
            return
        self.potential = Potential(partial(self.model, *args, **kwargs), self.chunk, self.device)
        self.particles = explore(self.potential, self.stream, substream(self.seed, 1), self.on_step)
        self.mixture = fit_mixture(self.particles)
        weights = self.particles.new_zeros(len(self.particles))
        starts = self._states(self.particles[self.stream.resample(weights, STARTS)])
        self.state = starts.repeat_interleave(self.chains // STARTS, 0)
        trials = max(4, _JUMPS_AHEAD // self.chains)
        rate = sum(self._jump().double().mean() for _ in range(trials)) / trials
        self.jumps = 1
        self.work_harder(0.7 / max(float(rate), 1e-3))

    @torch.no_grad()
    def sample(self, params: Any) -> dict[str, Tensor]:
        for _ in range(self.jumps):
            self._jump()
        if self.hamiltonian:
            self._glide()
        self.history.append(self.position.clone())
        self.on_step()
        return self.initial_params

    @torch.no_grad()
    def refit(self) -> None:
        """Learn from the chains so far. The particles stay in, so that no mode is forgotten."""
        visited = torch.stack(self.history[len(self.history) // 4 :], 1).flatten(0, 1)
        visited = visited[:: math.ceil(len(visited) / 3072)]
        halves = zip(visited.chunk(2), self.particles.chunk(2), strict=True)
        self.mixture = fit_mixture(torch.cat([part for half in halves for part in half]))
        self.state = self._states(self.position)
        self._jumps.clear()
        if self.hamiltonian:
            self._tune(1 + 64 // self.chains)

    @torch.no_grad()
    def work_harder(self, times: float) -> None:
        """Make more jumps in each step, and turn to trajectories once those would cost less.

        Jumps are evaluated in large batches, so they are the cheaper unless there are many
        dimensions, where they leave chains stranded.
        """
        self.jumps = max(self.jumps, round(self.jumps * times))
        if self.hamiltonian or self.jumps > _MAX_JUMPS / (1 + (self.potential.size / 16) ** 3):
            self.jumps = 1
            if not self.hamiltonian:
                self.hamiltonian, self.log_step = True, -0.25 * math.log(self.potential.size)
                self._choose_forces()
                self._tune(5 + 160 // self.chains)

    def _choose_forces(self) -> None:
        """The likeness steers the trajectories if it follows the posterior closely."""
        self.forces = self.potential
        if self.likeness is not None:
            sample = self.particles[:: len(self.particles) // 64]
            _, exact, values = self.potential(sample)
            cheap = Potential(self.likeness(self.potential.unpack(values)), self.chunk, self.device)
            if (exact - cheap(sample).log_likelihood).std() < _LIKENESS_ERROR:
                self.forces = cheap

    def _states(self, z: Tensor) -> Tensor:
        """Rows of: log density, its excess over the mixture's, z, and the sites' values."""
        log_prior, log_likelihood, values = self.potential(z)
        log_density = (log_prior + log_likelihood).nan_to_num(-math.inf, -math.inf, -math.inf)
        excess = log_density - self.mixture.log_prob(z)
        return torch.cat([log_density[:, None], excess[:, None], z, values], -1)

    def _jump(self) -> Tensor:
        if not self._jumps:
            # These proposals do not depend on the state, so many steps share one evaluation.
            count = self.chains * math.ceil(_JUMPS_AHEAD / self.chains)
            trials = self._states(self.mixture.sample(count, self.stream))
            thresholds = trials[:, 1] - self.stream.uniform(len(trials)).log()
            self._jumps = list(
                zip(*(t.split(self.chains) for t in (trials, thresholds)), strict=True)
            )
        trial, threshold = self._jumps.pop()
        accept = self.state[:, 1] < threshold
        self.state = torch.where(accept[:, None], trial, self.state)
        return accept

    def _glide(self) -> float:
        """One trajectory in every chain; returns the mean acceptance probability."""
        step = math.exp(self.log_step)
        leapfrogs = min(math.ceil(2.0 / step), _MAX_LEAPFROGS)
        # Unequal steps let a chain out of narrow necks, and avoid periodic orbits.
        steps = step * (1.2 - self.stream.uniform(self.chains, 1).square())
        z, factor = self.position, self.mixture.within_factor()
        z, gain = trajectory(self.forces.log_density, z, factor, steps, leapfrogs, self.stream)
        trial = self._states(z)
        chance = (gain + trial[:, 0] - self.state[:, 0]).nan_to_num(-math.inf).clamp_max(0).exp()
        accept = self.stream.uniform(self.chains) < chance
        self.state = torch.where(accept[:, None], trial, self.state)
        return float(chance.mean())

    def _tune(self, rounds: int) -> None:
        for index in range(rounds):
            self.log_step += 2 * (self._glide() - 0.72) / (1 + index / 3)
            self.log_step = min(max(self.log_step, -7.0), 0.3)
            self.on_step()
