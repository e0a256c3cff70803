"""The noise of a log: white, plus a first-order autoregression along one input.

The second has a tridiagonal precision however the readings are spaced, so all here is linear in
their number.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg.lapack import dpttrf, dpttrs
from scipy.optimize import minimize
from torch import Tensor

from gpcalib.data.columns import Space
from gpcalib.emulation.gp.runs import distinct_rows, occurrence
from gpcalib.numerics.parallel import checkpoint

__all__ = ["Correlation", "Regression", "Series"]

_READINGS_PER_LEVEL = 8  # an input with more is held fixed in each experiment
_EVIDENCE = 5.0  # nats, for believing in any correlation
_DOUBT, _PLAUSIBLE = 0.5, 2.0  # nats, which are one and two standard errors
_STRIDE = 0.3  # in the logarithm of the length scale
_LONGEST = 2.0  # length scale, in the longest series' span
_MOST_ODDS = 16.0  # the logarithm, for or against the autoregression


class Correlation(NamedTuple):
    """The `share` of the variance whose correlation is exp(−distance / `lengthscale`)."""

    share: float = 0.0
    lengthscale: float = math.nan


class Series(NamedTuple):
    """Readings in the order in which they were taken, one experiment after another."""

    along: int | None  # the input
    order: Tensor
    gaps: np.ndarray  # from each reading to the next, in that input's units; inf between series

    @classmethod
    def of(cls, x: Tensor, space: Space, group: Tensor | None = None) -> "Series":
        """They run along the input with the most values, or the one of those that rises most often.

        A setting that is met again belongs to another series, and so does each `group` of rows.
        """
        counts = [len(column.unique()) for column in x.mT]
        numeric = [j for j, name in enumerate(space.names) if name not in space.levels]
        finest = [j for j in numeric if 2 * counts[j] >= max(counts[i] for i in numeric)]
        if not finest:
            return cls.unordered(len(x), x.device)
        rises = (x.diff(dim=0).sign().sum(0)).abs().tolist()
        along = max(finest, key=lambda j: (rises[j], counts[j], space.names[j]))
        held = [j for j, n in enumerate(counts) if j != along and n * _READINGS_PER_LEVEL <= len(x)]
        group = x.new_zeros(len(x)) if group is None else group.to(x)
        experiment = torch.cat([group[:, None], x[:, held]], -1)
        turn = occurrence(distinct_rows(torch.cat([experiment, x[:, along, None]], -1))[1])
        keys = torch.cat([experiment, turn[:, None], x[:, along, None]], -1)
        order = distinct_rows(keys)[1].argsort()
        steps = keys[order].diff(dim=0).cpu().numpy()
        return cls(along, order, np.where(steps[:, :-1].any(-1), np.inf, steps[:, -1]))

    @classmethod
    def unordered(cls, count: int, device: torch.device) -> "Series":
        return cls(None, torch.arange(count, device=device), np.full(count - 1, np.inf))

    def innovations(self, values: Tensor) -> Tensor:
        """Changes between neighbours, which anything smooth hardly affects. All are in order."""
        joined = torch.as_tensor(np.isfinite(self.gaps), device=values.device)
        if 2 * joined.sum() < len(values):
            return values
        return torch.cat([values[:1] * math.nan, (values.diff() / 2**0.5).where(joined, math.nan)])


class Regression:
    """Generalised least squares of `y` on `basis`, whose rows are in the series' order."""

    def __init__(self, series: Series, basis: Tensor, y: Tensor) -> None:
        self.gaps, self.like = series.gaps, y
        # Orthonormal columns and a residual in place of y keep the Gram matrices well conditioned.
        orthonormal, self.triangle = torch.linalg.qr(basis)
        self.plain = orthonormal.mT @ y
        columns = torch.cat([orthonormal.mT, (y - orthonormal @ self.plain)[None]])
        self.columns, self.dof = columns.cpu().numpy().T, len(y) - basis.shape[-1]

    def _gram(self, correlation: Correlation) -> tuple[Tensor, float]:
        """The columns' products under the inverse correlation, and its log determinant."""
        checkpoint()
        share, columns = correlation.share, self.columns
        if not share:
            return self.like.new_tensor(columns.T @ columns), 0.0
        # With B taking innovations of variance D, B(sR + (1 − s)I)Bᵀ = sD + (1 − s)BBᵀ.
        kept = np.exp(-self.gaps / correlation.lengthscale)
        fresh = -np.expm1(-2 * self.gaps / correlation.lengthscale)
        diagonal = np.r_[1.0, share * fresh + (1 - share) * (1 + kept**2)]
        diagonal, below, _ = dpttrf(diagonal, -(1 - share) * kept)
        changes = columns.copy("F")
        changes[1:] -= kept[:, None] * columns[:-1]
        solved = torch.from_numpy(dpttrs(diagonal, below, changes)[0])
        return (torch.from_numpy(changes).mT @ solved).to(self.like), float(np.log(diagonal).sum())

    def loss(self, correlation: Correlation) -> float:
        """The negative restricted log likelihood, at the best variance."""
        gram, log_det = self._gram(correlation)
        logs = torch.linalg.cholesky_ex(gram)[0].diagonal().log()
        return float(
            (log_det / 2 + logs[:-1].sum() + self.dof * logs[-1]).nan_to_num(1e300, 1e300, 1e300)
        )

    def solve(self, correlation: Correlation) -> tuple[Tensor, Tensor, float]:
        """The coefficients, their covariance for a unit variance, and the variance that is left."""
        gram = self._gram(correlation)[0]
        covariance = torch.linalg.inv(gram[:-1, :-1])
        shift, back = covariance @ gram[:-1, -1], torch.linalg.inv(self.triangle)
        variance = float(gram[-1, -1] - shift @ gram[:-1, -1]) / self.dof
        covariance = back @ covariance @ back.mT
        return back @ (self.plain + shift), (covariance + covariance.mT) / 2, variance

    def correlation(self, bare: "Regression") -> Correlation:
        """None without clear evidence. Otherwise the slowest that is within a standard error.

        The residuals show little of the slowest wandering, which is what matters most to θ. The
        `bare` regression, on the simulator's slopes alone, takes δ for noise, and so bounds it.
        """
        joined = np.isfinite(self.gaps)
        if joined.sum() < self.dof / 2:
            return Correlation()
        spans = np.bincount((~joined).cumsum(), np.where(joined, self.gaps, 0))
        ends = math.log(np.median(self.gaps[joined]) / 3), math.log(_LONGEST * spans.max())

        def at(raw: np.ndarray) -> Correlation:
            return Correlation(1 / (1 + math.exp(-raw[1])), math.exp(raw[0]))

        def loss(raw: np.ndarray) -> float:
            return self.loss(at(raw))

        starts = [
            np.array([length, odds]) for length in np.linspace(*ends, 7)[1:-1] for odds in (-2, 4)
        ]
        losses, white = list(map(loss, starts)), self.loss(Correlation())
        start, bounds = starts[int(np.argmin(losses))], [ends, (-_MOST_ODDS, _MOST_ODDS)]
        simplex = start + np.array([[0, 0], [0.7, 0], [0, -1.5]])
        options = {"initial_simplex": simplex, "xatol": 9, "fatol": 0.1, "maxfev": 80}
        found = minimize(loss, start, method="Nelder-Mead", bounds=bounds, options=options)
        if not found.fun < white - _EVIDENCE:
            return Correlation()
        raw = found.x
        # A longer and larger autoregression looks the same from one reading to the next.
        while raw[0] < ends[1] and loss(slower := raw + _STRIDE) < found.fun + _DOUBT:
            raw = slower
        ridge = [raw]
        while (
            ridge[-1][0] > ends[0] and loss(faster := ridge[-1] - _STRIDE) < found.fun + _PLAUSIBLE
        ):
            ridge.append(faster)
        losses = [bare.loss(at(each)) for each in ridge]
        return next(
            at(each) for each, own in zip(ridge, losses, strict=True) if own <= min(losses) + _DOUBT
        )
