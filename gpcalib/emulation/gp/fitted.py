"""The emulator that `fit_emulator` returns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.models import GP
from torch import Tensor

from gpcalib.data.names import listing
from gpcalib.emulation.base import Emulator, Moments, Moves
from gpcalib.emulation.gaussian_model import GaussianModel
from gpcalib.emulation.gp.estimation import Group, Recipe, Training, condition, estimate
from gpcalib.emulation.gp.process import Process
from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.emulation.log_scales import Doubt, Labels, LogScaleEmulator
from gpcalib.emulation.validation import CrossValidation
from gpcalib.kernels.separable import SeparableKernel
from gpcalib.numerics.copying import snapshot

__all__ = ["FittedEmulator"]


class _Needed(NamedTuple):
    """The groups that hold some responses."""

    fits: list[Group]
    columns: list[list[int]]  # the responses' places in each group
    position: list[int]  # each response's place among those columns, laid end to end
    group: list[int]

    def gather(self, method: Callable[..., Tensor], x: Tensor, theta: Tensor) -> Tensor:
        """A method of each `Process`, as `... x responses x settings`."""
        pairs = zip(self.fits, self.columns, strict=True)
        parts = [method(fit.process, x, theta, columns).mT for fit, columns in pairs]
        return torch.cat(parts, -2)[..., self.position, :]


class GroupKernel(torch.nn.Module):
    """One group's fitted Σ⊗R over `[x, θ]`, on the unit scale and standardised, with its nugget."""

    log_nugget: Tensor
    shrinkage: Tensor

    def __init__(self, fit: Group) -> None:
        super().__init__()
        raw = fit.process.raw
        self.kernel = SeparableKernel(fit.process.family.module(raw[:-1]), len(fit.responses)).to(
            raw
        )
        self.kernel.sigma = fit.sigma
        self.register_buffer("log_nugget", raw[-1:].clone())
        self.register_buffer("shrinkage", raw.new_tensor(fit.shrinkage))
        self.requires_grad_(False)


class FittedEmulator(LogScaleEmulator, GP):
    """Independent groups of responses, each a Σ⊗R Gaussian process (Eq. 2) given the runs.

    Attributes:
        kernels: for each of the `groups`, a module whose `kernel` is its `SeparableKernel`. They
            are the state. As in GPyTorch, an edit to them takes effect after `train()` or `eval()`.
    """

    private = False  # whether only gpcalib's own objects hold these kernels

    def __init__(
        self, labels: Labels, runs: Training, recipe: Recipe, fits: Sequence[Group]
    ) -> None:
        super().__init__(labels, runs.y, recipe.log, [])
        self.runs, self.recipe = runs, recipe
        self._adopt(list(fits))
        self.register_load_state_dict_post_hook(FittedEmulator._finish_loading)

    def _adopt(self, fits: list[Group]) -> None:
        """`fits` holds the factorisations that the kernels imply, and is never changed in place."""
        self.fits, self.groups = fits, [fit.responses for fit in fits]
        self.kernels: Any = torch.nn.ModuleList(map(GroupKernel, fits))
        self._factored_at = self._kernel_values()

    def _kernel_values(self) -> Tensor:
        return torch.cat([value.flatten() for value in self.kernels.state_dict().values()])

    def _needed(self, responses: Sequence[int]) -> _Needed:
        wanted = set(responses)
        fits = [fit for fit in self.fits if not wanted.isdisjoint(fit.responses)]
        columns = [[i for i, j in enumerate(fit.responses) if j in wanted] for fit in fits]
        stacked = [(j, g) for g, fit in enumerate(fits) for j in fit.responses if j in wanted]
        place = {j: (position, group) for position, (j, group) in enumerate(stacked)}
        return _Needed(fits, columns, *([place[j][i] for j in responses] for i in range(2)))

    def _fitted_mean(self, x: Tensor, theta: Tensor, responses: Sequence[int]) -> Tensor:
        return self._needed(responses).gather(Process.mean, x, theta)

    def _fitted_slopes(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], moves: Moves
    ) -> Tensor:
        return self._needed(responses).gather(Process.slopes, x, theta)[..., moves.parameters, :, :]

    def slopes(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], mean: Tensor, moves: Moves
    ) -> Tensor:
        """Of the fitted mean, though `mean` may be from sampled hyperparameters."""
        if isinstance(self.recipe.kernel, str):
            return super().slopes(x, theta, responses, mean, moves)
        return Emulator.slopes(self, x, theta, responses, self.mean(x, theta, responses), moves)

    def moments(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], *, nugget: bool = True
    ) -> Moments:
        fits, columns, position, group = self._needed(responses)
        total = sum(map(len, columns))
        same = (x.unsqueeze(-2) == x.unsqueeze(-3)).all(-1)
        means, spatials, rows, before = [], [], [], 0
        for fit, own in zip(fits, columns, strict=True):
            mean, spatial = fit.process.predict(x, theta, own)
            if nugget and not self.recipe.stochastic:
                spatial = spatial + fit.process.nugget[..., None, None] * same
            after = before + len(own)
            sigma = fit.sigma[..., own, :][..., own]
            rows.append(torch.nn.functional.pad(sigma, (before, total - after)))
            means.append(mean.mT)
            spatials.append(spatial)
            before = after
        batch = max((row.shape[:-2] for row in rows), key=len)  # sampled groups have one
        mean, stretch = self._linear(torch.cat(means, -2)[..., position, :], responses)
        return Moments(
            mean,
            torch.cat([row.expand(*batch, -1, -1) for row in rows], -2)[..., position, :][
                ..., position
            ],
            torch.stack(spatials, -3),
            torch.tensor(group, device=x.device) if len(fits) > 1 else None,
            stretch=stretch,
        )

    def doubts(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], loss: Callable[[Moments], Tensor]
    ) -> list[Doubt]:
        moments = self.moments(x, theta, responses)
        assert moments.spatial is not None
        with torch.enable_grad():
            spatial = moments.spatial.detach().requires_grad_()
            (weights,) = torch.autograd.grad(loss(moments._replace(spatial=spatial)), spatial)
        fits = self._needed(responses).fits
        return [Doubt(fit, x, own) for fit, own in zip(fits, weights.unbind(-3), strict=True)]

    def cost(self, settings: int, responses: Sequence[int]) -> int:
        def held(fit: Group) -> int:
            runs = fit.process.runs
            if runs.crossed:
                return len(runs.theta) + (len(runs.x) + settings) * fit.process.weights.shape[-1]
            return len(runs.theta) * settings

        fits = self._needed(responses).fits
        return max(map(held, fits)) + len(fits) * settings**2

    def mean_cost(self, settings: int, responses: Sequence[int]) -> int:
        runs = max(len(fit.process.runs.theta) for fit in self._needed(responses).fits)
        shared = isinstance(self.recipe.kernel, str)  # by all the settings
        return (runs // 8 if shared else runs * settings) + settings * len(responses)

    def work(self, settings: int, responses: Sequence[int]) -> float:
        def each(fit: Group) -> float:
            runs = len(fit.process.runs.theta)
            solved = runs * (1 if fit.process.runs.crossed else settings)
            return settings**2 + 2 * runs + solved * (1 + runs / 100)

        return sum(map(each, self._needed(responses).fits))

    def mean_work(self, settings: int, responses: Sequence[int]) -> float:
        if not isinstance(self.recipe.kernel, str):
            return super().mean_work(settings, responses)
        runs = [len(fit.process.runs.theta) for fit in self._needed(responses).fits]
        return sum(runs) / 2 + max(runs) * settings * len(responses) / 100

    def noise_variance(self) -> Tensor:
        variance = torch.zeros_like(self.scale)
        for fit in self.fits:
            variance[fit.responses] = fit.process.nugget * fit.sigma.diagonal()
        return self._in_units(variance)

    def summary(self) -> pd.DataFrame:
        """Each response's group, nugget sd and scale, and length scales as shares of each range."""
        table = pd.DataFrame(index=pd.Index(self.responses, name="response"))
        owner = {j: number for number, group in enumerate(self.groups) for j in group}
        table["group"] = [owner[j] for j in range(self.num_outputs)]
        table["nugget_sd"] = self.noise_variance().sqrt().tolist()
        table["log"] = self.fitted_outputs.is_log.tolist()
        if isinstance(self.recipe.kernel, str):
            scales = torch.stack([self.fits[g].process.raw[:-1].exp() for g in table["group"]])
            names = self.input_space.names + self.parameter_space.names
            table[[f"lengthscale[{name}]" for name in names]] = scales.cpu().numpy()
        return table

    def cross_validate(self) -> CrossValidation:
        """Leave out each run in turn, in closed form. A run is all the rows with one θ."""
        errors, variance = (torch.full_like(self.runs.y, torch.nan) for _ in range(2))
        for fit in self.fits:
            (_, error), (_, unscaled) = fit.process.held_out()
            row = fit.process.runs.row
            cells = row[row >= 0, None], row.new_tensor(fit.responses)
            errors[cells] = error[row >= 0]
            variance[cells] = unscaled[row >= 0, None] * fit.sigma.diagonal()
        return self._validation(self.runs.y, errors, variance)

    def subset_output(self, idcs: Sequence[int]) -> "FittedEmulator":
        kept = self._positions(idcs)
        labels = self.labels._replace(outputs=self.fitted_outputs.select(kept))
        runs, fits = self.runs._replace(y=self.runs.y[:, kept]), []
        needed = self._needed(kept)
        for fit, inside in zip(needed.fits, needed.columns, strict=True):
            members = [kept.index(fit.responses[i]) for i in inside]
            process = condition(runs, self.recipe, members, fit.process.raw)
            fits.append(Group(members, process, fit.sigma[inside][:, inside], fit.shrinkage))
        sharing = self.recipe.groups
        sharing = sharing if isinstance(sharing, str) else [fit.responses for fit in fits]
        return FittedEmulator(labels, runs, self.recipe._replace(groups=sharing), fits).to(
            self.dtype
        )

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None
    ) -> GaussianModel:
        """Add runs, keeping the hyperparameters. The result can be calibrated in its turn.

        With `noise`, batches or gradients, the result is a plain BoTorch model.
        """
        general = super().condition_on_observations(X, Y, noise)
        fitted = self.fitted_outputs.to_unit(Y.detach().to(self.scale))
        if noise is not None or general.batch_shape or X.requires_grad:
            return general
        if not fitted.isfinite().all():
            raise ValueError(f"Y must be positive in {listing(self.log_responses)}, on a log scale")
        added = *self.split(X.to(self.scale)), fitted
        runs = Training(*map(torch.cat, zip(self.runs, added, strict=True)))
        fits = [
            fit._replace(process=condition(runs, self.recipe, fit.responses, fit.process.raw))
            for fit in self.fits
        ]
        return FittedEmulator(self.labels, runs, self.recipe, fits).to(self.dtype)

    def private_copy(self) -> Self:
        twin = self.own_copy()
        if not self.private:
            twin._adopt(self.fits)
            twin.private = True
        return twin

    def train(self, mode: bool = True) -> Self:
        if not self._kernel_values().equal(self._factored_at):
            self._factor_again(self._units())
        return super().train(mode)

    def _units(self) -> Tensor:
        return torch.cat(
            [self.input_space.width, self.parameter_space.width, self.fitted_outputs.scale]
        )

    def _factor_again(self, units: Tensor) -> None:
        """From the kernels, which were fitted to columns with these widths and spreads."""
        widths, spreads = (units / self._units()).tensor_split([self.bounds.shape[-1]])
        family, fits = self.recipe.family(self.runs), []
        pattern = distinct_rows(self.runs.y.isnan().mT)[1].tolist()
        for group, own in zip(self.groups, self.kernels, strict=True):
            raw = family.read(own.kernel.spatial).to(widths)
            raw = torch.cat(
                [raw + widths.log() if isinstance(self.recipe.kernel, str) else raw, own.log_nugget]
            )
            sigma = own.kernel.sigma * spreads[group, None] * spreads[group]
            # Responses that are missing from different runs cannot share a factorisation.
            for kind in sorted({pattern[j] for j in group}):
                inside = [i for i, j in enumerate(group) if pattern[j] == kind]
                process = condition(
                    self.runs, self.recipe, members := [group[i] for i in inside], raw
                )
                fits.append(Group(members, process, sigma[inside][:, inside], float(own.shrinkage)))
        self._adopt(fits)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, *_: Any) -> None:
        members = [j for group in self.groups for j in group]
        owners = [number for number, group in enumerate(self.groups) for _ in group]
        destination[f"{prefix}groups"] = torch.tensor([members, owners])
        destination[f"{prefix}units"] = self._units()
        destination[f"{prefix}log"] = torch.cat([part.is_log for part in self.labels])

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """As in BoTorch, the state is the hyperparameters, and the emulator keeps its own runs.

        This makes fresh kernels for the state's groups, which torch then fills.
        """
        own: dict[str, Tensor] = {}
        self._save_to_state_dict(own, prefix)
        (members, owners), units, log = (state.get(name, value) for name, value in own.items())
        if (len(members), len(units)) != (self.num_outputs, len(self._units())):
            raise RuntimeError("the state is of an emulator with other columns")
        if not log.cpu().equal(own[f"{prefix}log"].cpu()):
            raise RuntimeError("the state has other columns on a log scale; fit both with one log=")
        groups = [members[owners == number].tolist() for number in owners.unique()]
        identity = torch.eye(self.num_outputs).to(self.scale)
        blank = (self.fits[0]._replace(responses=g, sigma=identity[g][:, g]) for g in groups)
        self.kernels = torch.nn.ModuleList(
            map(GroupKernel, self.fits if groups == self.groups else blank)
        )
        self.groups, self._loaded_units = groups, units.to(self.scale)
        super()._load_from_state_dict(
            {k: v for k, v in state.items() if k not in own}, prefix, *rest
        )

    def _finish_loading(self, _: Any) -> None:
        self._factor_again(self._loaded_units)

    def _move(self, device: torch.device) -> None:
        units = self._units().to(device)
        super()._move(device)
        self.runs = Training(*(part.to(device) for part in self.runs))
        self.kernels = snapshot(self.kernels).to(device)
        self._factor_again(units)

    @property
    def likelihood(self) -> MultitaskGaussianLikelihood:
        """For building the `ExactMarginalLogLikelihood` that `fit_gpytorch_mll` takes."""
        return MultitaskGaussianLikelihood(self.num_outputs)

    def custom_fit(self, mll: Any, **_: Any) -> Any:
        """BoTorch's `fit_gpytorch_mll` calls this, to repeat Module 1 on the current runs."""
        self._adopt(estimate(self.runs, self.recipe, self.responses))
        return mll.eval()
