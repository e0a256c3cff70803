"""Module 2: maximum likelihood for the discrepancy's and the noise's hyperparameters."""

import math

import torch
from torch import Tensor

from gpcalib.calibration.likelihood import Errors, Likelihood
from gpcalib.calibration.measurements import Measurements
from gpcalib.calibration.priors import Values
from gpcalib.numerics.batching import chunk_size
from gpcalib.numerics.optimise import minimise

__all__ = ["Module2"]

_PRIOR_NODES = 1024
_MAX_RESPONSES = 30


class Module2:
    """Kennedy and O'Hagan's likelihood: mean E_θ[m], covariance E_θ[C] + Σ_δ⊗R_δ + Λ⊗I.

    The search is over log sds, correlations, log ω and log noise sds, on standardised responses.
    The likelihood must be `coupled`.
    """

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood, model = likelihood, likelihood.model
        k = len(likelihood.responses)
        if k > _MAX_RESPONSES:
            raise ValueError(f"method='modular' takes at most {_MAX_RESPONSES} responses, not {k}")
        self.averaged = likelihood.averaged(model.prior_samples[:_PRIOR_NODES])

        smooth = model.discrepancy is not None
        inputs = len(model.emulator.input_space)
        self.sizes = [k * smooth, k * (k - 1) // 2 * smooth, inputs * smooth, k]
        self.below = torch.tril_indices(k, k, -1, device=model.device)
        table = [(math.log(0.1), -9, 2.5), (0, -4, 4), (math.log(2), -4, 6), (0, -9, 1)]
        rows = likelihood.scale.new_tensor(table).repeat_interleave(
            self.below.new_tensor(self.sizes), 0
        )
        self.start, self.lower, self.upper = rows.mT.clone()
        self.start[-k:] = (
            model.priors["noise_sd"].typical[likelihood.index] / likelihood.scale
        ).log()
        if smooth:
            # A response that is only predicted has no gradient, and keeps its stated sd.
            stated = model.priors["discrepancy_sd"].typical[likelihood.index] / likelihood.scale
            unmeasured = torch.bincount(likelihood.local, minlength=k) == 0
            for ends in (self.start, self.lower, self.upper):
                ends[:k][unmeasured] = stated[unmeasured].clamp_min(1e-9).log()
        self.lower[-k:] = torch.minimum(self.lower[-k:], self.start[-k:])
        self.upper[-k:] = torch.maximum(self.upper[-k:], self.start[-k:] + 2)

    def _root(self, raw: Tensor) -> Tensor:
        """A root of the correlation matrix; for two responses the correlation is tanh(raw)."""
        root = torch.eye(self.sizes[0]).to(raw).repeat(len(raw), 1, 1)
        root[:, self.below[0], self.below[1]] = raw.sinh()
        return root * root.square().sum(-1, keepdim=True).rsqrt()

    def errors(self, raw: Tensor) -> Errors:
        """From `problems x hyperparameters`."""
        log_sd, angle, log_roughness, log_noise = raw.split(self.sizes, -1)
        if not self.sizes[0]:
            return Errors((2 * log_noise).exp())
        root = self._root(angle) * log_sd.exp().unsqueeze(-1)
        return Errors((2 * log_noise).exp(), root @ root.mT, (2 * log_roughness.exp()).rsqrt())

    def fit(self, data: Measurements) -> Tensor:
        """The estimates for a batch of data sets, each from the central start."""
        size = 8 * chunk_size(len(self.start) ** 2, self.start.device)
        found = [
            self._descend(
                Measurements(data.design, means, squares), self.start.repeat(len(means), 1)
            )[0]
            for means, squares in zip(data.means.split(size), data.squares.split(size), strict=True)
        ]
        return torch.cat(found)

    def _descend(self, data: Measurements, start: Tensor) -> tuple[Tensor, Tensor]:
        def objective(raw: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            own = data._replace(means=data.means[rows], squares=data.squares[rows])
            with torch.enable_grad():
                raw = raw.detach().requires_grad_()
                loss = -self.likelihood.score(own, self.averaged, self.errors(raw))
                return loss.detach(), torch.autograd.grad(loss.sum(), raw)[0]

        size = self.likelihood.chunk()

        def in_chunks(raw: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            losses, gradients = zip(*map(objective, raw.split(size), rows.split(size)), strict=True)
            return torch.cat(losses), torch.cat(gradients)

        return minimise(in_chunks, start, self.lower, self.upper, tolerance=2e-3)[:2]

    def estimate(self, data: Measurements) -> Values:
        """One data set's best of nine starts, in the user's units. Unmeasured ones are typical."""
        shifts = self.start.new_tensor([[a, 0, b, 0] for a in (0, -2, 2) for b in (0, -2, 2)])
        starts = self.start + shifts.repeat_interleave(self.below.new_tensor(self.sizes), -1)
        copies = data._replace(means=data.means.expand(9, -1), squares=data.squares.expand(9, -1))
        found, loss = self._descend(copies, starts)
        raw = found[loss.argmin(), None]
        model, index, scale = self.likelihood.model, self.likelihood.index, self.likelihood.scale
        errors = self.errors(raw)
        values = {name: p.typical.clone() for name, p in model.priors.items() if name != "theta"}
        values["noise_sd"][index] = errors.noise[0].sqrt() * scale
        if errors.sigma is not None and errors.lengthscale is not None:
            values["discrepancy_sd"][index] = errors.sigma[0].diagonal().sqrt() * scale
            values["discrepancy_lengthscale"] = errors.lengthscale[0]
            root = torch.eye(len(model.responses)).to(raw)
            root[index[:, None], index] = self._root(raw.split(self.sizes, -1)[1])[0]
            values["discrepancy_correlation"] = root.flatten()
        return values
