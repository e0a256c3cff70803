"""`method="full"`: the emulator's hyperparameters as further unknowns.

With B integrated out, the joint likelihood of runs and measurements factors as
p(Yᵐ | ω) p(Σ | ω, Yᵐ) p(Yᵉ | Yᵐ, Σ, ω, θ, φ). The middle term is an inverse Wishart, sampled
through Bartlett's factor.
"""

from collections.abc import Sequence

import torch
from pyro.distributions import Chi2, Normal, Uniform
from torch import Tensor

from gpcalib.emulation.base import Emulator
from gpcalib.emulation.gp.fitted import FittedEmulator
from gpcalib.emulation.gp.process import Process, loss_and_gradient
from gpcalib.emulation.gp.search import Search
from gpcalib.model.priors import Belief, Prior, Values
from gpcalib.numerics.linalg import cholesky, inverse_root

__all__ = ["SampledEmulator"]

_MAX_ROWS = 1000
_MAX_GROUP = 12
_HESSIAN_STEP = 1e-2  # in log length scales
_LEAST_CURVATURE = 0.4  # about the prior's, so that a flat direction still gets a finite width


class SampledEmulator:
    """The groups that hold `responses`, as functions of their sampled hyperparameters.

    Group g has the sites `emulator{g}_correlation` (log length scales, then the log nugget) and
    `emulator{g}_bartlett`. The first is drawn from a wide guide about the fit, which `at` divides
    out again: it spares the sampler the long way in from the prior, and changes no result.
    """

    def __init__(self, emulator: Emulator, responses: Sequence[int]) -> None:
        if not isinstance(emulator, FittedEmulator):
            raise ValueError(
                "method='full' needs an emulator from fit_emulator, and for curves one fitted "
                "with groups='shared'"
            )
        self.emulator, recipe = emulator, emulator.recipe
        self.search = Search(recipe.family(emulator.runs), recipe.nugget, plain=False)
        self.runs, self.priors = {}, {}
        for number, fit in enumerate(emulator.fits):
            if set(fit.responses).isdisjoint(responses):
                continue
            rows, k = int((fit.process.runs.row >= 0).sum()), len(fit.responses)
            if rows > _MAX_ROWS or k > min(_MAX_GROUP, fit.process.runs.dof - 2):
                raise ValueError(
                    f"method='full' takes at most {_MAX_ROWS} rows of runs, and at most "
                    f"{_MAX_GROUP} responses in a group, fewer than its runs; there are {rows} "
                    f"rows and {k} responses. Use the default method, or groups='separate'"
                )
            # Eigenvectors have no usable gradient, so crossed runs are factored densely.
            runs = self.runs[number] = recipe.arrange(emulator.runs, fit.responses, cross=False)
            bartlett = [Chi2(runs.y.new_tensor(runs.dof - i)) for i in range(k)]
            bartlett += [Normal(*runs.y.new_tensor([0, 1]))] * (k * (k - 1) // 2)
            self.priors[f"emulator{number}_correlation"] = self._guide(number, fit.process.raw)
            self.priors[f"emulator{number}_bartlett"] = Prior(bartlett, runs.y.device)

    def _guide(self, number: int, fitted: Tensor) -> Prior:
        """Twice as wide as the Laplace approximation; the nugget may lie anywhere in its bounds."""
        shifted = fitted + _HESSIAN_STEP * torch.eye(len(fitted)).to(fitted)
        slopes = [
            loss_and_gradient(self.runs[number], self.search.family, raw[None], joint=False)[1][0]
            for raw in (fitted, *shifted[:-1])
        ]
        hessian = (torch.stack(slopes[1:]) - slopes[0])[:, :-1] / _HESSIAN_STEP
        values, vectors = torch.linalg.eigh((hessian + hessian.mT) / 2)
        sd = (vectors.square() / (values.clamp_min(0) + _LEAST_CURVATURE)).sum(-1).sqrt()
        lower, upper = (ends[-1] for ends in self.search.bounds(fitted))
        beliefs: list[Belief] = list(map(Normal, fitted[:-1], 2 * sd))
        beliefs.append(Uniform(lower, upper) if lower < upper else float(lower))
        return Prior(beliefs, fitted.device)

    @property
    def cost(self) -> int:
        return max(len(runs.y) ** 2 for runs in self.runs.values())

    def at(self, values: Values) -> tuple[FittedEmulator, Tensor]:
        """The emulator at a batch of values, and log p(ω) p(Yᵐ | ω) / guide(ω)."""
        fits, log_weight = list(self.emulator.fits), self.emulator.scale.new_zeros(())
        for number, runs in self.runs.items():
            site, fit = f"emulator{number}_correlation", fits[number]
            process = Process(runs, self.search.family, values[site])
            root = cholesky(process.shrunk_scatter(fit.shrinkage))
            log_weight = log_weight + self.search.log_prior(values[site]) - process.joint_loss(root)
            log_weight = log_weight - self.priors[site].log_prob(values[site])

            k = process.size
            squares, below = values[f"emulator{number}_bartlett"].tensor_split([k], -1)
            bartlett = torch.diag_embed(squares.sqrt())
            bartlett[..., *torch.tril_indices(k, k, -1)] = below
            root = root @ inverse_root(bartlett).mT
            fits[number] = fit._replace(process=process, sigma=root @ root.mT)
        emulator = self.emulator.own_copy()
        emulator.fits = fits
        return emulator, log_weight
