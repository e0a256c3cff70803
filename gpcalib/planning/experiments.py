"""What an experiment could measure: *items*, each a bundle of (response, setting) entries."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from gpcalib.data.columns import frame_of
from gpcalib.data.names import Names, listing, locate
from gpcalib.data.tables import TableLike
from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.model.design import Design, check_side
from gpcalib.model.known_noise import NoiseCovariance, read_noise_covariance
from gpcalib.model.logs.knots import LONG
from gpcalib.planning.knowledge import Knowledge, ModelOrPosterior, Subset
from gpcalib.planning.long_plans import DRAWS, CondensedPlan, condense_plan

__all__ = ["Crossing", "Experiment", "check_rows"]

_MAX_ROWS = 200_000
_MOST_EXACT = 500  # settings, where independent or stated errors are planned for as they stand


def check_rows(count: int, argument: str) -> None:
    if count > _MAX_ROWS:
        raise ValueError(f"{argument} has {count} rows; the limit for a plan is {_MAX_ROWS}")


class Experiment(Knowledge, ABC):
    """What is known, with the items that may be measured.

    Attributes:
        items: their names.
        lengths: how many entries each one has.
        shares_noise: whether any entries' noise is correlated.
    """

    items: Sequence[str]
    lengths: list[int]
    shares_noise: bool

    @abstractmethod
    def design(self, subset: Sequence[int]) -> Design:
        """The past measurements' entries, and then those of each item in turn."""

    @abstractmethod
    def responses(self, subset: Subset) -> Subset:
        """Those that the items measure."""

    def label(self, subset: Subset) -> tuple[Hashable, ...]:
        return tuple(self.items[j] for j in subset)

    def side(self, subset: Sequence[int]) -> int:
        """The number of entries in its design."""
        return self.past_entries + sum(map(self.lengths.__getitem__, subset))

    @property
    def independent(self) -> bool:
        """Whether neither the likelihood nor the screen needs a matrix."""
        is_shared = self.shares_noise or (self.past and self.past.design.shared is not None)
        return self.model.independent_errors and not is_shared and not self.model.terms

    def matrix_size(self, subset: Sequence[int]) -> int:
        """About how many numbers its likelihood holds for each θ."""
        side = self.side(subset)
        return side * (min(side, 1 + len(self.unit)) if self.independent else side)

    def check_size(self, subset: Sequence[int]) -> None:
        if not self.independent:
            check_side(self.side(subset))

    def _condensed(
        self, x: Tensor, distinct: int, responses: Sequence[int], long: int
    ) -> CondensedPlan | None:
        """Planned rows as a few estimates, if over `long` of them are `distinct`."""
        has_own = self.model.independent_errors or self.model.has_stated_correlation
        if distinct <= (_MOST_EXACT if has_own else long):
            return None
        logs = self.posterior.condensed if self.posterior else None
        values, learned = self.draw(DRAWS, 0), logs.noise if logs else []
        return condense_plan(self.model, x, responses, values, learned)


class Crossing(Experiment):
    """An item is one response at all the planned settings."""

    def __init__(
        self,
        source: ModelOrPosterior,
        x: TableLike,
        noise_covariance: NoiseCovariance = None,
        responses: Names | None = None,
    ) -> None:
        """A bare `noise_covariance` covers the `responses` in their order, or else all of them."""
        super().__init__(source)
        emulator = self.model.emulator
        table = emulator.input_space.to_unit(given := emulator.input_space.settings(x))
        check_rows(len(table), "x")
        self.settings, row = distinct_rows(table)
        self.count, self.noise = torch.bincount(row), None
        self.condensed, names = None, emulator.responses
        listed = locate(names if responses is None else responses, names, "responses", "response")
        if noise_covariance is None and listed:
            self.condensed = self._condensed(given, len(self.settings), listed, LONG)
        if self.condensed:
            self.settings = self.condensed.settings
            self.count = row.new_ones(len(self.condensed.settings))
        elif noise_covariance is not None:
            # Repeats stay apart, since their errors may differ in how they are correlated.
            self.settings, self.count = table, torch.ones_like(row)
            wanted = torch.ones(len(table), len(names), dtype=torch.bool)
            columns, labels = [names[j] for j in listed], getattr(x, "index", None)
            labels = labels if isinstance(labels, pd.Index) and len(labels) == len(table) else None
            stated = read_noise_covariance(noise_covariance, names, columns, wanted, labels)
            unit = emulator.scale.repeat(len(table))
            self.noise = stated.to(unit) / unit[:, None] / unit
        self.given = given
        self.items, self.lengths = names, [len(self.settings)] * len(names)
        self.shares_noise = self.noise is not None or self.condensed is not None

    @cached_property
    def assumptions(self) -> dict[str, str]:
        space = self.model.emulator.input_space
        x = frame_of(self.given, space.names, space.levels)
        each = (f"; {name} at {listing(x[name].unique().tolist())}" for name in x)
        return super().assumptions | {"Settings": f"{len(x)} row(s){''.join(each)}."}

    def responses(self, subset: Subset) -> Subset:
        return subset

    def design(self, subset: Sequence[int]) -> Design:
        design = Design.crossing(self.settings, subset, self.count)
        if self.condensed:
            design = design.as_estimates(
                torch.block_diag(*map(self.condensed.covariances.get, subset))
            )
        elif self.noise is not None:
            cell = design.setting * len(self.model.responses) + design.response
            design = design.with_covariance(self.noise[cell[:, None], cell])
        return self.after(design)
