"""BoTorch acquisition functions of the covariance that an experiment is expected to leave."""

from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.utils.transforms import concatenate_pending_points, t_batch_mode_transform
from torch import Tensor

from gpcalib.calibration.likelihood import check_side
from gpcalib.calibration.measurements import Design
from gpcalib.data.names import check_count
from gpcalib.data.tables import TableLike
from gpcalib.numerics.batching import chunk_size
from gpcalib.numerics.random import resolve_seed
from gpcalib.planning.criteria import Criterion, CriterionLike
from gpcalib.planning.experiment import Experiment, Knowledge, Source
from gpcalib.planning.linearised import Linearised, require_slopes
from gpcalib.planning.screen import Screen
from gpcalib.planning.study import Study, Subset, check_replicates

__all__ = ["DesignAcquisition", "ResponseSubsetAcquisition"]


class ResponseSubsetAcquisition(AcquisitionFunction):
    """−log(criterion) of the preposterior covariance (Eq. 10), over 0/1 masks `batch x q x m`.

    The `q` rows and any `X_pending` are joined, so one-hot rows give greedy selection. The empty
    mask has the present covariance's value. Every mask reads the same random numbers, and is
    computed once. A criterion that is a function is negated without the logarithm.

    Args:
        model, x, criterion, parameters: as in `select_responses`.
        method: `"bayes"`, `"modular"`, or `"screen"` for the far cheaper Fisher approximation.
    """

    def __init__(
        self,
        model: Source,
        x: TableLike,
        *,
        criterion: CriterionLike = "trace",
        parameters: Any = None,
        method: str = "bayes",
        replicates: int = 400,
        seed: int | None = 0,
        X_pending: Tensor | None = None,
    ) -> None:
        experiment, seed = Experiment(model, x), resolve_seed(seed)
        super().__init__(experiment.model.emulator)
        self.criterion = Criterion(experiment, criterion, parameters)
        self.replicates = check_replicates(replicates) or 400
        self.study = Study(
            experiment, self.criterion, "bayes" if method == "screen" else method, seed
        )
        if method == "screen":
            require_slopes(experiment)
        everything = range(len(experiment.model.responses))
        self.screen = (
            Screen(experiment, self.criterion, everything, 256, seed)
            if method == "screen"
            else None
        )
        self.values: dict[Subset, float] = {}
        self.set_X_pending(X_pending)

    @concatenate_pending_points
    @t_batch_mode_transform()
    def forward(self, X: Tensor) -> Tensor:
        experiment = self.study.experiment
        if X.shape[-1] != len(experiment.model.responses):
            raise ValueError(
                f"X must have {len(experiment.model.responses)} columns, one for each response"
            )
        if not (((X.double() - 0.5).abs() - 0.5).abs() < 1e-6).all():
            raise ValueError(
                "X must hold only 0 and 1, since a response cannot be partly measured; "
                "use a discrete optimiser such as optimize_acqf_discrete"
            )
        masks = (X > 0.5).any(-2).reshape(-1, X.shape[-1]).tolist()
        subsets = [tuple(j for j, chosen in enumerate(mask) if chosen) for mask in masks]
        fresh = sorted(set(subsets) - set(self.values), key=lambda subset: (len(subset), subset))
        if fresh and not fresh[0]:
            self.values[fresh.pop(0)] = self.criterion.present(experiment, self.study.seed)
        if self.screen is not None:
            self.values.update(zip(fresh, self.screen.local(fresh), strict=True))
        else:
            self.study.extend(fresh, self.replicates)
            self.values.update({subset: self.study.value(subset) for subset in fresh})
            self.study.outcomes.clear()
        values = torch.tensor([self.values[subset] for subset in subsets], dtype=torch.float64)
        return self.criterion.utility(values).to(X.device).view(X.shape[:-2])


class DesignAcquisition(AcquisitionFunction):
    """−log(criterion) of measuring `responses` at settings `batch x q x d`, in the user's units.

    The covariance is the screen's: (C⁻¹ + JᵀK⁻¹J)⁻¹ averaged over fixed draws of θ and φ. It is
    exact for a linear simulator with fixed hyperparameters, differentiable, and the same at every
    call. `X_pending` holds settings that will be measured as well.

    Args:
        model, criterion, parameters: as in `select_responses`.
        nodes: how many draws to average over.
    """

    def __init__(
        self,
        model: Source,
        responses: Any,
        *,
        criterion: CriterionLike = "trace",
        parameters: Any = None,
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
        self.draws = knowledge.draw(check_count(nodes, "nodes", 1, 65_536), resolve_seed(seed))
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
        values = torch.cat([self._criterion(piece) for piece in designs.split(step)])
        return self.criterion.utility(values).view(X.shape[:-2])

    def _criterion(self, designs: Tensor) -> Tensor:
        design = self.knowledge.after(Design.crossing(designs, self.subset))
        linearised = Linearised(self.knowledge, design, self.draws, self.criterion)
        likelihood = linearised.likelihood
        layout = likelihood.layout_of(
            torch.arange(len(design.response), device=designs.device)[None]
        )
        return self.criterion(*linearised.forecast(layout)).squeeze(-1)
