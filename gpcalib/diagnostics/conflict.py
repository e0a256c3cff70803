"""Do the measurements conflict with the model?"""

import torch
from torch import Tensor

from gpcalib.calibration.likelihood import Likelihood
from gpcalib.calibration.posterior import Posterior
from gpcalib.kernels.kronecker import take
from gpcalib.numerics.gaussian import whiten

__all__ = ["conflict"]

_DRAWS = 400
_WORDS = {"discrepancy_sd": "discrepancy", "noise_sd": "noise"}


@torch.no_grad()
def conflict(posterior: Posterior) -> tuple[float, str]:
    """A p-value with Bonferroni's correction, and what its smallest term means.

    A misfit shows in the residuals if the hyperparameters are fixed. If they are uncertain they
    absorb it, and it shows as an sd far out in its prior's tail.
    """
    model, values = posterior.model, posterior.thinned(_DRAWS)
    tests = [(_residual_p(posterior, values), "the residuals are larger than the model allows")]
    design, prior = posterior.data.design, model.draw(4096, 0)
    for site, word in _WORDS.items():
        involved = design.noisy if site == "noise_sd" else design.responses
        for j in set(involved) & set(model.priors[site].free if site in model.priors else ()):
            beyond = float((prior[site][:, j, None] > values[site][:, j]).double().mean())
            tests.append(
                (beyond, f"the {word} in {model.responses[j]!r} is larger than its prior expects")
            )
    least, reason = min(tests)
    return min(1.0, least * len(tests)), reason


def _residual_p(posterior: Posterior, values: dict[str, Tensor]) -> float:
    """The posterior predictive tail of the Mahalanobis distance, replicates' scatter included."""
    data = posterior.data
    likelihood = Likelihood(posterior.model, data.design, coupled=posterior.method == "modular")
    y, distances = likelihood.layout.arrange(data.means), []
    for rows in torch.arange(len(values["theta"])).split(likelihood.chunk()):
        own = {name: value[rows] for name, value in values.items()}
        errors = likelihood.errors(own)
        mean, factor = likelihood.factored(likelihood.moments(own["theta"]), errors)
        scatter = (take(data.squares, likelihood.index) / errors.noise).sum(-1)
        distances.append(scatter + whiten(factor, (y - mean).unsqueeze(-1)).square().sum((1, 2, 3)))
    dof = len(data.means) + likelihood.spare.sum()
    return float(torch.special.gammaincc(dof / 2, torch.cat(distances) / 2).mean())
