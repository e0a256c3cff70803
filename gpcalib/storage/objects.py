"""What is stored for each kind of object. Changing a name here changes the file format."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch.distributions import Distribution, Transform

from gpcalib.calibration.discrepancy import Discrepancy
from gpcalib.calibration.model import CalibrationModel
from gpcalib.calibration.posterior import Estimates, Posterior
from gpcalib.data.space import Space
from gpcalib.emulation.estimation import Group, Recipe, Training, condition
from gpcalib.emulation.fitted import FittedEmulator, Labels
from gpcalib.emulation.wrappers import WrappedEmulator
from gpcalib.planning.budget import Front
from gpcalib.planning.design import Plan
from gpcalib.planning.forecast import Forecast
from gpcalib.planning.ranking import Entry, Ranking
from gpcalib.planning.robustness import Robustness
from gpcalib.storage.distributions import describe_distribution, rebuild_distribution
from gpcalib.storage.tree import Fields

__all__ = ["KINDS", "Supplied", "describe", "rebuild"]

KINDS: dict[str, Any] = {
    "fitted emulator": FittedEmulator,
    "wrapped emulator": WrappedEmulator,
    "model": CalibrationModel,
    "discrepancy": Discrepancy,
    "posterior": Posterior,
    "space": Space,
    "forecast": Forecast,
    "entry": Entry,
    "ranking": Ranking,
    "front": Front,
    "plan": Plan,
    "robustness": Robustness,
}


class Supplied(NamedTuple):
    """The code that the user hands back to `load`."""

    source: Any
    kernel: Any
    discrepancy_kernel: Any
    constraint: Any


@dataclasses.dataclass(frozen=True)
class _Code:
    """Marks the place of one field of `Supplied`."""

    argument: str


def _text_or_code(value: Any, argument: str) -> Any:
    return value if value is None or isinstance(value, str) else _Code(argument)


def describe(item: Any) -> tuple[str, Fields]:
    if isinstance(item, Distribution | Transform):
        return "distribution", describe_distribution(item)
    if isinstance(item, _Code):
        return "code", {"argument": item.argument}
    kind = next((kind for kind, known in KINDS.items() if type(item) is known), None)
    if kind is None:
        raise TypeError(f"cannot save a {type(item).__name__}")
    if isinstance(item, FittedEmulator):
        recipe = item.recipe._replace(kernel=_text_or_code(item.recipe.kernel, "kernel"))
        fits = [[f.responses, f.process.raw, f.sigma, f.shrinkage] for f in item.fits]
        labels, runs = item.labels._asdict(), item.runs._asdict()
        return kind, {"labels": labels, "runs": runs, "recipe": recipe._asdict(), "fits": fits}
    if isinstance(item, WrappedEmulator):
        names = "input_space", "parameter_space", "responses", "centre", "scale"
        return kind, {"source": _Code("source")} | {name: getattr(item, name) for name in names}
    if isinstance(item, CalibrationModel):
        return kind, item.arguments() | {
            # Written out, so that a later release's defaults cannot change the model.
            "discrepancy": item.resolved_discrepancy(),
            "constraint": _text_or_code(item.constraint, "constraint"),
        }
    if isinstance(item, Posterior):
        estimates = {name: getattr(item, name) for name in Estimates._fields}
        stored = "model", "tables", "method", "draws"
        return kind, {name: getattr(item, name) for name in stored} | {"estimates": estimates}
    fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, Discrepancy):
        fields["kernel"] = _text_or_code(item.kernel, "discrepancy_kernel")
    return kind, fields


def rebuild(kind: str, fields: Fields, supplied: Supplied) -> Any:
    if kind == "distribution":
        return rebuild_distribution(fields)
    if kind == "code":
        argument = fields["argument"]
        if (code := supplied._asdict()[argument]) is None:
            raise ValueError(
                f"files hold no code, and this one needs some: pass {argument}= to load"
            )
        return code
    if kind == "fitted emulator":
        runs, recipe = Training(**fields["runs"]), Recipe(**fields["recipe"])
        fits = [
            Group(own, condition(runs, recipe, own, raw), *rest)
            for own, raw, *rest in fields["fits"]
        ]
        return FittedEmulator(Labels(**fields["labels"]), runs, recipe, fits)
    if kind == "wrapped emulator":
        centre, scale = fields.pop("centre"), fields.pop("scale")
        emulator = WrappedEmulator(**fields)
        change = torch.cat([emulator.centre - centre, emulator.scale - scale]) / scale.repeat(2)
        if change.abs().max() > 5e-3:
            raise ValueError("source gives other responses than the one that was saved")
        emulator.centre, emulator.scale = centre, scale
        return emulator
    if kind == "posterior":
        fields["estimates"] = Estimates(**fields["estimates"])
    return KINDS[kind](**fields)
