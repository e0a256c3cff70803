"""The GPyTorch kernels. Rows are interleaved: row `i * m + j` is response j at point i."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import LKJPrior, Prior
from torch import Tensor

from gpcalib.kernels.correlation import check_family, correlation
from gpcalib.kernels.kronecker import Cells, kronecker
from gpcalib.numerics.copying import snapshot
from gpcalib.numerics.linalg import cholesky, eye_like
from gpcalib.numerics.parallel import LIBRARY_LOCK

__all__ = ["CalibrationKernel", "SeparableKernel", "SpatialKernel", "private_spatial"]


def private_spatial(kernel: Kernel, columns: int, device: torch.device) -> Kernel:
    """A float64 copy of a user's kernel, which is to play the part of R alone."""
    kernel = snapshot(kernel).to(device, torch.float64)
    with LIBRARY_LOCK:
        if kernel(torch.zeros(2, columns, dtype=torch.float64, device=device)).shape != (2, 2):
            raise ValueError(
                "kernel must have one output and no batch shape, since gpcalib adds Σ; "
                "for a SeparableKernel, pass its `spatial`"
            )
    return kernel


class SpatialKernel(Kernel):
    """The correlation R of Eqs. 3 and 6: `"rbf"` or `"matern52"`.

    Takes GPyTorch's usual keywords, such as `ard_num_dims`, `active_dims` and `lengthscale_prior`.
    `levels` gives each column's count of levels if it is a category on the unit interval, or 0.
    """

    has_lengthscale = True

    def __init__(self, family: str = "rbf", *, levels: Sequence[int] = (), **options: Any) -> None:
        super().__init__(**options)
        self.family, self.levels = check_family(family), tuple(levels)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        lengthscale = self.lengthscale.to(x1)
        if diag:
            return self.between(x1.unsqueeze(-2), x2.unsqueeze(-2), lengthscale)[..., 0, 0]
        return self.between(x1, x2, lengthscale.squeeze(-2))

    def between(self, x1: Tensor, x2: Tensor, lengthscale: Tensor) -> Tensor:
        """R at a batch of length scales `... x d`, without GPyTorch's lazy wrapping."""
        return correlation(self.family, x1, x2, lengthscale, self.levels)


def _is_plain(kernel: Kernel) -> bool:
    return type(kernel) is SpatialKernel and kernel.active_dims is None


class SeparableKernel(Kernel):
    """Cov[yₐ(z), y_b(z')] = Σ[a, b] R(z, z'), for the simulator (Eq. 2) or the discrepancy (Eq. 5).

    Args:
        spatial: R, any one-output kernel. Its own `active_dims` is honoured.
        num_responses: m. Σ has full rank, starts as the identity, and can be assigned to `sigma`.
        sd_prior: a prior on the square roots of Σ's diagonal.
        correlation_prior: a prior on the Cholesky factor of Σ's correlation, which
            `LKJCholeskyFactorPrior` is and `LKJPrior` is not.
    """

    def __init__(
        self,
        spatial: Kernel,
        num_responses: int,
        *,
        sd_prior: Prior | None = None,
        correlation_prior: Prior | None = None,
        batch_shape: Sequence[int] = (),
        active_dims: Sequence[int] | None = None,
    ) -> None:
        super().__init__(batch_shape=torch.Size(batch_shape), active_dims=active_dims)
        self.spatial, self.num_responses = spatial, num_responses
        pairs = num_responses * (num_responses - 1) // 2
        for name, size in (("raw_sd", num_responses), ("raw_correlation", pairs)):
            start = torch.zeros(*batch_shape, size)
            self.register_parameter(name, torch.nn.Parameter(start))
        kind = SeparableKernel
        if sd_prior is not None:
            self.register_prior("sd_prior", sd_prior, kind._sd, kind._set_sd)
        if isinstance(correlation_prior, LKJPrior):
            raise TypeError("correlation_prior is on a Cholesky factor: use LKJCholeskyFactorPrior")
        if correlation_prior is not None:
            self.register_prior("correlation_prior", correlation_prior, kind._root, kind._set_root)

    def _sd(self) -> Tensor:
        return self.raw_sd.exp()

    def _set_sd(self, value: Tensor) -> None:
        self.initialize(raw_sd=value.log())

    def _root(self) -> Tensor:
        return torch.distributions.CorrCholeskyTransform()(self.raw_correlation)

    def _set_root(self, value: Tensor) -> None:
        # Torch's own inverse subtracts from 1, and gives NaN for a nearly singular Σ.
        rest = value.flip(-1).square().cumsum(-1).flip(-1).sqrt()
        below = torch.tril_indices(self.num_responses, self.num_responses, -1)
        most = 1 - torch.finfo(value.dtype).eps
        self.initialize(raw_correlation=(value / rest)[..., *below].clamp(-most, most).atanh())

    @property
    def sigma(self) -> Tensor:
        """Σ, `batch x m x m`."""
        root = self._sd().unsqueeze(-1) * self._root()
        return root @ root.mT

    @sigma.setter
    def sigma(self, value: Tensor) -> None:
        value = torch.as_tensor(value, dtype=self.raw_sd.dtype, device=self.raw_sd.device)
        sd = value.diagonal(dim1=-2, dim2=-1).sqrt()
        if (root := cholesky(value)).isnan().any():
            raise ValueError("sigma must be positive semi-definite, with a positive diagonal")
        self._set_root(root / sd.unsqueeze(-1))
        self._set_sd(sd)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self.num_responses

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        if diag:
            variance = self.sigma.to(x1).diagonal(dim1=-2, dim2=-1)
            spatial = self.spatial(x1, x2, diag=True).to_dense()
            return (spatial[..., None] * variance[..., None, :]).flatten(-2)
        rows, columns = (
            Cells.interleaved(self.num_responses, x.shape[-2], x.device) for x in (x1, x2)
        )
        return self.entries(x1, x2, rows, columns).squeeze(-3)

    def entries(
        self,
        x1: Tensor,
        x2: Tensor,
        rows: Cells,
        columns: Cells,
        *,
        sigma: Tensor | None = None,
        lengthscale: Tensor | None = None,
        jitter: float = 0.0,
    ) -> Tensor:
        """Blocks of Σ⊗R, `... x blocks x side x side'`, for GPyTorch and for the likelihood alike.

        Args:
            sigma, lengthscale: batches of Σ, to use in place of the kernel's own, and of numbers
                by which to divide the points.
            jitter: added to R's diagonal.
        """
        sigma = self.sigma.to(x1) if sigma is None else sigma
        spatial = self.correlation(x1, x2, lengthscale, jitter)
        return kronecker(sigma, spatial.unsqueeze(-3), rows, columns)

    def correlation(
        self, x1: Tensor, x2: Tensor, lengthscale: Tensor | None = None, jitter: float = 0.0
    ) -> Tensor:
        """R alone, with the arguments of `entries`."""
        if lengthscale is not None and _is_plain(self.spatial):
            spatial = self.spatial.between(x1, x2, lengthscale * self.spatial.lengthscale[0])
        else:
            if lengthscale is not None:
                x1, x2 = x1 / lengthscale.unsqueeze(-2), x2 / lengthscale.unsqueeze(-2)
            # Calling the kernel, and not its `forward`, is what applies its `active_dims`.
            with LIBRARY_LOCK:
                spatial = self.spatial(x1, x2).to_dense()
        return torch.add(spatial, eye_like(spatial), alpha=jitter) if jitter else spatial


class CalibrationKernel(Kernel):
    """The joint covariance of runs and measurements (Eq. 7), without the measurement noise.

    Inputs are rows `[x, θ, measured]`, where `measured` is 1 for an experiment and 0 for a run:
    k = `simulator`([x, θ], [x', θ']) + measured · measured' · `discrepancy`(x, x').

    Args:
        simulator: Σ_η⊗R_η over `[x, θ]`.
        discrepancy: Σ_δ⊗R_δ over `x`.
        num_inputs: d, the number of leading columns that make up `x`.
    """

    def __init__(
        self,
        simulator: Kernel,
        discrepancy: Kernel,
        num_inputs: int,
        *,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        super().__init__(active_dims=active_dims)
        self.simulator, self.discrepancy, self.num_inputs = simulator, discrepancy, num_inputs

    def __getitem__(self, index: Any) -> Kernel:
        kernel = super().__getitem__(index)
        kernel.batch_shape = torch.Size()  # with no parameters of its own, it has its parts' batch
        return kernel

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self.simulator.num_outputs_per_input(x1, x2)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        d, m = self.num_inputs, self.num_outputs_per_input(x1, x2)
        left, right = (x[..., -1].repeat_interleave(m, -1) for x in (x1, x2))
        both = left * right if diag else left.unsqueeze(-1) * right.unsqueeze(-2)
        simulator = self.simulator(x1[..., :-1], x2[..., :-1], diag=diag).to_dense()
        return simulator + both * self.discrepancy(x1[..., :d], x2[..., :d], diag=diag).to_dense()
