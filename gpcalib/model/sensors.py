"""Flaws of the instruments that are shared between readings, as ready-made terms."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from pyro.distributions import Normal
from torch import Tensor
from torch.distributions import Distribution

from gpcalib.data.names import Names, locate
from gpcalib.emulation.base import Emulator
from gpcalib.model.priors import Belief, Values, read_belief, read_scales
from gpcalib.model.term import Entries, Term
from gpcalib.numerics.copying import snapshot

__all__ = ["CorrelatedNoise", "Gain", "Offset"]

_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class _SensorFlaw(Term):
    responses: Names

    part_of_reality = False

    def __post_init__(self) -> None:
        given = self.responses
        names = tuple(map(str, [given] if isinstance(given, str | int) else given))
        if not names:
            raise ValueError("responses is empty; name at least one")
        vars(self).update(snapshot(vars(self) | {"responses": names}))
        self.priors()  # checks them

    def adds_to(self, emulator: Emulator) -> Sequence[int]:
        return locate(self.responses, emulator.responses, type(self).__name__, "response")

    def _site(self, unknown: str) -> str:
        return "+".join(self.responses) + f"_{unknown}"  # type: ignore[arg-type]

    def _normal(self, centre: float, sd: float) -> Distribution:
        number = read_belief(sd, "sd", _CPU)
        if isinstance(number, Distribution) or number <= 0:
            raise ValueError(f"sd must be a positive number, not {sd!r}")
        return Normal(*torch.tensor([centre, number], dtype=torch.float64))


@dataclass(frozen=True, eq=False)
class Gain(_SensorFlaw):
    """An unknown factor in a sensor's readings. The posterior reports it as `<response>_gain`.

    Args:
        responses: one, or several that share the factor.
        sd: of the factor, which is normal about 1: 0.02 for a gain that is known to 2%.
    """

    sd: float

    def priors(self) -> Mapping[str, Belief]:
        return {self._site("gain"): self._normal(1, self.sd)}

    def adds_to(self, emulator: Emulator) -> Sequence[int]:
        return super().adds_to(emulator)[:0]  # it only multiplies

    def mean(self, values: Values, entries: Entries) -> Tensor:
        error = values[self._site("gain")] - 1
        return error * entries.simulated * entries.measures(self.responses)


@dataclass(frozen=True, eq=False)
class Offset(_SensorFlaw):
    """An unknown zero error in a sensor. The posterior reports it as `<response>_offset`.

    Args:
        responses: one, or several that share the error.
        sd: of the error, which is normal about 0, in the responses' units.
    """

    sd: float

    def priors(self) -> Mapping[str, Belief]:
        return {self._site("offset"): self._normal(0, self.sd)}

    def mean(self, values: Values, entries: Entries) -> Tensor:
        return values[self._site("offset")] * entries.measures(self.responses)


@dataclass(frozen=True, eq=False)
class CorrelatedNoise(_SensorFlaw):
    """Errors that wander along one input, beside the independent noise.

    Their correlation is exp(−distance / `lengthscale`), as in a first-order autoregression. They
    are independent between responses, and between experiments that differ in any other input.

    Args:
        responses: one, or several whose errors have the same size and length scale.
        along: the input.
        sd, lengthscale: numbers or distributions, in the responses' and that input's units.
    """

    _: KW_ONLY
    along: str
    sd: Belief
    lengthscale: Belief

    def priors(self) -> Mapping[str, Belief]:
        for argument in ("sd", "lengthscale"):
            read_scales(getattr(self, argument), argument, ("CorrelatedNoise",), "term", _CPU)
        return {self._site("error_sd"): self.sd, self._site("error_lengthscale"): self.lengthscale}

    def covariance(self, values: Values, one: Entries, other: Entries) -> Tensor:
        locate(self.along, one.inputs, "along", "input")
        distance = (one[self.along] - other[self.along]).abs()
        together = one.measures(self.responses) & (one.response == other.response)
        for name in set(one.inputs) - {self.along}:
            together = together & (one[name] == other[name])
        correlation = (-distance / values[self._site("error_lengthscale")]).exp()
        return values[self._site("error_sd")].square() * correlation * together
