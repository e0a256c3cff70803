"""What the likelihood asks of an emulator: a mean and a covariance at a batch of θ."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gpcalib.data.columns import Outputs, Space, name_mask
from gpcalib.data.names import listing
from gpcalib.emulation.gaussian_model import GaussianModel
from gpcalib.kernels.kronecker import Cells, kronecker, outer, take
from gpcalib.numerics.differences import Steps
from gpcalib.numerics.linalg import eye_like
from gpcalib.numerics.random import sobol

__all__ = ["Emulator", "Moments", "Moves", "beside"]


class Moments(NamedTuple):
    """k standardised responses at n points. With no covariance given, they are known exactly."""

    mean: Tensor  # ... x k x n
    sigma: Tensor | None = None  # with the next two, the arguments of `kronecker`
    spatial: Tensor | None = None
    group: Tensor | None = None
    dense: Tensor | None = None  # ... x kn x kn, response by response
    stretch: Tensor | None = None  # ... x k x n: multiplies the errors that `sigma` describes

    def averaged(self, mean: Tensor) -> "Moments":
        """About the typical covariance of a batch of θ, with another mean."""
        spatial, dense, stretch = (
            part if part is None else part.mean(0)
            for part in (self.spatial, self.dense, self.stretch)
        )
        return self._replace(mean=mean, spatial=spatial, dense=dense, stretch=stretch)

    def covariance(self, rows: Cells, columns: Cells) -> Tensor:
        """`... x blocks x side x side'`, where the batch dimensions may be missing."""
        if self.sigma is not None and self.spatial is not None:
            product = kronecker(self.sigma, self.spatial, rows, columns, self.group)
            return product if self.stretch is None else product * outer(self.stretch, rows, columns)
        if self.dense is None:
            return self.mean.new_zeros(*rows.response.shape, columns.response.shape[-1])
        k, n = self.mean.shape[-2:]
        row, column = (cells.response * n + cells.setting for cells in (rows, columns))
        return take(self.dense.flatten(-2), row[..., None] * (k * n) + column[:, None])


class Moves(NamedTuple):
    """The parameters by which slopes are wanted, and every parameter's finite difference."""

    parameters: list[int]
    step: Tensor  # ... x r, on the unit scale


def beside(x: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
    """`x` and `theta` with all but their last dimensions broadcast."""
    shape = torch.broadcast_tensors(x.sum(-1), theta.sum(-1))[0].shape
    return x.expand(*shape, -1), theta.expand(*shape, -1)


class Emulator(GaussianModel):
    """A simulator's responses, as a BoTorch `Model` over the columns `[x, θ]`.

    Attributes:
        input_space, parameter_space: the names and simulated ranges of x and θ.
        responses: the responses' names.
        centre, scale: each response's mean and spread, which standardise it.
        groups: lists of response positions; errors in different groups are independent.
        log_responses: the names of those on a log scale, which are known to be positive.
        stated_log: the columns that the user put on a log scale.
    """

    log_responses: tuple[str, ...] = ()
    stated_log: tuple[str, ...] = ()

    def __init__(
        self,
        input_space: Space,
        parameter_space: Space,
        outputs: Outputs,
        groups: list[list[int]],
    ) -> None:
        super().__init__()
        self.input_space, self.parameter_space = input_space, parameter_space
        self.outputs, self.groups = outputs, groups
        self.bounds = torch.cat([input_space.bounds, parameter_space.bounds], -1)

    @property
    def is_log(self) -> Tensor:
        return name_mask(self.responses, self.log_responses, self.scale)

    @property
    def exact(self) -> bool:
        """Whether `moments` has no covariance."""
        return False

    @property
    def steps(self) -> Steps | None:
        """For finite differences on the unit scale, where the responses may not be smooth."""
        return None

    @abstractmethod
    def moments(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], *, nugget: bool = True
    ) -> Moments:
        """At `... x n x d` and `... x (n or 1) x r`, both on the unit scale.

        With `nugget`, which needs one θ for all n, the covariance includes any variation that is
        too rough to emulate.
        """

    def mean(self, x: Tensor, theta: Tensor, responses: Sequence[int]) -> Tensor:
        """`moments(...).mean`, where that can be had for less."""
        return self.moments(x, theta, responses).mean

    def slopes(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], mean: Tensor, moves: Moves
    ) -> Tensor:
        """Of the `mean` at one θ, by each parameter that `moves`: `... x moves x k x n`."""
        step = moves.step.unsqueeze(-2)
        step = torch.where(theta + step > 1, -step, step).mT  # the source may be undefined beyond
        moved = (theta + step * eye_like(theta))[..., moves.parameters, None, :]
        ahead = self.mean(x if x.dim() == 2 else x.unsqueeze(-3), moved, responses)
        change = (ahead - mean.unsqueeze(-3)).nan_to_num(0, 0, 0)
        return change / step[..., moves.parameters, :, None]

    def spread_points(self, count: int) -> Tensor:
        """Always the same ones, spread evenly over the simulated ranges, on the unit scale."""
        points = sobol(count, self.bounds.shape[-1], seed=0).to(self.scale)
        return points * (self.bounds[1] > self.bounds[0])

    @torch.no_grad()
    def survey(self, count: int = 1024) -> Tensor:
        """The standardised mean at `spread_points`, `count x m`."""
        x, theta = self.spread_points(count).unsqueeze(-2).tensor_split([len(self.input_space)], -1)
        return self.mean(x, theta, range(self.num_outputs)).squeeze(-1)

    def private_copy(self) -> Self:
        """Like `own_copy`, but it shares no parameter that a user could edit in place."""
        return self.own_copy()

    def check_unchanged(self) -> None:
        """Raise if the responses are no longer what they were when the emulator was made."""

    def _move(self, device: torch.device) -> None:
        super()._move(device)
        self.input_space, self.parameter_space = (
            space.to(device) for space in (self.input_space, self.parameter_space)
        )

    def cost(self, settings: int, responses: Sequence[int]) -> int:
        """Roughly how many values `moments` holds for each θ, which sets the size of a chunk."""
        return settings * (len(responses) + self.bounds.shape[-1])

    def mean_cost(self, settings: int, responses: Sequence[int]) -> int:
        """The same for `mean`."""
        return self.cost(settings, responses)

    def work(self, settings: int, responses: Sequence[int]) -> float:
        """Roughly the time of `moments` for each θ, in that of handling one matrix entry."""
        return self.cost(settings, responses)

    def mean_work(self, settings: int, responses: Sequence[int]) -> float:
        """The same for `mean`, or for each of the `slopes`."""
        return self.mean_cost(settings, responses)

    def noise_variance(self) -> Tensor:
        return torch.zeros_like(self.scale)

    def joint(self, X: Tensor, responses: Sequence[int]) -> tuple[Tensor, Tensor]:
        moments = self.moments(*self.split(X), responses, nugget=False)
        cells = Cells.interleaved(len(responses), X.shape[-2], X.device)
        outputs = self.outputs.select(list(responses) * X.shape[-2])
        mean = outputs.from_unit(cells.read(moments.mean).squeeze(-2))
        covariance = outputs.covariance_from_unit(moments.covariance(cells, cells).squeeze(-3))
        return mean, covariance.expand(*mean.shape, -1)

    def split(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Columns `[x, θ]` in the user's units, as x and θ on the unit scale."""
        x, theta = X.split([len(self.input_space), len(self.parameter_space)], -1)
        return self.input_space.to_unit(x), self.parameter_space.to_unit(theta)

    def __repr__(self) -> str:
        log = self.input_space.log + self.parameter_space.log + self.log_responses
        return (
            f"{type(self).__name__}(inputs=[{listing(self.input_space.names)}], "
            f"parameters=[{listing(self.parameter_space.names)}], "
            f"responses=[{listing(self.responses)}]{f', log=[{listing(log)}]' if log else ''})"
        )
