import numpy as np
import pandas as pd
import pytest
import torch
from botorch.optim import optimize_acqf

import gpcalib as gc
from tests.reference import close

RANGES = {"inputs": {"x": (0, 1)}, "parameters": {"a": (0, 3), "b": (0, 3)}}
X = pd.DataFrame({"x": [0.1, 0.5, 0.9]})
TRUTH = {"a": 2.0, "b": 1.0}


def simulate(runs):
    wave = np.sin(runs["a"] * runs["x"]) + runs["b"] ** 2
    return pd.DataFrame({"wave": wave, "decay": runs["a"] * np.exp(-runs["b"] * runs["x"])})


def model_of(runs, y=None, fit=None, **stated):
    y = simulate(runs) if y is None else y
    emulator = gc.fit_emulator(runs[["x"]], runs[["a", "b"]], y, **fit or {})
    return gc.CalibrationModel(emulator, **{"discrepancy": None, "noise_sd": 0.01} | stated)


def posterior_of(model):
    return gc.calibrate(model, X, simulate(X.assign(**TRUTH)), ess=200)


@pytest.fixture(scope="module")
def runs():
    return gc.design_runs(**RANGES, runs=14)


@pytest.fixture(scope="module")
def posterior(runs):
    return posterior_of(model_of(runs))


@pytest.mark.parametrize("fit", [{"groups": "separate"}, {"groups": "shared", "mean": "linear"}])
def test_the_value_is_that_of_really_adding_the_runs(runs, fit):
    """With the burden written out densely, from BoTorch's posterior and its gradients."""
    model = model_of(runs, fit=fit | {"nugget": 1e-8})
    acquisition, new = (
        gc.RunAcquisition(model, X),
        torch.tensor([[0.4, 1, 2], [0.8, 2, 1]]).double(),
    )
    precision = torch.linalg.inv(model.prior_covariance)

    def burden(emulator, theta):
        def at(theta):
            return torch.cat([torch.tensor(X.to_numpy()), theta.expand(3, 2)], -1)

        def mean(theta):
            return model.emulator.posterior(at(theta)).mean.flatten()

        slopes = torch.autograd.functional.jacobian(mean, theta) / 0.01
        projection = slopes @ torch.linalg.solve(precision + slopes.mT @ slopes, slopes.mT)
        errors = emulator.posterior(at(theta)).distribution.covariance_matrix / 0.01**2
        return (projection * errors).sum() / 2 + errors.trace() / 6

    more = model.emulator.condition_on_observations(new, model.emulator.posterior(new).mean)
    thetas, before = acquisition.stakes.theta[:8], acquisition.burden
    close(before[:8], torch.stack([burden(model.emulator, theta) for theta in thetas]), 1e-3)
    together, first = acquisition(new[None]), acquisition(new[None, :1])
    acquisition.set_X_pending(new[:1])
    close(first + acquisition(new[None, 1:]), together, 1e-6)
    acquisition.set_X_pending(new)
    close(acquisition.burden[:8], torch.stack([burden(more, theta) for theta in thetas]), 1e-3)
    close((before.log1p() - acquisition.burden.log1p()).mean()[None], together, 1e-6)


def test_the_runs_bring_the_posterior_to_the_simulators_own(runs, posterior):
    table = runs
    for _ in range(2):
        more = gc.next_runs(posterior, 8)
        assert list(more) == ["x", "a", "b"]
        table = pd.concat([table, more], ignore_index=True)
        posterior = posterior_of(model_of(table))
    with pytest.warns(UserWarning, match="more runs would not help"):
        assert gc.next_runs(posterior, 1).attrs["emulator_share"] < 0.05
    slopes = (
        np.stack([simulate(X.assign(**TRUTH | {n: v + 1e-6})) for n, v in TRUTH.items()])
        - simulate(X.assign(**TRUTH)).to_numpy()
    ).reshape(2, -1) / 1e-8
    close(posterior.sd, np.diag(np.linalg.inv(slopes @ slopes.T)) ** 0.5, 0.2)
    cube = posterior_of(model_of(gc.design_runs(**RANGES, runs=len(table))))
    assert (cube.sd > 1.5 * posterior.sd).all()


def test_a_discrepancy_makes_the_emulator_matter_less(runs):
    wrong = gc.Discrepancy(sd=3.0, correlation=0, lengthscale=0.2)
    shares = [gc.RunAcquisition(model_of(runs, discrepancy=d), X).share for d in (None, wrong)]
    assert shares[0] > 0.9
    assert shares[1] < 0.1


def test_pending_runs_and_botorchs_optimiser(posterior):
    first = gc.next_runs(posterior, 2)
    acquisition = gc.RunAcquisition(posterior)
    points = torch.tensor(first.to_numpy())
    with torch.random.fork_rng():
        torch.manual_seed(0)
        _, value = optimize_acqf(acquisition, acquisition.bounds, 1, 4, 256)
    assert acquisition(points[:1]) > 0.7 * value
    later = gc.next_runs(posterior, 1, pending=first)
    assert later.attrs["emulator_share"] < first.attrs["emulator_share"]
    acquisition.set_X_pending(points)
    assert acquisition(torch.tensor(later.to_numpy())) > 20 * acquisition(points[:1])


def test_units_change_nothing(runs):
    usual = gc.next_runs(model_of(runs), 1, x=X)
    scaled = model_of(runs.assign(a=runs["a"] * 1e-6), simulate(runs) * 1e3, noise_sd=10.0)
    close(gc.next_runs(scaled, 1, x=X) * [1, 1e6, 1], usual, 0.02)


def test_failed_regions_and_constraints_are_avoided(tmp_path):
    runs = gc.design_runs(**RANGES, runs=40)
    fails = lambda table: (table["a"] - 1.5) ** 2 + (table["b"] - 1.5) ** 2 < 1  # noqa: E731
    y = simulate(runs).mask(fails(runs))
    gc.save(model_of(runs, y), tmp_path / "model")
    unaware = model_of(runs[~fails(runs)])
    counts = [fails(gc.next_runs(m, 8)).sum() for m in (gc.load(tmp_path / "model"), unaware)]
    assert counts[0] <= 1 < 3 <= counts[1]
    ordered = gc.next_runs(model_of(runs, constraint=lambda p: p["a"] < p["b"]), 4)
    assert (ordered["a"] < ordered["b"]).all()


def test_curves_and_crossed_runs():
    theta, x = gc.design_runs(parameters=RANGES["parameters"], runs=10), np.linspace(0, 1, 40)
    curves = np.sin(theta[["a"]].to_numpy() * x) + theta[["b"]].to_numpy() ** 2
    emulator = gc.fit_emulator(None, theta, {"wave": curves}, grid={"x": x})
    model = gc.CalibrationModel(emulator, discrepancy=None, noise_sd=0.01)
    more = gc.next_runs(gc.calibrate(model, X, simulate(X.assign(**TRUTH))[["wave"]], ess=200), 2)
    assert list(more) == ["a", "b"]
    assert (more.iloc[0] - pd.Series(TRUTH)).abs().max() < 0.5
    crossed = posterior_of(model_of(theta.merge(X, how="cross")))
    more = gc.next_runs(crossed, 2, crossed_with=X)
    close(more["x"], np.tile(X["x"], 2), 1e-12)
    assert more["a"].nunique() == 2
    assert (more.iloc[0][["a", "b"]] - pd.Series(TRUTH)).abs().max() < 0.3


def test_runs_added_at_the_low_end_make_no_log_scale():
    k = np.r_[np.linspace(1, 20, 12), np.linspace(2, 2.3, 20)]
    assert not gc.fit_emulator(None, k, k**0.5).parameter_space.log


def test_a_wrapped_simulator_needs_none():
    exact = gc.as_emulator(lambda x, t: t, parameters={"a": (0, 1)}, responses="y")
    with pytest.raises(TypeError, match="fit_emulator"):
        gc.next_runs(gc.CalibrationModel(exact), 3)
