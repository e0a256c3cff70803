"""Each measured value on its own: simulating it again, and predicting it from the others."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpcalib.calibration.full import SampledEmulator
from gpcalib.model import cost
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.measurements import Readings
from gpcalib.model.priors import Values
from gpcalib.model.term import Grid
from gpcalib.numerics.batching import in_chunks

__all__ = ["draw_readings", "held_out_log_density"]


def _for_each_draw(
    function: Callable[..., Tensor],
    likelihood: Likelihood,
    sampled: SampledEmulator | None,
    values: Values,
    *more: Tensor,
) -> Tensor:
    """`function` gets some values, the emulator at them, and as many rows of `more`."""

    def chunk(values: Values, *rows: Tensor) -> Tensor:
        grid = likelihood.emulate(values["theta"], sampled.at(values)[0] if sampled else None)
        return function(values, grid, *rows)

    return in_chunks(chunk, cost.chunk(likelihood, sampled.cost if sampled else 0), values, *more)


@torch.no_grad()
def draw_readings(
    readings: Readings, likelihood: Likelihood, sampled: SampledEmulator | None, values: Values
) -> Tensor:
    """A fresh data set for each row of `values`, δ included. It uses torch's global generator."""
    layout, entry, count = likelihood.layout, readings.entry, len(values["theta"])

    def draw(
        values: Values, grid: Grid, of_means: Tensor, of_noise: Tensor, of_repeats: Tensor
    ) -> Tensor:
        gaussian, noise = likelihood.gaussian(values, grid), likelihood.noise(values, grid)
        drawn = layout.arrange(of_means)
        if likelihood.has_log_errors:
            errors = likelihood.log_errors(values, grid, gaussian)
            drawn = errors.stand_in(gaussian.mean, measured=False).gaussian.sample(drawn)
            means = layout.restore(errors.with_noise(drawn, layout.arrange(of_noise)))
        else:
            means = layout.restore(gaussian.sample(drawn))
        # Gaussian repeats scatter about their mean independently of it.
        scatter = of_repeats * ((noise * readings.total)[..., entry] / readings.weight).sqrt()
        standardised = scatter + (means - readings.average(scatter))[..., entry]
        return readings.origin + readings.unit * standardised

    sizes = len(readings.total), len(readings.total) * likelihood.has_log_errors, len(entry)
    scores = (torch.randn_like(readings.values.new_empty(count, size)) for size in sizes)
    return _for_each_draw(draw, likelihood, sampled, values, *scores)


@torch.no_grad()
def held_out_log_density(
    readings: Readings, likelihood: Likelihood, sampled: SampledEmulator | None, values: Values
) -> Tensor:
    """log p(yᵢ | the other values, θ, φ), as leave-one-out needs where the values are dependent."""
    layout, entry, means = likelihood.layout, readings.entry, readings.data.means
    own, others = readings.standardise(readings.values), readings.total[entry] - readings.weight
    # The mean of the other readings of the same entry. Where there are none, it gets no weight.
    repeated = (means * readings.total)[entry] - own * readings.weight
    repeated = repeated / others.clamp_min(torch.finfo(own.dtype).tiny)

    def log_density(values: Values, grid: Grid) -> Tensor:
        gaussian, noise = likelihood.gaussian(values, grid), likelihood.noise(values, grid)
        gaussian, y, slope = likelihood.stand_in(means, values, grid, gaussian)
        mean, variance = gaussian.leave_one_out(y)
        mean = means + layout.restore((mean - y) / slope)
        variance = layout.restore(variance / slope**2)
        mean, variance = mean[..., entry], (variance - noise).clamp_min(0)[..., entry]
        unit_noise = (noise * readings.total)[..., entry]  # of a reading with a weight of 1
        gain = variance * others / (variance * others + unit_noise)
        sd = (variance * (1 - gain) + unit_noise / readings.weight).sqrt()
        normal = torch.distributions.Normal(mean + gain * (repeated - mean), sd, False)
        return normal.log_prob(own) - readings.unit.log()

    return _for_each_draw(log_density, likelihood, sampled, values)
