"""Reading a joint mean and covariance from someone else's BoTorch or GPyTorch model."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gpytorch
import torch
from botorch.models import KroneckerMultiTaskGP, MultiTaskGP, SingleTaskGP
from botorch.models.deterministic import DeterministicModel
from botorch.models.model import Model, ModelList
from botorch.models.transforms import Standardize
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.models import GP, ExactGP, IndependentModelList
from gpytorch.utils.memoize import clear_cache_hook
from gpytorch.variational import _VariationalStrategy
from torch import Tensor

from gpcalib.numerics.batching import chunk_size, in_chunks
from gpcalib.numerics.copying import snapshot
from gpcalib.numerics.differences import first_order_only
from gpcalib.numerics.parallel import LIBRARY_LOCK
from gpcalib.numerics.random import seeded

__all__ = ["Foreign", "is_gaussian"]

_BATCHED = "source must be one model, not a batch or an ensemble of them"
_FIRST_ORDER = "GPyTorch gives a wrapped model"
_CALL_OVERHEAD = 16  # a call into BoTorch has a large fixed cost, so its chunks outgrow the cache


def is_gaussian(source: object) -> bool:
    """Whether the source is a model that states its own uncertainty."""
    return isinstance(source, Model | GP) and not isinstance(source, DeterministicModel)


class Foreign(torch.nn.Module):
    """A private float64 copy of a model.

    Args:
        points: some that are spread over the ranges, on which to try it.
    """

    def __init__(self, source: Any, outputs: int, points: Tensor) -> None:
        super().__init__()
        self.source = snapshot(source)
        if self.source is source:
            raise TypeError("source holds something that cannot be copied, such as a lock or file")
        self.members = _members(self.source, points.shape[-1])
        self.source.train().double()  # training clears the caches
        for part in self.source.modules():
            if isinstance(part, ExactGP) and part.train_inputs:  # `double` can miss these
                part.train_inputs = tuple(each.double() for each in part.train_inputs)
                part.train_targets = part.train_targets.double()
        self.source.eval().requires_grad_(False)
        self.outputs = outputs
        with torch.no_grad(), seeded(0, points.device):  # a variational GP starts at random
            counts = [self._joint(points[None, :2], [m])[0].shape[-2] for m in self.members]
        if sum(counts) != outputs:
            raise ValueError(f"source has {sum(counts)} outputs, but responses has {outputs}")
        self.places = [(m, own) for m, count in enumerate(counts) for own in range(count)]
        self.independent = all(member.independent for member in self.members)

    def train(self, mode: bool = True) -> "Foreign":
        """The source stays ready to predict."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        with LIBRARY_LOCK:
            self.source.train().eval()  # cached predictions would travel too, and are large
            for member in self.members:
                member.parts = {}
        return super().__getstate__()

    def cost(self, settings: int, wanted: Sequence[int]) -> int:
        runs, outputs = max(member.runs for member in self.members), self._needed(wanted)[2]
        return outputs * (settings + runs) * (outputs * settings + runs)

    def mean_cost(self, settings: int, wanted: Sequence[int]) -> int:
        if not all(member.is_plain for member in self.members):
            return self.cost(settings, wanted)
        return self._needed(wanted)[2] * settings * max(member.runs for member in self.members)

    def _needed(self, wanted: Sequence[int]) -> tuple[list["_Member"], list[int], int]:
        """The fewest models that give these outputs, their places there, and how many there are."""
        members, outputs = [], []
        for number, member in enumerate(self.members):
            own = [j for j, (owner, _) in enumerate(self.places) if owner == number]
            asked = [j for j in own if j in wanted]
            if member.is_separable and 2 * len(asked) <= len(own):
                members += [member.part(self.places[j][1]) for j in asked]
                outputs += asked
            elif asked:
                members.append(member)
                outputs += own
        return members, [outputs.index(j) for j in wanted], len(outputs)

    def joint(self, X: Tensor, wanted: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The mean `... x k x n` and the covariance `... x k x n x k x n`."""
        members, place, _ = self._needed(wanted)

        def some(points: Tensor) -> tuple[Tensor, Tensor]:
            mean, covariance = self._joint(points, members)
            return mean[:, place], covariance[:, place][:, :, :, place]

        size = _CALL_OVERHEAD * chunk_size(self.cost(X.shape[-2], wanted), X.device)
        X = first_order_only(X, _FIRST_ORDER)
        mean, covariance = in_chunks(some, size, X.reshape(-1, *X.shape[-2:]))
        batch = X.shape[:-2]
        return mean.view(batch + mean.shape[1:]), covariance.view(batch + covariance.shape[1:])

    def mean(self, X: Tensor, wanted: Sequence[int]) -> Tensor:
        """The first of those, for less where the models are plain `SingleTaskGP`s."""
        members, place, _ = self._needed(wanted)
        if not all(member.is_plain for member in members):
            return self.joint(X, wanted)[0]

        def some(points: Tensor) -> Tensor:
            with _exactly():
                return torch.cat([member.mean(points) for member in members], -1)[:, place]

        size = 4 * chunk_size(self.mean_cost(1, wanted), X.device)
        points = first_order_only(X, _FIRST_ORDER).reshape(-1, X.shape[-1])
        return in_chunks(some, size, points).view(*X.shape[:-1], -1).mT

    @torch.no_grad()
    def noise_variance(self, points: Tensor) -> Tensor:
        """What the model's likelihood adds to each output, averaged over `n x columns` points."""
        noisy, exact = (
            self._joint(points[:, None], self.members, noisy)[1] for noisy in (True, False)
        )
        return (noisy - exact)[:, :, 0, :, 0].mean(0).diagonal().clamp_min(0)

    def _joint(
        self, X: Tensor, members: list["_Member"], noisy: bool = False
    ) -> tuple[Tensor, Tensor]:
        with _exactly():
            parts = [member.joint(X, noisy) for member in members]
        mean = torch.cat([mean for mean, _ in parts], -2)
        covariance, start = mean.new_zeros(*mean.shape, *mean.shape[-2:]), 0
        for _, block in parts:
            own = slice(start, start + block.shape[1])
            covariance[:, own, :, own], start = block, own.stop
        return mean, covariance


@contextmanager
def _exactly() -> Iterator[None]:
    exact = gpytorch.settings.fast_computations(False, False, False)
    with LIBRARY_LOCK, exact, warnings.catch_warnings():
        warnings.simplefilter("ignore", gpytorch.utils.warnings.GPInputWarning)
        yield


def _members(model: Any, columns: int) -> list["_Member"]:
    if isinstance(model, ModelList | IndependentModelList):
        return [member for each in model.models for member in _members(each, columns)]
    return [_Member(model, columns)]


class _Member:
    """One model. `Standardize` is undone here, because it drops some models' covariance."""

    def __init__(self, model: Any, columns: int) -> None:
        self.model = model
        if is_gaussian(model) and isinstance(model, Model) and model.batch_shape:
            raise ValueError(_BATCHED)
        inputs = getattr(model, "train_inputs", None)
        self.runs = inputs[0].shape[-2] if inputs else 1
        trained = getattr(model, "_original_train_inputs", None)
        trained = inputs[0] if trained is None and inputs else trained
        if trained is not None:
            found = trained.shape[-1] - isinstance(model, MultiTaskGP)
            if found != columns:
                raise ValueError(
                    f"source takes {found} columns, but inputs and parameters name {columns}"
                )
        self.transform: Any = getattr(model, "outcome_transform", None)
        if type(self.transform) is Standardize:
            # Under another name the model no longer applies it, but it stays part of the state.
            model.standardisation = self.transform
            del model.outcome_transform
        separate = hasattr(model, "_aug_batch_shape") and not isinstance(model, MultiTaskGP)
        self.independent = separate or isinstance(model, DeterministicModel)
        self.is_plain = type(model) is SingleTaskGP and not hasattr(model, "outcome_transform")
        # BoTorch can split off an output only if it knows how each parameter is batched.
        known = getattr(model, "_subset_batch_dict", {})
        self.is_separable = self.is_plain and all(n in known for n, _ in model.named_parameters())
        self.parts: dict[int, _Member] = {}
        self.outputs: list[int] | slice = slice(None)  # of the transform's

    def part(self, output: int) -> "_Member":
        """A model of that output alone."""
        with LIBRARY_LOCK:
            if output not in self.parts:
                self.parts[output] = part = copy.copy(self)
                # In eval mode, the copy would keep every output's untransformed inputs.
                part.model, part.outputs = self.model.train().subset_output([output]), [output]
                for model in (self.model, part.model):
                    model.eval()
            return self.parts[output]

    def _standardisation(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Each `outputs x 1`."""
        if type(self.transform) is not Standardize:
            return like.new_zeros(1, 1), like.new_ones(1, 1)
        both = self.transform.means, self.transform.stdvs
        shift, stretch = (each.reshape(-1, 1)[self.outputs] for each in both)
        return shift, stretch

    def mean(self, points: Tensor) -> Tensor:
        """`n x outputs`, from the model's parts: its posterior would build the covariance too."""
        return self._mean_and_cross(points)[0].mT

    def _mean_and_cross(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """`outputs x n`, and the prior's covariance with the runs, `outputs x n x runs`."""
        model, (shift, stretch) = self.model, self._standardisation(points)
        if model.prediction_strategy is None:
            model.posterior(points[:1].detach())
        points, weights = model.transform_inputs(points), model.prediction_strategy.mean_cache
        cross = model.covar_module(points, model.train_inputs[0]).to_dense()
        mean = model.mean_module(points) + (cross @ weights.unsqueeze(-1)).squeeze(-1)
        return shift + stretch * mean, cross.view(-1, *cross.shape[-2:])

    def _joint_from_parts(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The model's posterior would copy the runs' factor for each row of the batch."""
        model, stretch = self.model, self._standardisation(X)[1]
        mean, cross = self._mean_and_cross(X.flatten(0, 1))
        factor = model.prediction_strategy.lik_train_train_covar.cholesky().to_dense()
        white = torch.linalg.solve_triangular(factor.mT, cross, upper=True, left=False)
        white = white.unflatten(1, X.shape[:2]).transpose(0, 1)
        among = model.covar_module(model.transform_inputs(X).unsqueeze(1)).to_dense()
        each = (among - white @ white.mT) * stretch[..., None].square()
        covariance = torch.diag_embed(each.movedim(1, -1), dim1=1, dim2=3)
        return mean.unflatten(1, X.shape[:2]).transpose(0, 1), covariance

    def joint(self, X: Tensor, noisy: bool) -> tuple[Tensor, Tensor]:
        if self.is_plain and not noisy:
            return self._joint_from_parts(X)
        shift, stretch = self._standardisation(X)
        if isinstance(self.model, DeterministicModel):
            mean = shift + stretch * self.model.posterior(X).mean.mT
            return mean, mean.new_zeros(*mean.shape, *mean.shape[1:])
        normal = self._normal(X, noisy)
        if not isinstance(normal, MultivariateNormal):
            raise ValueError(
                "source must have a Gaussian posterior in the responses' units; after a nonlinear "
                "outcome transform, fit and calibrate the transformed responses instead"
            )
        if normal.batch_shape != X.shape[:1]:
            raise ValueError(_BATCHED)
        mean = normal.mean.reshape(*X.shape[:2], -1).mT
        m, n = mean.shape[-2:]
        self.independent |= m == 1
        if getattr(normal, "_interleaved", False):
            covariance = normal.covariance_matrix.reshape(-1, n, m, n, m).permute(0, 2, 1, 4, 3)
        else:
            covariance = normal.covariance_matrix.reshape(-1, m, n, m, n)
        return shift + stretch * mean, covariance * stretch[..., None, None] * stretch

    def _normal(self, X: Tensor, noisy: bool) -> Any:
        model = self.model
        for part in model.modules() if X.requires_grad else ():
            if isinstance(part, _VariationalStrategy):  # it caches a factor with the last graph
                clear_cache_hook(part)
        # The Kronecker model's `posterior` keeps only the covariance's diagonal.
        direct = isinstance(model, KroneckerMultiTaskGP) and not hasattr(model, "outcome_transform")
        if isinstance(model, Model) and not direct:
            return getattr(model.posterior(X, observation_noise=noisy), "distribution", None)
        normal = model(model.transform_inputs(X) if direct else X)
        likelihood = getattr(model, "likelihood", None) if noisy else None
        if isinstance(likelihood, FixedNoiseGaussianLikelihood):
            return likelihood(normal, noise=likelihood.noise.mean().expand(normal.mean.shape))
        return normal if likelihood is None else likelihood(normal)
