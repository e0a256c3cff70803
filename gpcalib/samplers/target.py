"""What a sampler asks of a density."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

__all__ = ["Evaluation", "Target"]


class Evaluation(NamedTuple):
    """One row for each point."""

    log_prior: Tensor
    log_likelihood: Tensor
    values: Tensor  # whatever the caller wants to know at each draw

    @property
    def log_density(self) -> Tensor:
        """Minus infinity wherever it is undefined."""
        return (self.log_prior + self.log_likelihood).nan_to_num(-torch.inf, -torch.inf, -torch.inf)


class Target(Protocol):
    """A posterior over `size` unconstrained coordinates.

    Attributes:
        evaluations: how many points have been evaluated so far.
        main: marks θ's coordinates, whose spread the others may set; or all, if there is no θ.
    """

    size: int
    evaluations: int
    main: Tensor
    device: torch.device

    @property
    def batch(self) -> int:
        """About how many points take as long to evaluate as a call's own overhead.

        Samplers spend more freely where it is large. It depends on the problem, never on a clock.
        """

    def __call__(self, z: Tensor) -> Evaluation:
        """At `count x size` points."""

    def draw(self, count: int, seed: int) -> Tensor:
        """Points from the prior."""
