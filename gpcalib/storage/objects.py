"""What is stored for each kind of object. Changing a name here changes the file format."""

import dataclasses
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch.distributions import Distribution, Transform

from gpcalib.calibration.posterior import Estimates, Posterior
from gpcalib.data.columns import Outputs, Space
from gpcalib.emulation.gp.estimation import Group, Recipe, Training, condition
from gpcalib.emulation.gp.fitted import FittedEmulator, Labels
from gpcalib.emulation.wrappers import WrappedEmulator
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.discrepancy import Discrepancy
from gpcalib.model.probe import Probe
from gpcalib.planning.choose.front import Front
from gpcalib.planning.choose.ranking import Entry, Ranking
from gpcalib.planning.choose.robustness import Robustness
from gpcalib.planning.choose.settings import Plan
from gpcalib.planning.forecast.result import Forecast
from gpcalib.samplers.adaptive import SamplerRecord
from gpcalib.storage.distributions import describe_distribution, rebuild_distribution
from gpcalib.storage.tree import Fields

__all__ = ["KINDS", "Supplied", "describe", "rebuild"]

KINDS: dict[str, Any] = {
    "fitted emulator": FittedEmulator,
    "wrapped emulator": WrappedEmulator,
    "model": CalibrationModel,
    "discrepancy": Discrepancy,
    "posterior": Posterior,
    "table": pd.DataFrame,
    "record": SamplerRecord,
    "space": Space,
    "forecast": Forecast,
    "entry": Entry,
    "ranking": Ranking,
    "front": Front,
    "plan": Plan,
    "robustness": Robustness,
}


_SAME_SOURCE = 5e-3  # of a response's spread: enough for a model that was fitted again


class Supplied(NamedTuple):
    """The code that the user hands back to `load`."""

    source: Any
    kernel: Any
    discrepancy_kernel: Any
    constraint: Any
    terms: Any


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
        spaces = {"input_space": item.input_space, "parameter_space": item.parameter_space}
        labels = spaces | {
            "responses": item.responses,
            "standardisation": (item.centre, item.scale),
        }
        runs = item.runs._asdict()
        return kind, {"labels": labels, "runs": runs, "recipe": recipe._asdict(), "fits": fits}
    if isinstance(item, WrappedEmulator):
        names: tuple[str, ...] = "input_space", "parameter_space", "responses", "centre", "scale"
        names += ("vectorised", "fingerprint")
        return kind, {"source": _Code("source")} | {name: getattr(item, name) for name in names}
    if isinstance(item, CalibrationModel):
        # The defaults are written out, so that a later release's cannot change the model.
        code = _text_or_code(item.constraint, "constraint")
        rest = {"emulator": item.emulator, "constraint": code, "stated": item.stated}
        terms = {"terms": _Code("terms") if item.terms else (), "sites": list(item.sites)}
        probed = [list(item.probe), item.fingerprints] if item.terms else None
        return kind, item.resolved() | rest | terms | {"probed": probed}
    if isinstance(item, pd.DataFrame):
        return kind, {
            "data": torch.tensor(item.to_numpy()),
            "index": list(item.index),
            "columns": list(item.columns),
        }
    if isinstance(item, Posterior):
        estimates = {name: getattr(item, name) for name in Estimates._fields}
        stored = "model", "tables", "method", "draws", "record", "offset"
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
        stored = fields["labels"]
        outputs = Outputs(stored["responses"], *stored["standardisation"])
        labels = Labels(stored["input_space"], stored["parameter_space"], outputs)
        return FittedEmulator(labels, runs, recipe, fits)
    if kind == "wrapped emulator":
        return _rewrap(fields)
    if kind == "table":
        fields["data"] = fields["data"].cpu().numpy()
    if kind == "model":
        fields["emulator"].private = True  # nobody else has it, which spares a copy
        stated, sites, probed = (fields.pop(name) for name in ("stated", "sites", "probed"))
        model = CalibrationModel(**fields)
        if sites not in (None, list(model.sites)):
            raise ValueError("terms have other unknowns than those that were saved")
        if probed and not model.has_terms_of(Probe(*probed[0]), probed[1]):
            raise ValueError("terms give other values than those that were saved")
        model.stated = stated or model.stated
        return model
    if kind == "posterior":
        fields["estimates"] = Estimates(**fields["estimates"])
    return KINDS[kind](**fields)


def _rewrap(fields: Fields) -> WrappedEmulator:
    centre, scale, fingerprint = (fields.pop(name) for name in ("centre", "scale", "fingerprint"))
    emulator = WrappedEmulator(**fields)
    change = torch.cat([emulator.centre - centre, emulator.scale - scale]) / scale.repeat(2)
    unlike = fingerprint is not None and not emulator.resembles(fingerprint, _SAME_SOURCE)
    if unlike or change.abs().max() > _SAME_SOURCE:
        raise ValueError("source gives other responses than the one that was saved")
    emulator.outputs = Outputs(emulator.responses, centre, scale)
    return emulator
