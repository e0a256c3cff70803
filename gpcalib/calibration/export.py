"""A posterior as ArviZ's data."""

from collections.abc import Collection
from typing import Any

from gpcalib.calibration.prediction import Predictor
from gpcalib.calibration.predictive import draw_readings, held_out_log_density
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.measurements import Readings
from gpcalib.model.priors import Values
from gpcalib.numerics.random import seeded

__all__ = ["to_arviz"]

_RESERVED = ("chain", "draw")


def to_arviz(draws: Values, predictor: Predictor, readings: Readings | None) -> Any:
    """`predictor` holds the same draws in one flat batch. `readings` adds the predictive groups."""
    import arviz

    model, taken = predictor.model, set(_RESERVED)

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
        model.check_unchanged()
        name, axis = unused("measurements"), unused("reading")
        places = zip(readings.response.tolist(), readings.row.tolist(), strict=True)
        dims[name], coords[axis] = [axis], [f"{model.responses[j]}[{row}]" for j, row in places]
        likelihood = Likelihood(model, readings.design, coupled=predictor.coupled)
        given, shape = (
            (readings, likelihood, predictor.sampled, predictor.draws),
            draws["theta"].shape[:2],
        )
        with seeded(0, model.device):
            groups["posterior_predictive"] = {name: draw_readings(*given).unflatten(0, shape)}
        groups["log_likelihood"] = {name: held_out_log_density(*given).unflatten(0, shape)}
        groups["observed_data"] = {name: readings.values}

    arrays = {
        group: {name: value.cpu().numpy().copy() for name, value in sites.items()}
        for group, sites in groups.items()
    }
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**arrays, dims=dims, coords=coords)
    return arviz.from_dict(arrays, dims=dims, coords=coords)
