"""Which subsets of an experiment's items may be bought, and what each costs."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

from gpcalib.data.names import Names, check_count, listing, locate
from gpcalib.data.tables import PerName, by_name
from gpcalib.planning.knowledge import Subset

__all__ = ["MAX_SIZE", "Candidates", "check_cost"]

MAX_SIZE = 100
_SLACK = 1 + 1e-9  # lets 0.1 + 0.2 meet a budget of 0.3


def check_cost(cost: Any, name: str, argument: str) -> None:
    if not isinstance(cost, Real) or not 0 <= float(cost) < math.inf:
        raise ValueError(f"{argument} needs a non-negative number for {name!r}, not {cost!r}")


class Candidates:
    """Subsets of exactly `size` within any budget; with no size, those that use up the budget.

    Args:
        installs: for each item, the sensors that it needs and what each costs, once.
        kind: what the user calls an item.
    """

    def __init__(
        self,
        names: Sequence[str],
        size: int | None = None,
        costs: PerName[float] = None,
        budget: float | None = None,
        required: Names = (),
        excluded: Names = (),
        largest: int | None = None,
        installs: Sequence[Mapping[str, float]] = (),
        kind: str = "response",
    ) -> None:
        self.names, self.installs = names, installs
        self.priced = costs is not None or bool(installs)
        self.required = tuple(sorted(locate(required, names, "required", kind)))
        barred = set(locate(excluded, names, "excluded", kind))
        if both := [names[j] for j in self.required if j in barred]:
            raise ValueError(f"{listing(both)} is both required and excluded")
        self.items = [j for j in range(len(names)) if j not in barred]
        if not self.items:
            raise ValueError(f"excluded leaves no {kind} to measure")
        self.costs = by_name(1.0 if costs is None else costs, names, "costs", kind)
        for j in self.items:
            check_cost(self.costs[j], names[j], "costs")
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
        self.budget = math.inf if budget is None else budget * _SLACK
        self.optional = sorted(set(self.items) - set(self.required), key=self.costs.__getitem__)
        if (cheapest := self.cost(self.cheapest(self.size or least))) > self.budget:
            raise ValueError(
                f"budget {budget:g} is too small: the cheapest choice costs {cheapest:g}"
            )

        self.largest = self.size or max(largest or MAX_SIZE, least)
        cheap = () if size or largest else self.cheapest(MAX_SIZE + 1)
        if len(cheap) > MAX_SIZE and self.cost(cheap) <= self.budget:
            raise ValueError(f"budget {budget:g} buys more than the limit of {MAX_SIZE} {kind}s")

    def among(self, items: Iterable[int], required: Subset | None = None) -> "Candidates":
        """The same choice, where only these and the required ones are on offer."""
        twin = copy.copy(self)
        twin.required = self.required if required is None else required
        twin.items = sorted({*items, *twin.required})
        twin.optional = sorted(set(twin.items) - set(twin.required), key=self.costs.__getitem__)
        return twin

    def within(self, budget: float) -> "Candidates":
        twin = copy.copy(self)
        twin.budget = budget * _SLACK
        return twin

    def cost(self, subset: Subset) -> float:
        total = float(sum(map(self.costs.__getitem__, subset)))
        if not self.installs:
            return total
        return total + sum({n: c for j in subset for n, c in self.installs[j].items()}.values())

    def cheapest(self, size: int) -> Subset:
        """The required items, filled up to `size` for as little as can readily be found."""
        alike: dict[frozenset[str], list[int]] = {}  # those with the same sensors, cheapest first
        for j in self.optional:
            alike.setdefault(frozenset(self.installs[j] if self.installs else ()), []).append(j)
        short = size - len(self.required)
        # A sensor that is dear to install may repay it, which adding one at a time would not see.
        found = [(*self.required, *own[:short]) for own in alike.values() if len(own) >= short]
        greedy = self.required
        while len(greedy) < size and (queues := [own for own in alike.values() if own]):
            greedy += (min(queues, key=lambda own: self.cost((*greedy, own[0]))).pop(0),)
        return tuple(sorted(min([greedy, *found], key=self.cost)))

    def label(self, subset: Subset) -> tuple[str, ...]:
        return tuple(self.names[j] for j in subset)

    def viable(self, subset: Subset) -> bool:
        """Whether the subset is allowed, or might be filled up to one that is."""
        short = (self.size or len(subset)) - len(subset)
        if len(subset) > self.largest or self.budget == math.inf:
            return len(subset) <= self.largest
        filling = [j for j in self.optional[: len(subset) + short] if j not in subset][:short]
        return self.cost(subset) + sum(self.costs[j] for j in filling) <= self.budget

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
