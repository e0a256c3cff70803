"""Nothing changes when the user later edits what they passed, or what they were given."""

import gpytorch
import numpy as np
import pyro.distributions as dist
import pytest
import torch

import gpcalib as gc
from gpcalib.kernels import SeparableKernel
from tests.reference import close, function_model, within

X = torch.tensor([[0.3, 0.6], [0.8, 0.2]], dtype=torch.float64)
NAMES = {"inputs": {"x": (0, 1)}, "parameters": {"t": (0, 1)}}


def line(high=1.0, responses=("a", "b"), extra=None):
    slopes = torch.tensor([{"a": 1.0, "b": 2.0}[name] for name in responses])
    parameters = (extra or {}) | {"t": (0, high)}
    return gc.as_emulator(
        lambda x, t: t[..., -1:] * slopes, parameters=parameters, responses=responses
    )


@pytest.mark.parametrize("saved", [False, True])
def test_an_unstated_prior_follows_a_new_emulator(saved, tmp_path):
    model = gc.CalibrationModel(line(), discrepancy=None, noise_sd=0.01).replace(noise_sd=0.02)
    if saved:
        gc.save(model, tmp_path / "model")
        model = gc.load(tmp_path / "model", source=model.emulator.source)
    posterior = gc.calibrate(model.replace(emulator=line(2.0)), None, {"a": [1.15]})
    within(posterior.mean, 1.15, 0.02 / 40)
    assert model.replace(emulator=line(extra={"s": (3, 4)})).to_frame().loc["theta", "50%"]["s"] > 3


def test_stated_beliefs_follow_their_names_and_the_rest_stay_unstated():
    discrepancy = gc.Discrepancy(sd=[0.3, None], correlation=[[1, 0.5], [0.5, 1]])
    model = gc.CalibrationModel(
        line(), prior=[dist.Normal(0.5, 0.1)], noise_sd=[0.01, 0.2], discrepancy=discrepancy
    )
    other = line(2.0, ("b", "a"), {"s": (3, 4)})
    expected = gc.CalibrationModel(
        other,
        prior={"t": dist.Normal(0.5, 0.1)},
        noise_sd={"a": 0.01, "b": 0.2},
        discrepancy=gc.Discrepancy(sd={"a": 0.3}, correlation=0.5),
    )
    close(model.replace(emulator=other).to_frame(), expected.to_frame())
    assert gc.CalibrationModel(line()).replace(noise_sd=1).discrepancy.sd is None


def test_a_joint_prior_is_not_reordered_silently():
    joint = dist.MultivariateNormal(torch.tensor([0.3, 0.6]), 0.01 * torch.eye(2))
    model = gc.CalibrationModel(line(extra={"s": (0, 1)}), prior=joint)
    swapped = gc.as_emulator(
        lambda x, t: t, parameters={"t": (0, 1), "s": (0, 1)}, responses=["a", "b"]
    )
    with pytest.raises(ValueError, match="joint distribution of 's', 't'"):
        model.replace(emulator=swapped)


def test_beliefs_are_copied():
    loc, sds, limit = torch.tensor(0.5).double(), {"a": 0.1}, np.array(0.7)
    noise, kernel = torch.tensor([0.1, 0.2]), gpytorch.kernels.RBFKernel()
    model = function_model(
        lambda x, t: torch.cat([t * x, t], -1),
        NAMES["parameters"],
        ["a", "b"],
        NAMES["inputs"],
        prior={"t": dist.Normal(loc, 0.1)},
        discrepancy=gc.Discrepancy(sd=sds, kernel=kernel),
        noise_sd=noise,
        constraint=lambda p: p["t"] < float(limit),
    )

    def result():
        models = model, model.replace(), model.replace(emulator=model.emulator)
        return torch.stack([gc.preposterior(m, [0.2, 0.9], "a", replicates=20).sd for m in models])

    before = result()
    loc += 0.1
    noise *= 2
    sds["a"], limit[...], kernel.lengthscale = 1.0, 0.4, 0.01
    assert result().equal(before)


def test_a_wrapped_function_or_module_is_frozen_and_the_users_is_left_alone():
    gain = torch.tensor(2.0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    emulators = [
        gc.as_emulator(source, **NAMES, responses="y")
        for source in (lambda x, t: gain * t, network)
    ]
    before = [emulator.posterior(X).mean for emulator in emulators]
    gain += 1
    network[0].weight.data += 1
    for emulator, expected in zip(emulators, before, strict=True):
        assert emulator.float().double().train().posterior(X).mean.equal(expected)
    assert network.training
    assert (network[0].weight.dtype, network[0].weight.requires_grad) == (torch.float32, True)


def test_a_fitted_emulator_keeps_its_kernel_and_a_posterior_its_points():
    z, kernel = np.random.default_rng(0).random((12, 2)), gpytorch.kernels.MaternKernel(2.5)
    emulator = gc.fit_emulator(z[:, :1], z[:, 1:], np.sin(3 * z.cumsum(1)), kernel=kernel)
    points, seen, expected = X.clone(), torch.ones(3, 2, 2), emulator.posterior(X).mean
    lazy, conditioned = emulator.posterior(points), emulator.condition_on_observations(points, seen)
    before = conditioned.posterior(X / 2).mean
    kernel.nu = 0.5
    points += 0.1
    seen += 1
    close(lazy.mean, expected)
    close(emulator.subset_output([1]).posterior(X).mean, expected[:, 1:], 1e-6)
    close(conditioned.posterior(X / 2).mean, before)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_exports_are_copies_and_keep_every_name():
    names = ["noise_sd", "input", "draw", "response"]
    model = function_model(lambda x, t: t, dict.fromkeys(names, (0, 1)), list("abcd"))
    posterior = gc.calibrate(model, None, [0.2, 0.4, 0.6, 0.8], ess=100)
    before, exported = posterior.samples.clone(), posterior.to_arviz().posterior
    for position, name in enumerate(["noise_sd", "input", "draw_", "response"]):
        close(exported[name].to_numpy().ravel(), before[:, position])
        exported[name].values[:] = 0
    close(exported["noise_sd_"], posterior.draws["noise_sd"])
    frame = posterior.to_frame()
    frame.iloc[:] = 0
    posterior.predict().measured[1].zero_()
    assert posterior.samples.equal(before)
    assert posterior.tables[1].all()


def test_a_kernel_that_brings_its_own_sigma_is_refused():
    with pytest.raises(ValueError, match="kernel must have one output"):
        function_model(
            lambda x, t: torch.cat([t * x, t], -1),
            NAMES["parameters"],
            ["a", "b"],
            NAMES["inputs"],
            discrepancy=gc.Discrepancy(kernel=SeparableKernel(gpytorch.kernels.RBFKernel(), 2)),
        )


@pytest.mark.parametrize("offset", [0, 273, -1e6])
def test_an_unknown_offset_may_have_any_size(offset, tmp_path):
    x, stated = np.linspace(0, 1, 6), gc.Discrepancy(sd=0.0, mean="constant")
    model = function_model(
        lambda x, t: t * x,
        NAMES["parameters"],
        ["y"],
        NAMES["inputs"],
        discrepancy=stated,
        noise_sd=0.05,
    )
    gc.save(gc.calibrate(model, x, 0.5 * x + offset), tmp_path / "posterior")
    posterior = gc.load(tmp_path / "posterior", source=model.emulator.source)
    sd = 0.05 / np.linalg.norm(x - 0.5)  # of a slope, by least squares with an intercept
    within(posterior.mean, 0.5, sd / 40)
    within(posterior.sd, sd, sd / 56)
    for quantity, expected in {
        "reality": offset + 0.25,
        "discrepancy": offset,
        "simulator": 0.25,
    }.items():
        within(posterior.predict([0.5], quantity=quantity).mean, expected, 0.002)
