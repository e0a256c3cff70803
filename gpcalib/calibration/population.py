"""Calibrating a population of specimens: its Pyro program, and how hard that must work."""

from collections.abc import Callable
from functools import cache, partial

import pyro
import torch
from torch import Tensor

from gpcalib.calibration.program import Program
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.discrepancy.drift import DriftDiscrepancy
from gpcalib.model.logs.knots import Pool, candidates_among
from gpcalib.model.logs.survey import best_fits
from gpcalib.model.measurements import Tables
from gpcalib.model.priors import Prior, Unknowns, Values, log_normal
from gpcalib.model.specimens.marginal import Effort, Marginal
from gpcalib.model.specimens.pieces import Pieces, Specimens
from gpcalib.numerics.batching import chunk_size, in_chunks, select
from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.linalg import eye_like
from gpcalib.numerics.optimise import minimise
from gpcalib.numerics.parallel import LIBRARY_LOCK
from gpcalib.numerics.random import Stream, sobol_normal

__all__ = ["PopulationProgram"]

_EFFORTS = Effort(1, 1), Effort(2, 1), Effort(2, 8), Effort(3, 32), Effort(4, 128), Effort(6, 512)
_CHECKED_DRAWS, _REFERENCE = 48, 3  # the second is the least level that judges another
_UNEVEN = 1.5  # the most that its weights may cut an effective sample size
_SHIFT = 0.15  # in posterior sds: the most that a greater effort may move any reported unknown
_MEMORY = 1.0, 2.5  # log-normal, in steps between readings: the length scale of long series' noise
_SETTLINGS, _REACH, _STEP = 3, 6.0, 1e-4
_CANDIDATES = 16


class PopulationProgram(Program):
    """The same for a model with `varying`. The specimens' own parameters are integrated out.

    `theta` here includes any constant part of the default δ's drift, which no data can part from
    it. `calibrate` takes that out afterwards. The measurements are a factor, and cannot be drawn.
    """

    reported = "theta", "between_sd", "between_correlation"

    @torch.no_grad()
    def __init__(self, model: CalibrationModel, tables: Tables, specimens: Specimens) -> None:
        model.check_unchanged()
        if model.has_stated_correlation or tables.noise_covariance is not None:
            raise ValueError(
                "varying takes no noise_covariance or correlated noise; long series' is learned"
            )
        self.model, self.tables, self.specimens, self.method = model, tables, specimens, "bayes"
        self.sampled, self.condensed, pieces = None, None, Pieces(model, tables, specimens)
        priors = model.unknowns(pieces.responses.tolist(), pieces.noisy).priors
        if pieces.gaps is not None:
            priors["noise_memory"] = Prior([log_normal(*_MEMORY, model.device)], model.device)
        self.unknowns, x = Unknowns(priors), pieces.x.repeat(1, len(pieces.responses), 1)
        pool = Pool(model, x[pieces.valid], pieces.response[pieces.valid])
        y = pieces.y[pieces.valid]
        pooled = best_fits(pool, y, None, candidates_among(torch.arange(len(y), device=y.device)))
        self.marginal = Marginal(model, pieces, pooled["theta"][0])
        self.likelihood = self.marginal.likelihood
        self._take(0)
        self._settle(pooled["theta"][:1])

    def _take(self, level: int) -> None:
        self.level, self.chunk = level, self._chunk(_EFFORTS[level])
        self.batch = max(1, self.chunk // 3)

    def _chunk(self, effort: Effort) -> int:
        return chunk_size(self.marginal.held(effort) // 3, self.model.device)

    def _settle(self, theta: Tensor) -> None:
        """Store the specimens' linearisation at the posterior's mode, where steps then start."""

        @torch.enable_grad()
        def objective(z: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
            values, log_prior = self.unknowns.decode(z := z.detach().requires_grad_())
            loss = -log_prior - self._log_prob(values, _EFFORTS[1])
            return loss.detach(), torch.autograd.grad(loss.sum(), z)[0]

        z = theta.new_zeros(1, self.unknowns.size)
        reach = theta.new_full((self.unknowns.size,), _REACH)
        z[:, : self.unknowns.sizes[0]] = self.unknowns.priors["theta"].encode(theta)
        for _ in range(_SETTLINGS):
            z = minimise(objective, z, -reach, reach, tolerance=0.05, max_evaluations=30)[0]
            self.marginal.settle(self.unknowns.decode(z)[0], _EFFORTS[1])
            self.marginal.curves = self.marginal.stored.mean
        # Laplace's approximation about the mode shows what effort the sampling will need.
        moved = z + _STEP * eye_like(z)
        hessian = (
            in_chunks(objective, self.chunk, moved, moved)[1] - objective(z, z)[1]
        ).nan_to_num(0, 0, 0) / _STEP
        curvature, axes = torch.linalg.eigh((hessian + hessian.mT) / 2)
        scores = sobol_normal(_CHECKED_DRAWS, z.shape[-1], 0).to(z)
        z = z + (scores * curvature.clamp_min(1).rsqrt()) @ axes.mT
        level = self._enough(self.unknowns.decode(z)[0], range(2))
        self._take(2 if level is None else level)

    def sites(self) -> Values:
        values = self._sample_unknowns()
        pyro.factor("measurements", self._log_prob(values, _EFFORTS[self.level]))
        return values

    def _log_prob(self, values: Values, effort: Effort) -> Tensor:
        shape = torch.broadcast_shapes(*(value.shape[:-1] for value in values.values()))
        rows = {
            name: value.expand(*shape, -1).reshape(shape.numel(), -1)
            if self.unknowns.priors[name].size
            else value
            for name, value in values.items()
        }
        return in_chunks(
            partial(self.marginal.log_prob, effort=effort), self._chunk(effort), rows
        ).view(shape)

    def log_likelihood(self, values: Values) -> Tensor:
        return self._log_prob(values, _EFFORTS[self.level]) + self.model.other_log_likelihood(
            values
        )

    def _enough(self, rows: Values, levels: range) -> int | None:
        """The first level of effort at which far more would hardly reweight some draws."""
        z = Unknowns({name: self.unknowns.priors[name] for name in self.reported}).encode(rows)
        z = (z - z.mean(0)) / z.std(0)
        at = cache(lambda level: self._log_prob(rows, _EFFORTS[level]))
        for level in levels:
            gap = (at(max(_REFERENCE, level + 1)) - at(level)).nan_to_num(0, 9, -9)
            weight = (gap - gap.median()).clamp(-3, 3).softmax(0)
            if (weight @ z).abs().max() < _SHIFT and weight.square().sum() * len(z) < _UNEVEN:
                return level
        return None

    def is_accurate(self, draws: Values) -> bool:
        """Whether the effort was enough for these draws. If not, take more."""
        rows = self.of_draws(draws)
        rows = select(rows, slice(None, None, max(1, len(rows["theta"]) // _CHECKED_DRAWS)))
        if (level := self._enough(rows, range(self.level, len(_EFFORTS) - 1))) is not None:
            was_enough = level == self.level
            self._take(level)
            return was_enough
        raise ConvergenceError(
            "the specimens' own parameters could not be integrated out: each one's measurements "
            "leave several modes or a bent ridge. Let fewer of them vary, or measure each more"
        )

    def with_specimens(self, draws: Values, stream: Stream) -> Values:
        """Add each specimen's `scores`, the `common` errors, and θ without the drift's shift."""
        effort, rows = _EFFORTS[self.level], self.of_draws(draws)
        # Each row's random numbers must not depend on the chunks, so these have a fixed size.
        size = max(1, 2**19 // self.marginal.held(effort._replace(nodes=max(effort.nodes, 32))))
        draw: Callable[[Values], tuple[Tensor, Tensor]] = partial(
            self.marginal.draw, effort=effort, stream=stream
        )
        scores, common = in_chunks(draw, size, rows)
        more = {"scores": scores.flatten(1), "common": common, "drifted_theta": rows["theta"]}
        more["theta"] = self._undrifted(rows, stream)
        return draws | {
            name: value.unflatten(0, draws["theta"].shape[:2]) for name, value in more.items()
        }

    def _undrifted(self, rows: Values, stream: Stream) -> Tensor:
        """One of several shifts for each row, chosen by the prior of the θ that it leaves."""
        model, theta = self.model, rows["theta"]
        if not isinstance(model.delta, DriftDiscrepancy) or not model.delta.constant:
            return theta
        shifts = model.delta.shift_sd(rows)[..., None] * stream.normal(
            len(theta), _CANDIDATES, len(model.free)
        )
        tried = self.marginal.scatter.moved(theta[:, None], shifts, model.free)
        with LIBRARY_LOCK, pyro.validation_enabled(False):
            log_prior = model.constrained(model.priors["theta"].log_prob(tried), tried)
        log_prior += tried.abs().log().where(model.local.logarithmic, 0.0).sum(-1)
        chosen = tried.take_along_dim(
            stream.resample(log_prior.clamp_min(-1e300), 1)[..., None], 1
        )[:, 0]
        return chosen.where(log_prior.isfinite().any(-1, keepdim=True), theta)
