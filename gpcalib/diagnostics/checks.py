"""`check`: was each parameter identified?"""

import dataclasses
import math
import textwrap
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from gpcalib.calibration.calibrate import posterior_of
from gpcalib.calibration.posterior import Posterior
from gpcalib.data.display import Tabular
from gpcalib.data.names import listing
from gpcalib.diagnostics.conflict import conflict
from gpcalib.diagnostics.similarity import posterior_similarity
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.discrepancy.beliefs import Discrepancy
from gpcalib.numerics.progress import progress_bar
from gpcalib.numerics.random import resolve_seed

__all__ = ["Check", "check"]

_LEAST_CONTRACTION = 0.5
_EDGE, _MOST_AT_EDGE = 0.05, 0.25
_MOST_SHIFT = 0.75  # posterior sds
_CONFLICT_P = 0.05
_LEAST_ANGLE = 20.0  # degrees
_TRADE_OFF = 0.9  # multiple correlation


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Check(Tabular):
    """Figures for each uncertain parameter, and what they mean in words.

    Attributes:
        contraction: 1 − posterior variance / prior variance.
        at_bound: the posterior mass beyond the prior's 5% or 95% point, whichever is larger.
        shift: the furthest that the mean moves under other discrepancy priors, in posterior sds.
        directions: columns are combinations of the parameters, in prior sds, worst known first.
        direction_sd: the posterior sd along each direction, as a share of the prior's.
        conflict_p: a p-value for the measurements under the model.
        angle: the median `posterior_similarity` in degrees; NaN unless the discrepancy's size is
            uncertain and there are inputs.
        concerns: sentences for each parameter; there are none if it was identified.
        trade_offs: for each parameter, the others with which it can be exchanged.
    """

    parameters: tuple[str, ...]
    contraction: Tensor
    at_bound: Tensor
    shift: Tensor
    directions: Tensor
    direction_sd: Tensor
    conflict_p: float
    angle: float
    concerns: dict[str, list[str]]
    trade_offs: dict[str, list[str]]

    @property
    def identified(self) -> dict[str, bool]:
        return {name: not concerns for name, concerns in self.concerns.items()}

    def verdict(self, name: str) -> str:
        """One parameter's result in plain words."""
        concerns, partners = self.concerns[name], self.trade_offs[name]
        words = f"In doubt: {'; '.join(concerns)}." if concerns else "Identified."
        return words + (f" It trades off against {listing(partners)}." if partners else "")

    def to_frame(self) -> pd.DataFrame:
        """One row for each uncertain parameter."""
        columns = {
            name: getattr(self, name).tolist() for name in ("contraction", "at_bound", "shift")
        }
        columns["identified"] = list(self.identified.values())
        columns["verdict"] = [self.verdict(name) for name in self.parameters]
        return pd.DataFrame(columns, pd.Index(self.parameters, name="parameter"))

    def __repr__(self) -> str:
        figures = self.to_frame().drop(columns="verdict").round(2).to_string()
        verdicts = (f"{name}: {self.verdict(name)}" for name in self.parameters)
        wrap = partial(textwrap.fill, width=88, subsequent_indent="    ")
        return "\n".join([figures, *map(wrap, verdicts), self._caption()])

    def _caption(self) -> str:
        return "No check can see a discrepancy that equals a shift in the parameters."


def check(posterior: Posterior, *, seed: int | None = 0, progress: bool | None = None) -> Check:
    """Say for each parameter whether the measurements identified it.

    A parameter is in doubt if its variance fell by less than half; a quarter of its mass is in a 5%
    tail of the prior; its mean moves by over 0.75 sd when the discrepancy is believed three times
    larger, smaller, smoother or rougher; the data conflict with the model (p < 0.05); or a
    discrepancy of uncertain size lies within 20° of the simulator's curves. It takes about four
    short calibrations.
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior must come from calibrate, not be a {type(posterior).__name__}")
    model, free = posterior.model, posterior.model.free
    names = tuple(model.parameters[i] for i in free)
    low, high = model.prior_samples.quantile(posterior.mean.new_tensor([_EDGE, 1 - _EDGE]), dim=0)
    tails = torch.stack([posterior.samples < low, posterior.samples > high]).double().mean(1)
    at_bound, side = tails[:, free].max(0)
    shift, causes = _shifts(posterior, resolve_seed(seed), progress)
    conflict_p, reason = conflict(posterior)
    angle = math.nan
    uncertain = any(site.role == "size" and site.prior.size for site in model.sites.values())
    if uncertain and len(model.emulator.input_space):
        angle = float(posterior_similarity(posterior, draws=50, seed=seed).median())
    covariance = model.scaled(posterior.covariance)
    variances, directions = torch.linalg.eigh(covariance)
    contraction = posterior.contraction[free]

    concerns = {}
    for i, name in enumerate(names):
        end = "upper" if side[i] else "lower"
        findings = {
            f"the data remove only {max(contraction[i], 0):.0%} of its prior variance": (
                contraction[i] < _LEAST_CONTRACTION
            ),
            f"{at_bound[i]:.0%} of its mass is at the {end} end of its prior": (
                at_bound[i] > _MOST_AT_EDGE
            ),
            f"it moves by {shift[i]:.1f} sd if {causes[i]}": shift[i] > _MOST_SHIFT,
            f"the data conflict with the model, as {reason}": conflict_p < _CONFLICT_P,
            f"the fitted discrepancy is only {angle:.0f}° from the simulator's own curves, so more "
            "of it may be hiding in the parameters": angle < _LEAST_ANGLE,
        }
        concerns[name] = [words for words, found in findings.items() if found]
    axes = directions.flip(-1), variances.flip(-1).clamp_min(0).sqrt()
    trade_offs = _trade_offs(covariance, names)
    return Check(
        names, contraction, at_bound, shift, *axes, conflict_p, angle, concerns, trade_offs
    )


def _trade_offs(covariance: Tensor, names: tuple[str, ...]) -> dict[str, list[str]]:
    """Where the others nearly determine a parameter, those with the largest part in that."""
    sd = covariance.diagonal().sqrt()
    precision = torch.linalg.inv(covariance / sd[:, None] / sd + 1e-10 * torch.eye(len(sd)).to(sd))
    explained = 1 - 1 / precision.diagonal()
    weights = (precision - precision.diagonal().diag()).abs()
    strong = (weights >= 0.5 * weights.amax(-1, keepdim=True)) & (explained > _TRADE_OFF**2)[
        :, None
    ]
    return {
        name: [names[j] for j in row.nonzero().flatten()]
        for name, row in zip(names, strong, strict=True)
    }


def _shifts(posterior: Posterior, seed: int, progress: bool | None) -> tuple[Tensor, list[str]]:
    rivals = _rival_models(posterior.model)

    def calibrated(model: CalibrationModel) -> Posterior:
        bar.update()
        return posterior_of(
            posterior.program(model),
            "chains",
            400,
            seed,
            False,
        )

    with progress_bar("Checking", None, progress) as bar:
        # Compare like with like, or a change of method would be blamed on the prior.
        base = posterior if posterior.method == "bayes" else calibrated(posterior.model)
        moves = (
            torch.stack([calibrated(model).mean - base.mean for model in rivals.values()]).abs()
            / base.sd
        )
    shift, which = moves[:, posterior.model.free].max(0)
    return shift, [list(rivals)[i] for i in which]


def _rival_models(model: CalibrationModel) -> dict[str, CalibrationModel]:
    if model.delta is None:
        return {"a discrepancy is allowed": model.replace(discrepancy=Discrepancy())}
    changes = {"larger": ("size", 3.0), "smaller": ("size", 1 / 3)}
    if len(model.emulator.input_space):
        changes |= {"smoother": ("lengthscale", 3.0), "rougher": ("lengthscale", 1 / 3)}
    return {
        f"the discrepancy is believed three times {word}": model.believing(*change)
        for word, change in changes.items()
    }
