"""The regression mean h(z)B of Eq. 2."""

import torch
from gpytorch.means import Mean
from torch import Tensor

__all__ = ["RegressionMean", "regression_basis"]


def regression_basis(kind: str, points: Tensor) -> Tensor:
    """h at `... x n x d` points: a constant, followed by the coordinates if `kind` is linear."""
    if kind not in ("constant", "linear"):
        raise ValueError(f"mean must be 'constant' or 'linear', not {kind!r}")
    ones = points.new_ones(*points.shape[:-1], 1)
    return ones if kind == "constant" else torch.cat([ones, points], -1)


class RegressionMean(Mean):
    """h(z)B for `... x n x d` inputs, as `... x n x m`; B is the parameter `coefficients`."""

    def __init__(
        self,
        num_inputs: int,
        num_responses: int,
        kind: str = "constant",
        *,
        batch_shape: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        self.kind = kind
        terms = regression_basis(kind, torch.empty(1, num_inputs)).shape[-1]
        start = torch.zeros(*batch_shape, terms, num_responses)
        self.coefficients = torch.nn.Parameter(start)

    def forward(self, x: Tensor) -> Tensor:
        return regression_basis(self.kind, x) @ self.coefficients.to(x)
