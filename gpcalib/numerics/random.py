"""Random numbers that come from a seed and leave the global generators alone."""

import secrets
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

__all__ = [
    "Stream",
    "even_share",
    "evenly_spread",
    "resolve_seed",
    "seeded",
    "sobol",
    "sobol_normal",
    "substream",
]

# Torch's random functions that take a generator, and stand-ins for those that do not.
_RANDOM = {
    "_sample_dirichlet", "_standard_gamma", "bernoulli", "bernoulli_", "binomial", "cauchy_",
    "exponential_", "geometric_", "log_normal_", "multinomial", "normal", "normal_", "poisson",
    "rand", "randint", "randn", "random_", "randperm", "uniform_",
}  # fmt: skip
_FILLS = {"rand_like": Tensor.uniform_, "randn_like": Tensor.normal_}


def resolve_seed(seed: int | None) -> int:
    """The seed itself, or a fresh one for `None`."""
    if seed is None:
        return secrets.randbits(32)
    if not isinstance(seed, Integral) or seed < 0:
        raise ValueError(f"seed must be a non-negative integer or None, not {seed!r}")
    return int(seed)


def substream(seed: int, *keys: int) -> int:
    """A seed that is independent of `seed` and of the seeds made with other keys."""
    return int(np.random.SeedSequence(seed, spawn_key=keys).generate_state(1)[0])


class seeded(TorchFunctionMode):
    """Hands a private generator to this thread's random calls, for library code that takes none.

    Seeding the global generator and rewinding it afterwards would make a user's other threads
    repeat their draws.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__()
        self.generators = {
            each.type: torch.Generator(each).manual_seed(seed)
            for each in (torch.device("cpu"), device)
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", None)
        if name in _FILLS:
            func, args, kwargs = _FILLS[name], [torch.empty_like(*args, **kwargs)], {}
        elif name not in _RANDOM or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        given = (each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        device = torch.device(kwargs.get("device") or next(given, torch.get_default_device()))
        return func(*args, **kwargs | {"generator": self.generators[device.type]})


def sobol(count: int, dimension: int, seed: int, skip: int = 0) -> Tensor:
    """Scrambled Sobol points strictly inside the unit cube, `count x dimension`."""
    if dimension == 0:
        return torch.empty(count, 0, dtype=torch.float64)
    engine = torch.quasirandom.SobolEngine(dimension, scramble=True, seed=seed)
    if skip:
        engine.fast_forward(skip)
    return engine.draw(count, dtype=torch.float64).clamp(2**-31, 1 - 2**-31)


def sobol_normal(count: int, dimension: int, seed: int, skip: int = 0) -> Tensor:
    """Quasi-random standard normal scores, `count x dimension`."""
    return torch.special.ndtri(sobol(count, dimension, seed, skip))


def even_share(count: int, most: int) -> np.ndarray:
    """Positions that are irregular, so that they cannot keep step with a table's pattern."""
    steps = np.arange(min(count, most))
    return steps if count <= most else ((steps + steps * 0.618034 % 1) * count / most).astype(int)


def evenly_spread(count: int, dimension: int, seed: int) -> Tensor:
    """On the unit scale: evenly spaced along one input, or Sobol points for more."""
    if dimension == 1 and count > 1:
        return torch.linspace(0, 1, count, dtype=torch.float64).unsqueeze(-1)
    return sobol(count, dimension, seed)


class Stream:
    """A private generator of float64 draws on one device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        # Torch vectorises only the single-precision generator, which is several times faster.
        single = torch.empty(shape, dtype=torch.float32, device=self.device)
        return single.normal_(generator=self.generator).double()

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float64, device=self.device)

    def chi_squared(self, dof: int, *shape: int) -> Tensor:
        return self.normal(*shape, dof).square().sum(-1)

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator, device=self.device)

    def resample(self, log_weight: Tensor, count: int) -> Tensor:
        """Systematic resampling along the last dimension; the indices come out sorted."""
        cumulative = log_weight.softmax(-1).cumsum(-1)
        steps = torch.arange(count, device=self.device)
        marks = (self.uniform(*log_weight.shape[:-1], 1) + steps) / count
        return torch.searchsorted(cumulative, marks * cumulative[..., -1:])
