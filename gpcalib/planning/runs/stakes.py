"""What the emulator's errors cost: at which θ, and in which of the measurements' directions.

Let K be the covariance of the noise and δ, J the slopes and S = (P₀⁻¹ + JᵀK⁻¹J)⁻¹ the covariance
that θ would have with the real simulator. Errors of covariance C move the estimate of θ by a
variance that is, against S and on average over the r parameters, tr(K⁻¹J S JᵀK⁻¹ C) / r. They also
blur the misfit, which weighs modes and sizes δ, by tr(K⁻¹C) / N for each of N measurements. The sum
of the two is the emulator's *burden* at that θ.
"""

from typing import NamedTuple

import torch
from scipy.stats import chi2
from torch import Tensor

from gpcalib.emulation.base import Moments
from gpcalib.emulation.log_scales import Doubt, LogScaleEmulator
from gpcalib.model import cost
from gpcalib.model.design import Design, check_side
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import chunks, in_chunks, select
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import eye_like, psd_root
from gpcalib.planning.knowledge import Knowledge
from gpcalib.planning.screen.linearised import updated_covariance

__all__ = ["Stakes", "stakes_of"]

_POINTS, _FEWEST_DRAWS, _MOST_DRAWS = 1024, 32, 128  # the first is of draws times settings
_SCOUTED, _SCOUT_WORK = 1024, 2e8  # draws from the prior, unless they would take more work
_SCOUT_SHARE = 0.25  # the most of them that are kept, against the posterior's draws
_INFLATION = 4.0  # of the emulator's variance, which few runs can understate
_IMPLAUSIBLE = 0.99


class Stakes(NamedTuple):
    theta: Tensor  # draws x r, in the user's units
    doubts: list[Doubt]  # of the burden at each

    def only(self, kept: Tensor) -> "Stakes":
        return Stakes(self.theta[kept], [d._replace(weight=d.weight[kept]) for d in self.doubts])


@torch.no_grad()
def stakes_of(knowledge: Knowledge, design: Design, seed: int) -> Stakes:
    """At draws from what is known, and at any θ that only the emulator's errors keep possible."""
    model, likelihood = knowledge.model, Likelihood(knowledge.model, design, coupled=True)
    check_side(len(design.response))
    count = min(max(_POINTS // len(design.x), _FEWEST_DRAWS), _MOST_DRAWS)
    values = knowledge.draw(count, seed)
    if knowledge.past is not None:
        scouts = _scouts(knowledge, values, int(_SCOUT_SHARE * count), seed)
        rows = torch.arange(count + len(scouts), device=model.device) % count
        values = select(values, rows) | {"theta": torch.cat([values["theta"], scouts])}
    parts = [_doubts(likelihood, own) for (own,) in chunks(cost.chunk(likelihood), values)]
    doubts = [
        each[0]._replace(weight=torch.cat([doubt.weight for doubt in each]))
        for each in zip(*parts, strict=True)
    ]
    return Stakes(values["theta"], doubts)


def _doubts(likelihood: Likelihood, values: Values) -> list[Doubt]:
    model, layout, grid = likelihood.model, likelihood.layout, likelihood.simulate(values["theta"])
    exact = Gaussian(layout.read(grid.simulated), likelihood.errors(values, grid, layout))
    white = likelihood.white_slopes(grid, exact) * model.sd_over_range(grid.theta)
    covariance = updated_covariance(psd_root(model.scaled(model.prior_covariance)), white)
    pull, precision = exact.unwhiten(white.unsqueeze(-3)), exact.solve(eye_like(exact.covariance))
    weight = (
        pull @ covariance.unsqueeze(-3) @ pull.mT / white.shape[-1] + precision / white.shape[-2]
    )

    def burden(moments: Moments) -> Tensor:
        return (weight * moments.covariance(layout.cells, layout.cells)).sum()

    emulator = model.emulator
    assert isinstance(emulator, LogScaleEmulator)
    unit = emulator.parameter_space.to_unit(values["theta"]).unsqueeze(-2)
    return emulator.doubts(likelihood.design.x, unit, likelihood.responses, burden)


def _scouts(knowledge: Knowledge, values: Values, most: int, seed: int) -> Tensor:
    """Draws from the prior that fit the measurements if, and only if, the emulator is doubted."""
    data = knowledge.past
    assert data is not None
    likelihood = Likelihood(knowledge.model, data.design)
    layout, y = likelihood.layout, likelihood.layout.arrange(data.means)

    def misfits(own: Values) -> Tensor:
        grid = likelihood.emulate(own["theta"])
        mean, errors = layout.read(likelihood.mean(own, grid)), likelihood.errors(own, grid, layout)
        emulated = likelihood.emulator_covariance(grid, layout)
        both = (Gaussian(mean, errors + times * emulated).scores(y) for times in (1, _INFLATION))
        return torch.stack([scores.square().sum((-2, -1)) for scores in both], -1)

    count = int(min(_SCOUTED, max(most, _SCOUT_WORK / cost.work(likelihood))))
    theta = knowledge.model.draw(count, seed)["theta"]
    rows = torch.arange(count, device=theta.device) % len(values["theta"])
    trusted, doubted = in_chunks(
        misfits, cost.chunk(likelihood), select(values, rows) | {"theta": theta}
    ).mT
    bound = chi2.ppf(_IMPLAUSIBLE, len(data.means))
    return theta[(trusted > bound) & (doubted < bound)][:most]
