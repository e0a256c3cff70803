"""A term: one part of the model beside the simulator, with its own unknowns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gpcalib.data.names import Names, locate
from gpcalib.emulation.base import Emulator, Moments
from gpcalib.kernels.kronecker import Cells
from gpcalib.model.priors import Belief, Prior, Values, read_belief

__all__ = ["Entries", "Grid", "Site", "Term"]

Result = TypeVar("Result")


class Site(NamedTuple):
    """A vector of unknowns.

    Attributes:
        along: `"response"` or `"input"`, if there is one unknown for each.
        sd_of: what it is the size of, in words, if it is each response's own sd.
        role: `"size"` or `"lengthscale"`, if it is one of the discrepancy's.
        has_long_tail: whether its rare large values make much of θ's expected variance.
    """

    prior: Prior
    along: str | None = None
    sd_of: str | None = None
    role: str | None = None
    has_long_tail: bool = False


@dataclass(frozen=True, eq=False)
class Grid:
    """The k responses at n settings that a likelihood covers, perhaps `at` a batch of θ."""

    emulator: Emulator
    x: Tensor  # (batch x) n x d, on the unit scale
    responses: Tensor  # k positions
    _emulated: tuple[Tensor, Moments] | None = None
    _known: dict[str, Any] = field(default_factory=dict)

    def at(self, theta: Tensor, moments: Moments) -> "Grid":
        return Grid(self.emulator, self.x, self.responses, (theta, moments))

    @property
    def theta(self) -> Tensor:
        assert self._emulated is not None
        return self._emulated[0]

    @property
    def moments(self) -> Moments:
        assert self._emulated is not None
        return self._emulated[1]

    @property
    def simulated(self) -> Tensor:
        """The emulator's standardised mean, `... x k x n`."""
        return self.moments.mean

    @property
    def scale(self) -> Tensor:
        return self.emulator.scale[self.responses]

    def once(self, name: str, compute: Callable[["Grid"], Result]) -> Result:
        """For what depends on θ and x alone, however many terms, subsets or values of φ need it."""
        if name not in self._known:
            self._known[name] = compute(self)
        return self._known[name]


class Entries:
    """Where a term is evaluated: some responses, each at a setting. All is in the user's units.

    Every tensor broadcasts against the term's `values` and against the other `Entries`, so a
    formula for one entry, or one pair of them, serves for all. `entries["force"]` is an input.
    """

    def __init__(self, grid: Grid, cells: Cells, axis: int | None = None) -> None:
        self._grid, self._cells, self._axis = grid, cells, axis

    def _placed(self, values: Tensor) -> Tensor:
        return values if self._axis is None else values.unsqueeze(self._axis)

    def __getitem__(self, name: str) -> Tensor:
        space = self._grid.emulator.input_space
        (column,) = locate(name, space.names, "entries", "input")
        return self._placed(space.as_given(self._grid.x)[..., self._cells.setting, column])

    @property
    def inputs(self) -> tuple[str, ...]:
        """The inputs' names."""
        return self._grid.emulator.input_space.names

    @property
    def response(self) -> Tensor:
        """Each entry's response, by its position in the emulator."""
        return self._placed(self._grid.responses[self._cells.response])

    def measures(self, responses: Names) -> Tensor:
        """Whether each entry is one of these responses."""
        wanted = locate(responses, self._grid.emulator.responses, "entries", "response")
        return torch.isin(self.response, self.response.new_tensor(wanted))

    @property
    def spread(self) -> Tensor:
        """The sd of each entry's response over the simulated ranges."""
        return self._grid.emulator.scale[self.response]

    @property
    def simulated(self) -> Tensor:
        """The emulator's mean at the current θ, without the discrepancy or any term."""
        standardised = self._placed(self._cells.read(self._grid.simulated))
        return self._grid.emulator.centre[self.response] + self.spread * standardised


class Term:
    """Something that is added to the simulator. Subclass it, and pass it in `terms`.

    Override any of the four methods. Their `values` maps each of the term's unknowns, and each
    parameter, to a tensor. Write `mean` and `covariance` as formulas for one entry, in torch and in
    the user's units. Their tensors hold many entries at once, so use no sums, indexing or `if`.

    Attributes:
        part_of_reality: true for a discrepancy, which predictions of reality include. False for a
            flaw of the instruments, such as a sensor's gain, which only measurements have.
    """

    part_of_reality = True

    def priors(self) -> Mapping[str, Belief]:
        """A distribution of one number, or a fixed number, for each of the term's unknowns."""
        return {}

    def mean(self, values: Values, entries: Entries) -> Tensor | None:
        """What the term adds to each entry."""
        return None

    def covariance(self, values: Values, one: Entries, other: Entries) -> Tensor | None:
        """The covariance of what it adds to two entries. Repeated measurements share that."""
        return None

    def log_likelihood(self, values: Values) -> Tensor | None:
        """Of any other data, such as a laboratory's readings of a parameter.

        It gets one draw, under `torch.vmap`. What it returns is summed.
        """
        return None

    # The likelihood calls what follows, on standardised responses. The package's own terms
    # override these instead, to keep their Kronecker structure.

    simulations = 0  # how many more of the emulator's means it takes for each θ

    def provides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Term, method)

    def sites(self, emulator: Emulator) -> dict[str, Site]:
        device = emulator.scale.device
        return {
            name: Site(Prior([read_belief(belief, f"prior of {name!r}", device)], device))
            for name, belief in self.priors().items()
        }

    def involved(self, responses: Sequence[int], noisy: Sequence[int]) -> dict[str, Sequence[int]]:
        """For a site that matters only in part, the entries on which these responses depend."""
        return {}

    def adds_to(self, emulator: Emulator) -> Sequence[int]:
        """The responses to which it may add anything at all, in their own units."""
        return range(emulator.num_outputs * (self.provides("mean") or self.provides("covariance")))

    def derived(self, values: Values) -> Values:
        """Sites with more entries filled in for the user to read, though the model ignores them."""
        return {}

    def links(self) -> Tensor | bool:
        """Which pairs of responses it makes dependent."""
        return self.provides("covariance")

    def standardised_mean(self, values: Values, grid: Grid) -> Tensor | None:
        """`... x k x n`."""
        if not self.provides("mean"):
            return None
        positions = torch.arange(len(grid.responses), device=grid.x.device)
        entries = Entries(grid, Cells.crossing(positions[:, None], grid.x.shape[-2]))
        mean = self.mean(self._scalars(values, grid.emulator, 2), entries)
        return None if mean is None else mean / entries.spread

    def standardised_covariance(
        self, values: Values, grid: Grid, rows: Cells, columns: Cells
    ) -> Tensor | None:
        """`... x blocks x side x side'`, which the caller may overwrite."""
        if not self.provides("covariance"):
            return None
        one, other = Entries(grid, rows, -1), Entries(grid, columns, -2)
        covariance = self.covariance(self._scalars(values, grid.emulator, 3), one, other)
        return None if covariance is None else covariance / (one.spread * other.spread)

    def batched_log_likelihood(self, values: Values, emulator: Emulator) -> Tensor | None:
        if not self.provides("log_likelihood"):
            return None

        def one(own: Values) -> Tensor:
            found = self.log_likelihood(own)
            return emulator.scale.new_zeros(()) if found is None else found.sum()

        named = self._scalars(values, emulator, 0)
        batch = torch.broadcast_tensors(*named.values())
        rows = {name: value.flatten() for name, value in zip(named, batch, strict=True)}
        return torch.vmap(one)(rows).view(batch[0].shape)

    def _scalars(self, values: Values, emulator: Emulator, dimensions: int) -> Values:
        """The term's own unknowns and the parameters, with `dimensions` more axes of length 1."""
        named = dict(zip(emulator.parameter_space.names, values["theta"].unbind(-1), strict=True))
        named |= {name: values[name][..., 0] for name in self._names}
        return {name: value[(..., *[None] * dimensions)] for name, value in named.items()}

    @cached_property
    def _names(self) -> list[str]:
        return list(self.priors())
