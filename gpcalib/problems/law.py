"""A physical law with one real effect that its simulator omits, and experiments on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import pandas as pd
import torch
from scipy.optimize import brentq
from scipy.stats import qmc
from torch import Tensor

from gpcalib.emulation.base import Emulator
from gpcalib.emulation.fit import fit_emulator
from gpcalib.emulation.wrappers import as_emulator
from gpcalib.numerics.random import Stream, evenly_spread, resolve_seed, sobol, substream

__all__ = ["Law", "Trial", "law", "solve_ode"]

Formula = Callable[..., Sequence[Tensor]]
Ranges = Mapping[str, tuple[float, float]]

_RUNS_PER_COLUMN = 15
_SETTINGS = 10  # for one input; five more for each further one
_RIVAL_SIZE = 0.1
_WEAKEST, _DOUBLINGS = 2.0**-12, 24  # the search for an effect's strength


class Trial(NamedTuple):
    """An experiment whose answer is known. `y` holds every response, with noise of `noise_sd`."""

    truth: Tensor
    x: pd.DataFrame | None
    y: pd.DataFrame
    noise_sd: dict[str, float]
    discrepancy_sd: dict[str, float]  # δ's root mean square over the inputs' ranges


@dataclass(frozen=True)
class Law:
    """A physical law whose simulator omits one real effect. `gpcalib.problems.LAWS` holds them.

    The *size* of an effect is the worst response's root mean square δ, over its spread.

    Attributes:
        formula: takes the inputs and parameters in order, then the strengths of the `omitted`
            effect and of a `rival` one, which is plausible and wrong. It returns the responses.
        set_aside: whether the law played no part in choosing gpcalib's defaults.
    """

    formula: Formula
    field: str
    omitted: str
    inputs: Ranges
    parameters: Ranges
    responses: Sequence[str]
    rival: str | None = None
    set_aside: bool = False

    @property
    def name(self) -> str:
        return self.formula.__name__

    def respond(self, x: Tensor, theta: Tensor, effect: float = 0, rival: float = 0) -> Tensor:
        """From `... x d` and `... x r` to `... x m`. With no strengths, it is the simulator."""
        columns = torch.broadcast_tensors(*x.unbind(-1), *theta.unbind(-1))
        strengths = (effect, rival) if self.rival else (effect,)
        return torch.stack(torch.broadcast_tensors(*self.formula(*columns, *strengths)), -1)

    @cached_property
    def spread(self) -> Tensor:
        """Each response's sd over the ranges."""
        return self.emulator().scale

    def emulator(self, *, fitted: bool = False, rival: bool = False, seed: int = 0) -> Emulator:
        """The simulator or its rival: exact, or fitted to 15 Latin hypercube runs a column.

        The rival's effect has a size of 10% at the centre of the ranges, whatever reality's is.
        """
        if rival and not self.rival:
            raise ValueError(f"{self.name} has no rival")
        centre = _spread_over(self.parameters, torch.tensor(0.5))
        source = partial(self.respond, rival=self.strength(centre, _RIVAL_SIZE, 1) if rival else 0)
        if not fitted:
            return as_emulator(
                source, inputs=self.inputs, parameters=self.parameters, responses=self.responses
            )
        ranges, d = {**self.inputs, **self.parameters}, len(self.inputs)
        design = qmc.LatinHypercube(len(ranges), seed=seed).random(_RUNS_PER_COLUMN * len(ranges))
        x, theta = _spread_over(ranges, torch.tensor(design)).tensor_split([d], -1)
        return fit_emulator(
            _table(x, self.inputs),
            _table(theta, self.parameters),
            _table(source(x, theta), self.responses),
            progress=False,
        )

    def trial(self, size: float, *, noise: float = 0.01, seed: int | None = 0) -> Trial:
        """Measure reality at evenly spread settings, for a θ from the inner 90% of each range.

        Args:
            size: of the omitted effect. Where it cannot be so large, it is as large as it gets.
            noise: the noise's sd, as a share of each response's spread.
        """
        seed, d = resolve_seed(seed), len(self.inputs)
        stream = Stream(substream(seed, *self.name.encode()), torch.device("cpu"))
        truth = _spread_over(self.parameters, 0.05 + 0.9 * stream.uniform(len(self.parameters)))
        effect = self.strength(truth, size, 0)
        count = _SETTINGS // 2 * (1 + d) if d else 1
        x = _spread_over(self.inputs, evenly_spread(count, d, seed))
        y = self.respond(x, truth.expand(count, -1), effect)
        y = y + noise * self.spread * stream.normal(*y.shape)
        sds = noise * self.spread, self._departure(truth, effect, 0)
        return Trial(
            truth,
            _table(x, self.inputs),
            _table(y, self.responses),
            *(dict(zip(self.responses, sd.tolist(), strict=True)) for sd in sds),
        )

    def _departure(self, theta: Tensor, effect: float, rival: float) -> Tensor:
        x = _spread_over(self.inputs, sobol(128, len(self.inputs), seed=0))
        theta = theta.expand(len(x), -1)
        change = self.respond(x, theta, effect, rival) - self.respond(x, theta)
        return change.square().mean(0).sqrt()

    def strength(self, theta: Tensor, size: float, which: int = 0) -> float:
        """The least at which the omitted effect (0) or the rival's (1) has this size."""

        def excess(strength: float) -> float:
            departure = self._departure(theta, strength * (1 - which), strength * which)
            return float((departure / self.spread).max()) - size

        low, high = 0.0, _WEAKEST
        for _ in range(_DOUBLINGS):
            if not (found := excess(high)) < 0:
                return brentq(excess, low, high) if found >= 0 else low
            low, high = high, 2 * high
        return low


def law(
    field: str,
    omitted: str,
    inputs: Ranges,
    parameters: Ranges,
    responses: Sequence[str],
    *,
    rival: str | None = None,
    set_aside: bool = False,
) -> Callable[[Formula], Law]:
    """Decorates a formula."""
    described = field, omitted, inputs, parameters, tuple(responses), rival, set_aside
    return lambda formula: Law(formula, *described)


def solve_ode(
    rates: Callable[..., Sequence[Tensor]],
    start: Sequence[Tensor | float],
    time: Tensor,
    steps: int = 12,
) -> Sequence[Tensor]:
    """The state at `time`, by the classical Runge–Kutta method. `rates` takes the state's parts."""

    def change(state: Tensor) -> Tensor:
        return torch.stack(list(rates(*state))) * step

    state, step = torch.stack([part + 0 * time for part in start]), time / steps
    for _ in range(steps):
        first = change(state)
        second = change(state + first / 2)
        third = change(state + second / 2)
        state = state + (first + change(state + third)) / 6 + (second + third) / 3
    return state.unbind()


def _spread_over(ranges: Ranges, unit: Tensor) -> Tensor:
    low, high = torch.tensor(list(ranges.values()), dtype=torch.float64).reshape(-1, 2).mT
    return low + unit * (high - low)


def _table(values: Tensor, names: Ranges | Sequence[str]) -> pd.DataFrame | None:
    return pd.DataFrame(values.numpy(), columns=list(names)) if names else None
