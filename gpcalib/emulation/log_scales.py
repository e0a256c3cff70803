"""Log scales in a fitted emulator: which columns belong on one, and the way back from it."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.data.columns import Outputs, Space
from gpcalib.data.tables import Table
from gpcalib.emulation.base import Emulator, Moments, Moves
from gpcalib.emulation.gp.estimation import Group, Recipe, Training, estimate
from gpcalib.emulation.validation import CrossValidation

__all__ = ["Doubt", "Labels", "LogScaleEmulator", "better_as_logs", "log_spaced", "spans_decades"]

# The least ratio of the largest value to the smallest. Within it, the scale hardly matters.
_DESIGN_SPAN, _RESPONSE_SPAN = 10, 100
_CLEAR = 2.0  # nats of evidence for a design
_FOR_EACH_RUN, _IN_ALL = 0.5, 10.0  # nats for a response, whose logarithm extrapolates worse


class Labels(NamedTuple):
    """The names of the runs' columns, and the scales on which they are fitted."""

    input_space: Space
    parameter_space: Space
    outputs: Outputs


class Doubt(NamedTuple):
    """One group's part in a loss: its `weight` times the matrix that multiplies its Σ, summed."""

    fit: Group
    x: Tensor  # n x inputs: the settings, as its process sees them
    weight: Tensor  # ... x n x n


class LogScaleEmulator(Emulator):
    """One that may have fitted some responses' logarithms, but answers on their linear scale.

    Args:
        y: the runs' responses as they were fitted, `... x m`.

    Attributes:
        failed: the inputs and parameters of the runs that gave no response, by name.
    """

    def __init__(
        self, labels: Labels, y: Tensor, stated_log: tuple[str, ...], groups: list[list[int]]
    ) -> None:
        self.fitted_outputs = outputs = labels.outputs
        if outputs.log:
            linear = Outputs.spanning(outputs.names, outputs.from_unit(y).flatten(0, -2))
            linear = linear.from_zero(outputs.log)
            # The others keep exactly the scale on which they were fitted.
            centre = linear.centre.where(outputs.is_log, outputs.centre)
            outputs = Outputs(
                outputs.names, centre, linear.scale.where(outputs.is_log, outputs.scale)
            )
        super().__init__(labels.input_space, labels.parameter_space, outputs, groups)
        self.log_responses, self.stated_log = labels.outputs.log, stated_log
        self.failed: dict[str, Tensor] = {}

    @abstractmethod
    def doubts(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], loss: Callable[[Moments], Tensor]
    ) -> list[Doubt]:
        """Where further runs could lessen a `loss` that is linear in the `moments`' covariance."""

    @property
    def labels(self) -> Labels:
        return Labels(self.input_space, self.parameter_space, self.fitted_outputs)

    @abstractmethod
    def _fitted_mean(self, x: Tensor, theta: Tensor, responses: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def _fitted_slopes(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], moves: Moves
    ) -> Tensor: ...

    def mean(self, x: Tensor, theta: Tensor, responses: Sequence[int]) -> Tensor:
        return self._linear(self._fitted_mean(x, theta, responses), responses)[0]

    def slopes(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], mean: Tensor, moves: Moves
    ) -> Tensor:
        slopes = self._fitted_slopes(x, theta, responses, moves)
        if not self.log_responses:
            return slopes
        own, linear = self.fitted_outputs.select(responses), self.outputs.select(responses)
        return slopes * (own.stretch(linear.from_unit(mean.mT)) / linear.scale).mT.unsqueeze(-3)

    def _linear(self, fitted: Tensor, responses: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """A mean `... x k x n` off any log scales, and what that multiplies small errors by."""
        if not self.log_responses or not (own := self.fitted_outputs.select(responses)).log:
            return fitted, None
        values, linear = own.from_unit(fitted.mT), self.outputs.select(responses)
        return linear.to_unit(values).mT, (own.stretch(values) / linear.scale).mT

    def _in_units(self, variance: Tensor) -> Tensor:
        """Each response's variance as fitted, in the user's units at its typical value."""
        typical = self.fitted_outputs.from_unit(torch.zeros_like(variance))
        return variance * self.fitted_outputs.stretch(typical).square()

    def _validation(self, y: Tensor, errors: Tensor, variance: Tensor) -> CrossValidation:
        """From three tables of `rows x m`, as fitted."""
        outputs = self.fitted_outputs
        simulated, predicted = map(outputs.from_unit, (y, y - errors))
        errors = torch.where(outputs.is_log, simulated - predicted, errors * outputs.scale)
        sd = variance.sqrt() * outputs.stretch(predicted)
        return CrossValidation(self.responses, simulated, errors, sd, self.scale)

    def _move(self, device: torch.device) -> None:
        super()._move(device)
        self.fitted_outputs = self.fitted_outputs.to(device)


def log_spaced(table: Table) -> list[str]:
    """The inputs or parameters whose values are clearly likelier to be log-uniform than uniform."""

    def is_log_spaced(column: Tensor) -> bool:
        levels = column.unique()
        low, high = levels[0], levels[-1]
        if not 0 < _DESIGN_SPAN * low <= high:
            return False
        # The two ends fit any scale, so only the levels between them count.
        gain = ((high - low) / (levels[1:-1] * (high / low).log())).log().sum()
        # Runs that were added near the low end would gain too, but they leave even gaps elsewhere.
        linear, logarithmic = ((t.diff() / (t[-1] - t[0])).norm() for t in (levels, levels.log()))
        return bool(gain > min(_CLEAR, 0.15 * (len(levels) - 2)) and logarithmic < linear)

    return list(compress(table.names, map(is_log_spaced, table.values.mT)))


def better_as_logs(runs: Training, responses: Table, recipe: Recipe) -> list[str]:
    """The responses that span decades, and have a far greater marginal likelihood as logs."""
    candidates = [j for j, column in enumerate(responses.values.mT) if spans_decades(column)]
    if not candidates:
        return []
    names, y = tuple(responses.names[j] for j in candidates), responses.values[:, candidates]
    recipe = recipe._replace(groups="auto")

    def loss(log: tuple[str, ...]) -> Tensor:
        """For each degree of freedom, with the Jacobian that takes it to the user's units."""
        outputs = Outputs.spanning(names, y, log)
        total = outputs.stretch(y).log().nanmean(0)
        for fit in estimate(runs._replace(y=outputs.to_unit(y)), recipe, names):
            total[fit.responses] += fit.process.losses() / fit.process.runs.dof
        return total

    needed = _FOR_EACH_RUN + _IN_ALL / y.isfinite().sum(0)
    return list(compress(names, (loss(()) - loss(names) > needed).tolist()))


def spans_decades(column: Tensor) -> bool:
    """One that only passes close to zero does not: a normal fits it better than a log-normal."""
    values = column[column.isfinite()]
    if not 0 < _RESPONSE_SPAN * values.min() <= values.max():
        return False
    logs = torch.log(values)
    return bool(logs.std().log() + logs.mean() < values.std().log())
