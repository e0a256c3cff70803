import numpy as np
import pandas as pd
import pytest
import torch
from pyro.distributions import Normal
from scipy.signal import lfilter

import gpcalib as gc
from tests.reference import Linear, close, function_model

X = np.linspace(0, 1, 9)
WIGGLE = np.random.default_rng(0).normal(size=(4, 9))


def line(**options):
    stated = {"noise_sd": 0.002} | options
    return function_model(
        lambda x, t: t * (x - 0.5), {"t": (-1, 1)}, ["y"], {"x": (0, 1)}, **stated
    )


def checked(model, *measured, **options):
    return gc.check(gc.calibrate(model, *measured, ess=400), **options)


def kinds(found):
    return [flag.kind for flag in found.flags]


def test_a_close_fit_raises_no_flag_and_prints_no_warning():
    posterior = gc.calibrate(line(discrepancy=gc.Discrepancy()), X, 0.3 * (X - 0.5), ess=400)
    found = gc.check(posterior)
    assert found.identified == {"t": True}
    assert found.verdict("t") == "Identified."
    assert repr(found).count("No check can see") == 1
    assert "Take care" not in repr(posterior)


@pytest.mark.parametrize(
    ("noise", "sd", "limit"), [(0.3, 0.05, "noise"), (0.05, 0.3, "discrepancy")]
)
def test_shares_and_gains_follow_the_closed_form(noise, sd, limit):
    problem = Linear(2, noise=noise, sd=sd)
    found = checked(problem.model, problem.x, problem.measure(problem.x))
    before, gains = np.diag(problem.covariance(problem.x, range(3))), {}
    for times in (0.5, 0.999):
        others = Linear(2, noise=noise * times, sd=sd), Linear(2, noise=noise, sd=sd * times)
        gains[times] = np.stack([np.diag(p.covariance(p.x, range(3))) / before for p in others], -1)
    close(found.narrowed[:, [0, 2]], gains[0.5] ** 0.5, 1e-3)
    close(
        found.shares[:, [0, 2]],
        (1 - gains[0.999]) / (1 - gains[0.999]).sum(-1, keepdims=True),
        5e-3,
    )
    assert set(found.limited_by.values()) == {limit}
    assert ("select_measurements" in found.advice("t0")) == (limit == "noise")


def test_each_experiment_is_predicted_from_the_others():
    problem = Linear(2, n=6)
    y, labels = problem.measure(problem.x), [*"aabbcc"]
    found = checked(problem.model, problem.x, y, experiments=labels).held_out
    for label in "abc":
        own = np.array(labels) == label
        mean, covariance = problem.given(problem.x, np.where(own[:, None], np.nan, y))
        errors = y - mean[-y.size :].reshape(y.shape)
        scores = errors[own] / np.diag(covariance)[-y.size :].reshape(y.shape)[own] ** 0.5
        close(found.loc[label, "rmse"], np.mean(errors[own] ** 2, 0) ** 0.5, 5e-3)
        close(found.loc[label, "standardised rms"], np.mean(scores**2, 0) ** 0.5, 5e-3)
    with pytest.raises(ValueError, match="a label for each of the 6 measured rows"):
        checked(problem.model, problem.x, y, experiments=labels[1:])


@pytest.mark.parametrize(
    ("options", "y", "kind", "words"),
    [
        ({"noise_sd": 2.0}, 0 * X, "unidentified", "say little about 't'"),
        ({"noise_sd": 0.03}, 1.03 * (X - 0.5), "edge", "upper end of its simulated range"),
        ({"prior": Normal(0.0, 0.1)}, 0.5 * (X - 0.5), "edge", "upper end of its prior"),
        ({}, 0.1 * np.sin(9 * X), "noise", "residuals are larger"),
        ({"noise_sd": None}, 3 * np.sin(40 * X), "noise", "noise in 'y' is larger"),
        (
            {"discrepancy": gc.Discrepancy()},
            0.01 * WIGGLE[0],
            "noise",
            "too rough for the discrepancy",
        ),
    ],
)
def test_each_failure_is_named(options, y, kind, words):
    found = checked(line(**options), X, y)
    assert kind in kinds(found)
    assert words in found.verdict("t")
    assert not found.identified["t"]


@pytest.mark.parametrize("is_useless", [False, True])
def test_the_emulator_is_blamed_when_it_is_at_fault(is_useless):
    runs = gc.design_runs(inputs={"x": (0, 1)}, parameters={"t": (1, 3)}, runs=12)
    y = WIGGLE.ravel()[:12] if is_useless else np.sin(runs["t"] + runs["x"]) + runs["t"]
    emulator = gc.fit_emulator(runs[["x"]], runs[["t"]], np.asarray(y))
    model = gc.CalibrationModel(emulator, discrepancy=None, noise_sd=1e-4)
    posterior = gc.calibrate(model, X, 0 * X if is_useless else np.sin(2 + X) + 2, ess=400)
    found = gc.check(posterior)
    assert ("emulator" in kinds(found)) == is_useless
    assert ("Take care: the emulator is poor" in repr(posterior)) == is_useless
    assert found.limited_by == {"t": "emulator"}
    assert "next_runs" in found.advice("t")


@pytest.mark.parametrize("noise_sd", [None, 0.002])
def test_scatter_between_specimens_is_told_from_noise(noise_sd):
    model, x = line(noise_sd=noise_sd), np.tile(X, 4)
    slopes = np.array([[0.3], [0.35], [0.27], [0.32]])
    assert kinds(checked(model, x, (slopes * (X - 0.5) + 0.002 * WIGGLE).ravel())) == ["scatter"]
    assert "scatter" not in kinds(checked(model, x, (0.3 * (X - 0.5) + 0.02 * WIGGLE).ravel()))


def test_the_response_that_conflicts_is_named_unless_that_was_expected():
    def simulator(x, t):
        return t * torch.cat([x, x**2, 1 + x], -1)

    stated = {"noise_sd": 0.01, "discrepancy": gc.Discrepancy()}
    model = function_model(simulator, {"t": (0, 2)}, [*"uvw"], {"x": (0, 1)}, **stated)
    y = np.c_[X, 1.4 * X**2, 1 + X]
    assert "'v' conflicts with the other responses" in checked(model, X, y).verdict("t")
    expecting = gc.Discrepancy(sd=[0.01, 0.2, 0.01], correlation=0)
    assert not checked(model.replace(discrepancy=expecting), X, y).flags


def test_a_ridge_is_named_even_where_the_priors_corner_shortens_it():
    def simulator(x, t):
        return torch.stack([t[..., 0] + t[..., 1], t[..., 2]], -1)

    model = function_model(simulator, dict.fromkeys("abc", (0, 1)), ["u", "v"], noise_sd=0.02)
    for total in (1.0, 0.4):
        found = checked(model, None, [total, 0.5])
        assert found.identified == {"a": False, "b": False, "c": True}
        assert found.direction_sd[0] > 5 * found.direction_sd[1]
        assert found.trade_offs == {"a": ["b"], "b": ["a"], "c": []}
        close(found.directions[:, 0].abs(), [0.5**0.5, 0.5**0.5, 0], 0.03)


def test_a_wandering_log_and_a_population_raise_no_false_alarm():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 3000)
    noise = 0.01 * lfilter([0.2], [1, -0.98], rng.normal(size=(2, 3000))).ravel()
    found = checked(line(noise_sd=None), np.tile(x, 2), np.tile(0.3 * (x - 0.5), 2) + noise)
    assert not found.flags
    assert list(found.held_out.index.unique("experiment")) == ["repeat 1", "repeat 2"]
    assert found.held_out["standardised rms"].between(0.6, 1.5).all()
    table = pd.DataFrame({"x": np.tile(X, 4), "part": np.arange(4).repeat(9)})
    table["y"] = (np.array([[0.3], [0.35], [0.27], [0.32]]) * (X - 0.5) + 0.002 * WIGGLE).ravel()
    found = gc.check(gc.calibrate(line(varying="t"), table, specimens="part", ess=100))
    assert not found.flags
    assert "more specimens" in found.advice("t")


def test_dependence_on_the_discrepancy_prior_is_measured_on_request():
    stated = {"prior": Normal(0.0, 1.0), "noise_sd": 0.01, "discrepancy": gc.Discrepancy(sd=0.5)}
    found = checked(function_model(lambda x, t: t, {"t": (-4, 4)}, ["y"], **stated), None, [2.0])
    assert float(found.shift) == pytest.approx((2 / 1.25 - 2 / 3.25) / 0.2**0.5, abs=0.35)
    assert float(found.at_bound) == pytest.approx(0.46, abs=0.08)  # N(1.6, 0.2) beyond 1.645


def test_interleaved_experiments_are_all_held_out():
    ranges = {"x": (0, 1), "c": (0, 1)}
    model = function_model(
        lambda x, t: t * x.sum(-1, True), {"t": (0, 1)}, ["y"], ranges, noise_sd=0.1
    )
    x = pd.DataFrame({"x": np.linspace(0, 1, 300)}).merge(pd.DataFrame({"c": [0, 1]}), how="cross")
    y = 0.5 * x.sum(axis=1).to_numpy() + np.random.default_rng(0).normal(0, 0.1, 600)
    found = checked(model, x, y)
    assert found.held_out["readings"].min() > 150
    assert list(found.held_out.index.unique("experiment")) == ["c = 0", "c = 1"]
    assert np.isnan(found.angle)
