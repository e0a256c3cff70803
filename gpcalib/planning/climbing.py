"""BoTorch's gradient optimiser, kept from the user's units and the global generator."""

import warnings

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.exceptions import BotorchWarning
from botorch.optim import optimize_acqf
from torch import Tensor

from gpcalib.data.columns import Space
from gpcalib.numerics.parallel import LIBRARY_LOCK

__all__ = ["climb"]


class _OnUnitScale(AcquisitionFunction):
    """The optimiser's tolerances are absolute."""

    def __init__(self, inner: AcquisitionFunction, space: Space, unit: float) -> None:
        super().__init__(inner.model)
        self.inner, self.space, self.unit = inner, space, unit

    def forward(self, X: Tensor) -> Tensor:
        # Categories have no gradient, but the optimiser needs one even if there is nothing else.
        return self.inner(self.space.from_unit(X)) / self.unit + 0 * X.sum((-2, -1))


def climb(
    acquisition: AcquisitionFunction,
    space: Space,
    starts: Tensor,
    iterations: int,
    unit: float = 1.0,
) -> tuple[Tensor, float]:
    """The best point on the unit scale, and its value. Categories stay as they start.

    Args:
        starts: `restarts x q x columns`, on the unit scale.
        unit: the size of a typical value.
    """
    with LIBRARY_LOCK, torch.enable_grad(), warnings.catch_warnings():
        # A start that ends on a flat stretch only loses to the others.
        warnings.simplefilter("ignore", BotorchWarning)
        best, value = optimize_acqf(
            _OnUnitScale(acquisition, space, unit),
            torch.stack([0 * space.low, (space.high > space.low).to(space.low)]),
            q=starts.shape[1],
            num_restarts=len(starts),
            batch_initial_conditions=starts,
            options={"maxiter": iterations},
            retry_on_optimization_warning=False,
        )
    return best.detach(), float(value) * unit
