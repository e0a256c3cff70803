"""The likelihood linearised in θ: Fisher information, and the covariance that it implies."""

import torch
from torch import Tensor

from gpcalib.calibration.posterior import Posterior
from gpcalib.kernels.kronecker import Cells
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design, Layout
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.priors import Values
from gpcalib.model.term import Grid, Term
from gpcalib.numerics.differences import slope
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import cholesky, eye_like, psd_root, whiten
from gpcalib.planning.criteria import Criterion
from gpcalib.planning.knowledge import Knowledge

__all__ = ["Linearised", "UncertainMean", "require_slopes", "updated_covariance"]

_SLOPE_ERROR = 0.15  # relative
_STEP = 1e-4  # of the prior's sd


def require_slopes(knowledge: Knowledge, *, of_inputs: bool = False) -> None:
    """For results that rest on slopes alone. A shortlist may use rough ones: forecasts follow."""
    emulator = knowledge.model.emulator
    if emulator.steps is None:
        return
    inputs = len(emulator.input_space)
    names = emulator.input_space.names + knowledge.model.parameters
    for column in [*range(inputs * of_inputs), *(inputs + i for i in knowledge.model.free)]:
        if (
            emulator.steps.error[column] > _SLOPE_ERROR
            and names[column] not in emulator.input_space.levels
        ):
            raise ValueError(
                f"source is too rough to have a slope in {names[column]!r}: at the best step, its "
                f"finite differences vary by {emulator.steps.error[column]:.0%}. Use "
                "select_responses or preposterior, or give runs of it to fit_emulator"
            )


def updated_covariance(root: Tensor, white: Tensor) -> Tensor:
    """(C⁻¹ + WᵀW)⁻¹, from C's symmetric root and whitened slopes `... x entries x r`."""
    new = white @ root
    half = whiten(cholesky(new.mT @ new + eye_like(root)), root)
    return half.mT @ half


class Linearised:
    """Works on any blocks of the design's entries that begin with the past measurements.

    Results have the shape `... x nodes x blocks x ...`, where the first dimensions come from a
    batch of designs, whose x is then `... x 1 x n x d`.

    Args:
        values, weight: the nodes, and how much each counts.
    """

    def __init__(
        self,
        knowledge: Knowledge,
        design: Design,
        values: Values,
        criterion: Criterion,
        weight: Tensor | None = None,
    ) -> None:
        self.knowledge, self.targets = knowledge, criterion.targets(design, knowledge.model)
        self.likelihood = (
            self.targets.likelihood if self.targets else Likelihood(knowledge.model, design)
        )
        self.values, model = values, knowledge.model
        weight = torch.ones_like(values["theta"][:, 0]) if weight is None else weight
        self.weight = (weight / weight.sum()).view(-1, 1, 1, 1)
        self.grid = self.likelihood.emulate(values["theta"])
        # Central differences need only the mean, and stay differentiable in x.
        self.slopes = torch.stack([self._slope(i) for i in model.free])
        self.root = psd_root(knowledge.covariance)
        for term in model.terms:
            if term.provides("mean"):
                self.likelihood.terms.append(UncertainMean(term, model, knowledge.posterior))
                self.likelihood.independent = False

    def _slope(self, parameter: int) -> Tensor:
        """The change in the measurements' mean and then the targets', for each prior sd."""
        model, likelihood = self.knowledge.model, self.likelihood
        space, steps = model.emulator.parameter_space, model.emulator.steps
        prior_sd = model.prior_covariance[parameter, parameter].sqrt()
        sd = prior_sd / space.stretch(self.values["theta"])[..., parameter, None]
        step, column = _STEP * sd.min(), len(model.emulator.input_space) + parameter
        if steps is not None and not steps.smooth[column]:
            step = steps.size[column]

        def mean(unit: Tensor) -> Tensor:
            values = self.values | {"theta": space.from_unit(unit)}
            grid = likelihood.simulate(values["theta"])
            measured = likelihood.mean(values, grid)
            predicted = [self.targets.mean(values, grid)[..., 0]] if self.targets else []
            return torch.cat([measured.flatten(-2), *predicted], -1)

        direction = step * eye_like(model.prior_covariance)[parameter]
        change = slope(mean, space.to_unit(self.values["theta"]), direction)
        return change.nan_to_num(0, 0, 0) * (sd / step)

    def _measured(self, layout: Layout) -> tuple[Gaussian, Tensor]:
        """The blocks' Gaussian, whose means are the slopes; and those slopes whitened."""
        shape = self.grid.simulated.shape[-2:]
        slopes = layout.read(self.slopes[..., : shape.numel()].unflatten(-1, shape))
        # A block is a whole experiment here, so no two are pooled.
        measured = self.likelihood.gaussian(self.values, self.grid, layout).apart(slopes)
        return measured, measured.whiten(measured.mean.movedim(0, -1)).squeeze(-3)

    def information(self, layout: Layout) -> Tensor:
        """JᵀK⁻¹J of each block's new entries given its past ones, in the prior's sds."""
        white = self._measured(layout)[1][..., self.knowledge.past_entries :, :]
        return white.mT @ white

    def forecast(
        self, layout: Layout, covariance: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """(C⁻¹ + JᵀK⁻¹J)⁻¹ and the variance of any predictions, averaged over the nodes.

        A given `covariance`, `blocks x r x r`, stands in for the first.
        """
        measured, white = self._measured(layout)
        if covariance is None:
            each = updated_covariance(self.root, white[..., self.knowledge.past_entries :, :])
        else:
            each = covariance.expand(*white.shape[:-2], -1, -1)
        average = (self.weight * each).sum(-4)
        if self.targets is None:
            return average, None
        # Conditioning is linear, so it takes the slopes as it would take the means.
        slopes = self.slopes[..., None, self.grid.simulated.shape[-2:].numel() :, None]
        prior = self.targets.prior(self.values, self.grid).covariance.unsqueeze(-4)
        cross = self.targets.cross(self.values, self.grid, layout).unsqueeze(-3)
        given = measured.condition(white.new_zeros(()), Gaussian(slopes, prior), cross)
        left = given.mean[..., 0].movedim(0, -1)
        variance = given.covariance[..., 0, 0] + ((left @ each) * left).sum(-1)
        return average, (self.weight[..., 0] * variance).sum(-3).mean(-1)


class UncertainMean(Term):
    """What the unknowns in a term's mean add to the covariance, to first order.

    The nodes alone would treat an unknown gain or offset as though it were known.
    """

    def __init__(self, term: Term, model: CalibrationModel, posterior: Posterior | None) -> None:
        draws = {name: model.priors[name].reference_draws for name in term.priors()}
        # The screen conditions on past measurements itself. Only the posterior knows other data.
        if posterior is not None and model.has_other_data:
            draws = {name: posterior.draws[name].flatten(0, 1) for name in draws}
        self.sds = {name: value.std(0) for name, value in draws.items()}
        self.term, self.part_of_reality = term, term.part_of_reality

    def standardised_covariance(
        self, values: Values, grid: Grid, rows: Cells, columns: Cells
    ) -> Tensor | None:
        total = None
        for name, sd in self.sds.items():
            step = _STEP * sd
            ahead, behind = (
                self.term.standardised_mean(values | {name: values[name] + each}, grid)
                for each in (step, -step)
            )
            if ahead is not None and behind is not None:
                change = (ahead - behind) / (2 * _STEP)
                part = rows.read(change).unsqueeze(-1) * columns.read(change).unsqueeze(-2)
                total = part if total is None else total + part
        return total
