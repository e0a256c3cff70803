"""Unconstrained coordinates z for one distribution, in which it is close to a standard normal."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributions as dist
from pyro.distributions.transforms import LowerCholeskyAffine
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints, transforms

from gpcalib.numerics.linalg import LOG_TWO_PI
from gpcalib.numerics.random import seeded

__all__ = [
    "Coordinates",
    "Family",
    "cast",
    "draw_from",
    "exact_coordinates",
    "exact_family",
    "general_coordinates",
    "log_uniform",
]

Family = tuple[type, bool]
"""Uniform or Normal, and whether the distribution is its exponential."""


def cast(item: Any, device: torch.device) -> Any:
    """A float64 copy of a distribution on `device`, which does not raise outside its support."""
    if isinstance(item, Tensor):
        return item.detach().to(
            device, torch.float64 if item.is_floating_point() else None, copy=True
        )
    if type(item) in (list, tuple):
        return type(item)(cast(member, device) for member in item)
    if not isinstance(item, Distribution | transforms.Transform | constraints.Constraint):
        return item
    twin = copy.copy(item)
    vars(twin).update({name: cast(value, device) for name, value in vars(item).items()})
    if isinstance(twin, Distribution):
        twin._validate_args = False
    elif isinstance(twin, transforms.Transform) and not isinstance(twin._inv, transforms.Transform):
        twin._inv = None  # a weak reference to the original's inverse
    return twin


class Coordinates(NamedTuple):
    """value = `outer`(`inner`(z)), flattened.

    With no `base`, z is exactly standard normal. Otherwise `inner`(z) follows `base`.
    """

    size: int
    inner: transforms.Transform
    outer: transforms.Transform = transforms.identity_transform
    base: Distribution | None = None

    def decode(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The values `... x length`, and the log density of z."""
        if self.base is None:
            return self.inner(z), -0.5 * (z.square().sum(-1) + self.size * LOG_TWO_PI)
        batch = z.shape[:-1]
        z = z if self.base.event_shape else z.squeeze(-1)
        value = self.inner(z)
        stretch = self.inner.log_abs_det_jacobian(z, value).reshape((*batch, -1)).sum(-1)
        return self.outer(value).reshape(*batch, -1), self.base.log_prob(value) + stretch

    def encode(self, values: Tensor) -> Tensor:
        if self.base is None:
            return self.inner.inv(values)
        shaped = values.reshape((*values.shape[:-1], *self.base.event_shape))
        return self.inner.inv(self.outer.inv(shaped)).reshape(*values.shape[:-1], -1)

    def draw(self, scores: Tensor, seed: int) -> Tensor:
        """z from standard normal scores, which serve as they are where the map is exact."""
        if self.base is None:
            return scores
        with seeded(seed, scores.device):
            return self.inner.inv(draw_from(self.base, scores.shape[:-1])).reshape(scores.shape)


def draw_from(distribution: Distribution, shape: tuple[int, ...] = ()) -> Tensor:
    """`distribution.sample(shape)`, made to follow the density."""
    if not isinstance(distribution, dist.LKJCholesky):
        return distribution.sample(shape)
    # Torch's LKJ draws do not follow its density beyond two dimensions, so use the C-vine.
    column = torch.tril_indices(distribution.dim, distribution.dim, -1)[1].to(
        distribution.concentration
    )
    level = distribution.concentration[..., None] + (distribution.dim - 2 - column) / 2
    return transforms.CorrCholeskyTransform()(
        (2 * dist.Beta(level, level).sample(shape) - 1).atanh()
    )


def log_uniform(low: Tensor, high: Tensor) -> Distribution:
    return dist.TransformedDistribution(
        dist.Uniform(low.log(), high.log(), validate_args=False),
        [transforms.ExpTransform()],
        validate_args=False,
    )


def exact_family(distribution: Distribution) -> Family | None:
    """`None` unless it is of a `Family`, and is torch's or Pyro's and not a user's subclass."""
    if not type(distribution).__module__.startswith(("torch.", "pyro.distributions.torch")):
        return None
    if isinstance(distribution, dist.TransformedDistribution):
        inner = exact_family(distribution.base_dist)
        exponential = [type(step) for step in distribution.transforms] == [transforms.ExpTransform]
        return (inner[0], True) if inner and exponential and not inner[1] else None
    kinds = dist.Uniform, dist.Normal
    return next(((kind, False) for kind in kinds if isinstance(distribution, kind)), None)


def exact_coordinates(family: Family, members: Sequence[Any], device: torch.device) -> Coordinates:
    """Scalar distributions of one `exact_family`, as a single vector."""
    kind, exponential = family

    def vector(name: str) -> Tensor:
        values = [float(getattr(m.base_dist if exponential else m, name)) for m in members]
        return torch.tensor(values, dtype=torch.float64, device=device)

    if kind is dist.Uniform:
        low, high = vector("low"), vector("high")
        steps: list[transforms.Transform] = [_Probit(), transforms.AffineTransform(low, high - low)]
    else:
        steps = [transforms.AffineTransform(vector("loc"), vector("scale"))]
    steps += [transforms.ExpTransform()] * exponential
    return Coordinates(len(members), transforms.ComposeTransform(steps))


def general_coordinates(distribution: Distribution, device: torch.device) -> Coordinates:
    """Any continuous distribution with no batch shape, scaled so that units do not matter."""
    if isinstance(distribution, dist.MultivariateNormal):
        linear = LowerCholeskyAffine(distribution.loc, distribution.scale_tril)
        return Coordinates(len(distribution.loc), linear)
    # Torch reports a transformed distribution's support wrongly, so work with what it transforms.
    base: Any = distribution
    outer: list[transforms.Transform] = []
    while isinstance(base, dist.TransformedDistribution) and not base.base_dist.batch_shape:
        base, outer = base.base_dist, [*base.transforms, *outer]
    support = base.support
    if isinstance(base, dist.MixtureSameFamily):
        support = base.component_distribution.support
        if any(isinstance(bound, Tensor) for bound in vars(support).values()):
            support = constraints.independent(constraints.real, len(base.event_shape))
    onto = biject_to(support)
    with seeded(0, device):
        free = onto.inv(base.sample((1000,)))
    low, middle, high = free.quantile(free.new_tensor([0.16, 0.5, 0.84]), dim=0)
    standardise = transforms.AffineTransform(middle, (high - low) / 2, event_dim=middle.dim())
    inner = transforms.ComposeTransform([standardise, onto])
    return Coordinates(middle.numel(), inner, transforms.ComposeTransform(outer), base)


class _Probit(transforms.Transform):
    domain, codomain, bijective = constraints.real, constraints.unit_interval, True

    def _call(self, z: Tensor) -> Tensor:
        return torch.special.ndtr(z)

    def _inverse(self, probability: Tensor) -> Tensor:
        return torch.special.ndtri(probability.clamp(1e-15, 1 - 1e-15))
