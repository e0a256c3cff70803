"""Whether parts of the measurements agree with the rest: each experiment, and each response."""

from collections.abc import Iterator

import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from gpcalib.calibration.flags import Flag
from gpcalib.calibration.posterior import Posterior
from gpcalib.data.experiments import Experiments
from gpcalib.diagnostics.linear import linearise, singly
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import eye_like

__all__ = ["Agreement"]

_MOST_READINGS = 400
_FEW_READINGS, _PRIOR_DRAWS = 100, 512
_SCATTER_P = 1e-3
_MOST_EXPERIMENTS, _MOST_RESPONSES = 100, 24  # among which scatter, or a conflict, is sought
_ALLOWANCE = 0.03  # of a response's spread: a misfit that any good simulator may have
_CONFLICT = 9.0  # in mean squares: against that allowance, and against the other responses' own


class Agreement:
    """θ is fitted afresh to whatever is kept, to first order. δ's size and the noise are not."""

    @torch.no_grad()
    def __init__(self, posterior: Posterior, experiments: Experiments) -> None:
        self.posterior, self.model = posterior, (model := posterior.model)
        row, design, values = self.readings = singly(posterior, _MOST_READINGS)
        self.linear, self.response = linearise(posterior, model, design, values)[0], design.response
        self.experiment, self.labels = (
            torch.as_tensor(experiments.of_row).to(row)[row],
            experiments.labels,
        )
        self.prior = model.scaled(model.prior_covariance)
        self.precision, self.pull = self._solved(self.linear.errors)
        self.everyone = tuple(model.parameters[i] for i in model.free)

    def _solved(self, errors: Tensor) -> tuple[Tensor, Tensor]:
        """The readings' precision, and that times their residuals."""
        precision = self.linear.marginal(errors, self.prior).solve(eye_like(errors))
        return precision, precision @ self.linear.residual.unsqueeze(-1)

    def held_out(self) -> pd.DataFrame:
        """How well each experiment's responses are predicted from all the other experiments."""
        error, variance = torch.zeros(2, len(self.response)).to(self.pull)
        for number in self.experiment.unique():
            own = (self.experiment == number).nonzero()[:, 0]
            given = Gaussian(self.pull[:, own, 0], self.precision[:, own[:, None], own])
            errors, covariance = (
                given.solve(self.pull[:, own])[..., 0],
                given.solve(eye_like(given.covariance)),
            )
            error[own] = errors.mean(0)
            variance[own] = errors.var(0) + covariance.diagonal(dim1=-2, dim2=-1).mean(0)
        table = pd.DataFrame(
            {
                "experiment": self.experiment.tolist(),
                "response": [self.model.responses[j] for j in self.response],
                "rmse": (error * self.model.emulator.scale[self.response]).square().tolist(),
                "standardised rms": (error.square() / variance).tolist(),
                "coverage": (error.square() < 1.96**2 * variance).tolist(),
            }
        ).groupby(["experiment", "response"])
        found = table.mean().rename(index=dict(enumerate(self.labels)), level=0)
        found[["rmse", "standardised rms"]] **= 0.5
        return found.assign(readings=table.size().to_numpy())

    def scatter(self) -> Iterator[Flag]:
        """An F test of giving each experiment its own θ, which noise of any size would pass."""
        numbers, (count, r) = self.experiment.unique(), self.linear.slopes.shape[-2:]
        if not 1 < len(numbers) <= _MOST_EXPERIMENTS or (rest := count - len(numbers) * r) < 2:
            return
        member = (self.experiment[:, None] == numbers).unsqueeze(-1)
        slopes = (self.linear.slopes.unsqueeze(-2) * member).flatten(-2)
        sizes, axes = torch.linalg.eigh(slopes.mT @ self.precision @ slopes)
        is_kept = sizes > 1e-9 * sizes[:, -1:]
        scores = (axes.mT @ slopes.mT @ self.pull)[..., 0].square() / sizes
        between = scores.where(is_kept, 0.0).sum(-1)
        within = (self.linear.residual * self.pull[..., 0]).sum(-1) - between
        dof = int(is_kept.sum(-1).median())
        ratio = (between / dof / (within / rest).clamp_min(0.5)).median()
        if stats.f.sf(float(ratio), dof, rest) < _SCATTER_P:
            yield Flag(
                "scatter",
                "the experiments differ as specimens with their own parameters would",
                "Give the model varying=[...], and calibrate with specimens=.",
                self.everyone,
            )

    @torch.no_grad()
    def excess_noise(self) -> float:
        """By how many nats the best of some larger noises would explain the readings better.

        The posterior's δ has already grown to absorb any such noise, so δ is drawn from its prior.
        Many readings leave too few draws for that, but then the residuals speak for themselves.
        """
        _, design, values = self.readings
        if (
            self.model.delta is None
            or len(values) > _FEW_READINGS
            or self.posterior.method != "bayes"
        ):
            return 0.0
        draws = self.posterior.thinned(_PRIOR_DRAWS)
        prior = self.model.draw(len(draws["theta"]), 0)
        draws |= {name: prior[name] for name in self.model.delta.sites(self.model.emulator)}
        linear = linearise(self.posterior, self.model, design, values, draws)[0]
        evidence = [
            linear.marginal(linear.errors + (times**2 - 1) * linear.noise, self.prior)
            .log_prob(linear.residual)
            .nan_to_num(-torch.inf)
            .logsumexp(0)
            for times in (1, 2, 4, 8)
        ]
        return float(max(evidence[1:]) - evidence[0])

    def conflict(self) -> Iterator[Flag]:
        """A response that the simulator misses badly, at a θ that suits all the others."""
        responses, linear = self.response.unique(), self.linear
        if not 1 < len(responses) <= _MOST_RESPONSES:
            return
        allowed = linear.noise + linear.emulator + _ALLOWANCE**2 * eye_like(linear.noise)
        stated = self.model.discrepancy
        if stated and (stated.sd is not None or stated.scale is not None or stated.rivals):
            allowed = allowed + linear.discrepancy  # such a misfit is no surprise to the user
        precision, pull = self._solved(allowed)
        total, found = (linear.residual * pull[..., 0]).sum(-1), []
        for j in responses.tolist():
            own = (self.response == j).nonzero()[:, 0]
            given = Gaussian(pull[:, own, 0], precision[:, own[:, None], own])
            squares = given.whiten(pull[:, own]).square().sum((-2, -1))
            others = float((total - squares).median()) / (len(self.response) - len(own))
            if float(squares.median()) / len(own) > _CONFLICT * max(1, others):
                found.append((others, self.model.responses[j]))
        if found:
            yield Flag(
                "responses",
                f"{min(found)[1]!r} conflicts with the other responses, as no one θ suits both",
                "If the sensor may be at fault, add a gc.Gain or gc.Offset for it. Otherwise the "
                "simulator omits something that matters to it.",
                self.everyone,
            )
