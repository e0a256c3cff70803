"""Calling a user's own simulator, whatever it is written in."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from botorch.models.model import Model
from torch import Tensor

from gpcalib.numerics.copying import snapshot
from gpcalib.numerics.parallel import LIBRARY_LOCK, checkpoint

__all__ = ["Simulator"]

_VECTORISED = (
    "source must be f(x, theta), from tensors `... x {d}` and `... x {r}` to `... x {m}`; take "
    "columns as x[..., 0]. For a function of one run, pass vectorised=False"
)
_ONE_RUN = (
    "source must be f(x, theta), from one run's NumPy arrays of lengths {d} and {r} to {m} "
    "number(s)"
)
_ROUNDING = 1e-4  # of a response's spread; single precision differs by less between batch sizes


class Simulator(torch.nn.Module):
    """A private copy of a function or module, from `... x (d + r)` points to `... x m` values.

    Args:
        points: some that are spread over the ranges, `n x (d + r)`, on which to try it.
    """

    def __init__(
        self, source: Any, inputs: int, responses: Sequence[str], vectorised: bool, points: Tensor
    ) -> None:
        super().__init__()
        self.source, self.vectorised, self.responses = snapshot(source), vectorised, responses
        self.sizes, self.precision = [inputs, points.shape[-1] - inputs], torch.float64
        self.usage = (_VECTORISED if vectorised else _ONE_RUN).format(
            d=inputs, r=self.sizes[1], m=len(responses)
        )
        is_module = isinstance(source, torch.nn.Module)
        call = source.forward if is_module else source
        # BoTorch's models and torch's layers take one table of all the columns.
        self.joined = isinstance(source, Model) or (is_module and not _takes(call, 2))
        if not _takes(call, 2 - self.joined):
            raise TypeError(f"{self.usage}. It takes {inspect.signature(call)}")
        if is_module and self.source is not source:
            self.source.double().eval().requires_grad_(False)
        with torch.no_grad():
            self._choose_precision(source, points)
            self._check_repeatable(points)

    def train(self, mode: bool = True) -> "Simulator":
        """Dropout and the like stay off."""
        return self

    def _choose_precision(self, source: Any, points: Tensor) -> None:
        """Single precision serves a source whose own tensors refuse double."""
        try:
            self(points)
        except RuntimeError as error:
            if "Float" not in str(error) and "float" not in str(error):
                raise
            self.precision = torch.float32
            if isinstance(source, torch.nn.Module) and self.source is not source:
                self.source.float()

    def _check_repeatable(self, points: Tensor) -> None:
        """A run's result must depend on neither chance nor the rest of its batch."""
        whole = self(points)
        allowed = _ROUNDING * (whole.nan_to_num().std(0) + 0.02 * whole.nan_to_num().abs().amax(0))
        if ((self(points) - whole).abs() > allowed).any():
            raise ValueError(
                "source gives other values each time that it is called. Put a network in eval "
                "mode; for a stochastic simulator, give its runs to fit_emulator"
            )
        if not self.vectorised:
            return
        # An adaptive solver may share its steps across a batch, and so vary within its tolerance.
        for shape in ((1, 1), (2, 3), (3, 1, 2)):
            count = int(np.prod(shape))
            found = self(points[-count:].view(*shape, -1)).flatten(0, -2)
            if ((found - whole[-count:]).abs() > 100 * allowed).any():
                raise ValueError(f"source mixes the runs in a batch with one another. {self.usage}")

    def forward(self, points: Tensor) -> Tensor:
        if not self.vectorised:
            return self._one_by_one(points)
        # Copies, in case the function changes its arguments or takes a view of them.
        x, theta = (
            part.to(self.precision, copy=True, memory_format=torch.contiguous_format)
            for part in points.split(self.sizes, -1)
        )
        shapes = f"x {tuple(x.shape)} and theta {tuple(theta.shape)}"
        try:
            if isinstance(self.source, Model):
                y = self.source.posterior(torch.cat([x, theta], -1)).mean
            else:
                y = self.source(torch.cat([x, theta], -1)) if self.joined else self.source(x, theta)
        except Exception as error:
            error.add_note(f"It was called with {shapes}. {self.usage}")
            raise
        expected = (*x.shape[:-1], len(self.responses))
        y = torch.tensor(y.copy()) if isinstance(y, np.ndarray) else y
        if isinstance(y, Tensor) and expected[-1] == 1 and y.shape == expected[:-1]:
            y = y.unsqueeze(-1)
        if not isinstance(y, Tensor) or y.shape != expected or y.is_complex():
            found = f"{y.dtype} {tuple(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
            raise ValueError(
                f"source returned {found} for {shapes}, where {expected[-1]} responses need a "
                f"tensor of shape {expected}. {self.usage}"
            )
        return y.to(points) if points.requires_grad else y.detach().to(points)

    def _one_by_one(self, points: Tensor) -> Tensor:
        rows, inputs = points.detach().cpu().reshape(-1, points.shape[-1]).numpy(), self.sizes[0]
        values = np.empty((len(rows), len(self.responses)))
        with LIBRARY_LOCK:  # plain code is seldom safe to call from several threads
            for index, row in enumerate(rows):
                checkpoint()
                try:
                    found = self.source(row[:inputs].copy(), row[inputs:].copy())
                    if isinstance(found, Mapping):
                        found = [found[name] for name in self.responses]
                    found = np.asarray(found).astype(float, casting="same_kind").ravel()
                    if len(found) != len(self.responses):
                        raise ValueError(f"source returned {len(found)} number(s)")
                except Exception as error:
                    at = f"x={row[:inputs]} and theta={row[inputs:]}"
                    error.add_note(f"It was called with {at}. {self.usage}")
                    raise
                values[index] = found
        return torch.from_numpy(values).to(points).view(*points.shape[:-1], len(self.responses))


def _takes(call: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(call).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # compiled code that shows no signature
        pass
    return True
