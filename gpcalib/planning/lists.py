"""An experiment whose items are any bundles of measurements, from a table."""

from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise

import pandas as pd
import torch
from torch import Tensor

from gpcalib.data.offers import read_offers
from gpcalib.data.tables import TableLike
from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.model.design import Design
from gpcalib.planning.experiments import Experiment, check_rows
from gpcalib.planning.knowledge import ModelOrPosterior, Subset

__all__ = ["MeasurementList"]

_LONG = 24  # settings of one response in one item; a plan may hold many such curves


class MeasurementList(Experiment):
    """Repeats within an item are one entry, and a long curve is a few."""

    def __init__(self, source: ModelOrPosterior, candidates: TableLike) -> None:
        super().__init__(source)
        emulator = self.model.emulator
        check_rows(len(candidates) if isinstance(candidates, pd.DataFrame) else 0, "candidates")
        self.offers = offers = read_offers(candidates, emulator.input_space, emulator.responses)
        self.items = tuple(map(str, offers.labels))
        variance = (offers.sd / emulator.scale[offers.response]).square().nan_to_num()
        # A series is the readings of one response in one item, that have one sd.
        series, of_row = distinct_rows(torch.stack([offers.item, offers.response, variance], -1))
        rows = torch.cat([of_row[:, None], emulator.input_space.to_unit(offers.x)], -1)
        entries, entry = distinct_rows(rows)
        counts = entries[:, 0].long().bincount().tolist()
        parts = list(torch.cat([entries, entry.bincount()[:, None]], -1).split(counts))
        self._covariances: dict[int, Tensor] = {}
        for number in (number for number, count in enumerate(counts) if count > _LONG):
            x, response = offers.x[of_row == number], int(series[number, 1])
            if found := self._condensed(x, counts[number], [response], _LONG):
                self._covariances[number] = covariance = found.covariances[response]
                columns = parts[number][: len(covariance), :1], found.settings
                parts[number] = torch.cat([*columns, 1 / covariance.diagonal()[:, None]], -1)
        entries = torch.cat(parts)
        self._series, self._repeats = entries[:, 0].long(), entries[:, -1]
        self._x, self._setting = distinct_rows(entries[:, 1:-1])
        item, response, self._variance = series[self._series].mT
        self._response, self.lengths = response.long(), item.long().bincount().tolist()
        self._entries = [range(*ends) for ends in pairwise(accumulate(self.lengths, initial=0))]
        self.shares_noise = bool(self._covariances)

    def label(self, subset: Subset) -> tuple[Hashable, ...]:
        return tuple(self.offers.labels[j] for j in subset)

    def rows(self, subset: Subset) -> pd.DataFrame:
        """Of the user's table."""
        item = self.offers.item
        return self.offers.table[torch.isin(item, item.new_tensor(subset)).cpu().numpy()]

    def _entries_of(self, subset: Sequence[int]) -> Tensor:
        return self._series.new_tensor([row for item in subset for row in self._entries[item]])

    def responses(self, subset: Subset) -> Subset:
        return tuple(self._response[self._entries_of(subset)].unique().tolist())

    def design(self, subset: Sequence[int]) -> Design:
        rows = self._entries_of(subset)
        used, setting = self._setting[rows].unique(return_inverse=True)
        repeats, series = self._repeats[rows], self._series[rows]
        known = self._variance[rows] / repeats
        design = Design(self._x[used], self._response[rows], setting, repeats, known, repeats - 1)
        if condensed := self._covariances.keys() & series.tolist():
            covariance = (1 / repeats).diag()
            for number in condensed:
                own = (series == number).nonzero()
                covariance[own, own.mT] = self._covariances[number]
            design = design.as_estimates(covariance)
        return self.after(design)
