"""What the analysis of each replicate found."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Outcomes"]


class Outcomes(NamedTuple):
    """One row for each replicate, over the uncertain parameters, in units of the prior's sds."""

    covariance: Tensor
    error: Tensor  # posterior mean less the truth
    rank: Tensor  # posterior probability below the truth
    prediction: Tensor  # the variance of the criterion's predictions, if it has any
    shared_error: Tensor  # variance of the part of `covariance`'s error that its batch shares,
    # times the batch's size

    @classmethod
    def of(cls, covariance: Tensor, error: Tensor, rank: Tensor) -> "Outcomes":
        return cls(
            covariance, error, rank, error.new_zeros(len(error)), torch.zeros_like(covariance)
        )

    @classmethod
    def join(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def overwrite(self, rows: Tensor, other: "Outcomes") -> None:
        for mine, theirs in zip(self, other, strict=True):
            mine[rows] = theirs

    def first(self, count: int) -> "Outcomes":
        return Outcomes(*(part[:count] for part in self))

    def stderr(self) -> Tensor:
        """Of the mean covariance."""
        variance = self.covariance.var(0) + self.shared_error.mean(0)
        return (variance / len(self.covariance)).sqrt()
