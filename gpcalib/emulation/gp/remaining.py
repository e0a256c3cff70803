"""A process's covariance at fixed points, and what further runs would take from it.

That needs only where the runs are, and not what they will give.
"""

from typing import Self

import torch
from torch import Tensor

from gpcalib.emulation.base import beside
from gpcalib.emulation.gp.estimation import Group
from gpcalib.emulation.gp.factors import DenseFactor
from gpcalib.emulation.gp.fitted import FittedEmulator
from gpcalib.emulation.gp.process import Process
from gpcalib.emulation.gp.runs import arrange
from gpcalib.numerics.linalg import cholesky, eye_like, whiten

__all__ = ["Remaining"]


class Remaining:
    """All on the unit scale, and without the nugget, which no run removes.

    Args:
        x, theta: `n x d` and `draws x 1 x r`, whose crossing is the fixed points.

    Attributes:
        covariance: `draws x n x n`, which multiplies Σ.
    """

    def __init__(self, process: Process, levels: tuple[int, ...], x: Tensor, theta: Tensor) -> None:
        self.process, self.levels, self.x, self.theta = process, levels, x, theta
        self.points = tuple(each.flatten(0, 1) for each in beside(x, theta))
        self.white, self.trend = self._parts(*self.points)
        white, trend = (each.unflatten(0, (len(theta), -1)) for each in (self.white, self.trend))
        among = process.family.among(process.raw[:-1], (x, theta))
        self.covariance = among - white @ white.mT + trend @ trend.mT

    @classmethod
    def of(cls, emulator: FittedEmulator, fit: Group, x: Tensor, theta: Tensor) -> Self:
        runs = emulator.recipe.arrange(emulator.runs, fit.responses[:1], cross=False)
        return cls(
            Process(runs, fit.process.family, fit.process.raw), emulator.recipe.levels, x, theta
        )

    def after(self, x: Tensor, theta: Tensor) -> Self:
        """Once these runs have been made too."""
        runs, process = self.process.runs, self.process
        x, theta = torch.cat([runs.x, x]), torch.cat([runs.theta, theta])
        distinct = torch.arange(len(x)).to(x)[:, None]  # as responses, so that repeats count
        more = arrange(x, theta, distinct, runs.mean, self.levels, cross=False)
        return type(self)(
            Process(more, process.family, process.raw), self.levels, self.x, self.theta
        )

    def _prior(self, left: tuple[Tensor, ...], right: tuple[Tensor, ...]) -> Tensor:
        parts = self.process.family.parts(
            self.process.raw[:-1], (left[0], left[1]), (right[0], right[1])
        )
        return torch.mul(*parts)

    def _parts(self, x: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Rows whose products are what the runs explain, and what the trend's error adds."""
        process, cross = self.process, self._prior((x, theta), self.process.points)
        assert isinstance(process.factor, DenseFactor)
        trend = process.runs.basis_at(x, theta) @ process.trend_root
        return process.factor.whiten(cross.mT).mT, trend - cross @ process.weights[
            :, process.size :
        ]

    def explained_by(self, x: Tensor, theta: Tensor) -> Tensor:
        """U, `draws x n x batch x q`: each batch of q runs takes UUᵀ from `covariance`."""
        new = x.flatten(0, 1), theta.flatten(0, 1)
        white, trend = self._parts(*new)
        cross = self._prior(new, self.points) - white @ self.white.mT + trend @ self.trend.mT
        white, trend, cross = (each.unflatten(0, x.shape[:2]) for each in (white, trend, cross))
        own = self._prior((x, theta), (x, theta)) - white @ white.mT + trend @ trend.mT
        root = whiten(cholesky(own + self.process.nugget * eye_like(own)), cross)
        return root.permute(2, 0, 1).unflatten(0, self.covariance.shape[:2])
