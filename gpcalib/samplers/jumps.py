"""The density from which chains propose their jumps: a mixture, and a flow where that helps."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gpcalib.numerics.random import Stream
from gpcalib.samplers.exploration import Exploration
from gpcalib.samplers.flow import Flow
from gpcalib.samplers.mixture import Mixture, fit_mixture, resolve_modes

__all__ = ["Jumps"]

_EVEN_SHARE = 0.25  # of the mixture's proposals, which go to all the modes alike
_FLOW_SHARE = 0.85  # the rest keep the mixture's modes and heavy tails in play
_FLOW_DIMENSIONS = range(3, 80)  # in fewer a mixture serves, and in more neither does
_NUDGES = 0.2, 0.9  # the shortest and the longest, where 1 is a fresh draw
_MOST_KEPT, _MOST_PIECES = 2**14, 64  # of the latest evaluations, and the batches that hold them
_NEGLIGIBLE = 1e4  # nats below the highest density


class Jumps:
    """A mixture knows separate modes. A flow follows funnels and bends in many dimensions."""

    def __init__(self, exploration: Exploration, stream: Stream) -> None:
        self.exploration, self.stream, size = exploration, stream, len(exploration.main)
        self.modes = exploration.modes
        self.mixture = _with_fair_modes(exploration.draws, self.modes)
        self.flow: Flow | None = None
        self.may_flow = size in _FLOW_DIMENSIONS
        self.seen: list[Tensor] = []  # rows of the log density and the point

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Points, and which came from the flow."""
        points = self.mixture.sample(count, self.stream)
        flowed = self.stream.uniform(count) < _FLOW_SHARE * (self.flow is not None)
        if self.flow is not None:
            points[flowed] = self.flow.decode(self.stream.normal(*points[flowed].shape))
        return points, flowed

    def log_prob(self, points: Tensor) -> Tensor:
        if self.flow is None:
            return self.mixture.log_prob(points)
        return torch.logaddexp(
            self.mixture.log_prob(points) + math.log(1 - _FLOW_SHARE),
            self.flow.encode(points)[1] + math.log(_FLOW_SHARE),
        )

    def nudge(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Crank–Nicolson steps in the flow's scores, and Hastings's correction for them.

        They free a chain from a place that jumps seldom propose, and so seldom leave.
        """
        assert self.flow is not None
        scores, before = self.flow.encode(points)
        step = _NUDGES[0] + (_NUDGES[1] - _NUDGES[0]) * self.stream.uniform(len(points), 1)
        moved = self.flow.decode(
            (1 - step.square()).sqrt() * scores + step * self.stream.normal(*scores.shape)
        )
        return moved, before - self.flow.encode(moved)[1]

    def note(self, points: Tensor, log_density: Tensor) -> None:
        if self.may_flow:
            self.seen.append(torch.cat([log_density[:, None], points], -1))
            if len(self.seen) > _MOST_PIECES:
                self.seen = [torch.cat(self.seen)[-_MOST_KEPT:]]

    def refit_mixture(self, visited: Tensor) -> None:
        """The explored particles stay in, so that no mode is forgotten."""
        points = torch.cat([visited, self.exploration.draws])
        self.modes = resolve_modes(points, self.exploration.modes)
        self.mixture = _with_fair_modes(points, self.modes)

    def refit_flow(self, visited: Tensor, has_neck: bool) -> None:
        if self.may_flow:
            points, main = torch.cat([visited, self.exploration.draws]), self.exploration.main
            self._fit(self.flow or Flow(points, main, self.stream, apart=has_neck))

    def follow(self, visited: Tensor, *, anew: bool) -> None:
        """Refit to chains that have left the particles behind, perhaps from a fresh flow."""
        self.refit_mixture(visited)
        self.seen = [torch.cat(self.seen)[-_MOST_KEPT // 3 :]]
        if anew:
            self._fit(Flow(visited, self.exploration.main, self.stream, apart=True))
        assert self.flow is not None
        self._fit(self.flow)

    def _fit(self, flow: Flow) -> None:
        seen = torch.cat(self.seen)[-_MOST_KEPT:]
        seen = seen[seen[:, 1:].isfinite().all(-1)]
        flow.fit(seen[:, 1:], (seen[:, 0] - seen[:, 0].max()).clamp_min(-_NEGLIGIBLE))
        self.flow = flow

    def give_up_flow(self) -> None:
        self.flow, self.may_flow = None, False


def _with_fair_modes(points: Tensor, modes: Mixture) -> Mixture:
    """Where there are modes, each gets a fair trial however light the draws so far make it."""
    mixture = fit_mixture(points, modes)
    if len(modes) == 1:
        return mixture
    mode = modes.log_components(mixture.centre).argmax(-1)
    weight = mixture.log_weight.exp()
    even = weight / mode.bincount(weight)[mode] / len(mode.unique())
    return replace(mixture, log_weight=weight.lerp(even, _EVEN_SHARE).log())
