"""What a plan is judged by. Smaller is better."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.calibration.prediction import Predictor
from gpcalib.data.names import Names, check_choice, locate
from gpcalib.data.tables import TableLike
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.conditional import Targets
from gpcalib.model.design import Design
from gpcalib.model.measurements import Measurements
from gpcalib.numerics.copying import snapshot
from gpcalib.planning.knowledge import Knowledge

__all__ = ["Criterion", "CriterionLike", "PredictionVariance", "Shortfall"]

_MAX_TARGETS = 256
_BOUNDLESS = 1e30  # a standardised variance
_PRESENT_DRAWS = 1024
_NAMED: dict[str, Callable[[Tensor], Tensor]] = {
    "trace": lambda covariance: covariance.diagonal(dim1=-2, dim2=-1).sum(-1),
    "determinant": torch.linalg.det,
    "max_eigenvalue": lambda covariance: torch.linalg.eigvalsh(covariance)[..., -1],
}


@dataclass(frozen=True, eq=False)
class PredictionVariance:
    """A criterion: the posterior variance of a prediction, in squared spreads of its response.

    With several settings or responses it is their average.

    Args:
        x: where the prediction is wanted.
        responses: one name or several. They need not be measured.
        quantity: `"reality"` or the calibrated `"simulator"`.
    """

    x: TableLike
    responses: Names
    quantity: str = "reality"

    def __post_init__(self) -> None:
        vars(self).update(snapshot(vars(self)))


class Shortfall(NamedTuple):
    """A criterion: the largest variance of any parameter, over that of its stated sd."""

    sd: Mapping[str, float]


CriterionLike = str | Callable[[Tensor], Tensor | float] | PredictionVariance | Shortfall


class Criterion:
    """A stated criterion, checked against a model.

    Args:
        parameters: those that matter; the covariance is cut down to them, in this order.
    """

    def __init__(
        self, knowledge: Knowledge, stated: CriterionLike, parameters: Names | None = None
    ) -> None:
        self.model, self.stated = knowledge.model, snapshot(stated)
        self.kept = [self.model.free.index(i) for i in self.model.locate_parameters(parameters)]
        self.predicts = isinstance(stated, PredictionVariance)
        self.positive = not callable(stated)
        if isinstance(stated, PredictionVariance):
            if parameters is not None:
                raise ValueError("parameters cannot limit a PredictionVariance criterion")
            check_choice(stated.quantity, ("reality", "simulator"), "quantity")
            space = self.model.emulator.input_space
            self.x = space.to_unit(space.settings(stated.x, "criterion.x"))
            self.responses = locate(stated.responses, self.model.responses, "criterion", "response")
            if not 0 < len(self.x) * len(self.responses) <= _MAX_TARGETS:
                raise ValueError(f"criterion must name from 1 to {_MAX_TARGETS} predictions")
        elif isinstance(stated, Shortfall):
            self._aim_at(stated.sd, knowledge.unit)
        elif not callable(stated):
            check_choice(stated, list(_NAMED), "criterion")
        else:
            self(knowledge.covariance, None)

    def _aim_at(self, sd: Mapping[str, float], unit: Tensor) -> None:
        if not isinstance(sd, Mapping) or not sd:
            raise TypeError("target_sd must map some parameters' names to the sds that you need")
        model = self.model
        positions = locate(list(sd), model.parameters, "target_sd", "parameter")
        for position, (name, value) in zip(positions, sd.items(), strict=True):
            if position not in model.free:
                raise ValueError(f"target_sd names {name!r}, which the prior holds fixed")
            if not isinstance(value, Real) or not value > 0:
                raise ValueError(f"target_sd needs a positive number for {name!r}, not {value!r}")
        self.kept = [model.free.index(position) for position in positions]
        self.wanted = (unit.new_tensor([*map(float, sd.values())]) / unit[self.kept]).square()

    @property
    def name(self) -> str:
        if isinstance(self.stated, Shortfall):
            return "variance over the target's"
        if self.predicts:
            return "prediction variance"
        return self.stated if isinstance(self.stated, str) else "criterion"

    def targets(
        self, design: Design, model: CalibrationModel, *, coupled: bool = False
    ) -> Targets | None:
        """The predictions that matter, beside `design`."""
        if not isinstance(self.stated, PredictionVariance):
            return None
        quantity = self.stated.quantity
        return Targets(model, design, self.x, self.responses, quantity, coupled=coupled)

    def __call__(self, covariance: Tensor, prediction: Tensor | None) -> Tensor:
        """From a batch of scaled covariances, and of prediction variances where they matter."""
        if isinstance(self.stated, PredictionVariance):
            assert prediction is not None
            return prediction
        covariance = covariance[..., self.kept, :][..., self.kept]
        if isinstance(self.stated, str):
            return _NAMED[self.stated](covariance)
        if isinstance(self.stated, Shortfall):
            return (covariance.diagonal(dim1=-2, dim2=-1) / self.wanted).amax(-1)
        # One matrix at a time, so that a user's function need not know about batches.
        flat = covariance.reshape(-1, *covariance.shape[-2:])
        values = [torch.as_tensor(self.stated(each), dtype=flat.dtype).to(flat) for each in flat]
        if any(value.numel() != 1 or not value.isfinite() for value in values):
            raise ValueError("criterion must map a covariance matrix to one finite number")
        return torch.stack(values).reshape(covariance.shape[:-2])

    @torch.no_grad()
    def present(self, knowledge: Knowledge, seed: int) -> float:
        """The value if nothing more is measured."""
        if not isinstance(self.stated, PredictionVariance):
            return float(self(knowledge.covariance, None))
        # A measurement with boundless noise says nothing, and spares a path for empty designs.
        blind = Design.crossing(self.x[:1], self.responses[:1])
        design = knowledge.after(blind._replace(known=blind.known + _BOUNDLESS))
        means = [blind.known] if knowledge.past is None else [knowledge.past.means, blind.known]
        data = Measurements(design, torch.cat(means), blind.known)
        values = knowledge.draw(_PRESENT_DRAWS, seed)
        draws = {name: value.expand(_PRESENT_DRAWS, -1) for name, value in values.items()}
        x = self.model.emulator.input_space.from_unit(self.x)
        predictor = Predictor(self.model, data, draws, "bayes")
        each = predictor.components(x, self.responses, self.stated.quantity)
        return float(each.mean.var(0).mean() + each.variance.mean())

    def utility(self, value: Tensor) -> Tensor:
        """Larger is better. The logarithm keeps BoTorch's tolerances meaningful at any scale."""
        return -value.clamp_min(1e-300).log() if self.positive else -value
