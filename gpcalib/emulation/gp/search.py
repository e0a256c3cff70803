"""The search for length scales and nuggets, and for which responses should share them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gpcalib.emulation.gp.families import Family
from gpcalib.emulation.gp.process import Process, loss_and_gradient
from gpcalib.emulation.gp.runs import Runs
from gpcalib.numerics.batching import chunk_size
from gpcalib.numerics.linalg import pivots
from gpcalib.numerics.optimise import minimise
from gpcalib.numerics.parallel import run_tasks

__all__ = ["MAX_STORED", "Search"]

MAX_STORED = 2**29
"""The most values in all the groups' factors."""
NUGGET_FLOOR = 1e-10
_NUGGET_STARTS = (1e-8, 1e-3, 1e-1)
_PILOT_RUNS = 256
_MANY_RESPONSES, _ALIKE = 24, 0.01  # the second is the variance that some others leave in one
_NUGGET_CEILING = 100.0  # times the signal's variance: a response that is all noise
_NUGGET_PENALTY = 0.1  # nats for each e-fold


@dataclass(frozen=True)
class Search:
    """Fits on a pilot subset of the runs from several starts, then polishes on all of them.

    Args:
        nugget: a fixed ratio to R's diagonal, or `None` to estimate it.
        plain: maximise Eq. 4 itself. Otherwise Σ is taken as diagonal while searching, so that a
            nearly singular Σ cannot steer it, and the hyperparameters have weak priors.
    """

    family: Family
    nugget: float | None
    plain: bool
    on_done: Callable[[], object] = lambda: None

    def log_prior(self, raw: Tensor) -> Tensor:
        """The nugget's prior leans gently to a simulator that can be interpolated."""
        return self.family.log_prior(raw[..., :-1]) - _NUGGET_PENALTY * raw[..., -1]

    def bounds(self, like: Tensor) -> tuple[Tensor, Tensor]:
        lower = like.new_full(like.shape[-1:], self.family.lower)
        upper = like.new_full(like.shape[-1:], self.family.upper)
        ends = (
            (NUGGET_FLOOR, _NUGGET_CEILING) if self.nugget is None else (self.nugget, self.nugget)
        )
        lower[-1], upper[-1] = (math.log(max(end, NUGGET_FLOOR)) for end in ends)
        return lower, upper

    def fit(self, runs: Runs, sharing: str) -> list[tuple[list[int], Tensor]]:
        """Groups of `runs.y`'s columns, each with its hyperparameters.

        `sharing` is `"shared"`, `"separate"` or `"auto"`.
        """
        count = runs.y.shape[-1]
        sharing = "shared" if count == 1 else sharing
        pilot = _pilot(runs)
        starts = self.starts(runs.y)
        table = self._losses(pilot, starts)
        side = max(len(pilot.theta), len(pilot.x))
        found = []  # few runs have many local optima and are cheap to fit, so they get more tries
        if sharing != "separate":
            tries = 12 if side <= 50 else 6 if side <= 100 else 3
            best = table.sum(-1).argsort()[:tries]
            found.append(self._best_of(pilot, starts[best].unsqueeze(0)))
        if sharing != "shared":
            tries = 4 if side <= 50 else 2 if side <= 150 else 1
            some = _representatives(pilot.y) if sharing == "auto" else slice(None)
            best = table.argsort(0)[:tries].mT[some]
            found.append(
                self._best_of(pilot._replace(y=pilot.y.mT[some].unsqueeze(-1)), starts[best])
            )
        candidates, curvature = (torch.cat(part) for part in zip(*found, strict=True))

        if sharing == "auto":
            occam = candidates.shape[-1] / 2 * math.log(runs.dof)
            choice = _assign(
                self._losses(runs, candidates), occam, MAX_STORED // len(runs.theta) ** 2
            )
        else:
            choice = torch.arange(count) * (sharing == "separate")
        groups, tasks = [], []
        for chosen in choice.unique():
            columns = (choice == chosen).nonzero().squeeze(-1).tolist()
            growth = runs.dof / pilot.dof
            own = runs._replace(y=runs.y[:, columns])
            guess = candidates[chosen][None], growth * curvature[chosen][None]
            groups.append(columns)
            tasks.append(partial(self._descend, own, *guess))
        polished = run_tasks(tasks, on_done=self.on_done)
        return [(columns, raw[0]) for columns, (raw, _, _) in zip(groups, polished, strict=True)]

    def starts(self, like: Tensor) -> Tensor:
        shapes = self.family.starts().to(like)
        nuggets = like.new_tensor(_NUGGET_STARTS).log().repeat(len(shapes)).unsqueeze(-1)
        starts = torch.cat([shapes.repeat_interleave(len(_NUGGET_STARTS), 0), nuggets], -1)
        return starts.clamp(*self.bounds(starts)).unique(dim=0)

    def _losses(self, runs: Runs, raw: Tensor) -> Tensor:
        """`candidates x responses`."""

        def losses(piece: Tensor) -> Tensor:
            return Process(runs, self.family, piece).losses().detach()

        pieces = raw.split(_batch_size(runs))
        table = torch.cat(run_tasks([partial(losses, piece) for piece in pieces]))
        return table.nan_to_num(torch.inf)

    def _best_of(self, runs: Runs, starts: Tensor) -> tuple[Tensor, Tensor]:
        """The best end point, with its curvature, for each row of `problems x tries` starts."""
        problems, tries = starts.shape[:2]
        owner = torch.arange(problems, device=starts.device).repeat_interleave(tries)
        size = _batch_size(runs)
        tasks = [
            partial(
                self._descend, runs._replace(y=runs.y[own]) if runs.y.dim() > 2 else runs, piece
            )
            for own, piece in zip(owner.split(size), starts.flatten(0, 1).split(size), strict=True)
        ]
        results = run_tasks(tasks, on_done=self.on_done)
        raw, loss, curvature = (torch.cat(part) for part in zip(*results, strict=True))
        best = loss.view(problems, tries).argmin(-1) + tries * owner[::tries]
        return raw[best], curvature[best]

    def _descend(
        self, runs: Runs, start: Tensor, curvature: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        def objective(raw: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            own = runs._replace(y=runs.y[rows]) if runs.y.dim() > 2 else runs
            loss, gradient = loss_and_gradient(own, self.family, raw, joint=self.plain)
            if self.plain:
                return loss, gradient
            with torch.enable_grad():
                raw = raw.detach().requires_grad_()
                log_prior = self.log_prior(raw)
                (slope,) = torch.autograd.grad(log_prior.sum(), raw)
            return loss - log_prior.detach(), gradient - slope

        # With many runs an evaluation is costly, and a tenth of a nat changes no prediction.
        tolerance = 1e-6 * min(len(runs.theta), 400) ** 2
        bounds = self.bounds(start)
        return minimise(objective, start, *bounds, tolerance=tolerance, curvature=curvature)


def _representatives(y: Tensor) -> Tensor | slice:
    """Among many responses, the few that are least alike. The others may share their results."""
    if y.shape[-1] <= _MANY_RESPONSES:
        return slice(None)
    centred = y - y.mean(0)
    covariance = centred.mT @ centred / len(y)
    # Standardised variances tie, so the first would otherwise go by the columns' order.
    sd = 1 + 1e-3 * covariance.square().mean(0)
    return pivots(covariance * sd[:, None] * sd, _ALIKE, _MANY_RESPONSES)


def _batch_size(runs: Runs) -> int:
    values = len(runs.theta) ** 2 + len(runs.x) ** 2 + runs.basis.numel()
    return chunk_size(values, runs.y.device)


def _pilot(runs: Runs) -> Runs:
    """An even sample by distance from the centre, which no order of rows or columns affects."""
    if len(runs.theta) <= 1.25 * _PILOT_RUNS:
        return runs
    distance = (runs.theta - 0.5).square().sum(-1)
    if not runs.crossed:
        distance = distance + (runs.x - 0.5).square().sum(-1)
    steps = torch.linspace(0, len(distance) - 1, _PILOT_RUNS, dtype=torch.float64).round().long()
    kept = distance.argsort()[steps]
    cells = runs.cells_by_run()[kept].flatten() if runs.crossed else kept
    basis = runs.basis[cells]
    return runs._replace(
        x=runs.x if runs.crossed else runs.x[kept],
        theta=runs.theta[kept],
        y=runs.y[cells],
        row=runs.row[cells],
        basis=basis[:, basis.any(0)],
    )


def _assign(losses: Tensor, occam: float, most: int) -> Tensor:
    """Each response's candidate. A candidate is added while it gains more evidence than `occam`."""
    chosen = [int(losses.sum(-1).argmin())]
    while True:
        gain = (losses[chosen].amin(0) - losses).clamp_min(0).sum(-1)
        if not gain.max() > occam or len(chosen) >= most:
            return torch.tensor(chosen)[losses[chosen].argmin(0).cpu()]
        chosen.append(int(gain.argmax()))
