import warnings

import numpy as np
import pytest
import torch
from botorch.acquisition import qLogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.fit import fit_gpytorch_mll
from botorch.models import (
    GenericDeterministicModel,
    KroneckerMultiTaskGP,
    ModelListGP,
    MultiTaskGP,
    SingleTaskGP,
)
from botorch.models.transforms import Log, Normalize, Standardize
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy import linalg, stats

import gpcalib as gc
from tests.reference import close, condition

RANGES = {"inputs": {"x": (10, 20)}, "parameters": {"t": (-1, 1)}}
BOUNDS = torch.tensor([[10.0, -1], [20, 1]], dtype=torch.float64)
UNIT = torch.tensor(stats.qmc.LatinHypercube(2, seed=0).random(12))
X = BOUNDS[0] + UNIT * (BOUNDS[1] - BOUNDS[0])
Y = torch.stack([100 * (3 * UNIT.prod(-1)).sin() + 50, 0.01 * UNIT.sum(-1)], -1)
NEW = torch.tensor([[12.0, 0.3], [15, 0.3], [19, 0.3]], dtype=torch.float64)
BOTH = torch.cat([UNIT, (NEW - BOUNDS[0]) / (BOUNDS[1] - BOUNDS[0])])


def single(y, **options):
    return SingleTaskGP(X, y, input_transform=Normalize(2, bounds=BOUNDS), **options)


def conditioned(prior, noise, centre, scale):
    """From the standardised zero-mean prior covariance of both responses in turn at `BOTH`."""
    seen, new = np.r_[:12, 15:27], np.r_[12:15, 27:30]
    prior = prior.detach().numpy().copy()
    prior[seen, seen] += noise.detach().numpy().repeat(12)
    mean, covariance = condition(
        np.zeros(30), prior, seen, ((Y - centre) / scale).mT.flatten().numpy()
    )
    centre, scale = (t.expand(2).numpy().repeat(3) for t in (centre, scale))
    return centre + scale * mean[new], covariance[np.ix_(new, new)] * np.outer(scale, scale)


def multi_output():
    model = single(Y)
    prior = torch.block_diag(*model.covar_module(BOTH).to_dense())
    return model, conditioned(prior, model.likelihood.noise.flatten(), Y.mean(0), Y.std(0))


def model_list():
    members = [single(Y[:, :1]), single(Y[:, 1:])]
    members[1].covar_module.lengthscale = 2.0
    prior = torch.block_diag(*(member.covar_module(BOTH).to_dense() for member in members))
    noise = torch.cat([member.likelihood.noise for member in members])
    return ModelListGP(*members), conditioned(prior, noise, Y.mean(0), Y.std(0))


def kronecker():
    transforms = {
        "input_transform": Normalize(2, bounds=BOUNDS),
        "outcome_transform": Standardize(2),
    }
    model = KroneckerMultiTaskGP(X, Y, **transforms)
    order = np.r_[0:30:2, 1:30:2]
    prior = model.covar_module(BOTH).to_dense()[order][:, order]
    noise = model.likelihood.task_noises + model.likelihood.noise
    return model, conditioned(prior, noise, Y.mean(0), Y.std(0))


def multi_task():
    def tasks(points):
        return torch.cat([torch.nn.functional.pad(points, (0, 1), value=task) for task in (0, 1)])

    normalize = Normalize(3, [0, 1], BOUNDS)
    model = MultiTaskGP(tasks(X), Y.mT.reshape(-1, 1), -1, input_transform=normalize)
    noise = model.likelihood.noise.flatten().expand(2)
    return model, conditioned(model.covar_module(tasks(BOTH)).to_dense(), noise, Y.mean(), Y.std())


@pytest.mark.parametrize("build", [multi_output, model_list, kronecker, multi_task])
def test_wrapped_models_give_the_dense_likelihood(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        source, (mean, covariance) = build()
    source.posterior(NEW)
    emulator = gc.as_emulator(source, **RANGES, responses=["a", "b"])
    swapped = emulator.posterior(NEW, output_indices=[1, 0])
    close(swapped.mean.flip(-1).mT.flatten(), mean, 1e-6)

    noise = np.array([3.0, 1e-3])
    model = gc.CalibrationModel(emulator, discrepancy=None, noise_sd=noise)
    y = mean + np.sqrt(np.diag(covariance)) * [1, -1, 0.5, 0.3, 1, -2]
    program = gc.calibration_program(model, NEW[:, :1], y.reshape(2, 3).T)
    values = {"theta": NEW[:2, 1:], "noise_sd": torch.tensor(noise)}
    scale = emulator.scale.numpy().repeat(3)
    total = (covariance + np.diag(noise.repeat(3) ** 2)) / np.outer(scale, scale)
    white = linalg.solve_triangular(
        linalg.cholesky(total, lower=True), (y - mean) / scale, lower=True
    )
    expected = stats.norm.logpdf(white).sum() - np.linalg.slogdet(total)[1] / 2
    close(program.log_likelihood(values), np.full(2, expected), 1e-4)
    assert hasattr(source, "outcome_transform") or build is model_list


def test_one_output_and_deterministic_models_calibrate_and_plan():
    source = single(Y[:, :1], train_Yvar=torch.ones(12, 1).double())
    exact = GenericDeterministicModel(lambda X: source.posterior(X).mean)
    for each in (source, exact):
        emulator = gc.as_emulator(each, **RANGES, responses=["a"])
        close(emulator.posterior(NEW).mean, source.posterior(NEW).mean)
    close(emulator.posterior(NEW).variance, np.zeros((3, 1)))
    model = gc.CalibrationModel(
        gc.as_emulator(source, **RANGES, responses=["a"]), discrepancy=None, noise_sd=2.0
    )
    posterior = gc.calibrate(model, NEW[:, :1], source.posterior(NEW).mean, ess=200)
    assert posterior.interval()[0] < 0.3 < posterior.interval()[1]
    assert gc.preposterior(model, NEW[:, :1], "a", replicates=200).coverage > 0.85


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: single(Y[:, :1]), "1 outputs, but responses has 2"),
        (lambda: SingleTaskGP(UNIT[:, :1], Y), "takes 1 columns"),
        (lambda: single(Y, outcome_transform=Log()), "Gaussian posterior"),
        (lambda: lambda x, t: x, "need a tensor of shape"),
        (lambda: lambda x, t: torch.cat([x, t.log()], -1), "non-finite 'b' at x="),
    ],
)
def test_unusable_sources_are_refused(source, message):
    with warnings.catch_warnings(action="ignore"):
        source = source()
    with pytest.raises(ValueError, match=message):
        gc.as_emulator(source, **RANGES, responses=["a", "b"])


def test_a_set_of_responses_has_no_order():
    with pytest.raises(TypeError, match="a set does not have"):
        gc.as_emulator(lambda x, t: x + t, **RANGES, responses={"a"})


@pytest.fixture(params=["emulator", "reality"])
def ours(request, beam_emulator, beam_posterior):
    return beam_emulator if request.param == "emulator" else beam_posterior.reality(draws=32)


def points(model, *shape):
    unit = torch.rand(*shape, model.bounds.shape[-1], generator=torch.Generator().manual_seed(0))
    return model.bounds[0] + unit * (model.bounds[1] - model.bounds[0])


def test_subsets_of_outputs_and_batches(ours):
    X = points(ours, 2, 3)
    whole = ours.posterior(X)
    index = (torch.arange(3)[:, None] * 6 + torch.tensor([4, 2])).flatten()
    for part in (
        ours.posterior(X, [4, 2]),
        ours.subset_output(["displacement", "angle"]).posterior(X),
    ):
        close(part.mean, whole.mean[..., [4, 2]])
        close(
            part.distribution.covariance_matrix,
            whole.distribution.covariance_matrix[:, index][..., index],
            1e-6,
        )
    close(ours.posterior(X[1]).mean, whole.distribution.mean[1])
    close(ours.posterior(X, observation_noise=torch.ones(3, 6)).variance, whole.variance + 1)


def test_conditioning_is_gaussian_conditioning(ours):
    model, X = ours.subset_output([3]), points(ours, 4)
    before = model.posterior(X)
    Y = before.mean[:2] + before.variance[:2].sqrt()
    covariance = before.distribution.covariance_matrix.numpy().copy()
    covariance[[0, 1], [0, 1]] += model.noise_variance().item()
    mean, covariance = condition(before.mean[:, 0].numpy(), covariance, [0, 1], Y[:, 0].numpy())
    for seen in (Y, Y.expand(5, 2, 1)):
        after = model.condition_on_observations(X[:2], seen).posterior(X[2:])
        close(after.mean.reshape(-1, 2)[0], mean[2:], 1e-6)
        close(after.variance.reshape(-1, 2)[0], np.diag(covariance)[2:], 1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_expected_improvement_finds_the_largest_load(ours):
    transform = ScalarizedPosteriorTransform(torch.eye(6).double()[3])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for acquisition in (
            qLogExpectedImprovement(ours, best_f=30.0, posterior_transform=transform),
            qLogNoisyExpectedImprovement(ours.subset_output([3]), points(ours, 3)),
        ):
            best, _ = optimize_acqf(acquisition, ours.bounds, q=1, num_restarts=2, raw_samples=16)
            assert best[0, 0] > 2200


def test_fit_gpytorch_mll_refits_after_new_runs():
    emulator = gc.fit_emulator(X[:, :1], X[:, 1:], Y)
    inner = X.mean(0) + (X[:5] - X.mean(0)) / 2
    added = emulator.posterior(inner).mean * 1.05
    grown = emulator.condition_on_observations(inner, added)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(grown.likelihood, grown))
    fresh = gc.fit_emulator(*torch.cat([X, inner]).split(1, -1), torch.cat([Y, added]))
    close(grown.posterior(NEW).mean, fresh.posterior(NEW).mean, 1e-3)
    assert len(emulator.runs.y) == 12


@pytest.mark.parametrize("wanted", [[2], [3, 0], [0, 1, 3]])
def test_some_outputs_of_a_wrapped_model_match_its_own_posterior(wanted):
    X = torch.tensor(np.random.default_rng(0).random((12, 2)) * 5)
    Y = (X[:, :1] * torch.arange(1, 5)).sin() * X[:, 1:] + torch.arange(4)
    source = SingleTaskGP(X, Y, input_transform=Normalize(2))
    source.covar_module.lengthscale = torch.linspace(0.2, 0.9, 8).view(4, 1, 2)
    ranges = {"inputs": {"x": (0, 5)}, "parameters": {"t": (0, 5)}}
    emulator = gc.as_emulator(source, **ranges, responses=list("abcd"))
    x, theta = torch.tensor([[0.1], [0.6]]).double(), torch.tensor([[0.3]]).double()
    expected = source.posterior(5 * torch.cat([x, theta.expand(2, 1)], -1))
    mean = emulator.outputs.to_unit(expected.mean).mT[wanted]
    moments = emulator.moments(x, theta, wanted)
    close(emulator.mean(x, theta, wanted), mean)
    close(moments.mean, mean)
    close(moments.dense.diagonal(), (expected.variance / emulator.scale**2).mT[wanted].flatten())
