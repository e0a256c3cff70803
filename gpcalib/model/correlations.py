"""How the responses move together, in the simulator and in δ."""

import torch
from torch import Tensor

from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design
from gpcalib.model.likelihood import Likelihood, add_covariances
from gpcalib.model.priors import Values
from gpcalib.numerics.linalg import correlation_of
from gpcalib.numerics.random import evenly_spread

__all__ = ["response_correlations"]

_SETTINGS = 8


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
        found["discrepancy"] = correlation_of(each).nanmean(0)
    return {name: correlation_of(covariance) for name, covariance in found.items()}
