"""Choosing from any list of measurements, against closed forms and enumeration."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.optim import optimize_acqf_discrete

import gpcalib as gc
from tests.reference import Linear, close, condition, function_model, within

FEW = {"replicates": 64, "shortlist": 1}


@pytest.fixture(scope="module")
def problem():
    return Linear(2, m=3, n=3, noise=0.3, sd=0.4, seed=1)


@pytest.fixture(scope="module")
def listed(problem):
    rows = pd.DataFrame(
        itertools.product([0.0, 0.5, 0.9], problem.names), columns=["x", "response"]
    )
    return rows.set_axis(range(10, 19))


def variances(problem, rows):
    """In the prior's. Each row is its own reading, even if it repeats another."""
    mean, covariance = problem.joint(rows[["x"]].to_numpy())
    response = rows["response"].map(problem.names.index).to_numpy()
    seen = problem.r + problem.m * (2 * len(rows) + np.arange(len(rows))) + response
    if "sd" in rows:
        covariance[seen, seen] += (rows["sd"] ** 2 - problem.noise[response] ** 2).fillna(0)
    return np.diag(condition(mean, covariance, seen, 0)[1])[: problem.r] / problem.scale**2


def subsets_of(labels):
    return (s for k in range(1, len(labels) + 1) for s in itertools.combinations(labels, k))


def test_the_choice_is_the_best_of_all_and_can_be_calibrated(problem, listed, tmp_path):
    found = gc.select_measurements(problem.model, listed, size=3, required=[11], excluded=12)
    allowed = [s for s in itertools.combinations(listed.index, 3) if 11 in s and 12 not in s]
    exact = {s: variances(problem, listed.loc[list(s)]).sum() for s in allowed}
    assert exact[found.best] <= 1.02 * min(exact.values())
    assert found.screened == pytest.approx(exact, rel=1e-5)
    expected = (variances(problem, found.measurements) ** 0.5) * problem.scale
    within(found.forecast.sd, expected, found.forecast.sd_stderr + 1e-3 * found.forecast.sd)
    gc.save(found, tmp_path / "choice")
    loaded = gc.load(tmp_path / "choice")
    assert loaded.best == found.best
    pd.testing.assert_frame_equal(loaded.measurements, listed.loc[list(found.best)])
    assert "expect t0 ±" in repr(loaded)
    assert len(loaded.plot().get_yticks()) == len(found.entries)
    posterior = gc.calibrate(problem.model, found.measurements.assign(value=0.0))
    within(posterior.sd, expected, expected / (2 * posterior.ess.numpy()) ** 0.5)


def test_bundles_repeats_known_sds_and_installation(problem, listed):
    rows = pd.concat([listed, listed.iloc[[0, 0, 4]]], ignore_index=True)
    rows["item"] = [*"aabbcdeefaag"]
    rows["cost"] = [1, np.nan, 1, 1, 0.5, 1, 1, 1, 2, 0, 0, 3]
    rows["sd"] = [np.nan] * 11 + [0.01]
    rows["sensor"] = [None] * 11 + ["laser"]
    install = {"y0": 2, "y2": 1, "laser": 0.5}

    def cost(items):
        own = rows[rows["item"].isin(items)]
        sensors = set(own["sensor"].fillna(own["response"]))
        return own["cost"].sum() + sum(install.get(name, 0) for name in sensors)

    def trace(items):
        return variances(problem, rows[rows["item"].isin(items)]).sum()

    found = gc.select_measurements(problem.model, rows, budget=7, install=install, replicates=64)
    assert trace(found.best) <= 1.02 * min(trace(s) for s in subsets_of("abcdefg") if cost(s) <= 7)
    for row in found.to_frame().itertuples():
        assert row.cost == pytest.approx(cost(row.items))
        assert row.screen == pytest.approx(trace(row.items), rel=1e-5)
        within(row.criterion, row.screen, row.stderr + 0.005 * row.screen)
    front = gc.cost_front(problem.model, rows, install=install, budget=7, replicates=64)
    assert trace(front.best_within(4)) <= 1.03 * min(
        trace(s) for s in subsets_of("abcdefg") if cost(s) <= 4
    )
    assert "items" in repr(front)


def test_an_item_may_be_a_long_curve(problem):
    x = np.linspace(0, 1, 60)
    curves = [pd.DataFrame({"x": x, "response": name, "item": name}) for name in problem.names]
    rows = pd.concat([*curves, pd.DataFrame({"x": [0.2], "response": "y0", "item": "spot"})])
    rows["sd"] = np.where(rows["item"] == "y1", 0.8, np.nan)
    found = gc.select_measurements(problem.model, rows.reset_index(drop=True), size=2, **FEW)
    for items, score in found.screened.items():
        own = rows[rows["item"].isin(items)].reset_index()
        assert score == pytest.approx(variances(problem, own).sum(), rel=0.01)
    within(found.entries[0].value, found.entries[0].screen, found.entries[0].stderr + 1e-4)


def test_it_starts_from_a_posterior(problem, listed):
    past = listed.loc[[10, 14]]
    posterior = gc.calibrate(problem.model, past.assign(value=[0.3, -0.2]), ess=6400)
    found = gc.select_measurements(posterior, listed, size=1, **FEW)
    for (label,), score in found.screened.items():
        exact = variances(problem, pd.concat([past, listed.loc[[label]]], ignore_index=True))
        assert score == pytest.approx(exact.sum(), rel=0.06)


def test_the_cheapest_plan_for_a_stated_sd(problem, listed):
    rows = listed.assign(cost=[1, 2, 3, 1.5, 2.5, 1, 2, 4, 1])
    sds = {
        s: variances(problem, rows.loc[list(s)])[0] ** 0.5 * problem.scale[0]
        for s in subsets_of(rows.index)
    }
    target = 1.25 * min(sds.values())
    found = gc.select_measurements(problem.model, rows, target_sd={"t0": target})
    assert sds[found.best] <= 1.01 * target
    least = min(rows.loc[list(s), "cost"].sum() for s, sd in sds.items() if sd <= 0.97 * target)
    assert found.entries[0].cost <= least
    with pytest.raises(ValueError, match=r"no plan reaches target_sd.*9 item.*t0 ± "):
        gc.select_measurements(problem.model, rows, target_sd={"t0": target / 2})


@pytest.mark.parametrize("limit", [{"size": 8}, {"budget": 12}])
def test_a_long_list_is_sifted_for_its_few_good_rows(limit):
    """Each parameter shows only near its own place, so the best rows are known."""
    places = torch.linspace(0.1, 0.9, 4).double()
    model = function_model(
        lambda x, t: (t * (-((x - places) / 0.02).square()).exp()).sum(-1),
        {f"t{i}": (-1, 1) for i in range(4)},
        ["y"],
        {"x": (0, 1)},
        noise_sd=0.1,
    )
    x = np.r_[np.random.default_rng(0).uniform(size=600), places.repeat(2)]
    rows = pd.DataFrame({"x": x, "response": "y", "cost": 1.5})
    found = gc.select_measurements(model, rows, **limit, **FEW)
    assert len(found.best) == 8
    assert found.entries[0].screen <= 1.02 * 4 / (1 + 2 / 3 / 0.1**2)


def test_one_dear_row_or_a_dear_sensor_can_be_the_cheapest():
    model = function_model(lambda x, t: t, {"a": (0, 1), "b": (0, 1)}, ["u", "v"], noise_sd=0.05)
    rows = pd.DataFrame({"response": [*"uuuv"], "cost": [0, 1, 1, 500]})
    assert gc.select_measurements(model, rows, target_sd={"b": 0.06}, replicates=64).best == (3,)
    rows = pd.DataFrame({"response": [*"uuuvvv"], "cost": [5, 5, 5, 1, 1, 1]})
    found = gc.select_measurements(model, rows, size=3, budget=8, install={"v": 5}, **FEW)
    assert found.best == (3, 4, 5)


@pytest.mark.parametrize("seed", range(2))
def test_the_front_of_a_long_list_finds_its_one_bargain(seed):
    model = function_model(lambda x, t: t * x, {"a": (0, 1)}, ["y"], {"x": (0, 1)}, noise_sd=0.2)
    rows = pd.DataFrame({"x": np.linspace(0, 1, 600), "response": "y", "cost": 5})
    rows.loc[450, "cost"] = 1
    front = gc.cost_front(model, rows, largest=2, replicates=32, seed=seed)
    assert front.best_within(1) == (450,)
    assert front.best_within(5) == (599,)


def test_botorch_can_search_the_acquisition(problem, listed):
    acquisition = gc.MeasurementAcquisition(problem.model, listed, method="screen")
    assert acquisition.items == tuple(listed.index)
    masks, value = optimize_acqf_discrete(acquisition, 2, torch.eye(9).double())
    chosen = listed.iloc[masks.argmax(-1).numpy()]
    close((-value[-1]).exp(), variances(problem, chosen).sum(), 1e-5)


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (lambda t: t.iloc[:0], {}, "candidates is empty"),
        (lambda t: t.assign(cost=[1, -2] + [1] * 7), {}, "'cost', row 11 is -2.*negative"),
        (lambda t: t.assign(cost=[1, None] + [1] * 7), {}, "'cost', row 11.*needs a cost"),
        (lambda t: t.replace("y1", "Y1"), {}, "row 11: there is no level 'Y1'; did you mean 'y1'"),
        (lambda t: t.assign(cost=3), {"budget": 2}, "budget 2 is too small.*costs 3"),
        (lambda t: t, {"budget": 2, "install": 5}, "budget 2 is too small.*costs 6"),
        (lambda t: t, {"install": {"y7": 1}}, "install: there is no sensor 'y7'"),
        (lambda t: t, {"install": {"y0": -1}}, "install needs a non-negative number for 'y0'"),
        (lambda t: t.assign(Cost=1), {}, "did you mean 'cost'"),
        (lambda t: t.assign(**{"cost (EUR)": 1}), {}, "name it 'cost'"),
        (lambda t: t.assign(install=1), {}, "pass install="),
        (lambda t: t.assign(item=1.0), {"required": 2}, "no item '2'; choose from '1'"),
        (lambda t: t.drop(columns="response"), {}, "no column 'response'"),
        (lambda t: t.assign(x=[0, None] + [1] * 7), {}, "'x', row 11"),
        (lambda t: pd.concat([t, t]), {}, "several rows labelled 10"),
        (lambda t: t.assign(item=["a", None] + ["b"] * 7), {}, "'item', row 11 is empty"),
        (lambda t: t, {"required": 3}, "required: there is no item '3'"),
        (lambda t: t, {"budget": None}, "give a size, a budget or a target_sd"),
        (lambda t: t, {"target_sd": {"t0": 0}}, "target_sd needs a positive number for 't0'"),
        (lambda t: t, {"target_sd": {"k": 1}}, "target_sd: there is no parameter 'k'"),
    ],
)
def test_bad_lists(problem, listed, change, options, words):
    with pytest.raises(ValueError, match=words):
        gc.select_measurements(problem.model, change(listed), **{"budget": 5} | options)
