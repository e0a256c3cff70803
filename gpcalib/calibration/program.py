"""The posterior as a Pyro program."""

import math
from collections.abc import Callable
from functools import partial

import pyro
from torch import Tensor

from gpcalib.calibration.full import SampledEmulator
from gpcalib.calibration.likelihood import Likelihood
from gpcalib.calibration.measurements import Measurements, reduce_measurements, unknown_offset
from gpcalib.calibration.model import CalibrationModel
from gpcalib.calibration.modular import Module2
from gpcalib.calibration.priors import Prior, Unknowns, Values
from gpcalib.data.names import check_choice
from gpcalib.numerics.batching import in_chunks

__all__ = ["Program"]


class Program:
    """A Pyro model with no arguments, which returns its unknowns by site name.

    The sites are vectors in the user's units, and exist only where something is uncertain:
    `theta` (r), `discrepancy_sd` (m), `discrepancy_lengthscale` (d), `discrepancy_correlation` and
    `noise_sd` (m). The likelihood is the factor `measurements`. Sites may carry a leading batch.
    """

    def __init__(
        self, model: CalibrationModel, tables: tuple[Tensor, Tensor, Tensor], method: str
    ) -> None:
        check_choice(method, ("bayes", "modular", "full"), "method")
        model.emulator.check_unchanged()
        self.model, self.tables, self.method = model, tables, method
        self.data: Measurements = reduce_measurements(
            model.emulator, *tables, unknown_offset(model, tables[1])
        )
        design = self.data.design
        self.likelihood = Likelihood(model, design, coupled=method == "modular")
        self.likelihood.check_size()
        priors = model.unknowns(design.responses, design.noisy).priors
        if method == "modular":
            estimates = Module2(self.likelihood).estimate(self.data)
            priors |= {name: Prior(v.tolist(), model.device) for name, v in estimates.items()}
        self.sampled = (
            SampledEmulator(model.emulator, design.responses) if method == "full" else None
        )
        self.unknowns = Unknowns(priors | (self.sampled.priors if self.sampled else {}))

    @property
    def chunk(self) -> int:
        """How large a batch to evaluate at once."""
        likelihood = self.likelihood
        unbuilt = likelihood.layout.values - 4 * len(likelihood.local) if likelihood.diagonal else 0
        return likelihood.chunk(self.sampled.cost if self.sampled else -unbuilt)

    def log_likelihood(self, values: Values) -> Tensor:
        """In chunks, so that no caller's batch can exhaust the memory."""
        shapes = {value.shape[:-1] for value in values.values() if value.dim() > 1}
        if len(shapes) != 1 or (batch := shapes.pop()).numel() <= self.chunk:
            return self._log_likelihood(values)
        rows = {name: v.flatten(0, -2) if v.dim() > 1 else v for name, v in values.items()}
        return in_chunks(self._log_likelihood, self.chunk, rows).view(batch)

    def _log_likelihood(self, values: Values) -> Tensor:
        if self.sampled is None:
            return self.likelihood.log_prob(self.data, values)
        emulator, log_weight = self.sampled.at(values)
        return self.likelihood.log_prob(self.data, values, emulator) + log_weight

    def __call__(self) -> Values:
        return self._run(self.log_likelihood)

    def likeness(self, draws: Values) -> Callable[[], Values]:
        """The program with the emulator's covariance, its dearest part, held at its average."""
        likelihood, layout = self.likelihood, self.likelihood.layout
        average = likelihood.averaged(draws["theta"])[1]

        def log_likelihood(values: Values) -> Tensor:
            mean = layout.masked(layout.cells.read(likelihood.mean(values["theta"])))
            return likelihood.score(self.data, (mean, average), likelihood.errors(values))

        return partial(self._run, log_likelihood)

    def _run(self, log_likelihood: Callable[[Values], Tensor]) -> Values:
        values = {
            name: pyro.sample(name, prior) if prior.size else prior.typical
            for name, prior in self.unknowns.priors.items()
        }
        pyro.factor(
            "measurements", log_likelihood(values).nan_to_num(-math.inf, -math.inf, -math.inf)
        )
        return values
