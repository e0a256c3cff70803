"""The likelihood linearised in θ: Fisher information, and the covariance that it implies."""

import torch
from torch import Tensor

from gpcalib.calibration.likelihood import Layout, Likelihood
from gpcalib.calibration.measurements import Design
from gpcalib.calibration.priors import Values
from gpcalib.numerics.differences import slope
from gpcalib.numerics.gaussian import cholesky, eye_like, psd_root, whiten
from gpcalib.planning.criteria import Criterion
from gpcalib.planning.experiment import Knowledge

__all__ = ["Linearised", "require_slopes"]

_SLOPE_ERROR = 0.15  # relative
_STEP = 1e-4  # of the prior's sd


def require_slopes(knowledge: Knowledge, *, of_inputs: bool = False) -> None:
    """For results that rest on slopes alone. A shortlist may use rough ones: forecasts follow."""
    emulator = knowledge.model.emulator
    if emulator.steps is None:
        return
    inputs, names = (
        len(emulator.input_space),
        emulator.input_space.names + knowledge.model.parameters,
    )
    for column in [*range(inputs * of_inputs), *(inputs + i for i in knowledge.model.free)]:
        if emulator.steps.error[column] > _SLOPE_ERROR:
            raise ValueError(
                f"source is too rough to have a slope in {names[column]!r}: at the best step, its "
                f"finite differences vary by {emulator.steps.error[column]:.0%}. Use "
                "select_responses or preposterior, or give runs of it to fit_emulator"
            )


class Linearised:
    """Works on any blocks of the design's entries that begin with the past measurements.

    Results have the shape `... x nodes x blocks x ...`, where the first dimensions come from a
    batch of designs, whose x is then `... x 1 x n x d`.
    """

    def __init__(
        self, knowledge: Knowledge, design: Design, values: Values, criterion: Criterion
    ) -> None:
        self.knowledge, self.targets = knowledge, criterion.targets(design)
        self.likelihood = (
            self.targets.likelihood if self.targets else Likelihood(knowledge.model, design)
        )
        theta = values["theta"]
        self.moments, self.errors = self.likelihood.moments(theta), self.likelihood.errors(values)
        # Central differences need only the emulator's mean, and stay differentiable in x.
        self.slopes = torch.stack([self._slope(theta, i) for i in knowledge.model.free], -3)
        self.root = psd_root(knowledge.covariance)

    def _slope(self, theta: Tensor, parameter: int) -> Tensor:
        """The change in the mean for each prior sd of one parameter."""
        model, likelihood = self.knowledge.model, self.likelihood
        space, steps = model.emulator.parameter_space, model.emulator.steps
        sd = model.prior_covariance[parameter, parameter].sqrt() / space.width[parameter]
        step, column = _STEP * sd, len(model.emulator.input_space) + parameter
        if steps is not None and not steps.smooth[column]:
            step = steps.size[column]

        def mean(unit: Tensor) -> Tensor:
            found = model.emulator.mean(likelihood.design.x, unit[:, None], likelihood.responses)
            return found.flatten(-2)

        direction = step * eye_like(model.prior_covariance)[parameter]
        change = slope(mean, space.to_unit(theta), direction)
        change = change.unflatten(-1, (len(likelihood.responses), -1))
        return change.nan_to_num(0, 0, 0) * (sd / step)

    def _whitened(self, layout: Layout) -> tuple[Tensor, Tensor]:
        factor = self.likelihood.factored(self.moments, self.errors, layout)[1]
        return factor, whiten(factor, layout.masked(layout.cells.read(self.slopes)).movedim(-3, -1))

    def information(self, layout: Layout) -> Tensor:
        """JᵀK⁻¹J of each block's new entries given its past ones, in the prior's sds."""
        white = self._whitened(layout)[1][..., self.knowledge.past_entries :, :]
        return white.mT @ white

    def forecast(
        self, layout: Layout, covariance: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """(C⁻¹ + JᵀK⁻¹J)⁻¹ and the variance of any predictions, averaged over the nodes.

        A given `covariance`, `blocks x r x r`, stands in for the first.
        """
        factor, white = self._whitened(layout)
        if covariance is None:
            new = white[..., self.knowledge.past_entries :, :] @ self.root
            half = whiten(cholesky(new.mT @ new + eye_like(self.root)), self.root)
            each = half.mT @ half
        else:
            each = covariance.expand(*white.shape[:-2], -1, -1)
        if self.targets is None:
            return each.mean(-4), None
        gain = whiten(factor, self.targets.cross(self.moments, self.errors, layout.cells))
        left = self.targets.flat.read(self.slopes).movedim(-3, -1) - gain.mT @ white
        prior = self.targets.prior(self.moments, self.errors)[1][..., 0, 0].unsqueeze(-2)
        variance = prior - gain.square().sum(-2) + ((left @ each) * left).sum(-1)
        return each.mean(-4), variance.mean((-3, -1))
