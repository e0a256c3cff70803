"""A BoTorch acquisition function for the simulator's next runs."""

import pandas as pd
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.utils.transforms import t_batch_mode_transform
from torch import Tensor

from gpcalib.data.columns import Space, name_mask
from gpcalib.data.names import Names
from gpcalib.data.offers import is_list
from gpcalib.data.tables import TableLike, is_named
from gpcalib.emulation.base import beside
from gpcalib.emulation.curves.emulator import CurveEmulator
from gpcalib.emulation.gp.estimation import Group, Recipe, Training, estimate
from gpcalib.emulation.gp.fitted import FittedEmulator
from gpcalib.emulation.gp.remaining import Remaining
from gpcalib.model.design import Design
from gpcalib.numerics.batching import chunk_size, in_chunks
from gpcalib.numerics.random import evenly_spread, resolve_seed
from gpcalib.planning.experiments import Crossing
from gpcalib.planning.knowledge import Knowledge, ModelOrPosterior
from gpcalib.planning.lists import MeasurementList
from gpcalib.planning.runs.stakes import stakes_of

__all__ = ["RunAcquisition"]

_SETTINGS = 8  # for each input, where no experiment is stated
_SAME = 1e-4  # a distance on the unit scale


class RunAcquisition(AcquisitionFunction):
    """How far runs `batch x q x columns` would cut what the emulator adds to the doubt about θ.

    The emulator's *burden* is the variance that its errors add, against that which the noise and δ
    leave. The value is the fall in the mean of log(1 + burden) over plausible θ. It shrinks to 0
    towards runs that failed, and is 0 where θ breaks the constraint. It is differentiable, and is
    conditional on any `X_pending`. All points are in the user's units.

    Args:
        model, x, responses, crossed_with: as in `next_runs`, which is a search over this.

    Attributes:
        columns: the names of X's: the inputs that a run sets, and then the parameters.
    """

    def __init__(
        self,
        model: ModelOrPosterior,
        x: TableLike = None,
        responses: Names | None = None,
        *,
        crossed_with: TableLike = None,
        seed: int | None = 0,
        X_pending: Tensor | None = None,
    ) -> None:
        self.knowledge = knowledge = Knowledge(model)
        emulator, self.seed = knowledge.model.emulator, resolve_seed(seed)
        if not isinstance(emulator, FittedEmulator | CurveEmulator):
            raise TypeError("only an emulator from fit_emulator can be given further runs")
        super().__init__(emulator)
        fitted = emulator.scores if isinstance(emulator, CurveEmulator) else emulator
        inputs, parameters = fitted.input_space, fitted.parameter_space
        self.whole = inputs.joined(parameters, inputs.names + parameters.names)
        self.space, self.crossing = self.whole, None
        if crossed_with is not None:
            named = map(str, pd.DataFrame(crossed_with)) if is_named(crossed_with) else inputs.names
            given = inputs.only([*named])
            if not len(given):
                raise ValueError(f"crossed_with has none of the inputs {list(inputs.names)}")
            self.space = self.whole.only([n for n in self.whole.names if n not in given.names])
            self.crossing = given.to_unit(given.settings(crossed_with, "crossed_with"))
            self.order = [(given.names + self.space.names).index(n) for n in self.whole.names]
        self.columns, self.inputs = self.space.names, len(inputs)
        self.outcomes = _outcomes(emulator.failed, fitted, self.whole)
        self.stakes = stakes_of(knowledge, _design(model, knowledge, x, responses), self.seed)
        if self.outcomes is not None:  # no run can tell about θ at which they fail
            unit = parameters.to_unit(self.stakes.theta).unsqueeze(-2)
            points = beside(self.stakes.doubts[0].x, unit)
            each = self._success(*(part.flatten(0, 1).unsqueeze(-2) for part in points))
            if (kept := (each.view(len(unit), -1) > 0.5).any(-1)).any():
                self.stakes = self.stakes.only(kept)
        theta = parameters.to_unit(self.stakes.theta).unsqueeze(-2)
        self.unconditional = [
            Remaining.of(fitted, doubt.fit, doubt.x, theta) for doubt in self.stakes.doubts
        ]
        self.set_X_pending(X_pending)

    @property
    def bounds(self) -> Tensor:
        """The simulated ranges, for `optimize_acqf`."""
        return self.space.bounds

    @property
    def share(self) -> float:
        """About the largest share of θ's variance that further runs could still remove."""
        return float((self.burden / (1 + self.burden)).mean())

    @torch.no_grad()
    def set_X_pending(self, X_pending: Tensor | None = None) -> None:
        """Runs that will be made anyway."""
        self.X_pending = None if X_pending is None else X_pending.detach().clone()
        self.remaining = self.unconditional
        if X_pending is not None and len(X_pending):
            points = self.points(X_pending)
            self.remaining = [each.after(*points) for each in self.unconditional]
        pairs = zip(self.stakes.doubts, self.remaining, strict=True)
        parts = [(doubt.weight * each.covariance).sum((-2, -1)) for doubt, each in pairs]
        self.burden = torch.stack(parts).sum(0).clamp_min(0)

    def points(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The runs' x and θ, on the unit scale."""
        if X.shape[-1] != len(self.columns) or not X.isfinite().all():
            raise ValueError(f"X must be finite, with the columns {list(self.columns)}")
        unit = self.space.to_unit(X.to(self.space.low))
        if self.crossing is not None:
            unit = torch.cat(beside(self.crossing, unit.unsqueeze(-2)), -1)
            unit = unit.flatten(-3, -2)[..., self.order]
        return unit[..., : self.inputs], unit[..., self.inputs :]

    @t_batch_mode_transform()
    def forward(self, X: Tensor) -> Tensor:
        x, theta = self.points(X.reshape(-1, *X.shape[-2:]))
        held = x.shape[-2] * self.remaining[0].covariance[..., 0].numel()
        gain = in_chunks(self._gain, chunk_size(held, x.device), x, theta).view(X.shape[:-2])
        model = self.knowledge.model
        return gain * model.feasible(X[..., -len(model.parameters) :].to(gain)).all(-1)

    def _gain(self, x: Tensor, theta: Tensor) -> Tensor:
        removed = x.new_zeros(())
        for doubt, each in zip(self.stakes.doubts, self.remaining, strict=True):
            root = each.explained_by(x, theta)
            removed = (
                removed + (root * (doubt.weight @ root.flatten(2)).view_as(root)).sum((1, 3)).mT
            )
        left = (self.burden - removed).clamp_min(0)
        gain = (self.burden.log1p() - left.log1p()).mean(-1)
        return gain * (2 * self._success(x, theta) - 1).clamp_min(0).square()

    def _success(self, x: Tensor, theta: Tensor) -> Tensor:
        """The chance for the riskiest of some runs."""
        if (fit := self.outcomes) is None:
            return x.new_ones(len(x))
        x = x * fit.process.runs.x.any(0)  # an input that `_outcomes` left out
        mean, spatial = fit.process.predict(x, theta)
        variance = (spatial.diagonal(dim1=-2, dim2=-1) + fit.process.nugget) * fit.sigma[0, 0]
        return torch.special.ndtr(mean[..., 0] / variance.clamp_min(1e-12).sqrt()).amin(-1)


def _design(
    source: ModelOrPosterior, knowledge: Knowledge, x: TableLike, responses: Names | None
) -> Design:
    """The measurements that were made, and those that are planned."""
    space, names = knowledge.model.emulator.input_space, knowledge.model.responses
    if x is None and responses is None and knowledge.past is not None:
        return knowledge.past.design
    if is_list(x, space):
        if responses is not None:
            raise ValueError("x names a response in each row, so leave responses out")
        listed = MeasurementList(source, x)
        return listed.design(range(len(listed.items)))
    if x is None and len(space):
        x = space.from_unit(evenly_spread(_SETTINGS * len(space), len(space), 0).to(space.low))
    crossing = Crossing(source, x, None, responses)
    return crossing.design(crossing.locate_responses(names if responses is None else responses))


def _outcomes(failed: dict[str, Tensor], fitted: FittedEmulator, space: Space) -> Group | None:
    """A process of 1 where runs succeeded and −1 where they failed; `None` if none did."""
    if not failed:
        return None
    # A coarse grid's inputs are columns too, but its runs fail at all of their values together.
    kept = name_mask(space.names, list(failed), space.low)
    good = (torch.cat([fitted.runs.x, fitted.runs.theta], -1) * kept).unique(dim=0)
    bad = good.new_zeros(len(failed[space.names[-1]]), len(space))
    own = space.only(list(failed))
    bad[:, kept] = own.to_unit(torch.stack([failed[name] for name in own.names], -1).to(good))
    # A run that lacks only some points of a curve, or that failed only once, did not fail.
    if not len(bad := bad[torch.cdist(bad, good).amin(-1) > _SAME].unique(dim=0)):
        return None
    x, theta = torch.cat([good, bad]).tensor_split([len(fitted.input_space)], -1)
    signs = torch.cat([torch.ones_like(good[:, :1]), -torch.ones_like(bad[:, :1])])
    recipe = Recipe("matern52", "constant", "shared", None, False, False, (), fitted.recipe.levels)
    return estimate(Training(x, theta, signs), recipe, ["success"])[0]
