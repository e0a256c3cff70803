"""Vectors of beliefs, where a number fixes an entry and a distribution leaves it uncertain."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from pyro.distributions import LogNormal, TorchDistribution
from torch import Tensor
from torch.distributions import (
    Distribution,
    TransformedDistribution,
    biject_to,
    constraints,
    transform_to,
)
from torch.distributions.transforms import AffineTransform, Transform

from gpcalib.data.tables import PerName, by_name
from gpcalib.model.coordinates import (
    Coordinates,
    Family,
    cast,
    exact_coordinates,
    exact_family,
    general_coordinates,
)
from gpcalib.numerics.random import sobol_normal, substream

__all__ = ["Belief", "Prior", "Unknowns", "Values", "log_normal", "read_belief", "read_scales"]

Belief = float | Distribution
Values = dict[str, Tensor]
"""The model's unknowns by site name, in the user's units, each `... x length`."""


def read_belief(stated: Any, argument: str, device: torch.device, *, joint: bool = False) -> Belief:
    """A finite number, or a continuous distribution: of one number unless `joint`."""
    if not isinstance(stated, Distribution):
        try:
            number = math.nan if isinstance(stated, str | bool) else float(stated)
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if not math.isfinite(number):
            raise ValueError(
                f"{argument} must be a finite number or a distribution, not {stated!r}"
            )
        return number
    belief = cast(stated, device)
    if not joint and belief.batch_shape.numel() * belief.event_shape.numel() != 1:
        raise ValueError(f"{argument} must be a distribution of one number, not {stated!r}")
    if belief.batch_shape:
        belief = torch.distributions.Independent(belief, len(belief.batch_shape))
    if belief.support.is_discrete:
        raise ValueError(f"{argument} must be a continuous distribution, not {stated!r}")
    return belief


def log_normal(median: float | Tensor, width: float | Tensor, device: torch.device) -> Distribution:
    """`width` is the sd of the logarithm."""
    loc, scale = (torch.as_tensor(v, dtype=torch.float64, device=device) for v in (median, width))
    return LogNormal(loc.log(), scale, validate_args=False)


def read_scales(
    stated: PerName[Belief],
    argument: str,
    names: tuple[str, ...],
    kind: str,
    device: torch.device,
    default: Belief = 0.0,
) -> tuple["Prior", Tensor]:
    """Beliefs about positive quantities, and which are unstated. Only an `sd` may be zero."""
    each = by_name(stated, names, argument, kind)
    beliefs = [
        default if belief is None else read_belief(belief, f"{argument} of {name!r}", device)
        for belief, name in zip(each, names, strict=True)
    ]
    prior = Prior(beliefs, device)
    for name, belief, least in zip(names, each, prior.reference_draws.amin(0), strict=True):
        if belief is not None and (least < 0 or (least == 0 and argument != "sd")):
            raise ValueError(f"{argument} of {name!r} must be positive, but reaches {least:g}")
    return prior, torch.tensor([belief is None for belief in each], dtype=torch.bool, device=device)


class Prior(TorchDistribution):
    """Independent beliefs, or one joint distribution, as the distribution of a flat vector.

    Attributes:
        size: the number of unconstrained coordinates, which is 0 when every entry is fixed.
        exact: whether the coordinates are exactly standard normal.
        typical: the fixed numbers, with a central value for each uncertain entry.
    """

    has_rsample = True  # trivially, since there is nothing to differentiate by
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, beliefs: Sequence[Belief] | Distribution, device: torch.device) -> None:
        self.beliefs, self.device = beliefs, device
        self.parts: list[tuple[list[int], Coordinates]] = []
        if isinstance(beliefs, Distribution):
            fixed = [0.0] * beliefs.event_shape.numel()
            self.parts.append((list(range(len(fixed))), general_coordinates(beliefs, device)))
        else:
            fixed = [0.0 if isinstance(belief, Distribution) else belief for belief in beliefs]
            self._add_marginals(beliefs)
        super().__init__(event_shape=torch.Size([len(fixed)]), validate_args=False)
        self.sizes = [coordinates.size for _, coordinates in self.parts]
        self.size = sum(self.sizes)
        self.exact = all(coordinates.base is None for _, coordinates in self.parts)
        self.free = [position for positions, _ in self.parts for position in positions]
        self.typical = torch.tensor(fixed, dtype=torch.float64, device=device)
        self._index = torch.tensor(self.free, dtype=torch.long, device=device)
        self.typical = self.decode(self.typical.new_zeros(self.size))[0]

    def _add_marginals(self, beliefs: Sequence[Belief]) -> None:
        families: dict[Family, list[int]] = {}
        for position, belief in enumerate(beliefs):
            if not isinstance(belief, Distribution):
                continue
            if family := exact_family(belief):
                families.setdefault(family, []).append(position)
            else:
                self.parts.append(([position], general_coordinates(belief, self.device)))
        for family, positions in families.items():
            members = [beliefs[position] for position in positions]
            self.parts.append((positions, exact_coordinates(family, members, self.device)))

    def only(self, positions: Sequence[int]) -> "Prior":
        """Hold the other entries at their typical values: nothing measured depends on them."""
        if isinstance(self.beliefs, Distribution) or set(self.free) <= set(positions):
            return self
        beliefs: list[Belief] = list(self.typical.tolist())
        for position in positions:
            beliefs[position] = self.beliefs[position]
        return Prior(beliefs, self.device)

    def times(self, factor: float) -> "Prior":
        """Of independent positive beliefs, each multiplied by `factor`."""
        assert not isinstance(self.beliefs, Distribution)
        return Prior([_times(belief, factor) for belief in self.beliefs], self.device)

    def decode(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The vector at coordinates z, and the log density of z. A fixed vector has no batch."""
        if not self.size:
            return self.typical, z.new_zeros(())
        pieces = zip(self.parts, z.split(self.sizes, -1), strict=True)
        values, densities = zip(*(part.decode(piece) for (_, part), piece in pieces), strict=True)
        value, log_density = torch.cat(values, -1), sum(densities[1:], densities[0])
        if self.free != list(range(len(self.typical))):
            value = self.typical.expand(*z.shape[:-1], -1).index_copy(-1, self._index, value)
        return value, log_density

    def encode(self, value: Tensor) -> Tensor:
        pieces = [part.encode(value[..., positions]) for positions, part in self.parts]
        return torch.cat([value[..., :0], *pieces], -1)

    def draw(self, scores: Tensor, seed: int) -> Tensor:
        """Coordinates that follow the prior, from `... x size` standard normal scores."""
        if self.exact:
            return scores
        pieces = enumerate(zip(self.parts, scores.split(self.sizes, -1), strict=True))
        return torch.cat([part.draw(z, substream(seed, i)) for i, ((_, part), z) in pieces], -1)

    @cached_property
    def reference_draws(self) -> Tensor:
        """Enough draws to see the range that the beliefs cover."""
        scores = sobol_normal(512, self.size, seed=0).to(self.device)
        return self.decode(self.draw(scores, seed=0))[0].expand(512, -1)

    # What follows lets any of Pyro's inference algorithms treat this as an ordinary site.

    @property
    def support(self) -> constraints.Constraint:
        return _Support(self)

    @property
    def mean(self) -> Tensor:
        """From draws: it only tells a guide where to start."""
        return self.reference_draws.mean(0)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        scores = torch.randn(*sample_shape, self.size, dtype=torch.float64, device=self.device)
        z = self.draw(scores, int(torch.randint(2**31, ())))
        return self.decode(z)[0].expand(*sample_shape, -1)

    def log_prob(self, value: Tensor) -> Tensor:
        if isinstance(self.beliefs, Distribution):
            return self.beliefs.log_prob(value.reshape(value.shape[:-1] + self.beliefs.event_shape))
        total = value.new_zeros(value.shape[:-1])
        for position, belief in enumerate(self.beliefs):
            if isinstance(belief, Distribution):
                entry = value[..., position].reshape(total.shape + belief.event_shape)
                total = total + belief.log_prob(entry)
        return total


def _times(belief: Belief, factor: float) -> Belief:
    if isinstance(belief, torch.distributions.LogNormal):
        return LogNormal(belief.loc + math.log(factor), belief.scale, False)
    if isinstance(belief, Distribution):
        return TransformedDistribution(belief, AffineTransform(0.0, factor), False)
    return belief * factor


class _Support(constraints.Constraint):
    event_dim = 1

    def __init__(self, prior: Prior) -> None:
        self.prior = prior

    def check(self, value: Tensor) -> Tensor:
        return self.prior.log_prob(value) > -math.inf


@transform_to.register(_Support)
@biject_to.register(_Support)
class _Decoding(Transform):
    domain, codomain, bijective = constraints.real_vector, constraints.real_vector, True

    def __init__(self, support: _Support, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.prior = support.prior

    def with_cache(self, cache_size: int = 1) -> "_Decoding":
        return _Decoding(_Support(self.prior), cache_size)

    def _call(self, z: Tensor) -> Tensor:
        return self.prior.decode(z)[0]

    def _inverse(self, value: Tensor) -> Tensor:
        return self.prior.encode(value)

    def log_abs_det_jacobian(self, z: Tensor, value: Tensor) -> Tensor:
        return self.prior.decode(z)[1] - self.prior.log_prob(value)

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size([*shape[:-1], *self.prior.event_shape])

    def inverse_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size([*shape[:-1], self.prior.size])


class Unknowns:
    """Several named priors, with their coordinates side by side and θ's first."""

    def __init__(self, priors: dict[str, Prior]) -> None:
        self.priors = priors
        self.sizes = [prior.size for prior in priors.values()]
        self.size = sum(self.sizes)

    def decode(self, z: Tensor) -> tuple[Values, Tensor]:
        values, log_density = {}, z.new_zeros(z.shape[:-1])
        for (name, prior), piece in zip(self.priors.items(), z.split(self.sizes, -1), strict=True):
            values[name], own = prior.decode(piece)
            log_density = log_density + own if prior.size else log_density
        return values, log_density

    def encode(self, values: Values) -> Tensor:
        free = {name: prior for name, prior in self.priors.items() if prior.size}
        return torch.cat([prior.encode(values[name]) for name, prior in free.items()], -1)

    def draw(self, scores: Tensor, seed: int) -> Tensor:
        pieces = enumerate(zip(self.priors.values(), scores.split(self.sizes, -1), strict=True))
        return torch.cat(
            [prior.draw(piece, substream(seed, i)) for i, (prior, piece) in pieces], -1
        )
