"""`fisher_information`: the surrogate for the preposterior analysis (Fig. 4)."""

import itertools

import torch
from torch import Tensor

from gpcalib.calibration.modular import Module2, classical
from gpcalib.data.names import Names, check_choice, check_count
from gpcalib.data.tables import TableLike
from gpcalib.model import cost
from gpcalib.model.design import Layout, check_side
from gpcalib.model.known_noise import NoiseCovariance
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.measurements import Measurements
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import chunks, sum_of_chunks
from gpcalib.numerics.random import resolve_seed
from gpcalib.planning.criteria import Criterion
from gpcalib.planning.experiments import Crossing, Experiment
from gpcalib.planning.knowledge import ModelOrPosterior
from gpcalib.planning.screen.linearised import Linearised, require_slopes

__all__ = ["fisher_information"]

_CURVATURE_STEP = 1e-2  # of the prior's sd


@torch.inference_mode(False)
@torch.no_grad()
def fisher_information(
    model: ModelOrPosterior,
    x: TableLike,
    responses: Names,
    *,
    kind: str = "expected",
    nodes: int = 512,
    theta: TableLike = None,
    noise_covariance: NoiseCovariance = None,
    seed: int | None = 0,
) -> Tensor:
    """The information about θ in measuring `responses` at `x`, averaged over the prior: `r x r`.

    Args:
        model: a `CalibrationModel`, or a `Posterior` for the information that is added to it.
        kind: `"expected"` is JᵀK⁻¹J, with J the slope of the emulator's mean and K the covariance
            under the model's discrepancy and noise. `"observed"` is Eq. 12: the curvature of the
            log likelihood at noise-free data, with hyperparameters from Module 2.
        nodes: how many quasi-random draws to average over.
        theta: average over these rows of θ instead.
        noise_covariance: as in `preposterior`.
    """
    check_choice(kind, ("expected", "observed"), "kind")
    experiment = Crossing(model, x, noise_covariance, responses)
    subset = experiment.locate_responses(responses)
    require_slopes(experiment)
    if kind == "observed" and experiment.past is not None:
        raise ValueError("kind='observed' starts from a model, not from a posterior")
    nodes = check_count(nodes, "nodes", 1, 1_000_000)
    if theta is not None:
        theta = experiment.model.emulator.parameter_space.settings(theta, "theta")
        theta = theta if kind == "observed" else theta.repeat(-(-nodes // len(theta)), 1)
    values = experiment.draw(nodes if theta is None else len(theta), resolve_seed(seed))
    values["theta"] = values["theta"] if theta is None else theta

    # An unknown in a term's mean is shared by the responses, and so ties them together.
    shared = any(term.provides("mean") for term in experiment.model.terms)
    coupled = shared or kind == "observed" or experiment.past is not None
    analysed = classical(experiment.model) if kind == "observed" else experiment.model
    likelihood = Likelihood(analysed, experiment.design(subset), coupled=coupled)
    check_side(likelihood.layout.entries.shape[-1])
    total = (_expected if kind == "expected" else _observed)(experiment, likelihood, values)
    return experiment.widen(
        total / len(values["theta"]) / experiment.unit[:, None] / experiment.unit, 2
    )


def _expected(experiment: Experiment, likelihood: Likelihood, values: Values) -> Tensor:
    layout, criterion = likelihood.layout, Criterion(experiment, "trace")
    if experiment.past is not None:
        layout = Layout.of(likelihood.design, likelihood.local, layout.entries.sort().values)

    def information(own: Values) -> Tensor:
        return (
            Linearised(experiment, likelihood.design, own, criterion)
            .information(layout)
            .sum((0, 1))
        )

    return sum_of_chunks(information, cost.chunk(likelihood), values)


def _observed(experiment: Experiment, likelihood: Likelihood, values: Values) -> Tensor:
    module2, r = Module2(likelihood), len(experiment.unit)
    emulator, free = experiment.model.emulator, experiment.model.free
    share = torch.full_like(experiment.unit, _CURVATURE_STEP)
    if emulator.steps is not None:
        least = emulator.steps.size[len(emulator.input_space) :] * emulator.parameter_space.stretch(
            values["theta"].mean(0)
        )
        share = share.maximum(least[free] / experiment.unit / 2)
    steps = experiment.widen((share * experiment.unit).diag(), 1)
    total = steps.new_zeros(r, r)
    for (theta,) in chunks(cost.chunk(likelihood), values["theta"]):
        means = likelihood.mean({"theta": theta})[:, likelihood.local, likelihood.design.setting]
        data = Measurements(likelihood.design, means, torch.zeros_like(means))
        estimates = module2.values(module2.fit(data))
        for u, v in itertools.combinations_with_replacement(range(r), 2):
            corners = theta + steps[u] + steps[v], theta - steps[u] - steps[v]
            sides = theta + steps[u] - steps[v], theta - steps[u] + steps[v]
            change = _sum(likelihood, data, estimates, sides) - _sum(
                likelihood, data, estimates, corners
            )
            total[u, v] += change / (4 * share[u] * share[v])
    return total + total.triu(1).mT


def _sum(
    likelihood: Likelihood, data: Measurements, estimates: Values, thetas: tuple[Tensor, ...]
) -> Tensor:
    total = data.means.new_zeros(())
    for theta in thetas:
        grid, values = likelihood.emulate(theta), estimates | {"theta": theta}
        total += likelihood.score(data, values, grid, likelihood.gaussian(values, grid)).sum()
    return total
