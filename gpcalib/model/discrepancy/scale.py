"""The user's `scale`: where the simulator is exact, and where it grows worse."""

import torch
from torch import Tensor

from gpcalib.data.tables import by_name
from gpcalib.emulation.base import Emulator
from gpcalib.kernels.kronecker import Cells, outer
from gpcalib.model.discrepancy.beliefs import Discrepancy, Scale
from gpcalib.model.term import Grid

__all__ = ["Multiplier"]

_TRIED_SETTINGS = 64
_ROUNDING = 1e-5  # relative


class Multiplier:
    """Of δ, at each response and setting.

    Attributes:
        fingerprint: its values at some fixed settings, by which the user's code is recognised.
    """

    def __init__(self, stated: Discrepancy, emulator: Emulator) -> None:
        self.emulator, self.is_stated = emulator, stated.scale is not None
        each = by_name(stated.scale, emulator.responses, "scale", "response")
        self.scales: list[Scale] = [1.0 if scale is None else scale for scale in each]
        self.fingerprint = self._read() if self.is_stated else None

    def _read(self) -> Tensor:
        """At the two ends of the inputs' ranges, and at settings spread between them."""
        emulator, space = self.emulator, self.emulator.input_space
        inner = emulator.spread_points(_TRIED_SETTINGS)[:, : len(space)]
        x = torch.cat([space.to_unit(space.bounds), inner])
        every = torch.arange(emulator.num_outputs, device=x.device)
        return self._table(Grid(emulator, x, every)).detach()

    def recognises(self, fingerprint: Tensor | None) -> bool:
        return fingerprint is None or torch.allclose(self._read(), fingerprint, _ROUNDING, 0)

    def apply(self, covariance: Tensor, grid: Grid, rows: Cells, columns: Cells) -> Tensor:
        if not self.is_stated:
            return covariance
        return covariance * outer(grid.once("scale", self._table), rows, columns)

    def _table(self, grid: Grid) -> Tensor:
        """`... x k x n`."""
        x, wanted = self.emulator.input_space.as_given(grid.x), grid.responses.tolist()
        distinct = {id(self.scales[j]): j for j in reversed(wanted)}
        found = {key: self._evaluate(j, x) for key, j in distinct.items()}
        return torch.stack([found[id(self.scales[j])] for j in wanted], -2)

    def _evaluate(self, response: int, x: Tensor) -> Tensor:
        scale, names = self.scales[response], self.emulator.input_space.names
        usage = f"scale must map a dict of the inputs {list(names)} to a tensor shaped like each"
        try:
            inputs = dict(zip(names, x.clone().unbind(-1), strict=True))
            found = scale(inputs) if callable(scale) else scale
            found = torch.as_tensor(found, dtype=x.dtype, device=x.device).expand(x.shape[:-1])
        except Exception as error:
            raise ValueError(f"{usage}, or be a number. It failed with {error!r}") from error
        if (bad := ~(found.isfinite() & (found >= 0))).any():
            place = zip(names, x[bad][0].tolist(), strict=True)
            raise ValueError(
                f"scale must be finite and non-negative, but is {float(found[bad][0]):g} for "
                f"{self.emulator.responses[response]!r} at "
                + ", ".join(f"{name}={value:g}" for name, value in place)
            )
        return found
