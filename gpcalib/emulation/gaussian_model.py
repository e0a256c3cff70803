"""BoTorch's `Model` interface, for anything with a joint mean and covariance."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import CholLinearOperator, TriangularLinearOperator
from torch import Tensor

from gpcalib.data.names import locate
from gpcalib.numerics.gaussian import cholesky, whiten

__all__ = ["GaussianModel"]

Joint = Callable[[Tensor], tuple[Tensor, Tensor]]


class GaussianModel(Model):
    """A model of named responses, in the user's units."""

    responses: tuple[str, ...]
    bounds: Tensor
    """`2 x columns`: the simulated range of each column of `X`."""
    scale: Tensor
    """Each response's spread."""

    @abstractmethod
    def joint(self, X: Tensor, responses: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The mean `... x qk` and covariance `... x qk x qk` at `... x q` points, interleaved."""

    @abstractmethod
    def noise_variance(self) -> Tensor:
        """What `observation_noise=True` adds to each response."""

    @property
    def num_outputs(self) -> int:
        return len(self.responses)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: Sequence[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The Gaussian at `batch x q x columns` points. A noise tensor is in the user's units."""
        if X.dim() < 2 or X.shape[-1] != self.bounds.shape[-1]:
            raise ValueError(f"X must be batch x q x {self.bounds.shape[-1]}, not {tuple(X.shape)}")
        wanted = self._positions(output_indices)
        if not isinstance(observation_noise, Tensor):
            observation_noise = self.noise_variance()[wanted] * observation_noise
        posterior = _LazyPosterior(
            lambda points: self.joint(points, wanted),
            X.to(self.scale),
            observation_noise.to(self.scale),
            self.scale[wanted],
            pointwise=not self.batch_shape,
        )
        if posterior_transform is None:
            return posterior
        return posterior_transform(posterior=posterior, X=X)

    def subset_output(self, idcs: Sequence[int]) -> "GaussianModel":
        """The model of some of the responses, given by position or name."""
        return _Derived(self, self._positions(idcs))

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None
    ) -> "GaussianModel":
        """A new model that has also seen `Y` at `X`, with the hyperparameters unchanged."""
        if Y.shape[-2:] != (X.shape[-2], self.num_outputs) or not Y.isfinite().all():
            raise ValueError(f"Y must be finite and batch x {X.shape[-2]} x {self.num_outputs}")
        noise = self.noise_variance() if noise is None else noise
        return _Derived(self, self._positions(None), (X, Y, noise))

    def _positions(self, wanted: Any) -> list[int]:
        wanted = self.responses if wanted is None else wanted
        return locate(wanted, self.responses, "output_indices", "response")


class _LazyPosterior(GPyTorchPosterior):
    """Means and variances never form the joint covariance, nor meet GPyTorch's absolute floors."""

    def __init__(
        self, joint: Joint, X: Tensor, noise: Tensor, scale: Tensor, *, pointwise: bool
    ) -> None:
        self._joint = torch.set_grad_enabled(torch.is_grad_enabled())(joint)
        self._X, self._noise, self._scale, self._pointwise = X, noise, scale, pointwise
        self._is_mt = len(scale) > 1

    @cached_property
    def _marginals(self) -> tuple[Tensor, Tensor]:
        pieces = self._X.reshape(-1, 1, self._X.shape[-1]).split(256)
        moments = [self._joint(piece) for piece in (pieces if self._pointwise else [self._X])]
        mean = torch.cat([mean for mean, _ in moments])
        variance = torch.cat([covariance.diagonal(dim1=-2, dim2=-1) for _, covariance in moments])
        batch = self._X.shape[:-2] if self._pointwise else mean.shape[:-1]
        shape = (*batch, self._X.shape[-2], len(self._scale))
        return mean.reshape(shape), variance.expand_as(mean).reshape(shape).clamp_min(0)

    @property
    def device(self) -> torch.device:
        return self._scale.device

    @property
    def dtype(self) -> torch.dtype:
        return self._scale.dtype

    @property
    def mean(self) -> Tensor:
        return self._marginals[0]

    @property
    def variance(self) -> Tensor:
        return self._marginals[1] + self._noise

    @cached_property
    def distribution(self) -> MultivariateNormal:
        mean, covariance = self._joint(self._X)
        table = mean.unflatten(-1, (-1, len(self._scale)))
        factor = _noisy_factor(covariance, self._noise, self._scale)
        operator = CholLinearOperator(TriangularLinearOperator(factor.expand(*mean.shape, -1)))
        if self._is_mt:
            return MultitaskMultivariateNormal(table, operator)
        return MultivariateNormal(mean, operator)


def _noisy_factor(covariance: Tensor, noise: Tensor, scale: Tensor) -> Tensor:
    floor = 1e-12 * scale.square().expand(covariance.shape[-1] // len(scale), -1)
    return cholesky(covariance + torch.diag_embed((floor + noise).flatten(-2)))


class _Derived(GaussianModel):
    """Some responses of another model, perhaps given further observations of them."""

    def __init__(
        self, base: GaussianModel, kept: list[int], seen: tuple[Tensor, ...] | None = None
    ) -> None:
        super().__init__()
        self.base, self.kept, self.bounds, self.scale = base, kept, base.bounds, base.scale[kept]
        self.responses = tuple(base.responses[position] for position in kept)
        self.seen = seen and tuple(tensor.to(self.scale) for tensor in seen)

    @property
    def batch_shape(self) -> torch.Size:
        shapes = [tensor.shape[:-2] for tensor in self.seen or ()]
        return torch.broadcast_shapes(self.base.batch_shape, *shapes)

    def noise_variance(self) -> Tensor:
        return self.base.noise_variance()[self.kept]

    def joint(self, X: Tensor, responses: Sequence[int]) -> tuple[Tensor, Tensor]:
        if not self.seen:
            return self.base.joint(X, [self.kept[position] for position in responses])
        seen_X, seen_Y, noise = self.seen
        batch = torch.broadcast_shapes(X.shape[:-2], seen_X.shape[:-2])
        both = torch.cat([seen_X.expand(*batch, -1, -1), X.expand(*batch, -1, -1)], -2)
        mean, covariance = self.base.joint(both, self.kept)
        old = seen_X.shape[-2] * self.num_outputs
        new = torch.arange(old, mean.shape[-1], device=X.device).view(-1, self.num_outputs)
        new = new[:, list(responses)].flatten()
        factor = _noisy_factor(covariance[..., :old, :old], noise, self.scale)
        gain = whiten(factor, covariance[..., :old, new])
        surprise = whiten(factor, (seen_Y.flatten(-2) - mean[..., :old]).unsqueeze(-1))
        mean = mean[..., new] + (gain.mT @ surprise).squeeze(-1)
        return mean, covariance[..., new[:, None], new] - gain.mT @ gain
