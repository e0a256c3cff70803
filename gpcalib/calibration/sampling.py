"""Running a Pyro model's chains until their diagnostics pass."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor

from gpcalib.calibration.chains import STARTS, Likeness, ManyChains, explore
from gpcalib.calibration.potential import Potential
from gpcalib.data.names import check_choice, check_count
from gpcalib.numerics.convergence import diagnose
from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.gaussian import cholesky, covariance_of
from gpcalib.numerics.parallel import LIBRARY_LOCK, progress_bar
from gpcalib.numerics.random import Stream, resolve_seed, seeded, substream

__all__ = ["Chains", "sample"]

_MAX_ROUNDS = 12
_NUISANCE_R_HAT = 1.05


class Chains(NamedTuple):
    """Each by site name: draws `chains x draws x ...`, and their diagnostics."""

    draws: dict[str, Tensor]
    ess: dict[str, Tensor]
    r_hat: dict[str, Tensor]


@torch.inference_mode(False)
def sample(
    model: Callable[[], Any],
    *,
    sampler: str = "chains",
    ess: int = 1600,
    seed: int | None = 0,
    progress: bool | None = None,
    chunk: int = 256,
    likeness: Likeness | None = None,
    device: torch.device | str = "cpu",
) -> Chains:
    """Sample a Pyro model, such as one that extends `calibration_program`.

    Goes on until the site `theta` (or, without one, every site) has the effective sample size
    `ess` and a split R-hat below max(1.01, 1 + 16/`ess`). Other sites may reach 1.05.

    Args:
        model: takes no arguments, and broadcasts over one leading batch dimension of its sites.
        sampler: `"chains"` for `ManyChains`, or `"nuts"` for four chains of Pyro's own NUTS.
        chunk, likeness: as in `ManyChains`.

    Raises:
        ConvergenceError: if the diagnostics still fail after many rounds.
    """
    check_choice(sampler, ("chains", "nuts"), "sampler")
    ess, seed = check_count(ess, "ess", 100, 1_000_000), resolve_seed(seed)
    with LIBRARY_LOCK, progress_bar("Sampling", None, progress) as bar:
        device = torch.device(device)
        runner: _Jumping | _Nuts
        if sampler == "chains":
            options: dict[str, Any] = {"likeness": likeness, "on_step": bar.update}
            # Many short chains share the cost of each call, but every one of them must warm up.
            options["copies"] = max(1, min(16, ess // 50, chunk // STARTS))
            runner = _Jumping(ManyChains(model, seed=seed, chunk=chunk, device=device, **options))
        else:
            runner = _Nuts(Potential(model, chunk, device), seed, bar.update)
        kept: list[dict[str, Tensor]] = []
        length = runner.first_length(ess)
        for round_ in range(_MAX_ROUNDS):
            kept.append(runner.run(length))
            # Early rounds had the poorest proposals, and can hold long spells in one place.
            kept = kept[-3:]
            draws = {name: torch.cat([part[name] for part in kept], 1) for name in kept[0]}
            chains = _diagnosed({name: runner.joined(value) for name, value in draws.items()})
            shortfall, worst = _shortfall(chains, ess)
            if shortfall <= 1:
                return chains
            bar.set_postfix_str(worst, refresh=False)
            so_far = next(iter(draws.values())).shape[1]
            length = math.ceil(so_far * min(max(1.2 * shortfall - 1, 0.4), 1.5))
            length = min(length, 32 * runner.first_length(ess))
            runner.adapt(round_, shortfall)
    raise ConvergenceError(
        f"the chains did not mix: {worst}. The posterior may be a very thin curved ridge; "
        "hold one of the parameters that trade off fixed, or narrow its prior"
    )


def _diagnosed(draws: dict[str, Tensor]) -> Chains:
    flat = [value.reshape(*value.shape[:2], -1) for value in draws.values()]
    sizes = [value.shape[-1] for value in flat]
    ess, r_hat = (
        dict(zip(draws, figures.split(sizes), strict=True))
        for figures in diagnose(torch.cat(flat, -1))
    )
    return Chains(draws, ess, r_hat)


def _shortfall(chains: Chains, ess: int) -> tuple[float, str]:
    """About how many times longer the chains must be, and the site that says so."""
    needs = []
    for name in chains.draws:
        main = name == "theta" or "theta" not in chains.draws
        limit = max(1.01, 1 + 16 / ess)
        limit = limit if main else max(limit, _NUISANCE_R_HAT)
        least = float(chains.ess[name].nan_to_num(1e-9).min())
        r_hat = float(chains.r_hat[name].nan_to_num(math.inf).max())
        need = max((r_hat - 1) / (limit - 1), ess / least if main else 0)
        needs.append((need, f"{name} has effective sample size {least:.0f} and R-hat {r_hat:.3f}"))
    return max(needs)


def _run(kernel: Any, length: int, warm_up: int = 0, start: Any = None) -> dict[str, Tensor]:
    mcmc = MCMC(kernel, length, warm_up, start, disable_progbar=True)
    mcmc.run()
    return mcmc.get_samples()


class _Jumping:
    def __init__(self, kernel: ManyChains) -> None:
        self.kernel = kernel

    def first_length(self, ess: int) -> int:
        return math.ceil(2 * ess / self.kernel.chains) + 4

    def run(self, length: int) -> dict[str, Tensor]:
        warm_up = 0 if self.kernel.history else 6
        draws = _run(self.kernel, length, warm_up)
        return {name: value.transpose(0, 1) for name, value in draws.items()}

    def joined(self, draws: Tensor) -> Tensor:
        return draws.unflatten(0, (STARTS, -1)).flatten(1, 2)

    def adapt(self, round_: int, shortfall: float) -> None:
        self.kernel.refit()
        self.kernel.work_harder(min(max(shortfall / 3, 1), 3) * (1 + round_ / 2))


class _Nuts:
    """Pyro's NUTS, started from tempered particles, in coordinates that they whiten."""

    def __init__(self, potential: Potential, seed: int, on_step: Callable[[], object]) -> None:
        self.potential, self.seed, self.on_step = potential, seed, on_step
        with torch.no_grad():
            particles = explore(
                potential, Stream(seed, potential.device), substream(seed, 1), on_step
            )
        self.centre, self.factor = particles.mean(0), cholesky(covariance_of(particles))
        starts = particles[:: len(particles) // 4] - self.centre
        self.ends = torch.linalg.solve_triangular(self.factor, starts.mT, upper=False).mT

    def first_length(self, ess: int) -> int:
        return ess // 2

    def _energy(self, params: dict[str, Tensor]) -> Tensor:
        return -self.potential.log_density((self.centre + self.factor @ params["z"])[None])[0]

    def run(self, length: int) -> dict[str, Tensor]:
        chains = []
        for end in self.ends:
            self.seed = substream(self.seed, 0)
            with seeded(self.seed, end.device), torch.enable_grad():
                chains.append(_run(NUTS(potential_fn=self._energy), length, 100, {"z": end})["z"])
            self.on_step()
        white = torch.stack(chains)
        self.ends = white[:, -1].clone()
        with torch.no_grad():
            values = self.potential(self.centre + white.flatten(0, 1) @ self.factor.mT).values
        return self.potential.unpack(values.unflatten(0, white.shape[:2]))

    def joined(self, draws: Tensor) -> Tensor:
        return draws

    def adapt(self, round_: int, shortfall: float) -> None:
        if round_ >= 2 and shortfall > 10:
            raise ConvergenceError(
                "the NUTS chains disagree, as they do on separated modes; use the default sampler"
            )
