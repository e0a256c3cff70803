"""The emulator's correlation as a function of a flat vector of hyperparameters."""

import itertools
import math

import torch
from gpytorch.kernels import Kernel, ProductKernel
from torch import Tensor

from gpcalib.emulation.base import beside
from gpcalib.kernels.separable import SpatialKernel, private_spatial
from gpcalib.numerics.copying import snapshot
from gpcalib.numerics.differences import first_order_only
from gpcalib.numerics.parallel import LIBRARY_LOCK

__all__ = ["Family", "ProductFamily", "UserFamily"]

Points = tuple[Tensor, Tensor]

_TYPICAL_LENGTHSCALE = 0.7  # times the root of the columns, as distances in the unit cube grow
_LOG_LENGTHSCALE_SD = 1.5
_START_OFFSETS = (-1.7, -0.5, 0.7)  # in log length scales: rough, middling and smooth
_OWN_KERNEL_SD = 5  # in raw parameters; it only keeps a user's kernel from drifting without end


class ProductFamily:
    """R = R_x(x, x') R_θ(θ, θ'), with one log length scale for each column."""

    lower, upper = math.log(0.01), math.log(1000)

    def __init__(
        self, name: str, inputs: int, parameters: int, levels: tuple[int, ...] = ()
    ) -> None:
        self.kernel, self.sizes = SpatialKernel(name), [inputs, parameters]
        self.of_x = SpatialKernel(name, levels=levels)
        self.typical = math.log(_TYPICAL_LENGTHSCALE * math.sqrt(inputs + parameters))

    def parts(self, raw: Tensor, left: Points, right: Points) -> tuple[Tensor, Tensor]:
        for_x, for_theta = raw.exp().split(self.sizes, -1)
        return self.of_x.between(left[0], right[0], for_x), self.kernel.between(
            left[1], right[1], for_theta
        )

    def among(self, raw: Tensor, points: Points) -> Tensor:
        if points[1].shape[-2] == 1:
            return self.of_x.between(points[0], points[0], raw[..., : self.sizes[0]].exp())
        return torch.mul(*self.parts(raw, points, points))

    def module(self, raw: Tensor) -> Kernel:
        """R over `[x, θ]` as a GPyTorch kernel with these hyperparameters."""
        columns = torch.arange(len(raw)).split(self.sizes)
        parts = [
            SpatialKernel(
                like.family, levels=like.levels, ard_num_dims=len(own), active_dims=own.tolist()
            )
            for like, own in zip((self.of_x, self.kernel), columns, strict=True)
            if len(own)
        ]
        for part in parts:
            part.to(raw).lengthscale = raw[part.active_dims].exp()
        return ProductKernel(*parts)

    def read(self, module: Kernel) -> Tensor:
        """The inverse of `module`."""
        return torch.cat([part.lengthscale[0] for part in module.kernels]).log()

    def starts(self) -> Tensor:
        """The same for every order of the columns."""
        levels = itertools.product(_START_OFFSETS, repeat=2)
        grid = self.typical + torch.tensor(list(levels), dtype=torch.float64)
        return grid.repeat_interleave(torch.tensor(self.sizes), -1).unique(dim=0)

    def log_prior(self, raw: Tensor) -> Tensor:
        """Log-normal and wide: it only keeps a few runs from choosing an extreme."""
        return -0.5 * ((raw - self.typical) / _LOG_LENGTHSCALE_SD).square().sum(-1)


class UserFamily:
    """A user's GPyTorch kernel over `[x, θ]` on the unit scale, with its raw parameters."""

    lower, upper = -30.0, 100.0

    def __init__(self, kernel: Kernel, columns: int, device: torch.device) -> None:
        self.kernel = private_spatial(kernel, columns, device)
        self.caller = _Caller(self.kernel)
        self.free = {n: p for n, p in self.caller.named_parameters() if p.requires_grad}

    def _call(self, raw: Tensor, *points: Tensor) -> Tensor:
        if raw.dim() > 1:
            points = tuple(p.expand(len(raw), -1, -1) for p in points)
            return torch.stack([self._call(*each) for each in zip(raw, *points, strict=True)])
        raw = first_order_only(raw, "GPyTorch gives a kernel's hyperparameters")
        pieces = raw.split([parameter.numel() for parameter in self.free.values()])
        values = {
            n: piece.view_as(self.free[n]) for n, piece in zip(self.free, pieces, strict=True)
        }
        with LIBRARY_LOCK:
            return torch.func.functional_call(self.caller, values, points)

    def parts(self, raw: Tensor, left: Points, right: Points) -> tuple[Tensor, Tensor]:
        whole = self._call(raw, torch.cat(beside(*left), -1), torch.cat(beside(*right), -1))
        return torch.ones_like(whole), whole

    def among(self, raw: Tensor, points: Points) -> Tensor:
        return self.parts(raw, points, points)[1]

    def module(self, raw: Tensor) -> Kernel:
        kernel = snapshot(self.kernel)
        torch.nn.utils.vector_to_parameters(raw.clone(), self._free_in(kernel))
        return kernel

    def read(self, module: Kernel) -> Tensor:
        return torch.cat(
            [self.starts()[0, :0], *(p.flatten().cpu() for p in self._free_in(module))]
        )

    def _free_in(self, kernel: Kernel) -> list[Tensor]:
        return [kernel.get_parameter(name.removeprefix("kernel.")) for name in self.free]

    def starts(self) -> Tensor:
        given = torch.cat(
            [torch.empty(0), *(p.detach().cpu().flatten() for p in self.free.values())]
        )
        return given.double() + torch.tensor([[0.0], [-1.5], [1.5]])

    def log_prior(self, raw: Tensor) -> Tensor:
        """The kernel's own priors, and a wide one about its given values."""
        return self._call(raw) - 0.5 * (
            (raw - self.starts()[0].to(raw)) / _OWN_KERNEL_SD
        ).square().sum(-1)


class _Caller(torch.nn.Module):
    """Evaluates while the parameters are swapped in, which a lazy kernel would not."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, *points: Tensor) -> Tensor:
        """The kernel's matrix at two sets of points, or its log prior at none."""
        if points:
            return self.kernel(*points).to_dense()
        priors = self.kernel.named_priors()
        terms = (prior.log_prob(read(owner)).sum() for _, owner, prior, read, _ in priors)
        return sum(terms, torch.zeros((), dtype=torch.float64, device=self.kernel.device))


Family = ProductFamily | UserFamily
