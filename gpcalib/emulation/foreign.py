"""Reading a joint mean and covariance from someone else's BoTorch model."""

import copy
import warnings

import gpytorch
import torch
from botorch.models import KroneckerMultiTaskGP, MultiTaskGP
from botorch.models.model import Model, ModelList
from botorch.models.transforms import Standardize
from torch import Tensor

from gpcalib.numerics.parallel import LIBRARY_LOCK, chunk_size

__all__ = ["Foreign"]


class Foreign:
    """A private float64 copy of a model, always asked for all of its outputs."""

    def __init__(self, source: Model, bounds: Tensor, outputs: int) -> None:
        if source.num_outputs != outputs:
            raise ValueError(
                f"source has {source.num_outputs} outputs, but responses has {outputs}"
            )
        if source.batch_shape:
            raise ValueError("source must be one model, not a batch or an ensemble of them")
        # Cached predictions cannot be copied; GPyTorch rebuilds them.
        caches = [getattr(part, "prediction_strategy", None) for part in source.modules()]
        self.model = copy.deepcopy(source, {id(cache): None for cache in caches})
        self.model.train().double().eval().requires_grad_(False)
        members = self.model.models if isinstance(self.model, ModelList) else [self.model]
        self.members = [_Member(member, bounds) for member in members]
        self.independent = all(member.independent for member in self.members)
        self.outputs = outputs

    def cost(self, settings: int) -> int:
        runs = max(member.runs for member in self.members)
        return self.outputs * (settings + runs) * (self.outputs * settings + runs)

    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The mean `... x m x n` and the covariance `... x m x n x m x n`."""
        flat = X.reshape(-1, *X.shape[-2:])
        pieces = flat.split(16 * chunk_size(self.cost(X.shape[-2]), X.device))
        mean, covariance = map(torch.cat, zip(*map(self._joint, pieces), strict=True))
        return mean.view(*X.shape[:-2], *mean.shape[1:]), covariance.view(
            *X.shape[:-2], *covariance.shape[1:]
        )

    def _joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        exact = gpytorch.settings.fast_computations(False, False, False)
        with LIBRARY_LOCK, exact, warnings.catch_warnings():
            warnings.simplefilter("ignore", gpytorch.utils.warnings.GPInputWarning)
            parts = [member.joint(X) for member in self.members]
        mean = torch.cat([mean for mean, _ in parts], -2)
        covariance, start = mean.new_zeros(*mean.shape, *mean.shape[-2:]), 0
        for _, block in parts:
            own = slice(start, start + block.shape[1])
            covariance[:, own, :, own], start = block, own.stop
        return mean, covariance


class _Member:
    """One model. `Standardize` is undone here, because it drops some models' covariance."""

    def __init__(self, model: Model, bounds: Tensor) -> None:
        self.model = model
        inputs = getattr(model, "train_inputs", None)
        self.runs = inputs[0].shape[-2] if inputs else 1
        transformed = hasattr(model, "input_transform")
        trained = model._original_train_inputs if transformed and inputs else None
        trained = inputs[0] if trained is None and inputs else trained
        if trained is not None:
            columns = trained.shape[-1] - isinstance(model, MultiTaskGP)
            if columns != bounds.shape[-1]:
                raise ValueError(
                    f"source takes {columns} columns, but inputs and parameters "
                    f"name {bounds.shape[-1]}"
                )
        self.shift, self.stretch = bounds.new_zeros(1, 1), bounds.new_ones(1, 1)
        transform = getattr(model, "outcome_transform", None)
        if transform is not None and type(transform) is Standardize:
            self.shift, self.stretch = transform.means.mT, transform.stdvs.mT
            del model.outcome_transform
        coupled = isinstance(model, MultiTaskGP) or not hasattr(model, "_aug_batch_shape")
        self.independent = model.num_outputs == 1 or not coupled

    def joint(self, X: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.model, KroneckerMultiTaskGP) and not hasattr(
            self.model, "outcome_transform"
        ):
            # Its `posterior` keeps only the covariance's diagonal.
            normal = self.model(self.model.transform_inputs(X))
        else:
            normal = getattr(self.model.posterior(X), "distribution", None)
        if not isinstance(normal, gpytorch.distributions.MultivariateNormal):
            raise ValueError(
                "source must have a Gaussian posterior in the responses' units; after a nonlinear "
                "outcome transform, fit and calibrate the transformed responses instead"
            )
        mean = normal.mean.reshape(*X.shape[:2], -1).mT
        m, n = mean.shape[-2:]
        if getattr(normal, "_interleaved", False):
            covariance = normal.covariance_matrix.reshape(-1, n, m, n, m).permute(0, 2, 1, 4, 3)
        else:
            covariance = normal.covariance_matrix.reshape(-1, m, n, m, n)
        stretch = self.stretch
        return self.shift + stretch * mean, covariance * stretch[..., None, None] * stretch
