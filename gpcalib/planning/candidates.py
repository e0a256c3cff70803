"""What may be bought. An item is one response at all the planned settings, and has a cost."""

import math
from collections.abc import Iterator, Sequence
from numbers import Real

from gpcalib.data.names import Names, check_count, listing, locate
from gpcalib.data.tables import PerName, by_name
from gpcalib.planning.knowledge import Subset

__all__ = ["MAX_SIZE", "Candidates"]

MAX_SIZE = 100


class Candidates:
    """Subsets of exactly `size` within any budget; with no size, those that use up the budget."""

    def __init__(
        self,
        names: Sequence[str],
        size: int | None = None,
        costs: PerName[float] = None,
        budget: float | None = None,
        required: Names = (),
        excluded: Names = (),
        largest: int | None = None,
    ) -> None:
        self.names, self.priced = names, costs is not None
        self.required = tuple(sorted(locate(required, names, "required", "response")))
        barred = set(locate(excluded, names, "excluded", "response"))
        if both := [names[j] for j in self.required if j in barred]:
            raise ValueError(f"{listing(both)} is both required and excluded")
        self.items = [j for j in range(len(names)) if j not in barred]
        if not self.items:
            raise ValueError("excluded leaves no response to measure")
        self.costs = by_name(1.0 if costs is None else costs, names, "costs", "response")
        for j in self.items:
            if not isinstance(self.costs[j], Real) or not 0 <= self.costs[j] < math.inf:
                raise ValueError(
                    f"costs needs a non-negative number for {names[j]!r}, not {self.costs[j]!r}"
                )
        if size is None and budget is None:
            raise ValueError("give a size, a budget, or both")
        if budget is not None and not (isinstance(budget, Real) and budget >= 0):
            raise ValueError(f"budget must be a non-negative number, not {budget!r}")
        least = max(1, len(self.required))
        self.size = (
            None
            if size is None
            else check_count(size, "size", least, min(len(self.items), MAX_SIZE))
        )
        # The slack lets 0.1 + 0.2 meet a budget of 0.3.
        self.budget = math.inf if budget is None else budget * (1 + 1e-9)
        self.optional = sorted(set(self.items) - set(self.required), key=self.costs.__getitem__)
        cheapest = self.cost(
            (*self.required, *self.optional[: (self.size or least) - len(self.required)])
        )
        if cheapest > self.budget:
            raise ValueError(
                f"budget {budget:g} is too small: the cheapest choice costs {cheapest:g}"
            )

        self.largest = self.size or max(largest or MAX_SIZE, least)
        cheap = (*self.required, *self.optional)[: MAX_SIZE + 1]
        if not (size or largest) and len(cheap) > MAX_SIZE and self.cost(cheap) <= self.budget:
            raise ValueError(f"budget {budget:g} buys more than the limit of {MAX_SIZE} responses")

    def cost(self, subset: Subset) -> float:
        return float(sum(self.costs[j] for j in subset))

    def label(self, subset: Subset) -> tuple[str, ...]:
        return tuple(self.names[j] for j in subset)

    def viable(self, subset: Subset) -> bool:
        """Whether the subset is, or can be filled up to, an allowed one."""
        short = (self.size or len(subset)) - len(subset)
        if len(subset) > self.largest or self.budget == math.inf:
            return len(subset) <= self.largest
        filling = [j for j in self.optional[: len(subset) + short] if j not in subset][:short]
        return self.cost((*subset, *filling)) <= self.budget

    def additions(self, subset: Subset, after: int = -1) -> Iterator[Subset]:
        grown = (
            tuple(sorted((*subset, j))) for j in self.optional if j > after and j not in subset
        )
        return filter(self.viable, grown)

    def complete(self, subset: Subset) -> bool:
        return len(subset) == self.size if self.size else not any(self.additions(subset))

    def walk(self, subset: Subset | None = None, after: int = -1) -> Iterator[Subset]:
        """Every viable subset, once."""
        subset = self.required if subset is None else subset
        yield subset
        if len(subset) < self.largest:
            for grown in self.additions(subset, after):
                yield from self.walk(grown, (set(grown) - set(subset)).pop())

    def neighbours(self, subset: Subset) -> Iterator[Subset]:
        """One exchange away. Under a budget alone, also one more, or one in place of two."""
        optional = [j for j in subset if j not in self.required]
        removals = [{j} for j in optional]
        if self.size is None:
            removals += [set(), *({i, j} for i in optional for j in optional if i < j)]
        for removed in removals:
            yield from self.additions(tuple(j for j in subset if j not in removed))
