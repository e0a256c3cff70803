"""Are the residuals, or the sds that absorb them, larger than the model expects?"""

import torch
from torch import Tensor

from gpcalib.calibration.posterior import Posterior
from gpcalib.model import cost
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import in_chunks

__all__ = ["residual_test"]

_DRAWS, _PRIOR_DRAWS = 400, 4096


@torch.no_grad()
def residual_test(posterior: Posterior) -> tuple[float, str]:
    """A p-value with Bonferroni's correction, and what its smallest term means.

    A misfit shows in the residuals if the hyperparameters are fixed. If they are uncertain they
    absorb it, and it shows as an sd far out in its prior's tail.
    """
    model, values = posterior.model, posterior.thinned(_DRAWS)
    residual_p = 1.0 if model.varying else _residual_p(posterior, values)
    tests = [(residual_p, "the residuals are larger than the model allows")]
    design, drawn = posterior.data.design, model.sds(values)
    # The prior's sds are taken at the posterior's θ, since they may depend on it.
    others = {name: v for name, v in model.draw(_PRIOR_DRAWS, 0).items() if name != "theta"}
    theta = values["theta"][torch.arange(_PRIOR_DRAWS) % len(values["theta"])]
    for word, expected in model.sds(others | {"theta": theta}).items():
        measured = design.noisy
        if model.delta and word != "noise":  # the default expects a discrepancy of any size
            measured = [j for j in design.responses if not model.delta.unstated[j]]
        for j in (j for j in measured if expected[:, j].std() > 1e-9 * expected[0, j]):
            beyond = float((expected[:, j, None] > drawn[word][:, j]).double().mean())
            words = f"the {word} in {model.responses[j]!r} is larger than its prior expects"
            tests.append((beyond, words))
    least, reason = min(tests)
    return min(1.0, least * len(tests)), reason


def _residual_p(posterior: Posterior, values: Values) -> float:
    """The posterior predictive tail of the Mahalanobis distance, replicates' scatter included."""
    data = posterior.data
    likelihood = Likelihood(posterior.model, data.design, coupled=posterior.method == "modular")

    def distance(values: Values) -> Tensor:
        grid = likelihood.emulate(values["theta"])
        gaussian, y, slope = likelihood.stand_in(
            data.means, values, grid, likelihood.gaussian(values, grid)
        )
        scores, growth = gaussian.scores(y), 1 / likelihood.layout.restore(slope)
        scatter = data.squares * likelihood.scatter_terms(values, grid, growth)[0]
        return scores.square().sum((1, 2)) - 2 * scatter.sum(-1)

    dof = len(data.means) + data.design.repeat_dof.sum()
    distances = in_chunks(distance, cost.chunk(likelihood), values)
    return float(torch.special.gammaincc(dof / 2, distances / 2).mean())
