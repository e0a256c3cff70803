"""The population from which each specimen's θ is drawn."""

import torch
from pyro.distributions import LKJCholesky
from torch import Tensor

from gpcalib.data.names import Names, listing, locate
from gpcalib.emulation.base import Emulator
from gpcalib.model.local_scale import LocalScale
from gpcalib.model.priors import Prior, Values, log_normal
from gpcalib.model.term import Site, Term

__all__ = ["Scatter"]

_SD = 0.08, 1.5  # log-normal: the median, in the prior's ranges, and the sd of the logarithm
_MAX_VARYING = 10


class Scatter(Term):
    """Normal, or log-normal for a parameter whose prior is on a log scale. θ is its mean.

    A *place* is θ on that scale, in the prior's ranges. A specimen's *scores* are standard normal.
    """

    part_of_reality = False

    def __init__(self, varying: Names, local: LocalScale) -> None:
        self.local, names = local, local.emulator.parameter_space.names
        self.positions = locate(varying, names, "varying", "parameter")
        self.names = tuple(names[i] for i in self.positions)
        if fixed := [names[i] for i in self.positions if i not in local.free]:
            raise ValueError(f"varying names {listing(fixed)}, which the prior holds fixed")
        if len(self.positions) > _MAX_VARYING:
            raise ValueError(f"varying may name at most {_MAX_VARYING} parameters")
        self.among_free = [local.free.index(i) for i in self.positions]
        self.range, self.is_log = local.range[self.positions], local.logarithmic[self.positions]

    def sites(self, emulator: Emulator) -> dict[str, Site]:
        device, count = emulator.scale.device, len(self.positions)
        one = emulator.scale.new_ones(())
        correlation = LKJCholesky(count, one, validate_args=False) if count > 1 else [1.0]
        return {
            "between_sd": Site(Prior([log_normal(*_SD, device)] * count, device)),
            "between_correlation": Site(Prior(correlation, device)),
        }

    def root(self, values: Values) -> Tensor:
        """Of the places' covariance, `... x v x v`."""
        correlation = values["between_correlation"].unflatten(-1, (len(self.positions), -1))
        return values["between_sd"].unsqueeze(-1) * correlation

    def place(self, theta: Tensor) -> Tensor:
        """Of every uncertain parameter."""
        return (self.local.warped(theta) / self.local.range)[..., self.local.free]

    def moved(self, theta: Tensor, change: Tensor, positions: list[int] | None = None) -> Tensor:
        """θ with the places of the varying parameters changed, or those at other `positions`."""
        spread = torch.eye(theta.shape[-1]).to(theta)[positions or self.positions]
        step = change @ spread * self.local.range
        return theta * (step * self.local.logarithmic).exp() + step * ~self.local.logarithmic

    def median(self, values: Values) -> Tensor:
        """The θ of a specimen whose scores are zero."""
        return self.moved(
            values["theta"], -self.range * self.is_log * values["between_sd"].square() / 2
        )

    def theta(self, values: Values, scores: Tensor) -> Tensor:
        """From `... x specimens x v` to `... x specimens x r`."""
        return self.moved(self.median(values).unsqueeze(-2), scores @ self.root(values).mT)

    def between(self, values: Values) -> Tensor:
        """The covariance between specimens, in the user's units."""
        root = self.root(values) * self.range[:, None]
        warped, size = root @ root.mT, values["theta"][..., self.positions].where(self.is_log, 1.0)
        both = self.is_log[:, None] & self.is_log
        return warped.expm1().where(both, warped) * size.unsqueeze(-1) * size.unsqueeze(-2)
