"""The measurement noise ε, which is independent from one reading to the next."""

from collections.abc import Sequence

from torch import Tensor

from gpcalib.data.tables import PerName
from gpcalib.emulation.base import Emulator
from gpcalib.kernels.kronecker import take
from gpcalib.model.priors import Belief, Values, read_scales
from gpcalib.model.term import Grid, Site, Term

__all__ = ["DEFAULT_NOISE_SD", "Noise"]

DEFAULT_NOISE_SD = 0.03, 1.5  # log-normal: the median, of each response's spread, and the log sd


class Noise(Term):
    """Repeats do not share it, so the likelihood asks for its `variance` and not a covariance."""

    part_of_reality = False

    def __init__(self, stated: PerName[Belief], emulator: Emulator) -> None:
        self.sd = read_scales(
            stated, "noise_sd", emulator.responses, "response", emulator.scale, DEFAULT_NOISE_SD
        )

    def sites(self, emulator: Emulator) -> dict[str, Site]:
        return {"noise_sd": Site(self.sd, "response", "noise")}

    def involved(self, responses: Sequence[int], noisy: Sequence[int]) -> dict[str, Sequence[int]]:
        return {"noise_sd": noisy}

    def variance(self, values: Values, grid: Grid) -> Tensor:
        """Of one standardised reading of each of the grid's responses."""
        return (take(values["noise_sd"], grid.responses) / grid.scale).square()

    def values_of(self, sd: Tensor, grid: Grid) -> Values:
        """The sites, from a batch of standardised sds of the grid's responses."""
        return {
            "noise_sd": self.sd.typical.repeat(len(sd), 1).index_copy(
                -1, grid.responses, sd * grid.scale
            )
        }
