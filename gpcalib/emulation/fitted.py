"""The emulator that `fit_emulator` returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.models import GP
from torch import Tensor

from gpcalib.data.space import Space
from gpcalib.emulation.base import Emulator, Moments
from gpcalib.emulation.estimation import Group, Recipe, Training, condition, estimate
from gpcalib.emulation.gaussian_model import GaussianModel
from gpcalib.emulation.runs import distinct_rows
from gpcalib.emulation.validation import CrossValidation

__all__ = ["FittedEmulator", "Labels"]


class Labels(NamedTuple):
    """The names and units of a fitted emulator: the first arguments of `Emulator`."""

    input_space: Space
    parameter_space: Space
    responses: tuple[str, ...]
    standardisation: tuple[Tensor, Tensor]


class FittedEmulator(Emulator, GP):
    """Independent groups of responses, each a Σ⊗R Gaussian process (Eq. 2) given the runs."""

    def __init__(
        self, labels: Labels, runs: Training, recipe: Recipe, fits: Sequence[Group]
    ) -> None:
        super().__init__(*labels, [fit.responses for fit in fits])
        self.labels, self.runs, self.recipe, self.fits = labels, runs, recipe, list(fits)

    def _needed(self, responses: Sequence[int]) -> tuple[list[Group], list[int], list[int]]:
        """The groups that hold `responses`, and where each response lies in and among them."""
        fits = [fit for fit in self.fits if not set(fit.responses).isdisjoint(responses)]
        stacked = [(j, number) for number, fit in enumerate(fits) for j in fit.responses]
        place = {j: (position, number) for position, (j, number) in enumerate(stacked)}
        return fits, [place[j][0] for j in responses], [place[j][1] for j in responses]

    def mean(self, x: Tensor, theta: Tensor, responses: Sequence[int]) -> Tensor:
        fits, position, _ = self._needed(responses)
        return torch.cat([fit.process.mean(x, theta).mT for fit in fits], -2)[..., position, :]

    def moments(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], *, nugget: bool = True
    ) -> Moments:
        fits, position, group = self._needed(responses)
        total = sum(len(fit.responses) for fit in fits)
        same = (x.unsqueeze(-2) == x.unsqueeze(-3)).all(-1)
        means, spatials, rows, before = [], [], [], 0
        for fit in fits:
            mean, spatial = fit.process.predict(x, theta)
            if nugget and not self.recipe.stochastic:
                spatial = spatial + fit.process.nugget[..., None, None] * same
            after = before + len(fit.responses)
            rows.append(torch.nn.functional.pad(fit.sigma, (before, total - after)))
            means.append(mean.mT)
            spatials.append(spatial)
            before = after
        batch = max((row.shape[:-2] for row in rows), key=len)  # sampled groups have one
        return Moments(
            torch.cat(means, -2)[..., position, :],
            torch.cat([row.expand(*batch, -1, -1) for row in rows], -2)[..., position, :][
                ..., position
            ],
            torch.stack(spatials, -3),
            torch.tensor(group, device=x.device) if len(fits) > 1 else None,
        )

    def cost(self, settings: int, responses: Sequence[int]) -> int:
        def held(fit: Group) -> int:
            runs = fit.process.runs
            if runs.crossed:
                return len(runs.theta) + (len(runs.x) + settings) * fit.process.weights.shape[-1]
            return len(runs.theta) * settings

        fits = self._needed(responses)[0]
        return max(map(held, fits)) + len(fits) * settings**2

    def work(self, settings: int, responses: Sequence[int]) -> float:
        def each(fit: Group) -> float:
            runs = len(fit.process.runs.theta)
            solved = runs * (1 if fit.process.runs.crossed else settings)
            return settings**2 + 2 * runs + solved * (1 + runs / 100)

        return sum(map(each, self._needed(responses)[0]))

    def noise_variance(self) -> Tensor:
        variance = torch.zeros_like(self.scale)
        for fit in self.fits:
            variance[fit.responses] = fit.process.nugget * fit.sigma.diagonal()
        return variance * self.scale.square()

    def summary(self) -> pd.DataFrame:
        """Each response's group, nugget sd, and length scales as fractions of each range."""
        table = pd.DataFrame(index=pd.Index(self.responses, name="response"))
        owner = {j: number for number, group in enumerate(self.groups) for j in group}
        table["group"] = [owner[j] for j in range(self.num_outputs)]
        table["nugget_sd"] = self.noise_variance().sqrt().tolist()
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
        simulated = self.centre + self.scale * self.runs.y
        return CrossValidation(
            self.responses, simulated, errors * self.scale, variance.sqrt() * self.scale, self.scale
        )

    def subset_output(self, idcs: Sequence[int]) -> "FittedEmulator":
        kept = self._positions(idcs)
        labels = self.labels._replace(
            responses=tuple(self.responses[j] for j in kept),
            standardisation=(self.centre[kept], self.scale[kept]),
        )
        runs, fits = self.runs._replace(y=self.runs.y[:, kept]), []
        for fit in self._needed(kept)[0]:
            inside = [i for i, j in enumerate(fit.responses) if j in kept]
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
        if noise is not None or general.batch_shape or X.requires_grad:
            return general
        added = (
            *self.split(X.to(self.scale)),
            (Y.detach().to(self.scale) - self.centre) / self.scale,
        )
        runs = Training(*map(torch.cat, zip(self.runs, added, strict=True)))
        fits = [
            fit._replace(process=condition(runs, self.recipe, fit.responses, fit.process.raw))
            for fit in self.fits
        ]
        return FittedEmulator(self.labels, runs, self.recipe, fits).to(self.dtype)

    def _state(self) -> dict[str, Tensor]:
        """One row for each response, so that the shapes do not depend on the grouping."""
        group = self.scale.new_zeros(self.num_outputs, dtype=torch.long)
        sigma = self.scale.new_zeros(self.num_outputs, self.num_outputs)
        for number, fit in enumerate(self.fits):
            own = group.new_tensor(fit.responses)
            group[own], sigma[own[:, None], own] = number, fit.sigma
        return {
            "group": group,
            "hyperparameters": torch.stack([fit.process.raw for fit in self.fits])[group],
            "shrinkage": sigma.new_tensor([fit.shrinkage for fit in self.fits])[group],
            "sigma": sigma * self.scale[:, None] * self.scale,
            "width": torch.cat([self.input_space.width, self.parameter_space.width]),
        }

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, *_: Any) -> None:
        destination.update({prefix + name: value for name, value in self._state().items()})

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, _: Any, __: Any, *problems: list[str]
    ) -> None:
        """As in BoTorch, the state is the hyperparameters, and the emulator keeps its own runs."""
        (missing, unexpected, errors), own = problems, self._state()
        given = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        missing += [prefix + name for name in own if name not in given]
        unexpected += [prefix + name for name in given if name not in own]
        if wrong := [name for name in own if given.get(name, own[name]).shape != own[name].shape]:
            errors.append(f"{prefix}{wrong[0]} is of an emulator with other columns or kernel")
            return
        new = {name: given.get(name, value).detach().to(value) for name, value in own.items()}
        raw, sigma = new["hyperparameters"].clone(), new["sigma"] / self.scale[:, None] / self.scale
        if isinstance(self.recipe.kernel, str):  # its length scales are shares of the ranges
            raw[:, :-1] += (new["width"] / own["width"]).log()
        # Responses that are missing from different runs cannot share a group.
        key = torch.cat([new["group"][None], self.runs.y.isnan()]).mT
        fits, label = [], distinct_rows(key)[1]
        for members in sorted((label == each).nonzero()[:, 0].tolist() for each in label.unique()):
            process = condition(self.runs, self.recipe, members, raw[members[0]])
            shrinkage = float(new["shrinkage"][members[0]])
            fits.append(Group(members, process, sigma[members][:, members], shrinkage))
        self._adopt(fits)

    def _adopt(self, fits: list[Group]) -> None:
        self.fits, self.groups = fits, [fit.responses for fit in fits]

    def _move(self, device: torch.device) -> None:
        super()._move(device)
        self.runs = Training(*(part.to(device) for part in self.runs))
        spaces = self.input_space, self.parameter_space
        self.labels = Labels(*spaces, self.responses, (self.centre, self.scale))
        self.fits = [
            fit._replace(
                process=condition(
                    self.runs, self.recipe, fit.responses, fit.process.raw.to(device)
                ),
                sigma=fit.sigma.to(device),
            )
            for fit in self.fits
        ]

    @property
    def likelihood(self) -> MultitaskGaussianLikelihood:
        """For building the `ExactMarginalLogLikelihood` that `fit_gpytorch_mll` takes."""
        return MultitaskGaussianLikelihood(self.num_outputs)

    def custom_fit(self, mll: Any, **_: Any) -> Any:
        """BoTorch's `fit_gpytorch_mll` calls this, to repeat Module 1 on the current runs."""
        self._adopt(estimate(self.runs, self.recipe, self.responses))
        return mll.eval()
