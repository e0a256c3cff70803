"""Where each parameter's uncertainty comes from, and which source it would pay most to lessen."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.calibration.population_posterior import PopulationPosterior
from gpcalib.calibration.posterior import Posterior
from gpcalib.diagnostics.linear import Linear, linearise, singly
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import psd_root
from gpcalib.numerics.mixtures import summarise_mixture
from gpcalib.numerics.random import Stream
from gpcalib.planning.screen.linearised import updated_covariance

__all__ = ["SOURCES", "Sources", "sources_of"]

SOURCES = "noise", "emulator", "discrepancy"
# Of each variance. Well-placed runs remove nearly all of the emulator's; the others' sds halve.
_CUTS = 0.75, 1.0, 0.75
_MOST_READINGS = 800  # of a population


class Sources(NamedTuple):
    """The first two are `r x 3`, for the uncertain parameters and the `SOURCES`."""

    shares: Tensor  # of the variance, leaving aside what the prior still supplies
    narrowed: Tensor  # the interval once that source is cut, over the present one
    axes: Tensor  # columns are directions at a typical draw, in the prior's sds
    sds: Tensor  # along each, over the prior's, were the prior's ends not there to confine θ


@torch.no_grad()
def sources_of(posterior: Posterior) -> Sources:
    """θ's estimate is linear in the errors, so its variance is a sum over their sources."""
    model = posterior.model
    if isinstance(posterior, PopulationPosterior):
        linear = _with_scatter(posterior)
    else:
        linear = linearise(posterior, model, posterior.data.design, posterior.data.means)[0]
    root, parts = psd_root(model.scaled(model.prior_covariance)), linear[2:]

    def solved(errors: Tensor) -> tuple[Tensor, Tensor]:
        """θ's covariance, and the weights of the entries in its estimate."""
        gaussian = Gaussian(linear.residual, errors)
        covariance = updated_covariance(root, white := gaussian.whiten(linear.slopes))
        return covariance, gaussian.unwhiten(white) @ covariance

    def sd_of(covariance: Tensor) -> Tensor:
        return covariance.diagonal(dim1=-2, dim2=-1).sqrt()

    covariance, weights = solved(linear.errors)
    own = torch.stack([(weights * (part @ weights)).sum(-2) for part in parts], -1).clamp_min(0)
    # Each draw counts as far as it moves the interval's end, so the wide ones count the most.
    sd = sd_of(covariance)
    end = _interval_end(sd)
    own = (own * ((-(end / sd).square() / 2).exp() / sd**3).unsqueeze(-1)).sum(0)
    sds = [
        sd_of(solved(linear.errors - cut * part)[0]) for cut, part in zip(_CUTS, parts, strict=True)
    ]
    sds[1] = sds[1][Stream(0, sd.device).resample(_unmasking(linear, root @ root), 4 * len(sd))]
    narrowed = list(map(_interval_end, sds))
    shares = own / own.sum(-1, keepdim=True).clamp_min(1e-300)
    variances, axes = torch.linalg.eigh(covariance)
    typical = variances[:, -1].median(0).indices
    sds = variances[typical].clamp_min(0).sqrt() / (root @ axes[typical]).norm(dim=0)
    return Sources(shares, torch.stack(narrowed, -1) / end[:, None], axes[typical], sds)


def _unmasking(linear: Linear, prior: Tensor) -> Tensor:
    """Each draw's log weight once the emulator's errors are gone, if δ is of its median size.

    Those errors hide how small δ is, so a better emulator rules out the larger draws of it too.
    """
    size = linear.discrepancy.diagonal(dim1=-2, dim2=-1).sum(-1)
    change = (size.median() / size - 1).nan_to_num(0, 0)[:, None, None] * linear.discrepancy

    def expected_log_density(errors: Tensor) -> Tensor:
        gaussian = linear.marginal(errors, prior)
        misfit = gaussian.solve(change).diagonal(dim1=-2, dim2=-1).sum(-1)
        return -gaussian.half_log_det - misfit / 2

    better = linear.errors - linear.emulator
    return expected_log_density(better) - expected_log_density(linear.errors)


def _interval_end(sds: Tensor) -> Tensor:
    """Of the central 95% of a mixture of centred normals, one for each draw."""
    return summarise_mixture(0 * sds, sds, sds.new_tensor([0.025, 0.975]), sds[0] - torch.inf)[
        :, -1
    ]


def _with_scatter(posterior: PopulationPosterior) -> Linear:
    """The scatter between specimens counts as noise, since more of them average it out too."""
    model, (row, design, values) = posterior.model, singly(posterior, _MOST_READINGS)
    linear, draws = linearise(posterior, model.replace(varying=[]), design, values)
    among, specimen = posterior.scatter.among_free, posterior.membership.of_row.to(row)[row]
    slopes = (linear.slopes / model.free_sd)[..., among]
    scatter = slopes @ posterior.scatter.between(draws) @ slopes.mT
    return linear._replace(noise=linear.noise + scatter * (specimen[:, None] == specimen))
