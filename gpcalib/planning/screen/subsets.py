"""Cheap scores for many subsets, which decide the few that get a full forecast."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate, chain, groupby, pairwise

import torch
from torch import Tensor

from gpcalib.kernels.kronecker import Cells
from gpcalib.model import cost
from gpcalib.model.design import Layout
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import chunk_size, in_chunks
from gpcalib.numerics.linalg import LOG2_E
from gpcalib.numerics.parallel import checkpoint, run_tasks
from gpcalib.planning.criteria import Criterion
from gpcalib.planning.experiments import Crossing, Experiment
from gpcalib.planning.knowledge import Subset
from gpcalib.planning.screen.linearised import Linearised

__all__ = ["Screen"]

_CLOUD = 256
_HELD_VALUES = 2**24


class Screen:
    """Two views of a subset of the `candidates`, each a value of the criterion.

    `local` adds the expected Fisher information to the present precision, inverts, and averages
    over θ and φ. It cannot see distant θ that give the same responses, so `confusion` measures how
    far θ lies from those other draws whose responses look most like its own.
    """

    def __init__(
        self,
        experiment: Experiment,
        criterion: Criterion,
        candidates: Sequence[int],
        nodes: int,
        seed: int,
    ) -> None:
        self.experiment, self.criterion, self.seed = experiment, criterion, seed
        ends = accumulate((experiment.lengths[j] for j in candidates), initial=experiment.side(()))
        self.entries = {j: range(*own) for j, own in zip(candidates, pairwise(ends), strict=True)}
        self.design = experiment.design(candidates)
        held = experiment.model.emulator.cost(self.design.x.shape[-2], self.design.responses)
        self.nodes = min(nodes, max(2, _HELD_VALUES // held))
        values, weight = experiment.weighted_draws(self.nodes, seed)
        with torch.no_grad():
            self.linearised = Linearised(experiment, self.design, values, criterion, weight)

    def local(self, subsets: Sequence[Subset]) -> list[float]:
        return self._score(
            subsets, lambda layout: self.criterion(*self.linearised.forecast(layout)), 0
        )

    def confusion(self, subsets: Sequence[Subset]) -> list[float]:
        theta, means, typical = self._cloud
        likelihood, past = self.linearised.likelihood, self.experiment.past_entries
        grid = self.linearised.grid
        central = grid.at(
            typical["theta"], grid.moments.averaged(likelihood.simulate(typical["theta"]).simulated)
        )

        def score(layout: Layout) -> Tensor:
            responses = layout.read(means)
            errors = likelihood.gaussian(typical, central, layout)
            white = errors.whiten(responses.movedim(0, -1))[:, past:].mT
            closeness = torch.cdist(white, white).square_().mul_(-0.25 * LOG2_E)
            closeness.diagonal(dim1=-2, dim2=-1).fill_(-torch.inf)
            weight = closeness.sub_(closeness.amax(-1, keepdim=True)).clamp_min_(-300).exp2_()
            weight /= weight.sum(-1, keepdim=True)
            mixed = theta.mT @ (weight @ theta)
            covariance = (theta.mT * (1 + weight.sum(-2, keepdim=True))) @ theta - mixed - mixed.mT
            covariance = covariance / (2 * len(theta))
            if self.criterion.predicts:
                return self.criterion(*self.linearised.forecast(layout, covariance))
            return self.criterion(covariance, None)

        return self._score(subsets, score, len(theta) ** 2)

    @cached_property
    @torch.no_grad()
    def _cloud(self) -> tuple[Tensor, Tensor, Values]:
        """Scaled draws of θ, the responses at them, and the median of every unknown."""
        likelihood, values = self.linearised.likelihood, self.experiment.draw(_CLOUD, self.seed)
        typical = {name: v.median(0).values if v.dim() > 1 else v for name, v in values.items()}
        means = in_chunks(
            likelihood.mean, cost.chunk(likelihood), typical | {"theta": values["theta"]}
        )
        return self.experiment.scaled(values["theta"]), means.nan_to_num(), typical

    def _score(
        self, subsets: Sequence[Subset], score: Callable[[Layout], Tensor], held: int
    ) -> list[float]:
        experiment = self.experiment

        @torch.no_grad()
        def run(batch: list[Subset]) -> list[float]:
            checkpoint()
            return score(self._layout(batch)).tolist()

        tasks, ordered = [], sorted(subsets, key=experiment.side)
        for _, alike in groupby(ordered, experiment.side):
            members = list(alike)
            experiment.check_size(members[0])
            size = held + self.nodes * experiment.matrix_size(members[0])
            step = chunk_size(size // 2, self.design.x.device)
            tasks += [partial(run, members[i : i + step]) for i in range(0, len(members), step)]
        values = dict(zip(ordered, chain(*run_tasks(tasks)), strict=True))
        return [values[subset] for subset in subsets]

    def _layout(self, subsets: list[Subset]) -> Layout:
        """One block for each subset."""
        experiment, past = self.experiment, range(self.experiment.past_entries)
        entries = self.design.response.new_tensor(
            [[*chain(past, *map(self.entries.__getitem__, subset))] for subset in subsets]
        )
        layout = Layout.of(self.design, self.linearised.likelihood.local, entries)
        if past or not isinstance(experiment, Crossing):
            return layout
        n = len(experiment.settings)
        return layout._replace(cells=Cells.crossing(layout.cells.response[:, ::n], n))
