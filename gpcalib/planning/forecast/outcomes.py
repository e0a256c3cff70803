"""What the analysis of each replicate found."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Outcomes", "Solved"]


class Outcomes(NamedTuple):
    """One row for each replicate, over the uncertain parameters, in units of the prior's sds."""

    covariance: Tensor
    error: Tensor  # posterior mean less the truth
    rank: Tensor  # posterior probability below the truth
    prediction: Tensor  # the variance of the criterion's predictions, if it has any
    shared_error: Tensor  # the batch's size times the variance of the error that it shares
    work: Tensor  # in the units of `cost.work`

    @classmethod
    def of(cls, covariance: Tensor, error: Tensor, rank: Tensor, work: float) -> "Outcomes":
        zeros = error.new_zeros(len(error))
        return cls(
            covariance, error, rank, zeros, torch.zeros_like(covariance), zeros + work / len(error)
        )

    @classmethod
    def join(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def overwrite(self, rows: Tensor, other: "Outcomes") -> None:
        other = other._replace(work=other.work + self.work[rows])
        for mine, theirs in zip(self, other, strict=True):
            mine[rows] = theirs

    def first(self, count: int) -> "Outcomes":
        return Outcomes(*(part[:count] for part in self))

    def stderr(self) -> Tensor:
        """Of the mean covariance."""
        variance = self.covariance.var(0) + self.shared_error.mean(0)
        return (variance / len(self.covariance)).sqrt()


class Solved(NamedTuple):
    """What a solver made of a batch. The outcomes of the rows that it `left` mean nothing."""

    outcomes: Outcomes
    left: Tensor
