"""A model's assumptions, in words."""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from torch.distributions import Distribution

from gpcalib.data.display import number
from gpcalib.data.names import listing
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.discrepancy.drift import DriftDiscrepancy

__all__ = ["assumptions"]


def assumptions(model: CalibrationModel) -> dict[str, str]:
    """Everything that a result rests on beside the measurements, by topic."""
    table, emulator = model.to_frame(), model.emulator

    def belief(site: str, kinds: Sequence[str] = ()) -> str:
        each = []
        for (name, (low, _, high)), kind in zip_longest(table.loc[site].iterrows(), kinds):
            middle = f"95% of it from {number(low)} to {number(high)}"
            words = (
                f"fixed at {number(low)}"
                if low == high
                else f"{kind or 'uncertain'}, with {middle}"
            )
            each.append(f"{name or 'it'} is {words}" if kinds else f"for {name or site}, {words}")
        return re.sub("^for ", "For ", "; ".join(each)) + "."

    stated = model.priors["theta"].beliefs
    stated = [stated] * len(model.parameters) if isinstance(stated, Distribution) else stated
    kinds = [type(each).__name__.replace("TransformedDistribution", "uncertain") for each in stated]
    if not isinstance(given := model.stated["prior"], Distribution):
        for i, name in enumerate(model.parameters):
            is_unstated = given is None or (isinstance(given, Mapping) and name not in given)
            if is_unstated and name in emulator.parameter_space.log:
                kinds[i] = "log-uniform"
    spaces = emulator.input_space, emulator.parameter_space
    ranges = [
        f"{name} among {listing(space.levels[name])}"
        if name in space.levels
        else f"{name} from {number(low)} to {number(high)}"
        + " on a log scale" * (name in space.log)
        for space in spaces
        for name, (low, high) in zip(space.names, space.bounds.mT.tolist(), strict=True)
    ]
    source = "It is run directly" if emulator.exact else "An emulator stands in for it"
    logs = f" On a log scale too: {listing(emulator.log_responses)}." * bool(emulator.log_responses)
    found = {
        "Simulator": f"{source}, for {'; '.join(ranges)}.{logs}",
        "Prior": belief("theta", kinds),
    }
    if model.constraint is not None:
        found["Constraint"] = "The prior is cut down by a function that was given."
    found["Discrepancy"] = _discrepancy(model)
    for name in table.index.unique(0).drop("theta"):
        site, topic = model.sites[name], name.replace("_", " ").capitalize()
        topic += ", as a share of each input's range" * (site.role == "lengthscale")
        found[topic + ", where a reading has none of its own" * (site.sd_of == "noise")] = belief(
            name
        )
    if model.terms:
        found["Further terms"] = ", ".join(type(term).__name__ for term in model.terms) + "."
    return found


def _discrepancy(model: CalibrationModel) -> str:
    if (stated := model.discrepancy) is None:
        return "None: the simulator is taken to be exact at the true parameters."
    scales = stated.scale.values() if isinstance(stated.scale, Mapping) else [stated.scale]
    knowledge = {
        "its size": stated.sd is not None,
        "where the simulator is more or less wrong": any(each is not None for each in scales),
        f"{len(stated.rivals)} rival simulator(s)": bool(stated.rivals),
        "its correlation between responses": stated.correlation is not None
        or stated.pattern is not None,
        "its smoothness": stated.lengthscale is not None or stated.kernel is not None,
        "an unknown offset": stated.mean == "constant",
    }
    known = ", ".join(what for what, is_stated in knowledge.items() if is_stated)
    drifts = ", partly as a change in the parameters would" * (
        isinstance(model.delta, DriftDiscrepancy)
    )
    return f"Reality may differ smoothly from the simulator{drifts}. " + (
        f"What was stated of that: {known}." if known else "Its size is learned from the misfit."
    )
