"""A posterior as ArviZ's data."""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.priors import Values

__all__ = ["Predictive", "to_arviz"]

_RESERVED = ("chain", "draw")


class Predictive(NamedTuple):
    """One entry for each measured value. The last two have a row for each draw."""

    row: Tensor
    response: Tensor
    observed: Tensor
    simulated: Tensor
    log_density: Tensor


def to_arviz(model: CalibrationModel, draws: Values, readings: Predictive | None) -> Any:
    import arviz

    taken = set(_RESERVED)

    def unused(name: str, besides: Collection[str] = model.parameters) -> str:
        while name in taken or name in besides:
            name += "_"
        taken.add(name)
        return name

    names = [unused(name) if name in _RESERVED else name for name in model.parameters]
    groups = {"posterior": dict(zip(names, draws["theta"].unbind(-1), strict=True))}
    axes = {along: unused(along) for along in ("response", "input")}
    coords, dims = {axis: list(model.labels(along)) for along, axis in axes.items()}, {}
    for site, value in draws.items():
        if site != "theta" and (value != value[0, 0]).any():
            name, along = unused(site), model.sites[site].along if site in model.sites else None
            if along or value.shape[-1] > 1:
                dims[name] = [axes[along] if along else unused(f"{site}_entry")]
            groups["posterior"][name] = value if name in dims else value[..., 0]

    if readings is not None:
        name, axis = unused("measurements"), unused("reading")
        places = zip(readings.response.tolist(), readings.row.tolist(), strict=True)
        dims[name], coords[axis] = [axis], [f"{model.responses[j]}[{row}]" for j, row in places]
        shape = draws["theta"].shape[:2]
        groups["posterior_predictive"] = {name: readings.simulated.unflatten(0, shape)}
        groups["log_likelihood"] = {name: readings.log_density.unflatten(0, shape)}
        groups["observed_data"] = {name: readings.observed}
    arrays = {
        group: {name: value.cpu().numpy().copy() for name, value in sites.items()}
        for group, sites in groups.items()
    }
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**arrays, dims=dims, coords=coords)
    return arviz.from_dict(arrays, dims=dims, coords=coords)
