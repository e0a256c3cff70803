"""Prediction at new settings, integrated over the posterior."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib import plots
from gpcalib.calibration.conditional import Targets
from gpcalib.calibration.full import SampledEmulator
from gpcalib.calibration.measurements import Measurements
from gpcalib.calibration.model import CalibrationModel
from gpcalib.calibration.priors import Values
from gpcalib.data.display import Tabular
from gpcalib.data.names import locate
from gpcalib.emulation.gaussian_model import GaussianModel

__all__ = ["Prediction", "Predictor", "Reality"]

_POINTS_AT_ONCE = 32


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(Tabular):
    """In the user's units. `mean`, `sd` and the central interval `lower`, `upper` are `n x m`."""

    quantity: str
    level: float
    inputs: tuple[str, ...]
    responses: tuple[str, ...]
    x: Tensor
    mean: Tensor
    sd: Tensor
    lower: Tensor
    upper: Tensor
    measured: tuple[Tensor, Tensor]

    @property
    def variance(self) -> Tensor:
        return self.sd.square()

    def to_frame(self) -> pd.DataFrame:
        """One row for each response at each setting."""
        levels = [np.repeat(self.responses, len(self.x))]
        levels += list(self.x.repeat(len(self.responses), 1).cpu().numpy().T)
        index = pd.MultiIndex.from_arrays(levels, names=["response", *self.inputs])
        columns = ("mean", "sd", "lower", "upper")
        return pd.DataFrame({c: getattr(self, c).mT.flatten().tolist() for c in columns}, index)

    def plot(self, axes: Any = None, *, along: str | None = None) -> Any:
        """Bands against the measurements, one axes for each response.

        The horizontal axis is the input `along`, by default the one with the most distinct values.
        """
        x, (measured_x, measured_y) = self.x.cpu().numpy(), (t.cpu().numpy() for t in self.measured)
        if not self.inputs:
            x, measured_x = np.zeros((len(x), 1)), np.zeros((len(measured_y), 1))
        column = int(np.argmax([len(np.unique(values)) for values in x.T]))
        column = column if along is None else locate(along, self.inputs, "along", "input")[0]
        band = [t.cpu().numpy() for t in (self.mean, self.lower, self.upper)]
        shown = measured_y * (np.nan if self.quantity == "discrepancy" else 1)
        labels = self.inputs[column] if self.inputs else "", f"{self.quantity}, {self.level:.0%}"
        return plots.bands(x, band, (measured_x, shown), column, self.responses, labels, axes)

    def _caption(self) -> str:
        return f"Predicted {self.quantity}, with {self.level:.0%} intervals"


class Predictor:
    """A Gaussian for each of some posterior draws; the prediction is their mixture."""

    def __init__(
        self, model: CalibrationModel, data: Measurements, draws: Values, method: str
    ) -> None:
        model.emulator.check_unchanged()
        self.model, self.data, self.draws = model, data, draws
        responses = data.design.responses
        self.coupled = method == "modular"
        self.sampled = SampledEmulator(model.emulator, responses) if method == "full" else None

    def components(
        self, x: Tensor, responses: Sequence[int], quantity: str, size: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Standardised means `draws x groups x size` and their covariances, as in `Targets`."""
        unit = self.model.emulator.input_space.to_unit(x)
        design = self.data.design
        targets = Targets(
            self.model, design, unit, responses, quantity, size=size, coupled=self.coupled
        )
        likelihood = targets.likelihood
        y = likelihood.layout.arrange(self.data.means)
        held = (y.numel() + size) * len(x) * len(responses) + (len(x) + len(design.x)) ** 2
        step = likelihood.chunk(held + (self.sampled.cost if self.sampled else 0))
        means, covariances = [], []
        for start in range(0, len(self.draws["theta"]), step):
            values = {name: value[start : start + step] for name, value in self.draws.items()}
            emulator = self.sampled.at(values)[0] if self.sampled else None
            moments = likelihood.moments(values["theta"], emulator)
            errors = likelihood.errors(values)
            mean, covariance = targets.predict(moments, errors, y)
            means.append(mean)
            covariances.append(covariance)
        mean = torch.cat(means)
        if self.data.offset is not None and quantity != "simulator":
            mean = mean + self.data.offset[likelihood.index][targets.cells.response]
        return mean, torch.cat(covariances)

    @torch.no_grad()
    def marginals(self, x: Tensor, quantity: str, level: float) -> list[Tensor]:
        """The mean, sd, and ends of the central interval, each `n x m` in the user's units."""
        emulator, pieces = self.model.emulator, []
        for points in x.split(max(1, min(_POINTS_AT_ONCE, 1024 // emulator.num_outputs))):
            means, variances = self.components(points, range(emulator.num_outputs), quantity)
            means, variances = means.flatten(1), variances.flatten(1).clamp_min(1e-300)
            sd = (variances.mean(0) + means.var(0, correction=0)).sqrt()
            ends = _quantiles(means, variances.sqrt(), means.new_tensor([1 - level, 1 + level]) / 2)
            pieces.append(torch.stack([means.mean(0), sd, *ends]))
        mean, sd, lower, upper = torch.cat(pieces, -1).view(4, len(x), -1) * emulator.scale
        centre = emulator.centre * (quantity != "discrepancy")
        return [centre + mean, sd, centre + lower, centre + upper]


def _quantiles(means: Tensor, sds: Tensor, levels: Tensor) -> Tensor:
    """Of equal mixtures of Gaussians along the first dimension, by bisection."""
    own = means + torch.special.ndtri(levels)[:, None, None] * sds
    low, high = own.amin(1), own.amax(1)
    for _ in range(14):
        middle = (low + high) / 2
        below = torch.special.ndtr((middle[:, None] - means) / sds).mean(1) < levels[:, None]
        low, high = torch.where(below, middle, low), torch.where(below, high, middle)
    return (low + high) / 2


class Reality(GaussianModel):
    """η(x, θ) + δ(x) as a BoTorch `Model` over x, with the mixture's mean and covariance."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor, emulator = predictor, predictor.model.emulator
        self.responses, self.bounds = emulator.responses, emulator.input_space.bounds
        self.centre, self.scale = emulator.centre, emulator.scale

    def _move(self, device: torch.device) -> None:
        raise ValueError("a posterior cannot move; save it, and load it with device=")

    def noise_variance(self) -> Tensor:
        return self.predictor.draws["noise_sd"].square().mean(0)

    def joint(self, X: Tensor, responses: Sequence[int]) -> tuple[Tensor, Tensor]:
        q, wanted = X.shape[-2], list(responses)
        size, means, covariances = q * len(wanted), [], []
        flat = X.reshape(X.shape[:-1].numel(), X.shape[-1])
        for points in flat.split(q * max(1, _POINTS_AT_ONCE // q)):
            each, within = self.predictor.components(points, wanted, "reality", size)
            centred = (each - each.mean(0)).movedim(0, -1)
            means.append(each.mean(0))
            covariances.append(within.mean(0) + centred @ centred.mT / len(each))
        centre, scale = self.centre[wanted].repeat(q), self.scale[wanted].repeat(q)
        mean = (centre + scale * torch.cat(means)).view(*X.shape[:-2], size)
        return mean, (torch.cat(covariances) * scale[:, None] * scale).view(*mean.shape, size)
