"""Every emulator, and reality, wherever BoTorch's own models go."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import qKnowledgeGradient, qNegIntegratedPosteriorVariance
from botorch.acquisition.objective import (
    ExpectationPosteriorTransform,
    ScalarizedPosteriorTransform,
)
from botorch.models import ModelList, SingleTaskGP
from botorch.sampling import SobolQMCNormalSampler

import gpcalib as gc
from gpcalib.kernels import SeparableKernel, SpatialKernel
from tests.contracts.emulators import RUNS, Y, emulator_of, fitted, source_of
from tests.reference import close, condition, kriging

X = torch.tensor([[0.2, 0.7], [0.6, 0.1], [0.95, 0.9], [0.4, 0.45]], dtype=torch.float64)


def test_output_indices_masks_noise_and_transforms(emulator):
    whole = emulator.posterior(X)
    for chosen in ([1], [-1], ["b"], torch.tensor([False, True])):
        close(emulator.posterior(X, chosen).mean, whole.mean[:, 1:])
        close(emulator.subset_output(chosen).posterior(X).mean, whole.mean[:, 1:], 1e-6)
    close(emulator.posterior(X, observation_noise=torch.ones(4, 2)).variance, whole.variance + 1)
    weights = torch.tensor([2.0, -1.0]).double()
    summed = emulator.posterior(X, posterior_transform=ScalarizedPosteriorTransform(weights))
    close(summed.mean[:, 0], whole.mean @ weights)

    averaged = emulator.posterior(X, posterior_transform=ExpectationPosteriorTransform(n_w=2))
    pairs = torch.kron(torch.kron(torch.eye(2), torch.ones(1, 2) / 2), torch.eye(2)).double()
    close(averaged.mean.flatten(), pairs @ whole.mean.flatten())
    expected = pairs @ whole.distribution.covariance_matrix @ pairs.mT
    order = [0, 2, 1, 3]  # the transform stacks one response after the other
    close(averaged.distribution.covariance_matrix, expected[order][:, order])


def test_an_integer_is_a_position_whatever_the_columns_are_called():
    emulator = gc.fit_emulator(*RUNS.split(1, -1), pd.DataFrame(Y.numpy(), columns=[1, 2]))
    close(emulator.posterior(X, [1]).mean, emulator.posterior(X).mean[:, 1:])
    close(emulator.subset_output([1]).posterior(X).mean, emulator.posterior(X, ["2"]).mean)
    with pytest.raises(ValueError, match="no response 0"):
        gc.fisher_information(gc.CalibrationModel(emulator), [0.5], [0])


@pytest.mark.parametrize("name", ["single task", "subset", "variational", "mixed list"])
def test_a_wrapped_model_keeps_its_posterior_and_its_noise(name):
    source, emulator = source_of(name), emulator_of(name)
    if name == "subset":  # BoTorch's own cannot predict until it is set to evaluate
        source = SingleTaskGP(RUNS, Y)
    source = source.models[0] if isinstance(source, ModelList) else source
    for noisy in (False, True):
        theirs = source.posterior(X, observation_noise=noisy)
        ours = emulator.posterior(X, range(source.num_outputs), observation_noise=noisy)
        close(ours.mean, theirs.mean, 1e-6)
        close(ours.variance, theirs.variance, 1e-6)


def test_a_wrapped_model_conditions_as_its_source_does():
    new = Y[:2] + 0.3
    theirs = source_of("single task").condition_on_observations(X[:2], new).posterior(X)
    ours = emulator_of("single task").condition_on_observations(X[:2], new).posterior(X)
    close(ours.mean, theirs.mean, 1e-6)
    close(ours.variance, theirs.variance, 1e-6)


def test_a_plain_gpytorch_model_and_a_network_give_their_own_predictions():
    plain, network = (copy.deepcopy(source_of(name)).eval() for name in ("exact gp", "network"))
    found = emulator_of("exact gp").posterior(X, observation_noise=True)
    close(found.variance, plain.likelihood(plain(X.float())).variance, 1e-2)
    close(found.mean, plain(X.float()).mean, 1e-3)
    close(emulator_of("network").posterior(X).mean, network(X.float()), 1e-6)


def check_fantasies(model, X):
    sampler = SobolQMCNormalSampler(torch.Size([3]), seed=0)
    noise = (0.1 * model.scale).square().expand(2, -1)
    fantasy, size = model.fantasize(X[:2], sampler, noise), 2 * model.num_outputs
    assert fantasy.batch_shape == (3,)
    joint = model.posterior(X).distribution
    covariance = joint.covariance_matrix.numpy() + np.diag(np.r_[noise.flatten(), np.zeros(size)])
    seen = sampler(model.posterior(X[:2], observation_noise=noise))[2].flatten().numpy()
    mean, covariance = condition(joint.mean.flatten().numpy(), covariance, np.arange(size), seen)
    after = fantasy.posterior(X[2:])
    close(after.mean[2].flatten(), mean[size:], 1e-6)
    np.testing.assert_allclose(after.variance[2].flatten(), np.diag(covariance)[size:], 1e-4, 1e-9)


def test_fantasies_are_gaussian_conditioning(emulator):
    check_fantasies(emulator, X)


@pytest.fixture(params=["matern52", "single task", "reality"])
def uncertain(request):
    if request.param != "reality":
        return emulator_of(request.param), X
    model = gc.CalibrationModel(emulator_of("matern52"), noise_sd=0.02)
    return gc.calibrate(model, [0.1, 0.3], Y[:2], ess=100).reality(draws=16), X[:, :1]


def test_look_ahead_acquisitions(uncertain):
    whole, X = uncertain
    check_fantasies(whole, X)
    model, candidates = whole.subset_output([0]), X[:3, None].clone().requires_grad_()
    found = qNegIntegratedPosteriorVariance(model, X)(candidates)
    covariance = model.posterior(X).distribution.covariance_matrix
    explained = covariance.square() / (covariance.diagonal() + model.noise_variance())[:, None]
    close(found, (explained - covariance.diagonal()).mean(-1)[:3], 1e-5)

    # With every fantasy's choice held at one point, the fantasies average to its present mean.
    one_shot = torch.cat([candidates, X[3].expand(3, 64, -1)], -2)
    value = qKnowledgeGradient(model, num_fantasies=64)(one_shot)
    mean, sd = model.posterior(X[3:]).mean[0], covariance[3, 3].sqrt()
    assert ((value - mean).abs() < 0.1 * sd).all()
    assert torch.autograd.grad(value.sum(), candidates)[0].isfinite().all()


def test_state_travels_through_state_dict(emulator, kind):
    state, before = emulator.state_dict(), emulator.posterior(X).mean
    assert bool(state) == (kind not in ("function", "numpy", "one run"))
    twin = copy.deepcopy(emulator)
    model = gc.CalibrationModel(twin)
    twin.load_state_dict(
        {k: v + 0.1 if "raw_" in k or "weight" in k else v for k, v in state.items()}
    )
    assert bool(state) != torch.allclose(twin.posterior(X).mean, before, 0, 1e-9)
    close(model.emulator.posterior(X).mean, before, 1e-12)
    twin.load_state_dict(state)
    close(twin.posterior(X).mean, before, 1e-9)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        twin.load_state_dict(state | {"other": torch.ones(1)})


def test_a_state_warm_starts_an_emulator_with_more_runs():
    old, new = fitted(RUNS[:10], groups="separate"), fitted(groups="shared")
    new.load_state_dict(old.state_dict())
    assert new.groups == old.groups
    grown = old.condition_on_observations(RUNS[10:], Y[10:])
    close(new.posterior(X).mean, grown.posterior(X).mean, 1e-7)
    close(new.posterior(X).variance, grown.posterior(X).variance, 1e-5)


def test_the_dtype_follows_to(emulator):
    single = copy.deepcopy(emulator).to(torch.float32)
    found = single.posterior(X.float())
    assert {t.dtype for t in (found.mean, found.variance, found.rsample())} == {torch.float32}
    close(found.mean, emulator.posterior(X).mean, 1e-6)
    assert single.double().posterior(X).mean.equal(emulator.posterior(X).mean)


def test_boolean_masks_choose_responses():
    acquisition = gc.ResponseSubsetAcquisition(
        gc.CalibrationModel(fitted()), [0.5], method="screen"
    )
    masks = torch.tensor([[[True, False]], [[True, True]]])
    assert acquisition(masks).equal(acquisition(masks.double()))


class Counting(ProcessPoolExecutor):
    sizes = ()

    def submit(self, task):
        self.sizes += (len(pickle.dumps(task)),)
        return super().submit(task)


@pytest.fixture(scope="module")
def pool():
    with Counting(2, multiprocessing.get_context("spawn")) as executor:
        yield executor


def test_a_process_pool_gives_the_local_forecast(emulator, kind, pool):
    model = gc.CalibrationModel(
        emulator, discrepancy=None, noise_sd=0.3, constraint=lambda p: p["t"] < 0.9
    )
    assert emulator.posterior(X).mean.isfinite().all()  # which leaves caches in a wrapped model
    local, remote = (
        gc.preposterior(model, [0.2, 0.8], "a", replicates=20, executor=executor).covariance
        for executor in (None, pool)
    )
    close(remote, local, 1e-9)


def test_workers_get_a_large_emulator_about_once(pool):
    y = (RUNS @ torch.rand(2, 300).double()).sin()
    emulator = gc.fit_emulator(*RUNS.split(1, -1), y, groups=[[j] for j in range(300)])
    model = gc.CalibrationModel(emulator, discrepancy=None, noise_sd=0.1)
    pool.sizes, options = (), {"size": 1, "shortlist": 40, "replicates": 10}
    ranking = gc.select_responses(model, [0.5], **options, executor=pool)
    assert ranking.best == gc.select_responses(model, [0.5], **options).best
    assert 1 <= sum(size > 10_000 for size in pool.sizes) <= 8


@pytest.mark.parametrize("name", ["matern52", "crossed", "own kernel"])
def test_each_groups_kernel_is_the_one_that_predicts(name):
    emulator = copy.deepcopy(emulator_of(name))
    before, model = emulator.posterior(X).mean, gc.CalibrationModel(emulator)
    for parameter in emulator.parameters():
        parameter.data -= 0.3
    emulator.eval()
    runs, new = (
        torch.cat([emulator.runs.x, emulator.runs.theta], -1),
        torch.cat(emulator.split(X), -1),
    )
    for group, own in zip(emulator.groups, emulator.kernels, strict=True):
        mean, left, _ = kriging(
            lambda a, b, own=own: (
                own.kernel.spatial(torch.tensor(a), torch.tensor(b)).to_dense().numpy()
            ),
            lambda points: np.ones((len(points), 1)),
            runs.numpy(),
            emulator.runs.y[:, group].numpy(),
            1e-6,
            new.numpy(),
        )
        found, scale = emulator.posterior(X, group), emulator.scale[group].numpy()
        close(found.mean, emulator.centre[group].numpy() + scale * mean, 1e-6)
        close(
            found.variance,
            np.outer(np.diag(left), own.kernel.sigma.diagonal().numpy() * scale**2),
            1e-4,
        )
    assert model.emulator.eval().posterior(X).mean.equal(before)


def test_fit_emulator_takes_a_separable_kernel():
    spatial = SpatialKernel("matern52", ard_num_dims=2)
    whole, inner = (
        fitted(kernel=SeparableKernel(spatial, 2)),
        fitted(kernel=spatial, groups="shared"),
    )
    close(whole.posterior(X).variance, inner.posterior(X).variance)
    with pytest.raises(ValueError, match="must have y's 2 responses"):
        fitted(kernel=SeparableKernel(spatial, 3))
