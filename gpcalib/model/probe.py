"""Trying a user's term at a few points, to catch its mistakes and to recognise it later."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.emulation.base import Emulator, Moments
from gpcalib.kernels.kronecker import Cells
from gpcalib.model.priors import Values
from gpcalib.model.term import Grid, Term
from gpcalib.numerics.random import sobol

__all__ = ["DRAWS", "Probe", "check_term"]

DRAWS = 11
_SETTINGS = 7
_BLOCK = 5  # responses whose covariance is tried together
_ROUNDING = 1e-5  # relative; a term may hold float32 constants
_ONE_ENTRY = (
    "Write it as a formula for one entry. Its tensors hold many draws and entries at once, so "
    "avoid sums, means, indexing and `if`; `entries.measures(name)` picks out a response"
)


class Probe(NamedTuple):
    """Where terms are tried: at some draws of the unknowns, and every response at some settings."""

    values: Values
    x: Tensor  # on the unit scale
    simulated: Tensor  # draws x responses x settings

    @classmethod
    def of(cls, emulator: Emulator, values: Values) -> "Probe":
        x = sobol(_SETTINGS, len(emulator.input_space), seed=0).to(emulator.scale)
        unit = emulator.parameter_space.to_unit(values["theta"]).unsqueeze(-2)
        simulated = emulator.mean(x, unit, range(emulator.num_outputs))
        return cls(values, x, simulated.expand(DRAWS, -1, -1).nan_to_num(0, 0, 0))

    def read(self, term: Term, emulator: Emulator) -> dict[str, Tensor]:
        """What each of the term's methods gives, standardised."""
        count, responses, settings = self.simulated.shape
        positions = torch.arange(responses, device=self.x.device)
        grid = Grid(emulator, self.x, positions).at(self.values["theta"], Moments(self.simulated))
        width = min(_BLOCK, responses)
        blocks = torch.cat([positions, positions[: -responses % width]]).view(-1, width)
        cells, side = Cells.crossing(blocks, settings), width * settings
        found = {}
        try:
            if (mean := term.standardised_mean(self.values, grid)) is not None:
                found["mean"] = mean.expand_as(self.simulated)
            matrix = term.standardised_covariance(self.values, grid, cells, cells)
            if matrix is not None:
                found["covariance"] = matrix.expand(count, len(blocks), side, side)
            if (other := term.batched_log_likelihood(self.values, emulator)) is not None:
                found["log_likelihood"] = other
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"terms: {_name(term)} failed: {error}. {_ONE_ENTRY}") from error
        return found

    def fingerprint(self, term: Term, emulator: Emulator) -> dict[str, Tensor]:
        found = self.read(term, emulator)
        if "covariance" in found:
            found["covariance"] = found["covariance"].sum(-1)
        return found

    def recognises(self, term: Term, emulator: Emulator, fingerprint: dict[str, Tensor]) -> bool:
        found = self.fingerprint(term, emulator)
        return found.keys() == fingerprint.keys() and all(
            _agree(found[name], fingerprint[name]) for name in found
        )


def check_term(term: Term, emulator: Emulator, probe: Probe) -> None:
    """Raise unless the term is a valid formula for one entry."""
    found = probe.read(term, emulator)
    if not found:
        raise ValueError(f"terms: {_name(term)} gives no mean, covariance or log_likelihood")
    for method, result in found.items():
        if result.isnan().any() or (result.isinf().any() and method != "log_likelihood"):
            raise ValueError(f"terms: {_name(term)}.{method} is undefined for part of the prior")
    if (matrix := found.get("covariance")) is not None:
        if not _agree(matrix, matrix.mT):
            raise ValueError(
                f"terms: {_name(term)}.covariance must be symmetric in its two entries"
            )
        spectrum = torch.linalg.eigvalsh(matrix)
        if (spectrum[..., 0] < -_ROUNDING * spectrum.abs().amax(-1)).any():
            raise ValueError(f"terms: {_name(term)}.covariance is not positive semi-definite")

    # One draw at one setting must give what it gave among the others.
    for draw in range(DRAWS):
        one, at = slice(draw, draw + 1), slice(draw % _SETTINGS, draw % _SETTINGS + 1)
        values = {name: value[one] for name, value in probe.values.items()}
        alone = Probe(values, probe.x[at], probe.simulated[one, :, at]).read(term, emulator)
        each = slice(at.start, None, _SETTINGS)
        part = {"mean": (one, ..., at), "covariance": (one, ..., each, each), "log_likelihood": one}
        for method, result in found.items():
            if not _agree(alone[method], result[part[method]], result):  # type: ignore[index]
                raise ValueError(f"terms: {_name(term)}.{method} mixes its entries. {_ONE_ENTRY}")


def _agree(one: Tensor, other: Tensor, whole: Tensor | None = None) -> bool:
    size = float((other if whole is None else whole).nan_to_num(0, 0, 0).abs().max())
    return one.shape == other.shape and torch.allclose(one, other, 0, _ROUNDING * size)


def _name(term: Term) -> str:
    return type(term).__name__
