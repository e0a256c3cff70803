"""Pyro's own NUTS, as chains that `converge` can run."""

from collections.abc import Callable

import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor

from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.linalg import cholesky, covariance_of, whiten
from gpcalib.numerics.parallel import LIBRARY_LOCK
from gpcalib.numerics.random import seeded, substream
from gpcalib.samplers.exploration import MOST_MISSED, Exploration, missed_mass
from gpcalib.samplers.target import Target

__all__ = ["NutsChains"]

_WARM_UP = 100
_SEPARATED = "NUTS cannot move between this posterior's separate modes; use the default sampler"
_HOPELESS = 10  # times the draws so far; chains that need more are in different modes


class NutsChains:
    """Started from tempered particles, in coordinates that those whiten."""

    name, moves, count = "nuts", "NUTS", 4

    def __init__(
        self, target: Target, exploration: Exploration, seed: int, on_step: Callable[[], object]
    ) -> None:
        self.target, self.exploration, self.seed, self.on_step = target, exploration, seed, on_step
        particles = exploration.draws
        self.centre, self.factor = particles.mean(0), cholesky(covariance_of(particles))
        starts = particles[:: len(particles) // self.count] - self.centre
        self.ends = whiten(self.factor, starts.mT).mT
        self.visited = particles.new_empty(self.count, 0, target.size)

    @property
    def position(self) -> Tensor:
        return self.visited[:, -1]

    def first_length(self, ess: int) -> int:
        return ess // 2

    def _energy(self, params: dict[str, Tensor]) -> Tensor:
        return -self.target((self.centre + self.factor @ params["z"])[None]).log_density[0]

    def _chain(self, start: Tensor, length: int) -> Tensor:
        self.seed = substream(self.seed, 0)
        kernel = NUTS(potential_fn=self._energy)
        mcmc = MCMC(kernel, length, _WARM_UP, {"z": start}, disable_progbar=True)
        with LIBRARY_LOCK, seeded(self.seed, start.device), torch.enable_grad():
            mcmc.run()
        self.on_step()
        return mcmc.get_samples()["z"]

    def run(self, length: int) -> Tensor:
        white = torch.stack([self._chain(end, length) for end in self.ends])
        self.ends, z = white[:, -1].clone(), self.centre + white @ self.factor.mT
        self.visited = torch.cat([self.visited, z], 1)
        # Chains that all began in one mode would agree, so R-hat alone is not enough.
        if missed_mass(self.exploration.modes, self.visited, self.exploration.draws) > MOST_MISSED:
            raise ConvergenceError(_SEPARATED)
        return self.target(z.flatten(0, 1)).values.view(self.count, 1, length, -1)

    def adapt(self, round_: int, shortfall: float) -> None:
        if round_ >= 1 and shortfall > _HOPELESS:
            raise ConvergenceError(_SEPARATED)

    def missed(self) -> float:
        modes, populations = self.exploration.modes, self.exploration.populations
        return missed_mass(modes, populations, self.visited.flatten(0, 1))
