"""A model described for its reader: its assumptions in words, and its responses' correlations."""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest

import torch
from torch import Tensor
from torch.distributions import Distribution

from gpcalib.data.display import number
from gpcalib.data.names import listing
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design
from gpcalib.model.likelihood import Likelihood, add_covariances
from gpcalib.model.priors import Values
from gpcalib.numerics.random import evenly_spread

__all__ = ["assumptions", "response_correlations"]

_SETTINGS = 8


def assumptions(model: CalibrationModel) -> dict[str, str]:
    """Everything that a result rests on beside the measurements, by topic."""
    table, emulator = model.to_frame(), model.emulator

    def belief(site: str, kinds: Sequence[str] = ()) -> str:
        each = (
            ", ".join(filter(None, [f"for {name}" * bool(name), kind]))
            + (f" {number(low)}" if low == high else f" 95% from {number(low)} to {number(high)}")
            for (name, (low, _, high)), kind in zip_longest(table.loc[site].iterrows(), kinds)
        )
        return re.sub("^f", "F", "; ".join(each).strip()) + "."

    stated = model.priors["theta"].beliefs
    stated = [stated] * len(model.parameters) if isinstance(stated, Distribution) else stated
    kinds = [
        f"{type(b).__name__} with" if isinstance(b, Distribution) else "fixed at" for b in stated
    ]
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
    words = {
        "discrepancy_sd": "Discrepancy's sd",
        "noise_sd": "Noise's sd, where a reading has none of its own",
    }
    words |= {
        "discrepancy_lengthscale": "Its length scale, in ranges",
        "between_sd": "Sd between specimens",
    }
    for site in table.index.unique(0).drop("theta"):
        found[words.get(site, site)] = belief(site)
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
        "discrepancy_amplitude" in model.sites
    )
    return f"Reality may differ smoothly from the simulator{drifts}. " + (
        f"What was stated of that: {known}." if known else "Its size is learned from the misfit."
    )


@torch.no_grad()
def response_correlations(
    model: CalibrationModel, values: Values, responses: list[int]
) -> dict[str, Tensor]:
    """At one setting, on average: as θ varies over its prior, and in δ under these `values`."""
    d = len(model.emulator.input_space)
    x = evenly_spread(_SETTINGS if d else 1, d, 0).to(model.device)
    x = model.emulator.input_space.to_unit(model.emulator.input_space.from_unit(x))
    likelihood = Likelihood(model, Design.crossing(x, responses), coupled=True)
    simulated = likelihood.simulate(model.prior_samples[:256]).simulated.nan_to_num()
    centred = simulated - simulated.mean(0)
    found = {"simulator": torch.einsum("sin,sjn->ij", centred, centred)}
    if terms := [term for term in likelihood.terms if term.part_of_reality]:
        cells, k = likelihood.layout.cells, len(responses)
        each = add_covariances(terms, values, likelihood.simulate(values["theta"]), cells, cells)
        each = each.reshape(-1, k, len(x), k, len(x)).diagonal(dim1=2, dim2=4).sum(-1)
        found["discrepancy"] = _correlation(each).nanmean(0)
    return {name: _correlation(covariance) for name, covariance in found.items()}


def _correlation(covariance: Tensor) -> Tensor:
    sd = covariance.diagonal(dim1=-2, dim2=-1).sqrt()
    return covariance / sd.unsqueeze(-1) / sd.unsqueeze(-2)
