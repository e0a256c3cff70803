"""Module 2: maximum likelihood for the discrepancy's and the noise's hyperparameters."""

import math
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from gpcalib.model import cost
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.discrepancy.drift import DriftDiscrepancy
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.measurements import Measurements
from gpcalib.model.priors import Prior, Values, log_normal
from gpcalib.numerics.batching import chunk_size, in_chunks, sum_of_chunks
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.optimise import minimise

__all__ = ["Module2", "average_emulator", "classical"]

_PRIOR_NODES = 1024
_MAX_RESPONSES = 30
_TOLERANCE = 2e-3  # nats
# The start, least and most of each log sd, correlation, log ω and log noise sd.
_SEARCH = (math.log(0.1), -9, 2.5), (0, -4, 4), (math.log(2), -4, 6), (0, -9, 1)
_RESTARTS = (0, -2, 2)  # shifts of the log sds and of log ω
# Log-normal (median in spreads, log sd), for unstated sds that the measurements cannot estimate.
_TYPICAL_SD, _TYPICAL_NOISE = (0.4, 0.8), (0.03, 1.5)


def classical(model: CalibrationModel) -> CalibrationModel:
    """The model in the paper's form: Σ⊗R for any discrepancy, and constant noise."""
    stated, delta, changes = model.discrepancy, model.delta, {}
    if model.terms or (stated and stated.rivals):
        raise ValueError("the modular method is the paper's own, and takes no terms or rivals")

    def filled(prior: Prior, unstated: Tensor, default: tuple[float, float]) -> Any:
        (median, width), beliefs = default, cast(Any, prior.beliefs)
        each = zip(beliefs, unstated, median * model.emulator.scale, strict=True)
        return [log_normal(own, width, model.device) if free else b for b, free, own in each]

    if model.noise.unstated.any():
        changes["noise_sd"] = filled(model.noise.sd, model.noise.unstated, _TYPICAL_NOISE)
    if stated and isinstance(delta, DriftDiscrepancy):
        sd = filled(delta.sd, delta.unstated, _TYPICAL_SD)
        correlation = stated.correlation if delta.has_correlation else 0.0
        changes["discrepancy"] = replace(stated, sd=sd, correlation=correlation)
    return model.replace(**changes) if changes else model


def average_emulator(likelihood: Likelihood, theta: Tensor) -> Gaussian:
    """The emulator's mean and covariance at the entries, each averaged over some rows of θ."""
    layout = likelihood.layout

    def sums(piece: Tensor) -> Tensor:
        each = layout.emulated(likelihood.emulate(piece).moments)
        mean, covariance = each.mean.nan_to_num().unsqueeze(-1), each.covariance
        return torch.cat([mean.sum(0), covariance.expand(*mean.shape[:-1], -1).sum(0)], -1)

    both = sum_of_chunks(sums, cost.chunk(likelihood), theta) / len(theta)
    return Gaussian(both[..., 0], both[..., 1:].contiguous())


class Module2:
    """Kennedy and O'Hagan's likelihood: mean E_θ[m], covariance E_θ[C] + Σ_δ⊗R_δ + Λ⊗I.

    The search is over log sds, correlations, log ω and log noise sds, on standardised responses.
    The likelihood must be `coupled`, and its model `classical`.
    """

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood, model, grid = likelihood, likelihood.model, likelihood.grid
        k, smooth = len(likelihood.responses), model.delta is not None
        if k > _MAX_RESPONSES:
            raise ValueError(f"method='modular' takes at most {_MAX_RESPONSES} responses, not {k}")
        self.averaged = average_emulator(likelihood, model.prior_samples[:_PRIOR_NODES])
        self.sizes = [k * smooth, k * (k - 1) // 2 * smooth, grid.x.shape[-1] * smooth, k]
        self.below = torch.tril_indices(k, k, -1, device=model.device)
        rows = grid.x.new_tensor(_SEARCH).repeat_interleave(self.below.new_tensor(self.sizes), 0)
        self.start, self.lower, self.upper = rows.mT.clone()
        self.start[-k:] = (model.noise.sd.typical[grid.responses] / grid.scale).log()
        if model.delta is not None:
            # A response that is only predicted has no gradient, and keeps its stated sd.
            stated = model.delta.sd.typical[grid.responses] / grid.scale
            unmeasured = torch.bincount(likelihood.local, minlength=k) == 0
            for ends in (self.start, self.lower, self.upper):
                ends[:k][unmeasured] = stated[unmeasured].clamp_min(1e-9).log()
        self.lower[-k:] = torch.minimum(self.lower[-k:], self.start[-k:])
        self.upper[-k:] = torch.maximum(self.upper[-k:], self.start[-k:] + 2)

    def values(self, raw: Tensor, *, whole: bool = False) -> Values:
        """The sites at `problems x hyperparameters`; if `whole`, for all the responses."""
        model, grid = self.likelihood.model, self.likelihood.grid
        log_sd, angle, log_roughness, log_noise = raw.split(self.sizes, -1)
        values = model.noise.values_of(log_noise.exp(), grid)
        if model.delta is None:
            return values
        # For two responses the correlation is tanh(angle).
        root = (
            torch.eye(len(model.responses) if whole else self.sizes[0])
            .to(raw)
            .repeat(len(raw), 1, 1)
        )
        root[:, *(grid.responses[self.below] if whole else self.below)] = angle.sinh()
        root = root * root.square().sum(-1, keepdim=True).rsqrt()
        lengthscale = (2 * log_roughness.exp()).rsqrt()
        return values | model.delta.values_of(log_sd.exp(), root, lengthscale, grid)

    def fit(self, data: Measurements) -> Tensor:
        """The estimates for a batch of data sets, each from the central start."""

        def some(rows: Tensor) -> Tensor:
            return self._descend(data.rows(rows), self.start.repeat(len(rows), 1))[0]

        size = 8 * chunk_size(len(self.start) ** 2, self.start.device)
        return in_chunks(some, size, torch.arange(len(data.means)))

    def _descend(self, data: Measurements, start: Tensor) -> tuple[Tensor, Tensor]:
        likelihood, size = self.likelihood, cost.chunk(self.likelihood)

        @torch.enable_grad()
        def loss_and_gradient(raw: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            values = self.values(raw := raw.detach().requires_grad_())
            errors = likelihood.errors(values, likelihood.grid, likelihood.layout)
            gaussian = Gaussian(self.averaged.mean, self.averaged.covariance + errors)
            loss = -likelihood.score(data.rows(rows), values, likelihood.grid, gaussian).sum(-1)
            return loss.detach(), torch.autograd.grad(loss.sum(), raw)[0]

        def objective(raw: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            return in_chunks(loss_and_gradient, size, raw, rows)

        return minimise(objective, start, self.lower, self.upper, tolerance=_TOLERANCE)[:2]

    def estimate(self, data: Measurements) -> Values:
        """One data set's best of nine starts, in the user's units. Unmeasured ones are typical."""
        shifts = self.start.new_tensor([[a, 0, b, 0] for a in _RESTARTS for b in _RESTARTS])
        starts = self.start + shifts.repeat_interleave(self.below.new_tensor(self.sizes), -1)
        means, squares = (t.expand(len(starts), -1) for t in (data.means, data.squares))
        found, loss = self._descend(data._replace(means=means, squares=squares), starts)
        return {
            name: v[0] for name, v in self.values(found[loss.argmin(), None], whole=True).items()
        }
