"""Sampling any Pyro model: `sample`, and the same chains as a kernel for Pyro's `MCMC`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from gpcalib.calibration.funnel import funnel_move
from gpcalib.calibration.nuts import NutsChains
from gpcalib.calibration.potential import Potential
from gpcalib.calibration.program import Program
from gpcalib.data.names import check_choice, check_count
from gpcalib.numerics.progress import progress_bar
from gpcalib.numerics.random import Stream, resolve_seed, substream
from gpcalib.samplers.adaptive import Converged, Runner, SamplerRecord, converge
from gpcalib.samplers.chains import STARTS, BatchedChains, Hints
from gpcalib.samplers.exploration import Exploration

__all__ = ["Chains", "ManyChains", "sample"]

SurrogateModel = Callable[[dict[str, Tensor]], Callable[[], Any]]

_USUAL_COPIES, _STEERED_COPIES, _MAX_COPIES = 4, 8, 16
_MANY_DIMENSIONS, _COSTLY_BATCH = 16, 100  # from either, a learned density is quicker than a flow
_DRAWS_PER_COPY = 50  # effective ones; every chain must warm up, which more chains would not repay
_TUNING_ESS = 400


class Chains(NamedTuple):
    """By site name: draws `chains x draws x ...` and their diagnostics; then what ran."""

    draws: dict[str, Tensor]
    ess: dict[str, Tensor]
    r_hat: dict[str, Tensor]
    record: SamplerRecord


@torch.inference_mode(False)
def sample(
    model: Callable[[], Any],
    *,
    sampler: str = "chains",
    ess: int = 1600,
    seed: int | None = 0,
    progress: bool | None = None,
    chunk: int = 256,
    likeness: SurrogateModel | None = None,
    device: torch.device | str | None = None,
) -> Chains:
    """Sample a Pyro model, such as one that extends `calibration_program`.

    Goes on until independent populations find the same modes, and the site `theta` (or, without
    one, every site) has the effective sample size `ess` and a split R-hat below
    max(1.01, 1 + 16/`ess`). Other sites may reach 1.05. Returns `Chains`.

    Args:
        model: takes no arguments. It is far faster if it broadcasts over a batch dimension to the
            left of its plates; a model that does not is run one point at a time.
        sampler: `"chains"` for `ManyChains`, or `"nuts"` for four chains of Pyro's own NUTS.
        chunk, likeness: as in `ManyChains`.
        device: where to return the draws. The sampler itself works where the model does.

    Raises:
        ConvergenceError: if the populations or the chains still disagree at the greatest effort.
    """
    check_choice(sampler, ("chains", "nuts"), "sampler")
    ess, seed = check_count(ess, "ess", 100, 1_000_000), resolve_seed(seed)
    potential = _potential(model, chunk)
    with progress_bar("Sampling", None, progress) as bar:
        found = _converge(model, potential, sampler, ess, None, seed, likeness, bar.update)
    draws, sizes, r_hat = (potential.unpack(figures.to(device)) for figures in found[:3])
    sizes, r_hat = ({name: v.flatten() for name, v in each.items()} for each in (sizes, r_hat))
    return Chains(draws, sizes, r_hat, found.record)


class ManyChains(MCMCKernel):
    """Use as `MCMC(ManyChains(model), num_samples, warmup_steps)`; draws are `draw x chain x ...`.

    Each run starts afresh. It tempers independent populations from the prior until they find the
    same modes, and tunes the chains until they mix. Each step then proposes jumps to fresh draws
    from a mixture, and follows a Hamiltonian trajectory if those are seldom accepted.

    Args:
        model: any Pyro model, as in `sample`. It gets the arguments of `mcmc.run`.
        copies: how many chains leave each of 16 starting points.
        chunk: the largest batch to give the model, which bounds the memory.
        device: where to return the draws.
        likeness: given posterior draws by site, returns a cheaper surrogate with the same sites.
            It may steer the trajectories; the model itself still accepts or rejects them.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        copies: int = 1,
        seed: int | None = 0,
        chunk: int = 256,
        device: torch.device | str | None = None,
        likeness: SurrogateModel | None = None,
        on_step: Callable[[], object] = lambda: None,
    ) -> None:
        self.model, self.copies = model, check_count(copies, "copies", 1, 4096)
        self.seed, self.chunk, self.device = resolve_seed(seed), chunk, device
        self.surrogate, self.on_step = likeness, on_step
        self.transforms: dict[str, Any] = {}

    @property
    def initial_params(self) -> dict[str, Tensor]:
        return self.potential.unpack(self.chains.values.to(self.device))

    @initial_params.setter
    def initial_params(self, _: Any) -> None:
        raise ValueError("ManyChains finds its own starting points, by tempering")

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        model = partial(self.model, *args, **kwargs) if args or kwargs else self.model
        self.potential, self.seed = _potential(model, self.chunk), substream(self.seed, 0)
        options = _TUNING_ESS, self.copies, self.seed, self.surrogate, self.on_step
        self.chains: Any = _converge(model, self.potential, "chains", *options).runner

    @torch.no_grad()
    def sample(self, params: Any) -> dict[str, Tensor]:
        self.chains.step()
        return self.initial_params


def _potential(model: Callable[[], Any], chunk: int) -> Potential:
    chunk = check_count(chunk, "chunk", 1, 2**30)
    if isinstance(model, Program):
        return Potential(model.sites, chunk, model.batch)
    return Potential(model, chunk)


@torch.no_grad()
def _converge(
    model: Callable[[], Any],
    potential: Potential,
    sampler: str,
    ess: int,
    copies: int | None,
    seed: int,
    surrogate: SurrogateModel | None,
    on_step: Callable[[], object],
) -> Converged:
    def forces(values: Tensor) -> Potential:
        assert surrogate is not None
        return Potential(surrogate(potential.unpack(values)), potential.chunk)

    def start(exploration: Exploration) -> Runner:
        own = substream(seed, 0, len(exploration.draws))
        if sampler == "nuts":
            return NutsChains(potential, exploration, own, on_step)
        hints = Hints(forces if surrogate else None)
        if isinstance(model, Program):
            steers = potential.size >= _MANY_DIMENSIONS or potential.batch < _COSTLY_BATCH
            hints = hints._replace(move=funnel_move(model, exploration.draws), steers=steers)
        affordable = max(potential.batch // STARTS, min(potential.batch // 4, _USUAL_COPIES))
        most = min(_MAX_COPIES, affordable)
        if hints.steers or potential.size >= _MANY_DIMENSIONS:
            most = _STEERED_COPIES
        count = copies or max(1, min(most, ess // _DRAWS_PER_COPY))
        return BatchedChains(
            potential, exploration, count, ess, Stream(own, potential.device), hints, on_step
        )

    labels = [name for name, site in potential.sites.items() for _ in range(site.value.numel())]
    reported = model.reported if isinstance(model, Program) else ("theta",)
    main = [name in reported or "theta" not in labels for name in labels]
    options = labels, torch.tensor(main, device=potential.device), ess, seed, on_step
    found = converge(potential, start, *options)
    # A model may broadcast at draws from the prior and not in the posterior, by branching on them.
    return (
        found if potential.verify(found.runner.position) else converge(potential, start, *options)
    )
