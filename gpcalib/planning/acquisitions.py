"""BoTorch acquisition functions of the covariance that an experiment is expected to leave."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.utils.transforms import concatenate_pending_points, t_batch_mode_transform
from torch import Tensor

from gpcalib.data.names import Names, check_choice, check_count
from gpcalib.data.tables import TableLike
from gpcalib.model.design import Design, Layout, check_side
from gpcalib.model.known_noise import NoiseCovariance
from gpcalib.numerics.batching import chunk_size, in_chunks
from gpcalib.numerics.progress import Progress
from gpcalib.numerics.random import resolve_seed, substream
from gpcalib.planning.criteria import Criterion, CriterionLike
from gpcalib.planning.experiments import Crossing, Experiment
from gpcalib.planning.forecast.forecaster import Forecaster, check_replicates
from gpcalib.planning.knowledge import Knowledge, ModelOrPosterior, Subset
from gpcalib.planning.lists import MeasurementList
from gpcalib.planning.screen.linearised import Linearised, require_slopes
from gpcalib.planning.screen.subsets import Screen

__all__ = [
    "DesignAcquisition",
    "MeasurementAcquisition",
    "ResponseSubsetAcquisition",
    "SubsetAcquisition",
]

_SCREEN_NODES = 256
_FIRST_WORK, _MOST_REPLICATES = 3e8, 512


class SubsetAcquisition(AcquisitionFunction):
    """The screen and the forecast of any subset of an experiment's items."""

    kind: str  # what the user calls an item

    def __init__(
        self,
        experiment: Experiment,
        criterion: CriterionLike,
        parameters: Names | None,
        method: str,
        replicates: int | None,
        seed: int | None,
        executor: Executor | None,
        X_pending: Tensor | None,
    ) -> None:
        super().__init__(experiment.model.emulator)
        self.experiment, self.criterion = experiment, Criterion(experiment, criterion, parameters)
        self.seed = resolve_seed(seed)
        self.replicates, self.whole_screen = check_replicates(replicates), None
        if method == "screen":
            require_slopes(experiment)
            everything = range(len(experiment.items))
            method, self.whole_screen = "bayes", self.screen(everything, _SCREEN_NODES)
        self.forecaster = Forecaster(
            experiment, self.criterion, method, self.seed, executor=executor
        )
        self.known: dict[Subset, float] = {}
        self.set_X_pending(X_pending)

    def screen(self, items: Sequence[int], nodes: int) -> Screen:
        """Cheap scores for the subsets of some items."""
        return Screen(self.experiment, self.criterion, items, nodes, substream(self.seed, 2))

    def evaluate(
        self,
        subsets: Sequence[Subset],
        progress: Progress,
        share: float = 1.0,
        error: Callable[[Subset], float] | None = None,
    ) -> list[float]:
        """Each subset's criterion. The other arguments are those of `Forecaster.refine`."""
        if self.whole_screen is not None:
            return self.whole_screen.local(subsets)
        forecaster = self.forecaster
        if self.replicates:
            forecaster.extend(dict.fromkeys(subsets, self.replicates), progress, share)
        else:
            firsts = {s: forecaster.affordable(s, _FIRST_WORK) for s in subsets}
            forecaster.refine(firsts, _MOST_REPLICATES, progress, share, error)
        return [forecaster.value(subset) for subset in subsets]

    @concatenate_pending_points
    @t_batch_mode_transform()
    def forward(self, X: Tensor) -> Tensor:
        experiment = self.experiment
        if X.shape[-1] != len(experiment.items):
            raise ValueError(
                f"X must have {len(experiment.items)} columns, one for each {self.kind}"
            )
        if not (((X.double() - 0.5).abs() - 0.5).abs() < 1e-6).all():
            raise ValueError(
                f"X must hold only 0 and 1, since no {self.kind} can be partly measured; "
                "use a discrete optimiser such as optimize_acqf_discrete"
            )
        masks = (X > 0.5).any(-2).reshape(-1, X.shape[-1]).tolist()
        subsets = [tuple(j for j, chosen in enumerate(mask) if chosen) for mask in masks]
        fresh = sorted(set(subsets) - set(self.known), key=lambda subset: (len(subset), subset))
        if fresh and not fresh[0]:
            self.known[fresh.pop(0)] = self.criterion.present(experiment, self.seed)
        self.known.update(zip(fresh, self.evaluate(fresh, Progress()), strict=True))
        self.forecaster.outcomes.clear()  # an optimiser may ask about thousands of masks
        values = torch.tensor([self.known[subset] for subset in subsets], dtype=torch.float64)
        return self.criterion.utility(values).to(X.device).view(X.shape[:-2])


class ResponseSubsetAcquisition(SubsetAcquisition):
    """−log(criterion) of the preposterior covariance (Eq. 10), over 0/1 masks `batch x q x m`.

    The `q` rows and any `X_pending` are joined, so one-hot rows give greedy selection. The empty
    mask has the present covariance's value. Every mask reads the same random numbers, and is
    computed once. A criterion that is a function is negated without the logarithm.

    Args:
        model, x, criterion, parameters, noise_covariance, executor: as in `select_responses`, which
            like the other planners is a search over this acquisition.
        method: `"bayes"`, `"modular"`, or `"screen"` for the far cheaper Fisher approximation.
        replicates: for each mask. By default up to 512, until its criterion is known to 4%.
    """

    kind = "response"

    def __init__(
        self,
        model: ModelOrPosterior,
        x: TableLike,
        *,
        criterion: CriterionLike = "trace",
        parameters: Names | None = None,
        method: str = "bayes",
        replicates: int | None = None,
        noise_covariance: NoiseCovariance = None,
        seed: int | None = 0,
        executor: Executor | None = None,
        X_pending: Tensor | None = None,
    ) -> None:
        experiment = Crossing(model, x, noise_covariance)
        super().__init__(
            experiment, criterion, parameters, method, replicates, seed, executor, X_pending
        )


class MeasurementAcquisition(SubsetAcquisition):
    """The same over any list of measurements: masks `batch x q x items`, in the order of `items`.

    Args:
        candidates: as in `select_measurements`, which is a search over this acquisition.
        method: `"bayes"`, or `"screen"` for the far cheaper Fisher approximation.
    """

    kind = "item"
    experiment: MeasurementList

    def __init__(
        self,
        model: ModelOrPosterior,
        candidates: TableLike,
        *,
        criterion: CriterionLike = "trace",
        parameters: Names | None = None,
        method: str = "bayes",
        replicates: int | None = None,
        seed: int | None = 0,
        executor: Executor | None = None,
        X_pending: Tensor | None = None,
    ) -> None:
        check_choice(method, ("bayes", "screen"), "method")
        experiment = MeasurementList(model, candidates)
        super().__init__(
            experiment, criterion, parameters, method, replicates, seed, executor, X_pending
        )

    @property
    def items(self) -> tuple[Hashable, ...]:
        """The `item` labels in order of appearance, or the row labels if there are none."""
        return self.experiment.offers.labels


class DesignAcquisition(AcquisitionFunction):
    """−log(criterion) of measuring `responses` at settings `batch x q x d`, in the user's units.

    The covariance is the screen's: (C⁻¹ + JᵀK⁻¹J)⁻¹ averaged over fixed draws of θ and φ. It is
    exact for a linear simulator with fixed hyperparameters, differentiable, and the same at every
    call. `X_pending` holds settings that will be measured as well. A category's column is rounded
    to a level's position, and has no gradient.

    Args:
        model, criterion, parameters: as in `select_responses`.
        nodes: how many draws to average over.
    """

    def __init__(
        self,
        model: ModelOrPosterior,
        responses: Names,
        *,
        criterion: CriterionLike = "trace",
        parameters: Names | None = None,
        nodes: int = 64,
        seed: int | None = 0,
        X_pending: Tensor | None = None,
    ) -> None:
        self.knowledge = knowledge = Knowledge(model)
        super().__init__(knowledge.model.emulator)
        self.space = knowledge.model.emulator.input_space
        self.subset = knowledge.locate_responses(responses)
        if not len(self.space):
            raise ValueError("the emulator has no inputs, so there are no settings to choose")
        require_slopes(knowledge, of_inputs=True)
        self.criterion = Criterion(knowledge, criterion, parameters)
        nodes = check_count(nodes, "nodes", 1, 65_536)
        self.draws, self.weight = knowledge.weighted_draws(nodes, resolve_seed(seed))
        self.set_X_pending(X_pending)

    @property
    def bounds(self) -> Tensor:
        """The simulated range of the inputs, for `optimize_acqf`."""
        return self.space.bounds

    @concatenate_pending_points
    @t_batch_mode_transform()
    def forward(self, X: Tensor) -> Tensor:
        if X.shape[-1] != len(self.space) or not X.isfinite().all():
            raise ValueError(
                f"X must be finite, with {len(self.space)} columns: {list(self.space.names)}"
            )
        designs = self.space.to_unit(X.to(self.space.low)).reshape(-1, 1, *X.shape[-2:])
        whole = self.knowledge.after(Design.crossing(designs[0], self.subset))
        check_side(len(whole.response))
        held = len(whole.response) ** 2 + self.model.cost(whole.x.shape[-2], whole.responses)
        step = chunk_size(len(self.draws["theta"]) * held // 4, designs.device)
        return self.criterion.utility(in_chunks(self._criterion, step, designs)).view(X.shape[:-2])

    def _criterion(self, designs: Tensor) -> Tensor:
        design = self.knowledge.after(Design.crossing(designs, self.subset))
        linearised = Linearised(self.knowledge, design, self.draws, self.criterion, self.weight)
        entries = torch.arange(len(design.response), device=designs.device)
        layout = Layout.of(design, linearised.likelihood.local, entries[None])
        return self.criterion(*linearised.forecast(layout)).squeeze(-1)
