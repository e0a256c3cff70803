"""`as_emulator`: a user's own function or BoTorch model in place of Module 1."""

from collections.abc import Callable, KeysView, Mapping, Sequence, Set
from typing import TypeAlias

import torch
from botorch.models.deterministic import DeterministicModel
from botorch.models.model import Model
from torch import Tensor

from gpcalib.data.names import check_distinct
from gpcalib.data.space import Space
from gpcalib.emulation.base import Emulator, Moments, beside, standardisation
from gpcalib.emulation.foreign import Foreign

__all__ = ["WrappedEmulator", "as_emulator"]

Source: TypeAlias = Callable[[Tensor, Tensor], Tensor] | Model
Ranges = Mapping[str, tuple[float, float]]


@torch.inference_mode(False)
def as_emulator(
    source: Source,
    *,
    inputs: Ranges | None = None,
    parameters: Ranges,
    responses: Sequence[str],
    device: torch.device | str | None = None,
) -> "WrappedEmulator":
    """Use a cheap simulator, or a model that is already fitted, as the emulator.

    Args:
        source: a torch function `f(x, theta)` from `... x d` and `... x r` to `... x m`, which gets
            float64 tensors, perhaps from several threads. Or a fitted BoTorch model over the
            columns `[x, θ]`, with its transforms; it is copied. Both work in the user's units.
        inputs: each input's `(low, high)`, in the order of the columns.
        parameters: the same for the calibration parameters.
        responses: the names of the outputs, in order.
        device: where a function works. A model stays on its own device.
    """
    if isinstance(source, torch.nn.Module):
        device = next((t.device for t in (*source.parameters(), *source.buffers())), device)
    device = torch.device(device or "cpu")
    spaces = Space.stated(inputs, "inputs", device), Space.stated(parameters, "parameters", device)
    if isinstance(responses, Set) and not isinstance(responses, KeysView):
        raise TypeError("responses must be in the order of the outputs, which a set does not have")
    names = (responses,) if isinstance(responses, str) else tuple(map(str, responses))
    if not spaces[1].names or not names:
        raise ValueError("parameters and responses must each have at least one name")
    check_distinct(spaces[0].names + spaces[1].names + names, "inputs, parameters and responses")
    if not callable(source):
        raise TypeError(
            f"source must be a function or a BoTorch model, not {type(source).__name__}"
        )
    return WrappedEmulator(source, *spaces, names)


class WrappedEmulator(Emulator):
    """A response's spread is its sd over the stated ranges."""

    def __init__(
        self, source: Source, input_space: Space, parameter_space: Space, responses: tuple[str, ...]
    ) -> None:
        unit = input_space.low.new_ones(len(responses))
        groups = [[j] for j in range(len(responses))]
        super().__init__(input_space, parameter_space, responses, (0 * unit, unit), groups)
        self.source = source
        self.foreign = None
        if isinstance(source, Model) and not isinstance(source, DeterministicModel):
            self.foreign = Foreign(source, self.bounds, len(responses))
            self.groups = groups if self.foreign.independent else [list(range(len(responses)))]
        self.centre, self.scale = standardisation(self.survey())

    def cost(self, settings: int, responses: Sequence[int]) -> int:
        if self.foreign is None:
            return super().cost(settings, range(self.num_outputs))
        # A call into BoTorch has a large fixed cost, so chunks are larger than the cache.
        return self.foreign.cost(settings) // 8

    def moments(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], *, nugget: bool = True
    ) -> Moments:
        wanted = list(responses)
        x, theta = beside(self.input_space.from_unit(x), self.parameter_space.from_unit(theta))
        centre, scale = self.centre[wanted, None], self.scale[wanted, None]
        if self.foreign is None:
            return Moments((self._evaluate(x, theta).mT[..., wanted, :] - centre) / scale)
        mean, covariance = self.foreign.joint(torch.cat([x, theta], -1))
        mean = (mean[..., wanted, :] - centre) / scale
        covariance = covariance[..., wanted, :, :, :][..., wanted, :]
        covariance = covariance / scale[..., None, None] / scale
        return Moments(mean, dense=covariance.flatten(-4, -3).flatten(-2))

    def _evaluate(self, x: Tensor, theta: Tensor) -> Tensor:
        # Copies, in case the function changes its arguments or takes a view of them.
        x, theta = (t.clone(memory_format=torch.contiguous_format) for t in (x, theta))
        if isinstance(self.source, Model):
            y = self.source.posterior(torch.cat([x, theta], -1)).mean
        else:
            try:
                y = self.source(x, theta)
            except Exception as error:
                error.add_note(
                    f"source was called with float64 x {tuple(x.shape)} and theta "
                    f"{tuple(theta.shape)}; take columns as x[..., 0]"
                )
                raise
        expected = (*x.shape[:-1], self.num_outputs)
        if isinstance(y, Tensor) and self.num_outputs == 1 and y.shape == expected[:-1]:
            y = y.unsqueeze(-1)
        if not isinstance(y, Tensor) or y.shape != expected:
            found = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
            raise ValueError(
                f"source returned {found} for x {tuple(x.shape)} and theta {tuple(theta.shape)}; "
                f"{self.num_outputs} responses need a tensor of shape {expected}"
            )
        if not y.sum().isfinite():
            self._refuse_undefined(x, theta, y)
        return y.double() if x.requires_grad or theta.requires_grad else y.detach().double()

    def _refuse_undefined(self, x: Tensor, theta: Tensor, y: Tensor) -> None:
        """Outside the stated ranges, an undefined response only makes that θ impossible."""
        points = torch.cat([x, theta], -1)
        inside = ((points > self.bounds[0]) & (points < self.bounds[1])).all(-1, keepdim=True)
        undefined = (~y.isfinite() & inside).nonzero()
        if len(undefined):
            *where, response = undefined[0].tolist()
            names = self.input_space.names + self.parameter_space.names
            point = zip(names, points[tuple(where)].tolist(), strict=True)
            raise ValueError(
                f"source gives a non-finite {self.responses[response]!r} at "
                + ", ".join(f"{name}={value:g}" for name, value in point)
            )
