"""`as_emulator`: a user's own function or model in place of Module 1."""

from collections.abc import Callable, KeysView, Mapping, Sequence, Set
from functools import cached_property
from typing import Any, TypeAlias

import pandas as pd
import torch
from torch import Tensor

from gpcalib.data.columns import NOT_POSITIVE, Outputs, Space, read_log
from gpcalib.data.names import Names, check_distinct
from gpcalib.emulation.base import Emulator, Moments, beside
from gpcalib.emulation.foreign import Foreign, is_gaussian
from gpcalib.emulation.simulator import Simulator
from gpcalib.numerics.copying import snapshot
from gpcalib.numerics.differences import Steps, choose_steps, slope, with_differences

__all__ = ["WrappedEmulator", "as_emulator"]

_PROBES, _QUICK_PROBES = 32, 4
_UNCHANGED = 1e-4  # of a response's spread, which rounding does not reach
_AUTOGRAD_ERROR = 0.01  # relative, beyond the error of the differences that check it

Source: TypeAlias = Callable[..., Any] | torch.nn.Module
Ranges = Mapping[str, tuple[float, float] | Sequence[str] | pd.Categorical]


@torch.inference_mode(False)
def as_emulator(
    source: Source,
    *,
    inputs: Ranges | None = None,
    parameters: Ranges,
    responses: Sequence[str],
    vectorised: bool = True,
    log: Names = (),
    device: torch.device | str | None = None,
) -> "WrappedEmulator":
    """Use a cheap simulator, or a model that is already fitted, as the emulator.

    The source must be deterministic. It is copied with the variables that it uses, so that later
    changes do not reach the emulator. Where one cannot be copied, such as a variable of an imported
    module, a change is noticed and refused. Finite differences stand in where torch cannot
    differentiate the source.

    Args:
        source: a function `f(x, theta)` from `... x d` and `... x r` to `... x m`, which gets
            float64 tensors, perhaps from several threads. Or a torch module, or a fitted BoTorch
            or GPyTorch model, over the columns `[x, θ]`. All work in the user's units.
        inputs: each input's `(low, high)`, in the order of the columns. For a category, the list
            of its labels; `source` then gets a level's position in that list.
        parameters: the same for the calibration parameters.
        responses: the names of the outputs, in order.
        vectorised: if false, `f(x, theta)` takes one run as two 1-D NumPy arrays, and returns m
            numbers. It is called a few hundred thousand times in a calibration.
        log: the columns to treat on a log scale. Such a parameter's prior is log-uniform unless
            stated, and such a response's discrepancy is proportional. `source` still gets and
            gives values in your units.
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
        raise TypeError(f"source must be a function or a model, not {type(source).__name__}")
    if not vectorised and isinstance(source, torch.nn.Module):
        raise ValueError("vectorised=False is for a plain function, not a torch module or model")
    log = read_log(log, spaces[0].names + spaces[1].names + names)
    input_space, parameter_space = (space.with_log(log) for space in spaces)
    return WrappedEmulator(source, input_space, parameter_space, names, vectorised, log)


class WrappedEmulator(Emulator):
    """A response's spread is its sd over the stated ranges.

    Attributes:
        fingerprint: the responses at some fixed points, by which the source is recognised.
    """

    def __init__(
        self,
        source: Source,
        input_space: Space,
        parameter_space: Space,
        responses: tuple[str, ...],
        vectorised: bool = True,
        stated_log: tuple[str, ...] = (),
    ) -> None:
        unit = input_space.low.new_ones(len(responses))
        groups = [[j] for j in range(len(responses))]
        super().__init__(input_space, parameter_space, Outputs(responses, 0 * unit, unit), groups)
        self.stated_log = stated_log
        self.log_responses = tuple(name for name in responses if name in stated_log)
        self.vectorised, points = vectorised, self._in_units(self.spread_points(_PROBES))
        self.inner: Foreign | Simulator
        if is_gaussian(source):
            self.inner = Foreign(source, len(responses), points)
            self.groups = groups if self.inner.independent else [list(range(len(responses)))]
        else:
            self.inner = Simulator(source, len(input_space), responses, vectorised, points)
        self._take_stock()
        self.register_load_state_dict_post_hook(_restock)

    @property
    def source(self) -> Any:
        """The emulator's own copy."""
        return self.inner.source

    @property
    def exact(self) -> bool:
        return isinstance(self.inner, Simulator)

    def _forget(self) -> None:
        for name in ("steps", "_autograd_works", "_noise_variance"):
            self.__dict__.pop(name, None)

    def _take_stock(self) -> None:
        """Everything that is derived from the source's state."""
        self._forget()
        self.outputs = Outputs(self.responses, 0 * self.centre, torch.ones_like(self.scale))
        survey = self.survey()
        for name, least in zip(self.responses, survey.amin(0).tolist(), strict=True):
            if name in self.log_responses and least <= 0:
                raise ValueError(f"source gives {least:g} for {name!r}, {NOT_POSITIVE}")
        self.outputs = Outputs.spanning(self.responses, survey).from_zero(self.log_responses)
        self.fingerprint = survey[:_PROBES].clone()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self.inner = snapshot(self.inner)  # twins share the old one
        super()._load_from_state_dict(*arguments)

    def state_dict(self, *arguments: Any, **options: Any) -> dict[str, Tensor]:
        """Copies of the source's tensors."""
        state = super().state_dict(*arguments, **options)
        state.update(
            {k: v.clone() for k, v in state.items() if k.startswith(options.get("prefix", ""))}
        )
        return state

    def _move(self, device: torch.device) -> None:
        super()._move(device)
        self.inner, self.fingerprint = snapshot(self.inner).to(device), self.fingerprint.to(device)
        self._forget()

    def resembles(self, fingerprint: Tensor, tolerance: float) -> bool:
        """Whether the source now gives nearly these responses."""
        found = self.outputs.from_unit(self.survey(len(fingerprint)))
        unit = fingerprint.abs().where(self.is_log, self.scale)
        return bool(((found - fingerprint).abs() <= tolerance * unit).all())

    def check_unchanged(self) -> None:
        if isinstance(self.inner, Simulator) and not self.resembles(
            self.fingerprint[:_QUICK_PROBES], _UNCHANGED
        ):
            raise ValueError(
                "source gives other responses than when it was wrapped, through a variable that "
                "could not be copied; call as_emulator again"
            )

    def joint(self, X: Tensor, responses: Sequence[int]) -> tuple[Tensor, Tensor]:
        self.check_unchanged()
        return super().joint(X, responses)

    def cost(self, settings: int, responses: Sequence[int]) -> int:
        if isinstance(self.inner, Foreign):
            # A call into BoTorch has a large fixed cost, so chunks are larger than the cache.
            return self.inner.cost(settings, responses) // 8
        return super().cost(settings, range(self.num_outputs))

    def mean_cost(self, settings: int, responses: Sequence[int]) -> int:
        if isinstance(self.inner, Foreign):
            return self.inner.mean_cost(settings, responses) // 8
        return self.cost(settings, responses)

    def noise_variance(self) -> Tensor:
        return self._noise_variance

    @cached_property
    def _noise_variance(self) -> Tensor:
        if isinstance(self.inner, Foreign):
            return self.inner.noise_variance(self._in_units(self.spread_points(_PROBES)))
        return torch.zeros_like(self.scale)

    @cached_property
    def steps(self) -> Steps | None:
        if isinstance(self.inner, Foreign):
            return None
        return choose_steps(self._simulate, self.spread_points(_PROBES))

    @cached_property
    @torch.inference_mode(False)
    @torch.enable_grad()
    def _autograd_works(self) -> bool:
        """A source that leaves torch for some of its work can give a gradient that lacks a part."""
        assert self.steps is not None
        points = self.spread_points(_PROBES).requires_grad_()
        try:
            responses = self._simulate(points).unbind(-1) if self.vectorised else ()
            found = [torch.autograd.grad(y.sum(), points, retain_graph=True)[0] for y in responses]
            gradients = torch.stack(found, -1)
        except (RuntimeError, TypeError):
            return False
        with torch.no_grad():
            changes = [slope(self._simulate, points, step) for step in self.steps.size.diag()]
        expected = torch.stack(changes, 1) / self.steps.size[:, None]
        allowed = (_AUTOGRAD_ERROR + 3 * self.steps.error[:, None]).clamp_max(0.5)
        gap, size = (gradients - expected).abs().mean(0), expected.abs().mean(0)
        return bool((gap <= allowed * (size + 1e-3)).all())

    def moments(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], *, nugget: bool = True
    ) -> Moments:
        wanted, points = list(responses), self._beside(x, theta)
        if isinstance(self.inner, Foreign):
            centre, scale = self.centre[wanted, None], self.scale[wanted, None]
            mean, covariance = self.inner.joint(points, wanted)
            covariance = (covariance / scale[..., None, None] / scale).flatten(-4, -3).flatten(-2)
            return Moments((mean - centre) / scale, dense=covariance)
        if points.requires_grad and self.steps is not None and not self._autograd_works:
            needed = [x.requires_grad] * x.shape[-1] + [theta.requires_grad] * theta.shape[-1]
            steps = self.steps.size * points.new_tensor(needed)
            unit = torch.cat(beside(x, theta), -1)
            return Moments(with_differences(self._simulate, unit, steps).mT[..., wanted, :])
        return Moments(self._respond(points).mT[..., wanted, :])

    def mean(self, x: Tensor, theta: Tensor, responses: Sequence[int]) -> Tensor:
        if not isinstance(self.inner, Foreign):
            return super().mean(x, theta, responses)
        wanted, points = list(responses), self._beside(x, theta)
        return (self.inner.mean(points, wanted) - self.centre[wanted, None]) / self.scale[
            wanted, None
        ]

    def _in_units(self, points: Tensor) -> Tensor:
        return self._beside(*points.split([len(self.input_space), len(self.parameter_space)], -1))

    def _beside(self, x: Tensor, theta: Tensor) -> Tensor:
        """The columns `[x, θ]` in the user's units, which are restored before they broadcast."""
        x, theta = self.input_space.from_unit(x), self.parameter_space.from_unit(theta)
        return torch.cat(beside(x, theta), -1)

    def _simulate(self, unit: Tensor) -> Tensor:
        """The standardised responses at points on the unit scale."""
        return self._respond(self._in_units(unit))

    def _respond(self, points: Tensor) -> Tensor:
        y = self.inner(points)
        if not y.sum().isfinite():
            self._refuse_undefined(points, y)
        return self.outputs.to_unit(y)

    def _refuse_undefined(self, points: Tensor, y: Tensor) -> None:
        """Outside the stated ranges, an undefined response only makes that θ impossible."""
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


def _restock(emulator: WrappedEmulator, _: Any) -> None:
    emulator._take_stock()
