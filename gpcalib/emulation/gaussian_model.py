"""BoTorch's `Model` interface, for anything with a joint mean and covariance."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Self

import torch
from botorch.acquisition.objective import ExpectationPosteriorTransform, PosteriorTransform
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.sampling.base import MCSampler
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import to_linear_operator
from linear_operator.operators import CholLinearOperator, TriangularLinearOperator
from torch import Tensor

from gpcalib.data.columns import Outputs
from gpcalib.data.names import locate
from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import cholesky

__all__ = ["GaussianModel"]

_POINTS_AT_ONCE = 256
_LEAST_NOISE = 1e-12  # in squared spreads, so that an exact model still has a density


class GaussianModel(Model, FantasizeMixin):
    """A model of named responses, in the user's units.

    It always computes in float64, since its matrices are far too ill-conditioned for less.
    `.float()` and `.to(dtype)` set the type of its posteriors.
    """

    dtype = torch.float64
    outputs: Outputs
    bounds: Tensor
    """`2 x columns`: the simulated range of each column of `X`."""

    @property
    def responses(self) -> tuple[str, ...]:
        return self.outputs.names

    @property
    def centre(self) -> Tensor:
        return self.outputs.centre

    @property
    def scale(self) -> Tensor:
        return self.outputs.scale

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
        # The posterior is computed when it is first read, so it keeps its own arguments.
        points, noise = (t.to(self.scale, copy=True) for t in (X, observation_noise))
        posterior = _LazyPosterior(self.own_copy(), wanted, points, noise)
        if isinstance(posterior_transform, ExpectationPosteriorTransform):
            posterior = posterior.by_response()
        if posterior_transform is None:
            return posterior
        return posterior_transform(posterior=posterior, X=X)

    def fantasize(
        self, X: Tensor, sampler: MCSampler, observation_noise: Tensor | None = None, **_: Any
    ) -> "GaussianModel":
        """A batch of models, each of which has seen one of the sampler's draws at `X`."""
        noise = True if observation_noise is None else observation_noise
        Y = X.new_empty(*sampler.sample_shape, *X.shape[:-1], self.num_outputs)
        Y = sampler(self.posterior(X, observation_noise=noise)) if X.shape[-2] else Y
        return GaussianModel.condition_on_observations(self, X, Y, observation_noise)

    def transform_inputs(self, X: Tensor, input_transform: Any = None) -> Tensor:
        return X if input_transform is None else input_transform(X)

    def own_copy(self) -> Self:
        """A twin that nothing done to this model will change. Their fixed tensors are shared."""
        twin = object.__new__(type(self))
        twin.__dict__.update(
            {k: v.copy() if isinstance(v, dict) else v for k, v in vars(self).items()}
        )
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Where torch's `.to()`, `.float()` and `.cuda()` all end up."""
        probe = fn(self.scale.new_zeros(1, dtype=self.dtype))
        self.dtype = probe.dtype
        if probe.device != self.scale.device:
            self._move(probe.device)
        return self

    def _move(self, device: torch.device) -> None:
        self.bounds, self.outputs = self.bounds.to(device), self.outputs.to(device)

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
        """As in BoTorch an integer is a position, even where a response is named after it."""
        if wanted is None:
            return list(range(self.num_outputs))
        wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
        wanted = [wanted] if isinstance(wanted, str | Integral) else list(wanted)
        count = self.num_outputs
        if len(wanted) == count and all(isinstance(item, bool) for item in wanted):
            return [position for position, chosen in enumerate(wanted) if chosen]
        for item in wanted:
            if isinstance(item, bool) or (
                isinstance(item, Integral) and item not in range(-count, count)
            ):
                raise ValueError(
                    f"output_indices: there is no position {item} among {count} outputs"
                )
        names = [self.responses[item] if isinstance(item, Integral) else item for item in wanted]
        return locate(names, self.responses, "output_indices", "response")


class _LazyPosterior(GPyTorchPosterior):
    """Means and variances never form the joint covariance, nor meet GPyTorch's absolute floors."""

    def __init__(self, model: GaussianModel, wanted: list[int], X: Tensor, noise: Tensor) -> None:
        joint = partial(model.joint, responses=wanted)
        self._joint = torch.set_grad_enabled(torch.is_grad_enabled())(joint)
        self._X, self._noise, self._scale = X, noise, model.scale[wanted]
        self._dtype, self._pointwise = model.dtype, not model.batch_shape
        self._is_mt = len(wanted) > 1

    @cached_property
    def _marginals(self) -> tuple[Tensor, Tensor]:
        def marginals(points: Tensor) -> tuple[Tensor, Tensor]:
            mean, covariance = self._joint(points)
            return mean, covariance.diagonal(dim1=-2, dim2=-1).expand_as(mean)

        if self._pointwise:
            mean, variance = in_chunks(marginals, _POINTS_AT_ONCE, self._X.flatten(0, -2)[:, None])
            batch = self._X.shape[:-2]
        else:
            mean, variance = marginals(self._X)
            batch = mean.shape[:-1]
        shape = (*batch, self._X.shape[-2], len(self._scale))
        return mean.reshape(shape), variance.reshape(shape).clamp_min(0)

    @property
    def device(self) -> torch.device:
        return self._scale.device

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def mean(self) -> Tensor:
        return self._marginals[0].to(self._dtype)

    @property
    def variance(self) -> Tensor:
        return (self._marginals[1] + self._noise).to(self._dtype)

    @cached_property
    def distribution(self) -> MultivariateNormal:
        mean, covariance = self._joint(self._X)
        factor = cholesky(_with_noise(covariance, self._noise, self._scale)).to(self._dtype)
        mean = mean.to(self._dtype)
        operator = CholLinearOperator(TriangularLinearOperator(factor.expand(*mean.shape, -1)))
        if self._is_mt:
            return MultitaskMultivariateNormal(mean.unflatten(-1, (-1, len(self._scale))), operator)
        return MultivariateNormal(mean, operator)

    def by_response(self) -> GPyTorchPosterior:
        """Stacked one response after another, which some of BoTorch's transforms insist on."""
        if not self._is_mt:
            return self
        mean, covariance = self.distribution.mean, self.distribution.covariance_matrix
        order = torch.arange(covariance.shape[-1]).view(mean.shape[-2:]).mT.flatten()
        covariance = to_linear_operator(covariance[..., order[:, None], order])
        return GPyTorchPosterior(MultitaskMultivariateNormal(mean, covariance, interleaved=False))


def _with_noise(covariance: Tensor, noise: Tensor, scale: Tensor) -> Tensor:
    floor = _LEAST_NOISE * scale.square().expand(covariance.shape[-1] // len(scale), -1)
    return covariance + torch.diag_embed((floor + noise).flatten(-2))


class _Derived(GaussianModel):
    """Some responses of another model, perhaps given further observations of them."""

    def __init__(
        self, base: GaussianModel, kept: list[int], seen: tuple[Tensor, ...] | None = None
    ) -> None:
        super().__init__()
        self.base, self.kept, self.dtype = base.own_copy(), kept, base.dtype
        self.bounds, self.outputs = base.bounds, base.outputs.select(kept)
        self.seen = seen and tuple(tensor.to(self.scale, copy=True) for tensor in seen)

    def train(self, mode: bool = True) -> Self:
        return self  # the base stays as it was when this was made

    def own_copy(self) -> Self:
        twin = super().own_copy()
        twin.base = self.base.own_copy()
        return twin

    def _move(self, device: torch.device) -> None:
        super()._move(device)
        self.base.to(device)
        self.seen = self.seen and tuple(tensor.to(device) for tensor in self.seen)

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
        joint = Gaussian(mean.unsqueeze(-2), covariance.unsqueeze(-3))
        old = seen_Y.shape[-2:].numel()
        new = torch.arange(old, mean.shape[-1], device=X.device).view(-1, self.num_outputs)
        new = new[:, list(responses)].flatten()
        noisy = _with_noise(covariance[..., :old, :old], noise, self.scale).unsqueeze(-3)
        y, cross = seen_Y.flatten(-2).unsqueeze(-2), joint.covariance[..., :old, new]
        found = Gaussian(joint.mean[..., :old], noisy).condition(y, joint.select(new), cross)
        return found.mean.squeeze(-2), found.covariance.squeeze(-3)
