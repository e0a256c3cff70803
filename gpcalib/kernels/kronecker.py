"""Entries of Σ⊗R: the one formula behind the kernels, the emulator and the likelihood."""

from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Cells", "factors", "kronecker", "outer", "take"]


class Cells(NamedTuple):
    """Batches of (response, setting) pairs, as index tensors `blocks x side`."""

    response: Tensor
    setting: Tensor
    grid: Tensor | None = None
    """`blocks x k`, where each block holds its k responses in turn at every leading setting."""

    @classmethod
    def crossing(cls, responses: Tensor, settings: int) -> "Cells":
        """Response by response: the paper's order, which goes with Σ⊗R."""
        setting = torch.arange(settings, device=responses.device)
        setting = setting.repeat(len(responses), responses.shape[-1])
        return cls(responses.repeat_interleave(settings, -1), setting, responses)

    @classmethod
    def interleaved(cls, responses: int, settings: int, device: torch.device) -> "Cells":
        """Setting by setting: GPyTorch's order, which goes with R⊗Σ."""
        row = torch.arange(settings * responses, device=device).unsqueeze(0)
        return cls(row % responses, row // responses)

    def read(self, table: Tensor) -> Tensor:
        """From `... x responses x settings` to `... x blocks x side`."""
        return take(table.flatten(-2), self.response * table.shape[-1] + self.setting)


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[..., index]`, by the fastest of torch's ways to index a last dimension."""
    flat = index.flatten().expand(*values.shape[:-1], -1)
    return values.gather(-1, flat).unflatten(-1, index.shape)


def outer(table: Tensor, rows: Cells, columns: Cells) -> Tensor:
    """Products of the cells of `... x responses x settings`, as `... x blocks x side x side'`."""
    return rows.read(table).unsqueeze(-1) * columns.read(table).unsqueeze(-2)


def kronecker(
    sigma: Tensor, spatial: Tensor, rows: Cells, columns: Cells, group: Tensor | None = None
) -> Tensor:
    """Σ[a, b] R[i, j] for rows (a, i) and columns (b, j), as `... x blocks x side x side'`.

    `sigma` is `... x m x m` and `spatial` is `... x groups x n x n'`. Response a uses
    `spatial[group[a]]`, so Σ must be zero between groups; `group=None` means one R for all.
    """
    return torch.mul(*factors(sigma, spatial, rows, columns, group)).flatten(-3, -2)


def factors(
    sigma: Tensor, spatial: Tensor, rows: Cells, columns: Cells, group: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The two sides of `kronecker`'s product, which broadcast to `... x blocks x k x n x side'`.

    Where the cells are crossed, neither side is spelled out in full. Otherwise k is 1.
    """
    m, (n, width) = sigma.shape[-1], spatial.shape[-2:]
    if rows is columns and rows.grid is not None:
        grid, count = rows.grid, rows.setting.shape[-1] // rows.grid.shape[-1]
        between = take(sigma.flatten(-2), grid[:, :, None] * m + grid[:, None, :]).unsqueeze(-2)
        within, k = spatial[..., :count, :count], grid.shape[-1]
        if k > 1:  # whole rows give the product long inner loops, which triples its speed
            between = between.unsqueeze(-1).expand(*between.shape, count).flatten(-2)
            within = torch.cat([within] * k, -1)
        return between, within.unsqueeze(-3) if group is None else within[..., group[grid], :, :]
    start = rows.setting if group is None else group[rows.response] * n + rows.setting
    between = take(sigma.flatten(-2), rows.response[..., None] * m + columns.response[:, None])
    within = take(spatial.flatten(-3), start[..., None] * width + columns.setting[:, None])
    return between.unsqueeze(-3), within.unsqueeze(-3)
