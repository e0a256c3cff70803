"""The θ that brings the simulator alone nearest to reality."""

from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from gpcalib.calibration.prediction import Predictor
from gpcalib.data.display import Tabular
from gpcalib.data.names import Names, locate
from gpcalib.data.tables import TableLike
from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.measurements import Tables
from gpcalib.numerics.batching import chunk_size, in_chunks
from gpcalib.numerics.linalg import psd_root
from gpcalib.numerics.optimise import minimise
from gpcalib.numerics.random import Stream, even_share

__all__ = ["BestFit", "best_fit"]

_MOST_TARGETS = 256  # settings times responses, at which reality is drawn jointly
_TRIED, _STARTS = 256, 8
_TIE = 1e-8  # of a squared spread: a pull towards the start, which settles what the fit leaves free


@dataclass(frozen=True, repr=False, eq=False)
class BestFit(Tabular):
    """The θ to put back into the simulator. It makes up for the simulator's flaws as far as it
    can, and so it is not the physical θ.

    Attributes:
        theta: the best fit to the expected reality, `r`.
        samples: the best fit to each of some draws of reality, `n x r`.
    """

    parameters: tuple[str, ...]
    theta: Tensor
    samples: Tensor

    @property
    def sd(self) -> Tensor:
        return self.samples.std(0)

    def to_frame(self) -> pd.DataFrame:
        """One row for each parameter."""
        ends = self.samples.quantile(self.samples.new_tensor([0.025, 0.975]), dim=0)
        table = torch.stack([self.theta, self.sd, *ends], -1).tolist()
        index = pd.Index(self.parameters, name="parameter")
        return pd.DataFrame(table, index, ["best_fit", "sd", "2.5%", "97.5%"])

    def _caption(self) -> str:
        return "The simulator's best fit to reality, which is not the physical θ"


@torch.inference_mode(False)
def best_fit(
    predictor: Predictor, tables: Tables, stated: TableLike, names: Names | None, seed: int
) -> BestFit:
    model = predictor.model
    x, responses, weight = _targets(model, tables, stated, names)
    with torch.no_grad():
        each = predictor.components(x, responses, "reality", len(weight))
        scores = Stream(seed, x.device).normal(*each.mean.shape, 1)
        drawn = (each.mean + (psd_root(each.covariance) @ scores)[..., 0])[:, 0]
    fit, space = _Fit(model, x, responses, weight), model.emulator.parameter_space
    expected = each.mean.mean(0)
    tried = space.to_unit(torch.cat([predictor.draws["theta"], model.prior_samples[:_TRIED]]))
    with torch.no_grad():
        losses = in_chunks(fit.loss, fit.chunk, tried, expected.expand(len(tried), -1))
    starts = tried[losses.topk(_STARTS, largest=False).indices]
    found, losses = fit.from_starts(starts, expected.expand(_STARTS, -1))
    best = found[losses.argmin()]
    samples = fit.from_starts(best.expand(len(drawn), -1), drawn)[0]
    return BestFit(model.parameters, space.from_unit(best), space.from_unit(samples))


def _targets(
    model: CalibrationModel, tables: Tables, stated: TableLike, names: Names | None
) -> tuple[Tensor, list[int], Tensor]:
    """The settings and responses, and a weight for each of their pairs, setting by setting."""
    x, is_wanted = tables.x, tables.y.isfinite()
    responses = is_wanted.any(0).nonzero()[:, 0].tolist()
    if names is not None:
        responses = sorted(locate(names, model.responses, "responses", "response"))
    if not responses:
        raise ValueError("responses is empty; name at least one")
    if stated is not None:
        x = model.emulator.input_space.settings(stated)
    if stated is not None or names is not None:
        is_wanted = is_wanted.new_ones(len(x), len(model.responses))
    responses = [responses[i] for i in even_share(len(responses), _MOST_TARGETS)]
    rows = even_share(len(x), _MOST_TARGETS // len(responses))
    x, row = distinct_rows(x[rows])
    weight = x.new_zeros(len(x), len(responses)).index_add(
        0, row, is_wanted[rows][:, responses].to(x)
    )
    return x, responses, weight.flatten() / weight.sum()


class _Fit:
    """On the unit scale, within the simulated ranges and the constraint."""

    def __init__(
        self, model: CalibrationModel, x: Tensor, responses: list[int], weight: Tensor
    ) -> None:
        self.model, self.responses, self.weight = model, responses, weight
        self.x = model.emulator.input_space.to_unit(x)
        self.chunk = chunk_size(model.emulator.mean_cost(len(x), responses), x.device)

    def loss(self, unit: Tensor, reality: Tensor) -> Tensor:
        emulator = self.model.emulator
        simulated = emulator.mean(self.x, unit.unsqueeze(-2), self.responses).mT.flatten(-2)
        loss = (simulated - reality).square() @ self.weight
        is_possible = self.model.feasible(emulator.parameter_space.from_unit(unit.detach()))
        return loss.where(is_possible & loss.isfinite(), torch.inf)

    def from_starts(self, starts: Tensor, realities: Tensor) -> tuple[Tensor, Tensor]:
        @torch.enable_grad()
        def objective(unit: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            unit = unit.detach().requires_grad_()
            # The logarithm makes the optimiser's tolerance a relative one.
            pull = _TIE * (_TIE + (unit - starts[rows]).square().sum(-1))
            loss = (self.loss(unit, realities[rows]) + pull).log()
            return loss.detach(), torch.autograd.grad(loss.sum(), unit)[0]

        is_free = starts.new_zeros(starts.shape[-1], dtype=torch.bool)
        is_free[self.model.free] = True
        lower, upper = (starts[0].masked_fill(is_free, end) for end in (0, 1))
        with torch.no_grad():
            return minimise(
                lambda unit, rows: in_chunks(objective, self.chunk, unit, rows),
                starts, lower, upper, tolerance=1e-6,
            )[:2]  # fmt: skip
