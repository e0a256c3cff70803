"""The default discrepancy: a drift in θ that moves all the responses, and a part of each one's own.

δ(x) = Σₖ dₖ(x, θ) gₖ(x), where the gₖ are Gaussian processes with one correlation R.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpcalib.emulation.base import Emulator
from gpcalib.kernels.correlation import FAMILIES
from gpcalib.kernels.kronecker import Cells, factors, kronecker, outer, take
from gpcalib.model.discrepancy.beliefs import Discrepancy
from gpcalib.model.discrepancy.separable import DEFAULT_LENGTHSCALE, SeparableDiscrepancy
from gpcalib.model.local_scale import LocalScale
from gpcalib.model.priors import Prior, Values, log_normal
from gpcalib.model.term import Grid, Site
from gpcalib.numerics.linalg import eye_like, inverse_root

__all__ = ["CONSTANT_SHARE", "DEFAULTS", "DriftDiscrepancy", "along_directions"]

DEFAULTS = {
    "amplitude": (0.007, 2.0),  # the sd of each parameter's drift, over its prior's range
    "own_share": (0.4, 1.5),  # a response's own sd, in amplitudes times its local spread
    "independence": (1.0, 3.0),  # the odds that its own variance is not shared with its likes
    "factor": (1.0, 1.5),  # of each response's own sd: some are far worse modelled than others
    "floor": (0.37, 1.5),  # raised to the sd of log η: where errors cease to be proportional
}
"""The sites `discrepancy_<name>`, each log-normal as (median, sd of the logarithm).

docs/validation.md tells how they fare.
"""

CONSTANT_SHARE = 2 / 3
"""Of the drift's variance: a plain shift in θ, to which the visible misfit is the only clue.

It is left out where every sd is stated, or a length scale, kernel or rival says what δ is like.
"""

_BESIDE_RIVALS = {"amplitude": 0.0006, "own_share": 0.7}  # the medians that then differ
_ALONG_CURVES = {"independence": 1e-4}
_REPEATS = 1 - 1e-6  # the cosine between two responses' changes
_NO_VARIANCE = 1e-200  # keeps the derivative of a root finite


def along_directions(
    directions: Tensor,
    own: Tensor,
    alike: Tensor,
    spatial: Tensor,
    rows: Cells,
    columns: Cells,
    shares: tuple[float, float] = (0.0, 1.0),
    nearness: Tensor | None = None,
) -> Tensor:
    """The covariance of such a δ, as `... x blocks x side x side'`.

    Args:
        directions: `... x count x k x n`, each of which moves all the responses together.
        own: the sd of each response's own part, `... x k x n`.
        alike, spatial: the correlation between those parts `... x k x k`, and R `... x n x n`.
        shares: of the variance along the directions: the same at every x, and varying by R.
        nearness: `k x k`, which multiplies R in the second of those.
    """
    between, within = factors(alike, spatial.unsqueeze(-3), rows, columns)
    split = between.shape[-3], -1
    left = rows.read(directions).movedim(-3, -1)
    right = left if columns is rows else columns.read(directions).movedim(-3, -1)
    together = (left @ right.mT).unflatten(-2, split)
    by_row = rows.read(own).unflatten(-1, split).unsqueeze(-1)
    by_column = between * columns.read(own)[..., None, None, :]
    if shares == (0, 1) and nearness is None:
        return (torch.addcmul(together, by_row, by_column) * within).flatten(-3, -2)
    drifting = (
        within
        if nearness is None
        else within * factors(nearness, spatial.unsqueeze(-3), rows, columns)[0]
    )
    moving = together * (shares[0] + shares[1] * drifting)
    return torch.addcmul(moving, by_row, by_column * within).flatten(-3, -2)


def _tamed(amplitude: Tensor) -> Tensor:
    """Past 1 it grows as its cube root, or the prior's far tail would rule every variance."""
    return amplitude * (1 + amplitude.square()) ** (-1 / 3)


def _variance(directions: Tensor, own: Tensor) -> Tensor:
    return directions.square().sum(-3) + own.square()


class DriftDiscrepancy(SeparableDiscrepancy):
    """One amplitude serves every part, so the misfit that can be seen tells the size of the rest.

    A stated `sd` sets the root mean square of a response's δ over the inputs, and leaves its shape
    alone. A stated `correlation` replaces that between the responses.
    """

    default_kernel = "matern52"

    def __init__(self, stated: Discrepancy, local: LocalScale, *, shift_apart: bool) -> None:
        """With `shift_apart`, the drift's constant part is left for the caller to put into θ."""
        super().__init__(stated, local.emulator)
        self.local, self.simulations, emulator = local, len(local.free), local.emulator
        self.proportional = local.decades.isfinite()
        self.on_log_scale = self.proportional & emulator.is_log
        self.floored = self.proportional & ~self.on_log_scale
        has_shape = stated.lengthscale is not None or stated.kernel is not None or stated.rivals
        self.constant = CONSTANT_SHARE * bool(self.unstated.any() and not has_shape)
        self.shares = self.constant * (not shift_apart), 1 - self.constant
        # Columns that make a curve are told apart by their likeness, as points are by an input.
        apart = None if self.has_correlation else local.along_curve
        self.nearness = (
            None
            if apart is None
            else FAMILIES["matern52"]((apart / DEFAULT_LENGTHSCALE[0]).square())
        )
        if self.has_correlation:
            self.spectrum = torch.linalg.eigvalsh(self.pattern)[[0, -1]]

        def prior(name: str, *uncertain: bool | Tensor) -> Prior:
            median, width = DEFAULTS[name]
            median = _BESIDE_RIVALS.get(name, median) if stated.rivals else median
            median = _ALONG_CURVES.get(name, median) if self.nearness is not None else median
            belief = log_normal(median, width, local.centre.device)
            return Prior([belief if own else 1.0 for own in uncertain], local.centre.device)

        # A response that repeats an earlier one, perhaps in other units, takes that one's factor.
        every = torch.arange(emulator.num_outputs, device=local.centre.device)
        repeats = (local.correlation.abs() > _REPEATS).byte().argmax(-1)
        self.original = every if self.has_correlation else repeats
        is_original = self.original == every
        has_factor = self.unstated & is_original & (is_original.sum() > 1) & (self.nearness is None)
        own_sd = "discrepancy" if self.has_correlation else None
        several = emulator.num_outputs > 1
        self.own_sites = {
            "amplitude": Site(
                prior("amplitude", self.unstated.any()),
                role="size",
                has_long_tail=True,
            ),
            "own_share": Site(prior("own_share", True)),
            "independence": Site(prior("independence", several and not self.has_correlation)),
            "factor": Site(prior("factor", *has_factor), "response", own_sd),
            "floor": Site(prior("floor", self.floored.any())),
        }

    def sites(self, emulator: Emulator) -> dict[str, Site]:
        own = {f"discrepancy_{name}": site for name, site in self.own_sites.items()}
        return super().sites(emulator) | own

    def involved(self, responses: Sequence[int], noisy: Sequence[int]) -> dict[str, Sequence[int]]:
        return {
            "discrepancy_sd": responses,
            "discrepancy_factor": self.original[list(responses)].tolist(),
            "discrepancy_floor": [0] * bool(self.floored[list(responses)].any()),
        }

    def links(self) -> Tensor | bool:
        return super().links() if self.has_correlation else True

    def shared_part(self) -> Values:
        factor, odds = (self.own_sites[name].prior.typical for name in ("factor", "independence"))
        return {"discrepancy_factor": factor, "discrepancy_independence": 0 * odds}

    def _amplitudes(self, values: Values, responses: Tensor) -> tuple[Tensor, Tensor]:
        """The drift's `... x 1 x 1`, and the own parts' `... x k x 1`."""
        amplitude = values["discrepancy_amplitude"].unsqueeze(-1)
        own = values["discrepancy_own_share"] * take(
            values["discrepancy_factor"], self.original[responses]
        )
        own = amplitude * own.unsqueeze(-1)
        if self.own_sites["amplitude"].prior.size:  # or else the stated sds leave only the ratio
            return _tamed(amplitude), _tamed(own)
        return amplitude, own

    def shift_sd(self, values: Values) -> Tensor:
        """Of the drift's constant part, in the prior's ranges."""
        return self.constant**0.5 * _tamed(values["discrepancy_amplitude"])

    def derived(self, values: Values) -> Values:
        """Each unstated sd: roughly the root mean square over the inputs."""
        scale = self.local.emulator.scale
        every = torch.arange(len(scale), device=scale.device)
        spread, drift, _ = self.local.sizes_at(values["theta"], every)
        of_drift, of_own = self._amplitudes(values, every)
        sd = (of_drift * drift).hypot(of_own * spread)[..., 0] * scale
        return {"discrepancy_sd": torch.where(self.unstated, sd, values["discrepancy_sd"])}

    def _unscaled(self, values: Values, grid: Grid, rows: Cells, columns: Cells) -> Tensor:
        index = grid.responses
        amplitudes = self._amplitudes(values, index)
        drifts, own = self._parts(values, grid, *amplitudes)
        if not self.unstated.all():
            sd = (take(values["discrepancy_sd"], index) / grid.scale).unsqueeze(-1)
            everywhere = _variance(*self._parts(values, self.local.everywhere(grid), *amplitudes))
            factor = torch.where(
                self.unstated[index, None], 1.0, sd * everywhere.mean(-1, True).rsqrt()
            )
            drifts, own = drifts * factor.unsqueeze(-3), own * factor
        # Responses that change alike are wrong alike, as far as their measurements bear that out.
        # So a sensor that is listed twice brings no fresh evidence about δ.
        odds = values["discrepancy_independence"].unsqueeze(-1)
        alike = self.local.correlation[index[:, None], index] / (1 + odds)
        nearness = None if self.nearness is None else self.nearness[index[:, None], index]
        alike = alike if nearness is None else alike * nearness
        alike, spatial = alike.where(eye_like(alike) == 0, 1.0), self.spatial(values, grid)
        covariance = along_directions(
            drifts, own, alike, spatial, rows, columns, self.shares, nearness
        )
        if not self.has_correlation:
            return covariance
        # The share of each response's δ that a stated correlation leaves free still drifts.
        stated = self.sigma(values, grid, torch.ones_like(grid.scale))
        free = self._free_share(values)[..., None, None]
        tied = kronecker(stated - free * eye_like(stated), spatial.unsqueeze(-3), rows, columns)
        sd = (_variance(drifts, own) + _NO_VARIANCE).sqrt()
        same = rows.response.unsqueeze(-1) == columns.response.unsqueeze(-2)
        return tied * outer(sd, rows, columns) + free.unsqueeze(-1) * same * covariance

    def _parts(
        self, values: Values, grid: Grid, of_drift: Tensor, of_own: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The `directions` and `own` of `along_directions`."""
        spread, _, level = self.local.sizes(grid)
        drifts, own = of_drift.unsqueeze(-1) * self.local.slopes(grid), of_own * spread
        if not self.proportional.any():
            return drifts, own.expand(*own.shape[:-1], grid.x.shape[-2])
        decades = self.local.decades[grid.responses, None]
        floor = values["discrepancy_floor"].unsqueeze(-1) ** decades.nan_to_num()
        floor = (floor * self.floored[grid.responses, None]).square() + _NO_VARIANCE
        relative = (floor + (self.local.from_zero(grid) / level).square()).sqrt()
        return drifts, own * torch.where(decades.isnan(), 1.0, relative)

    def _free_share(self, values: Values) -> Tensor:
        """The least eigenvalue of the correlation among all the responses, or less."""
        stated = values["discrepancy_correlation"]
        if stated.shape[-1] > 1:
            root = stated.unflatten(-1, self.pattern.shape)
            return 1 / inverse_root(root).square().sum((-2, -1))
        return (1 + (stated * (self.spectrum - 1)).amin(-1)).clamp_min(0)
