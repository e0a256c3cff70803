"""Prediction at new settings, integrated over the posterior."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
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
from gpcalib.data.experiments import along, conditions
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

__all__ = ["Prediction", "Predictor", "Reality", "horizontal"]

_POINTS_AT_ONCE, _TARGETS_AT_ONCE = 32, 1024  # the emulator's covariance is quadratic in them


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(Tabular):
    """In the user's units. `mean`, `sd` and the central interval `lower`, `upper` are `n x m`.

    For reality and the simulator on a log scale, `mean` is the geometric mean, and `sd` is that
    times the sd of the logarithm. Beside reality, `simulator` is η alone at θ's posterior mean.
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
    levels: Levels
    bounds: Tensor
    simulator: Tensor | None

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

        The horizontal axis is the input `along`, by default the one that the settings sweep.
        Each set of the other inputs gets a colour, and shows the measurements that were made there.
        """
        places, others, axis = horizontal(self.x, self.inputs, self.levels, self.bounds, along)
        x, y = (t.cpu().numpy() for t in self.measured)
        rest = [name for name in self.inputs if name != axis.name]
        seen = x[:, [*map(self.inputs.index, rest)]]
        curve, labels = conditions(np.r_[others, seen], rest, self.levels)
        own, of_measured = np.split(curve, [len(others)])
        # Values that were measured under other conditions would look like misfit.
        shown = np.unique(own)
        position = np.where(np.isin(of_measured, shown), np.searchsorted(shown, of_measured), -1)
        y = y * (np.nan if self.quantity == "discrepancy" else 1)
        parts = [t for t in (self.mean, self.lower, self.upper, self.simulator) if t is not None]
        predicted = plots.Series(
            places, np.searchsorted(shown, own), torch.stack(parts).cpu().numpy()
        )
        at = x[:, self.inputs.index(axis.name)] if self.inputs else np.zeros(len(x))
        measured, labels = plots.Series(at, position, y[None]), [labels[i] for i in shown]
        words = f"{self.quantity}, {self.level:.0%}"
        return plots.bands(predicted, measured, labels, axis, self.responses, words, axes)

    def _caption(self) -> str:
        return f"Predicted {self.quantity}, with {self.level:.0%} intervals"


def horizontal(
    x: Tensor, names: tuple[str, ...], levels: Levels, bounds: Tensor, stated: str | None
) -> tuple[np.ndarray, np.ndarray, "plots.Axis"]:
    """The column of `x` to plot against, the other columns, and the axis."""
    values = x.cpu().numpy()
    if not names:
        return np.zeros(len(x)), values, plots.Axis("", None)
    column = along(values) if stated is None else locate(stated, names, "along", "input")[0]
    low, high = bounds[:, column].tolist()
    axis = plots.Axis(names[column], (low, high), levels.get(names[column], ()))
    return values[:, column], np.delete(values, column, 1), axis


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

    @torch.no_grad()
    def simulated(self, x: Tensor, theta: Tensor) -> Tensor:
        """η alone at one θ, `n x m` in the user's units."""
        emulator = self.model.emulator
        unit, every = emulator.parameter_space.to_unit(theta)[None], range(emulator.num_outputs)
        x = emulator.input_space.to_unit(x)
        found = in_chunks(lambda own: emulator.mean(own, unit, every).mT, _TARGETS_AT_ONCE, x)
        return emulator.outputs.from_unit(found).expand(len(x), -1)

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
