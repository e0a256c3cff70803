"""The measurement noise ε, which is independent from one reading to the next."""

import math
from collections.abc import Sequence

import torch
from pyro.distributions import Normal
from torch import Tensor

from gpcalib.data.tables import PerName
from gpcalib.emulation.base import Emulator
from gpcalib.kernels.kronecker import take
from gpcalib.model.local_scale import LocalScale
from gpcalib.model.priors import Belief, Prior, Values, log_normal, read_scales
from gpcalib.model.term import Grid, Site, Term

__all__ = ["DEFAULT_NOISE", "PROPORTION_SD", "Noise"]

DEFAULT_NOISE = 0.03, 1.5  # log-normal: the median, of the local spread, and the log sd
PROPORTION_SD = 3.0  # of the logit of the variance's proportional share, which is normal about 0


class Noise(Term):
    """A stated sd is constant. An unstated one has a constant part, and one proportional to η.

    Repeats do not share it, so the likelihood asks for its `variances` and not a covariance.
    """

    part_of_reality = False

    def __init__(self, stated: PerName[Belief], local: LocalScale) -> None:
        self.local, scale = local, local.emulator.scale
        self.sd, self.unstated = read_scales(
            stated, "noise_sd", local.emulator.responses, "response", scale.device
        )
        self.parts: dict[str, Prior] = {}
        if self.unstated.any():
            # Across decades, the constant part may be lost beside any value, or drown any.
            (median, width), decades = DEFAULT_NOISE, local.decades.nan_to_num()
            levels = [log_normal(median, math.hypot(width, d / 2), scale.device) for d in decades]
            logits = [Normal(0 * d, PROPORTION_SD * (1 + d), validate_args=False) for d in decades]
            # Without inputs, the two parts could not be told apart.
            varies = self.unstated & bool(len(local.emulator.input_space))
            self.parts = {
                "noise_level": _where(self.unstated, levels),
                "noise_proportion": _where(varies, logits),
            }

    @property
    def is_fixed(self) -> Tensor:
        """Which responses' sds are stated as numbers."""
        return ~self.unstated & (self.sd.reference_draws == self.sd.typical).all(0)

    def learned(self, values: Values, response: int, constant: float, proportion: float) -> Values:
        """The same draws, but that one response's noise has these two parts, in its own units."""
        values = values | {name: values[name].clone() for name in ("noise_sd", *self.parts)}
        sizes = self.local.sizes_at(
            values["theta"], self.unstated.new_tensor([response], dtype=torch.long)
        )
        spread, _, level = (size[..., 0, 0] * self.local.emulator.scale[response] for size in sizes)
        sd = (constant**2 + (proportion * level).square()).sqrt()
        if self.unstated[response]:
            values["noise_level"][..., response] = sd / spread
            values["noise_proportion"][..., response] = (
                2 * (proportion * level / constant).clamp_min(1e-9).log()
            )
        elif not self.is_fixed[response]:
            values["noise_sd"][..., response] = sd
        return values

    def sites(self, emulator: Emulator) -> dict[str, Site]:
        priors = {"noise_sd": self.sd} | self.parts
        return {name: Site(prior, "response", "noise") for name, prior in priors.items()}

    def involved(self, responses: Sequence[int], noisy: Sequence[int]) -> dict[str, Sequence[int]]:
        return dict.fromkeys(["noise_sd", *self.parts], noisy)

    def variances(self, values: Values, grid: Grid) -> tuple[Tensor, Tensor]:
        """Of the constant and the proportional part of one standardised reading, `... x k x n`."""
        index, settings = grid.responses, grid.x.shape[-2]
        constant = (take(values["noise_sd"], index) / grid.scale).square().unsqueeze(-1)
        proportional = constant.new_zeros(len(index), settings)
        if self.parts:
            spread, _, typical = self.local.sizes(grid)
            level, logit = (take(values[name], index).unsqueeze(-1) for name in self.parts)
            variance = (spread * level).square()
            constant = torch.where(
                self.unstated[index, None], variance * (-logit).sigmoid(), constant
            )
            proportional = (
                variance * logit.sigmoid() * (self.local.from_zero(grid) / typical).square()
            )
        return constant.expand(*constant.shape[:-1], settings), proportional

    def derived(self, values: Values) -> Values:
        """Each unstated sd, where η has its typical size."""
        if not self.parts:
            return {}
        scale = self.local.emulator.scale
        every = torch.arange(len(scale), device=scale.device)
        spread = self.local.sizes_at(values["theta"], every).spread[..., 0] * scale
        return {
            "noise_sd": torch.where(
                self.unstated, spread * values["noise_level"], values["noise_sd"]
            )
        }

    def values_of(self, sd: Tensor, grid: Grid) -> Values:
        """The sites, from a batch of standardised sds of the grid's responses."""
        every = self.sd.typical.repeat(len(sd), 1)
        return {"noise_sd": every.index_copy(-1, grid.responses, sd * grid.scale)}


def _where(uncertain: Tensor, beliefs: Sequence[Belief]) -> Prior:
    return Prior(
        [b if own else 0.0 for b, own in zip(beliefs, uncertain, strict=True)], uncertain.device
    )
