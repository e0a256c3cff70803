"""Do the measurements conflict with the model?"""

import torch
from torch import Tensor

from gpcalib.calibration.posterior import Posterior
from gpcalib.kernels.kronecker import take
from gpcalib.model import cost
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import in_chunks

__all__ = ["conflict"]

_DRAWS = 400


@torch.no_grad()
def conflict(posterior: Posterior) -> tuple[float, str]:
    """A p-value with Bonferroni's correction, and what its smallest term means.

    A misfit shows in the residuals if the hyperparameters are fixed. If they are uncertain they
    absorb it, and it shows as an sd far out in its prior's tail.
    """
    model, values = posterior.model, posterior.thinned(_DRAWS)
    tests = [(_residual_p(posterior, values), "the residuals are larger than the model allows")]
    design, prior = posterior.data.design, model.draw(4096, 0)
    for name, site in model.sites.items():
        if site.sd_of is None:
            continue
        for j in model.unknowns(design.responses, design.noisy).priors[name].free:
            beyond = float((prior[name][:, j, None] > values[name][:, j]).double().mean())
            words = f"the {site.sd_of} in {model.responses[j]!r} is larger than its prior expects"
            tests.append((beyond, words))
    least, reason = min(tests)
    return min(1.0, least * len(tests)), reason


def _residual_p(posterior: Posterior, values: Values) -> float:
    """The posterior predictive tail of the Mahalanobis distance, replicates' scatter included."""
    data = posterior.data
    likelihood = Likelihood(posterior.model, data.design, coupled=posterior.method == "modular")

    def distance(values: Values) -> Tensor:
        scores = likelihood.gaussian(values).scores(likelihood.layout.arrange(data.means))
        scatter = (
            take(data.squares, likelihood.grid.responses) * likelihood.scatter_terms(values)[0]
        )
        return scores.square().sum((1, 2)) - 2 * scatter.sum(-1)

    dof = len(data.means) + likelihood.repeat_dof.sum()
    distances = in_chunks(distance, cost.chunk(likelihood), values)
    return float(torch.special.gammaincc(dof / 2, distances / 2).mean())
