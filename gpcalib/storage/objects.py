"""What is stored for each kind of object. Changing a name here changes the file format."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch.distributions import Distribution, Transform

from gpcalib.calibration.population_posterior import PopulationPosterior
from gpcalib.calibration.posterior import Estimates, Posterior
from gpcalib.data.columns import Outputs, Space
from gpcalib.emulation.curves.emulator import CurveEmulator, Curves
from gpcalib.emulation.curves.expansion import Expansion, Reliability
from gpcalib.emulation.gp.estimation import Group, Recipe, Training, condition
from gpcalib.emulation.gp.fitted import FittedEmulator
from gpcalib.emulation.log_scales import Labels
from gpcalib.emulation.wrappers import WrappedEmulator
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.discrepancy.beliefs import Discrepancy
from gpcalib.model.logs.condensing import Condensed, LearnedNoise
from gpcalib.model.measurements import Tables
from gpcalib.model.probe import Probe
from gpcalib.model.sensors import CorrelatedNoise, Gain, Offset
from gpcalib.model.specimens.pieces import Specimens
from gpcalib.planning.choose.front import Front
from gpcalib.planning.choose.ranking import Entry, Ranking, Selection
from gpcalib.planning.choose.robustness import Robustness
from gpcalib.planning.choose.settings import Plan
from gpcalib.planning.forecast.result import Forecast
from gpcalib.samplers.adaptive import SamplerRecord
from gpcalib.storage.distributions import describe_distribution, rebuild_distribution
from gpcalib.storage.tree import Fields

__all__ = ["KINDS", "Supplied", "describe", "rebuild"]

KINDS: dict[str, Any] = {
    "fitted emulator": FittedEmulator,
    "curve emulator": CurveEmulator,
    "wrapped emulator": WrappedEmulator,
    "model": CalibrationModel,
    "discrepancy": Discrepancy,
    "gain": Gain,
    "offset": Offset,
    "correlated noise": CorrelatedNoise,
    "posterior": Posterior,
    "population posterior": PopulationPosterior,
    "table": pd.DataFrame,
    "record": SamplerRecord,
    "space": Space,
    "forecast": Forecast,
    "entry": Entry,
    "ranking": Ranking,
    "selection": Selection,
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
    scale: Any
    rivals: Any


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
        labels, runs = _labels(item.labels), item.runs._asdict()
        fitted = {"labels": labels, "runs": runs, "recipe": recipe._asdict(), "fits": fits}
        return kind, fitted | {"failed": item.failed}
    if isinstance(item, CurveEmulator):
        parts = {
            name: getattr(item, name) for name in ("curves", "scores", "expansion", "stated_log")
        }
        return kind, parts | {"labels": _labels(item.labels), "failed": item.failed}
    if isinstance(item, WrappedEmulator):
        return kind, {"source": _Code("source")} | _wrapping(item)
    if isinstance(item, CalibrationModel):
        ready_made = all(type(term) in KINDS.values() for term in item.terms)
        return kind, item.stated | {
            "emulator": item.emulator,
            "constraint": _text_or_code(item.constraint, "constraint"),
            "terms": item.terms if ready_made else _Code("terms"),
            "varying": item.varying,
            "sites": list(item.sites),
            "probed": [list(item.probe), item.fingerprints] if item.terms else None,
            "scale": item.delta.multiplier.fingerprint if item.delta else None,
        }
    if isinstance(item, pd.DataFrame):
        return kind, {
            "data": torch.tensor(item.to_numpy()),
            "index": list(item.index),
            "columns": list(item.columns),
        }
    if isinstance(item, Posterior):
        estimates = {name: getattr(item, name) for name in Estimates._fields}
        stored = ["model", "tables", "draws", "record"]
        stored += (
            ["membership", "knots"] if item.model.varying else ["method", "offset", "condensed"]
        )
        return kind, {name: getattr(item, name) for name in stored} | {"estimates": estimates}
    fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, Discrepancy):
        fields["kernel"] = _text_or_code(item.kernel, "discrepancy_kernel")
        scales = item.scale.values() if isinstance(item.scale, Mapping) else [item.scale]
        fields["scale"] = _Code("scale") if any(map(callable, scales)) else item.scale
        # A wrapped rival is stored without its source, in a form that `source=` does not fill.
        wrapped = any(isinstance(rival, WrappedEmulator) for rival in item.rivals)
        fields["rival_sources"] = _Code("rivals") if wrapped else None
        fields["rivals"] = [
            _wrapping(rival) if isinstance(rival, WrappedEmulator) else rival
            for rival in item.rivals
        ]
    return kind, fields


def _labels(labels: Labels) -> Fields:
    input_space, parameter_space, outputs = labels
    return {
        "input_space": input_space,
        "parameter_space": parameter_space,
        "responses": outputs.names,
        "standardisation": (outputs.centre, outputs.scale, outputs.log),
    }


def _read_labels(stored: Fields) -> Labels:
    outputs = Outputs(stored["responses"], *stored["standardisation"])
    return Labels(stored["input_space"], stored["parameter_space"], outputs)


def _wrapping(emulator: WrappedEmulator) -> Fields:
    names: tuple[str, ...] = "input_space", "parameter_space", "responses", "centre", "scale"
    names += "vectorised", "fingerprint", "stated_log"
    return {name: getattr(emulator, name) for name in names}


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
    if "failed" in fields:
        failed, emulator = fields.pop("failed"), rebuild(kind, fields, supplied)
        emulator.failed = failed
        return emulator
    if kind == "fitted emulator":
        runs, recipe = Training(**fields["runs"]), Recipe(**fields["recipe"])
        fits = [
            Group(own, condition(runs, recipe, own, raw), *rest)
            for own, raw, *rest in fields["fits"]
        ]
        return FittedEmulator(_read_labels(fields["labels"]), runs, recipe, fits)
    if kind == "curve emulator":
        basis, errors, leftover, reliability = fields["expansion"]
        fields["expansion"] = Expansion(basis, errors, leftover, Reliability(*reliability))
        fields |= {"labels": _read_labels(fields["labels"]), "curves": Curves(*fields["curves"])}
    if kind == "wrapped emulator":
        return _rewrap(fields)
    if kind == "table":
        fields["data"] = fields["data"].cpu().numpy()
    if kind == "model":
        fields["emulator"].private = True  # nobody else has it, which spares a copy
        sites, probed, scale = (fields.pop(name) for name in ("sites", "probed", "scale"))
        model = CalibrationModel(**fields)
        if sites not in (None, list(model.sites)):
            raise ValueError("terms have other unknowns than those that were saved")
        if probed and not model.has_terms_of(Probe(*probed[0]), probed[1]):
            raise ValueError("terms give other values than those that were saved")
        if model.delta and not model.delta.multiplier.recognises(scale):
            raise ValueError("scale gives other values than the one that was saved")
        return model
    if kind == "discrepancy":
        fields["rivals"] = _rivals(fields["rivals"], fields.pop("rival_sources"))
    if kind == "population posterior":
        fields["membership"] = Specimens(*fields["membership"])
    if kind.endswith("posterior"):
        fields["estimates"] = Estimates(**fields["estimates"])
        fields["tables"] = Tables(*fields["tables"])
        if condensed := fields.get("condensed"):
            fields["condensed"] = Condensed(
                Tables(*condensed[0]), list(map(LearnedNoise._make, condensed[1]))
            )
    return KINDS[kind](**fields)


def _rivals(stored: list[Any], supplied: Any) -> list[Any]:
    """`supplied` has one source or emulator for each wrapped rival, or for each rival."""
    wrapped = [i for i, rival in enumerate(stored) if isinstance(rival, dict)]
    if not wrapped:
        return stored
    supplied = supplied if isinstance(supplied, list | tuple) else [supplied]
    if len(supplied) not in (len(wrapped), len(stored)):
        raise ValueError(f"rivals must list the sources of the {len(wrapped)} wrapped rival(s)")
    sources = [supplied[i] for i in wrapped] if len(supplied) == len(stored) else supplied
    for i, source in zip(wrapped, sources, strict=True):
        source = source.source if isinstance(source, WrappedEmulator) else source
        stored[i] = _rewrap(stored[i] | {"source": source}, f"rivals[{i}]")
    return stored


def _rewrap(fields: Fields, argument: str = "source") -> WrappedEmulator:
    centre, scale, fingerprint = (fields.pop(name) for name in ("centre", "scale", "fingerprint"))
    emulator = WrappedEmulator(**fields)
    change = torch.cat([emulator.centre - centre, emulator.scale - scale]) / scale.repeat(2)
    unlike = fingerprint is not None and not emulator.resembles(fingerprint, _SAME_SOURCE)
    if unlike or change.abs().max() > _SAME_SOURCE:
        raise ValueError(f"{argument} gives other responses than the one that was saved")
    emulator.outputs = Outputs(emulator.responses, centre, scale)
    return emulator
