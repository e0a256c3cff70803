"""What the analysis of each replicate found, and the forecast that follows from them all."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Estimate", "Outcomes", "Solved"]

_JACKKNIFE_GROUPS = 32
_BLOCKS = 4
_UNSEEN = 0.5  # of a variance: the errors allow for one more replicate that strays so far
_PRESUMED = 4  # replicates' worth of belief that a variance is proportional to its control


class Estimate(NamedTuple):
    """Eq. 10. The first row is from all the replicates, and each later one leaves a group out."""

    covariance: Tensor
    prediction: Tensor
    shared_variance: Tensor  # of the error in the covariance that no group's absence would show


class Outcomes(NamedTuple):
    """One row for each replicate, over the uncertain parameters, in units of the prior's sds."""

    covariance: Tensor
    error: Tensor  # posterior mean less the truth
    rank: Tensor  # posterior probability below the truth
    prediction: Tensor  # the variance of the criterion's predictions, if it has any
    shared_error: Tensor  # the batch's size times the variance of the error that it shares
    work: Tensor  # in the units of `cost.work`
    shared_work: Tensor  # the further work of its whole batch, whatever that one's size
    control: Tensor  # the posterior mean of the `Control`'s variances, or 1 without one
    expected: Tensor  # their mean over some draws from the prior
    expected_error: Tensor  # of that mean, as in `shared_error` but relative
    weight: Tensor  # of the replicate, whose truth may have been drawn more often than is its due

    @classmethod
    def of(cls, covariance: Tensor, error: Tensor, rank: Tensor, work: float) -> "Outcomes":
        """Of equal weights, with no predictions, no control and nothing shared."""
        zeros, ones = error.new_zeros(len(error)), torch.ones_like(error)
        work_done = zeros + work / len(error), zeros.clone()
        control = ones, ones.clone(), 0 * ones
        shared = torch.zeros_like(covariance)
        return cls(covariance, error, rank, zeros, shared, *work_done, *control, zeros + 1)

    @classmethod
    def join(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def overwrite(self, rows: Tensor, other: "Outcomes") -> None:
        other = other._replace(
            work=other.work + self.work[rows],
            shared_work=other.shared_work + self.shared_work[rows],
        )
        for mine, theirs in zip(self, other, strict=True):
            mine[rows] = theirs

    def controlled(self, linearised: Tensor, weight: Tensor) -> "Outcomes":
        """With the controls' expectation, from their covariances at weighted Sobol draws."""
        variances = linearised.diagonal(dim1=-2, dim2=-1).unflatten(0, (_BLOCKS, -1))
        weight = weight.view(_BLOCKS, -1, 1)
        blocks = (weight * variances).sum(1) / weight.sum(1)
        expected = blocks.mean(0)
        # Blocks of a Sobol sequence are each even, which their single points would not show.
        error = len(self.error) * blocks.var(0) / _BLOCKS / expected.square()
        return self._replace(
            expected=expected.expand_as(self.error), expected_error=error.expand_as(self.error)
        )

    def first(self, count: int) -> "Outcomes":
        return Outcomes(*(part[:count] for part in self))

    @property
    def variances(self) -> Tensor:
        return self.covariance.diagonal(dim1=-2, dim2=-1)

    def estimate(self) -> Estimate:
        """The replicates' mean, rescaled by how far their controls' mean is from the prior's."""
        count = len(self.error)
        group = (
            torch.arange(count, device=self.error.device) * min(_JACKKNIFE_GROUPS, count) // count
        )
        kept = (group != torch.arange(-1, int(group[-1]) + 1).to(group)[:, None]).double()
        even, kept = (each / each.sum(-1, keepdim=True) for each in (kept, kept * self.weight))

        weight = self.weight / self.weight.mean()
        exponent = _exponent(self.variances, self.control, weight)
        expected, control = even @ self.expected, kept @ self.control
        stretch = (expected / control) ** (exponent / 2)
        covariance = (
            torch.tensordot(kept, self.covariance, 1) * stretch[..., None] * stretch[:, None]
        )
        power = _exponent(self.prediction[:, None], self.control.sum(-1, keepdim=True), weight)
        prediction = kept @ self.prediction * (expected.sum(-1) / control.sum(-1)) ** power
        doubt = exponent.square() * self.expected_error.mean(0) + _UNSEEN**2 / count
        doubt *= covariance[0].diagonal().square()
        return Estimate(covariance, prediction, (self.shared_error.mean(0) + doubt.diag()) / count)


def _exponent(values: Tensor, control: Tensor, weight: Tensor) -> Tensor:
    """By regression, so that a control which tells nothing, as among modes, does no harm."""
    own, other = (weight[:, None] * (t * len(t) / (weight @ t) - 1) for t in (values, control))
    slope = ((own * other).sum(0) / other.square().sum(0)).nan_to_num(0).clamp(0, 1)
    return (len(values) * slope + _PRESUMED) / (len(values) + _PRESUMED)


class Solved(NamedTuple):
    """What a solver made of a batch. The outcomes of the rows that it `left` mean nothing."""

    outcomes: Outcomes
    left: Tensor
