"""The posterior as a Pyro program."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pyro
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from gpcalib.calibration.full import SampledEmulator
from gpcalib.calibration.held import DRAWS, hold
from gpcalib.calibration.modular import Module2, average_emulator, classical
from gpcalib.calibration.predictive import draw_readings
from gpcalib.data.names import check_choice
from gpcalib.model import cost
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import check_side
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.logs.condensing import Condensed, condense
from gpcalib.model.measurements import Measurements, Readings, Tables, unknown_offset
from gpcalib.model.priors import Prior, Unknowns, Values
from gpcalib.numerics.batching import in_chunks

__all__ = ["Program"]

_WORTH = 2.5  # times the work, from which a rough twin repays its longer run and its correction


class Program:
    """A Pyro model with no arguments, which returns its unknowns by site name.

    The sites are vectors in the user's units, and exist only where something is uncertain: `theta`
    (r); any stated `discrepancy_sd` (m), `noise_sd` (m) and `discrepancy_correlation`;
    `discrepancy_lengthscale` (d); those of any terms (1); and the defaults' own, which
    docs/mathematics.md lists. They may carry a leading batch. The observed site `measurements`
    holds every measured value, row by row; `poutine.uncondition` simulates it. A long log
    stands there as its few `condensed` values.
    """

    reported: tuple[str, ...] = ("theta",)  # the sites that must reach the effective sample size

    def __init__(
        self,
        model: CalibrationModel,
        tables: Tables,
        method: str,
        condensed: Condensed | None = None,
    ) -> None:
        check_choice(method, ("bayes", "modular", "full"), "method")
        model.check_unchanged()
        model = classical(model) if method == "modular" else model
        self.model, self.tables, self.method = model, tables, method
        self.condensed = condensed or condense(model, tables)
        tables = self.condensed.tables if self.condensed else tables
        self.readings = Readings(model, tables, unknown_offset(model, tables[1]))
        self.data, design = self.readings.data, self.readings.design
        self.likelihood = likelihood = Likelihood(model, design, coupled=method == "modular")
        check_side(likelihood.layout.entries.shape[-1])
        priors = model.unknowns(design.responses, design.noisy).priors
        if method == "modular":
            estimates = Module2(likelihood).estimate(self.data)
            priors |= {name: Prior(v.tolist(), model.device) for name, v in estimates.items()}
        self.sampled, extra = None, 0
        if method == "full":
            self.sampled = SampledEmulator(model.emulator, design.responses)
            priors, extra = priors | self.sampled.priors, self.sampled.cost
        self.unknowns, self.chunk = Unknowns(priors), cost.chunk(likelihood, extra)
        self.batch = cost.batch(likelihood, extra)

    def __call__(self) -> Values:
        return self.model.derived(self.sites())

    def sites(self) -> Values:
        """The same model without the derived sds, for a sampler that would discard them."""
        values = self._sample_unknowns()
        pyro.sample("measurements", _Observations(self, values), obs=self.readings.values)
        return values

    def log_likelihood(self, values: Values) -> Tensor:
        """Of the measurements and the terms' other data, up to a constant."""
        return self.log_prob(self.data, values) + self.model.other_log_likelihood(values)

    def log_prob(self, data: Measurements, values: Values) -> Tensor:
        """In chunks, so that no caller's batch can exhaust the memory."""

        def each(values: Values) -> Tensor:
            if self.sampled is None:
                return self.likelihood.log_prob(data, values)
            emulator, log_weight = self.sampled.at(values)
            total = self.likelihood.log_prob(data, values, emulator) + log_weight
            return total.nan_to_num(-math.inf, -math.inf, -math.inf)

        shapes = {value.shape[:-1] for value in values.values() if value.dim() > 1}
        if len(shapes) != 1 or data.means.dim() > 1 or math.prod(*shapes) <= self.chunk:
            return each(values)
        rows = {name: v.flatten(0, -2) if v.dim() > 1 else v for name, v in values.items()}
        return in_chunks(each, self.chunk, rows).view(*shapes)

    def rough(self) -> "Program | None":
        """A far cheaper twin, whose draws only need reweighting; `None` if there is none."""
        likelihood = self.likelihood
        cheap = likelihood.holding(likelihood.design.known)
        if (
            self.sampled
            or self.method == "modular"
            or cost.work(likelihood) < _WORTH * cost.work(cheap)
        ):
            return None
        if (held := hold(likelihood, self.model.draw(DRAWS, 0)).surrogate) is None:
            return None
        twin = copy.copy(self)
        twin.likelihood, twin.chunk, twin.batch = held, cost.chunk(held), cost.batch(held)
        return twin

    def of_draws(self, draws: Values) -> Values:
        """Every unknown, from a sampler's chains laid end to end."""
        priors = self.unknowns.priors
        return {
            name: draws[name].flatten(0, 1) if prior.size else prior.typical
            for name, prior in priors.items()
        }

    def surrogate(self, draws: Values) -> Callable[[], None]:
        """The program with the emulator's covariance, its costliest part, held at its average."""
        cheap = self.likelihood.holding(
            average_emulator(self.likelihood, draws["theta"]).covariance
        )

        def run() -> None:
            pyro.factor("measurements", cheap.log_prob(self.data, self._sample_unknowns()))

        return run

    def _sample_unknowns(self) -> Values:
        values = {
            name: pyro.sample(name, prior) if prior.size else prior.typical
            for name, prior in self.unknowns.priors.items()
        }
        if self.model.has_other_data:
            pyro.factor("other_data", self.model.other_log_likelihood(values))
        return values


class _Observations(TorchDistribution):
    """Every measured value in the user's units, given the unknowns."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector

    def __init__(self, program: Program, values: Values) -> None:
        self.program, self.values = program, values
        batch = np.broadcast_shapes(*(value.shape[:-1] for value in values.values()))
        super().__init__(torch.Size(batch), program.readings.values.shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        data, rest = self.program.readings.reduce(value)
        return self.program.log_prob(data, self.values) + rest

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        program, shape = self.program, self.shape(torch.Size(sample_shape))
        rows = {
            name: value.expand(*shape[:-1], -1).reshape(shape[:-1].numel(), value.shape[-1])
            for name, value in self.values.items()
        }
        return draw_readings(program.readings, program.likelihood, program.sampled, rows).view(
            shape
        )
