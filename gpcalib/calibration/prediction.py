"""Prediction at new settings, integrated over the posterior."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib import plots
from gpcalib.calibration.full import SampledEmulator
from gpcalib.data.categories import Levels
from gpcalib.data.columns import frame_of
from gpcalib.data.display import Tabular
from gpcalib.data.names import locate
from gpcalib.emulation.gaussian_model import GaussianModel
from gpcalib.model import cost
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.conditional import Targets
from gpcalib.model.measurements import Measurements
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.mixtures import summarise_mixture
from gpcalib.plots.types import Panels

__all__ = ["Prediction", "Predictor", "Reality"]

_POINTS_AT_ONCE, _TARGETS_AT_ONCE = 32, 1024  # the emulator's covariance is quadratic in them


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(Tabular):
    """In the user's units. `mean`, `sd` and the central interval `lower`, `upper` are `n x m`.

    For reality and the simulator on a log scale, `mean` is the geometric mean, and `sd` is that
    times the sd of the logarithm.
    """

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
    levels: Levels = field(default_factory=dict)

    @property
    def variance(self) -> Tensor:
        return self.sd.square()

    def to_frame(self) -> pd.DataFrame:
        """One row for each response at each setting."""
        levels = [np.repeat(self.responses, len(self.x))]
        settings = frame_of(self.x.repeat(len(self.responses), 1), self.inputs, self.levels)
        levels += [settings[name] for name in self.inputs]
        index = pd.MultiIndex.from_arrays(levels, names=["response", *self.inputs])
        columns = ("mean", "sd", "lower", "upper")
        return pd.DataFrame({c: getattr(self, c).mT.flatten().tolist() for c in columns}, index)

    def plot(self, axes: "Panels | None" = None, *, along: str | None = None) -> np.ndarray:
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
        for k in map(self.inputs.index, self.levels):  # other levels' values would look like misfit
            shown[~np.isin(measured_x[:, k], x[:, k])] = np.nan
        labels = self.inputs[column] if self.inputs else "", f"{self.quantity}, {self.level:.0%}"
        axes = plots.bands(x, band, (measured_x, shown), column, self.responses, labels, axes)
        return plots.label_levels(axes, self.levels.get(labels[0], ()))

    def _caption(self) -> str:
        return f"Predicted {self.quantity}, with {self.level:.0%} intervals"


class Predictor:
    """A Gaussian for each of some posterior draws; the prediction is their mixture."""

    def __init__(
        self, model: CalibrationModel, data: Measurements, draws: Values, method: str
    ) -> None:
        self.model, self.data, self.draws = model, data, draws
        responses = data.design.responses
        self.coupled = method == "modular"
        self.sampled = SampledEmulator(model.emulator, responses) if method == "full" else None

    def components(
        self, x: Tensor, responses: Sequence[int], quantity: str, size: int = 1
    ) -> Gaussian:
        """Standardised, with a mean `draws x blocks x size` as in `Targets`."""
        self.model.check_unchanged()
        unit, design = self.model.emulator.input_space.to_unit(x), self.data.design
        targets = Targets(
            self.model, design, unit, responses, quantity, size=size, coupled=self.coupled
        )
        likelihood = targets.likelihood

        def given(values: Values) -> tuple[Tensor, Tensor]:
            found = self._given(targets, values)
            return found.mean, found.covariance.expand(*found.mean.shape, -1)

        held = (likelihood.layout.entries.numel() + size) * len(x) * len(responses)
        held += (len(x) + len(design.x)) ** 2 + (self.sampled.cost if self.sampled else 0)
        mean, covariance = in_chunks(given, cost.chunk(likelihood, held), self.draws)
        if self.data.offset is not None and quantity != "simulator":
            mean = mean + self.data.offset[likelihood.grid.responses][targets.cells.response]
        return Gaussian(mean, covariance)

    def _given(self, targets: Targets, values: Values) -> Gaussian:
        emulator = self.sampled.at(values)[0] if self.sampled else None
        return targets.given(
            values, targets.likelihood.emulate(values["theta"], emulator), self.data.means
        )

    def at(self, draws: Values) -> Self:
        """The same for some of its draws."""
        twin = copy.copy(self)
        twin.draws = draws
        return twin

    @torch.no_grad()
    def marginals(self, x: Tensor, quantity: str, level: float) -> list[Tensor]:
        """The mean, sd, and ends of the central interval, each `n x m` in the user's units."""
        outputs, levels = self.model.emulator.outputs, x.new_tensor([1 - level, 1 + level]) / 2

        is_positive = self.model.positive & (quantity in ("reality", "simulator"))
        logged = is_positive & self.model.log_errors
        least = torch.where(is_positive & ~logged, -outputs.centre / outputs.scale, -torch.inf)

        def summarise(points: Tensor) -> Tensor:
            each = self.components(points, range(len(outputs.names)), quantity)
            means, sds = (
                t.view(len(t), len(points), -1) for t in (each.mean, each.variance.sqrt())
            )
            positive = means.clamp_min(1e-300)
            means, sds = positive.log().where(logged, means), (sds / positive).where(logged, sds)
            found = summarise_mixture(
                means.flatten(1), sds.flatten(1), levels, least.repeat(len(points))
            )
            found = found.view(len(points), -1, 4)
            undone = found.exp()
            undone[..., 1] = undone[..., 0] * found[..., 1]
            return undone.where(logged[:, None], found)

        size = max(1, min(_POINTS_AT_ONCE, _TARGETS_AT_ONCE // len(outputs.names)))
        mean, sd, lower, upper = in_chunks(summarise, size, x).movedim(-1, 0) * outputs.scale
        centre = outputs.centre * (quantity != "discrepancy")
        return [centre + mean, sd, centre + lower, centre + upper]


class Reality(GaussianModel):
    """η(x, θ) + δ(x) as a BoTorch `Model` over x, with the mixture's mean and covariance."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor, emulator = predictor, predictor.model.emulator
        self.outputs, self.bounds = emulator.outputs, emulator.input_space.bounds

    def _move(self, device: torch.device) -> None:
        raise ValueError("a posterior cannot move; save it, and load it with device=")

    def noise_variance(self) -> Tensor:
        return self.predictor.model.sds(self.predictor.draws)["noise"].square().mean(0)

    def joint(self, X: Tensor, responses: Sequence[int]) -> tuple[Tensor, Tensor]:
        q, wanted = X.shape[-2], list(responses)
        outputs, size = self.outputs.select(wanted * q), q * len(wanted)

        def mixed(batches: Tensor) -> tuple[Tensor, Tensor]:
            each = self.predictor.components(batches.flatten(0, 1), wanted, "reality", size)
            centred = (each.mean - each.mean.mean(0)).movedim(0, -1)
            return each.mean.mean(0), each.covariance.mean(0) + centred @ centred.mT / len(
                each.mean
            )

        flat = X.reshape(X.shape[:-2].numel(), q, X.shape[-1])
        mean, covariance = in_chunks(mixed, max(1, _POINTS_AT_ONCE // q), flat)
        mean = outputs.from_unit(mean).view(*X.shape[:-2], size)
        return mean, outputs.covariance_from_unit(covariance).view(*mean.shape, size)
