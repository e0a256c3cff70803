import itertools

import numpy as np
import pytest
import torch
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from pyro.distributions import LogNormal
from scipy import stats
from tqdm.auto import tqdm

import gpcalib as gc
from gpcalib.planning.candidates import Candidates
from gpcalib.planning.choose import race
from gpcalib.planning.choose.search import SubsetSearch
from gpcalib.planning.screen.subsets import Screen
from tests.reference import Linear, close, function_model, within


@pytest.fixture(scope="module")
def problem():
    return Linear(2, m=5, n=3, noise=0.3, sd=0.4, seed=1)


def positions(names):
    return tuple(int(name[1:]) for name in names)


def scaled(problem, subset, x=None):
    return problem.covariance(problem.x if x is None else x, subset) / np.outer(
        problem.scale, problem.scale
    )


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({}, np.trace),
        ({"criterion": "determinant"}, np.linalg.det),
        ({"criterion": "max_eigenvalue"}, lambda c: np.linalg.eigvalsh(c)[-1]),
        ({"criterion": lambda c: c[0, 0] + 3 * c[1, 1]}, lambda c: c[0, 0] + 3 * c[1, 1]),
        ({"parameters": ["t1"]}, lambda c: c[1, 1]),
    ],
)
def test_rankings_follow_the_closed_form(problem, options, function):
    ranking = gc.select_responses(problem.model, problem.x, size=2, shortlist=3, **options)
    exact = {pair: function(scaled(problem, pair)) for pair in itertools.combinations(range(5), 2)}
    assert exact[positions(ranking.best)] <= 1.02 * min(exact.values())
    for names, value in ranking.screened.items():
        assert value == pytest.approx(exact[positions(names)], rel=1e-5)
    for row in ranking.to_frame().itertuples():
        assert row.criterion == pytest.approx(exact[positions(row.responses)], rel=0.05)


@pytest.mark.parametrize("noise", [0.3, 1e-3])
def test_the_variance_of_a_prediction(noise):
    problem = Linear(2, noise=noise, sd=noise)
    x, criterion = np.r_[problem.x, [[0.4]]], gc.PredictionVariance([0.4], "y2")

    def exact(subset):
        y = np.full((6, 3), np.nan)
        y[:5, list(subset)] = 0
        return (
            problem.given(x, y)[1][2 + 18 + 17, 2 + 18 + 17] / problem.emulator.scale[2].item() ** 2
        )

    for row in (
        gc.select_responses(problem.model, problem.x, size=2, criterion=criterion, replicates=150)
        .to_frame()
        .itertuples()
    ):
        assert row.screen == pytest.approx(exact(positions(row.responses)), rel=1e-4)
        within(row.criterion, row.screen, row.stderr + 0.005 * row.screen)
    empty = gc.ResponseSubsetAcquisition(problem.model, problem.x, criterion=criterion)(
        torch.zeros(1, 1, 3)
    )
    assert float((-empty).exp()) == pytest.approx(exact(()), rel=0.02)
    design = gc.DesignAcquisition(problem.model, ["y0", "y2"], criterion=criterion)(
        torch.tensor(problem.x)
    )
    assert float((-design).exp()) == pytest.approx(exact((0, 2)), rel=1e-4)


def test_the_best_pair_can_hold_neither_best_single_and_duplicates_tie():
    slopes = torch.tensor([[1, 1], [1, 1], [1.001, 1], [0.3, 0], [0, 0.3]], dtype=torch.float64)
    names, ranges = ["a", "twin", "near", "u", "v"], {"s": (-1, 1), "t": (-1, 1)}
    model = function_model(
        lambda x, t: t @ slopes.mT, ranges, names, noise_sd=[0.2] * 3 + [0.03] * 2
    )
    assert gc.select_responses(model, None, size=2, shortlist=3).best == ("u", "v")
    ranking = gc.select_responses(
        model, None, size=2, required=["u"], excluded=["v"], replicates=400
    )
    assert {("a", "u"), ("twin", "u")} <= set(ranking.tied)


def test_the_shortlist_sees_past_responses_that_alias_theta():
    def simulator(x, t):
        return torch.cat([t.square() * torch.arange(5, 25), t], -1)

    model = function_model(simulator, {"t": (-1, 1)}, [f"y{j}" for j in range(21)], noise_sd=0.2)
    assert gc.select_responses(model, None, size=1, shortlist=3).best == ("y20",)


def test_budgets_and_the_front(problem):
    costs = dict(zip(problem.names, [3, 1, 2, 2.5, 1.5], strict=True))
    subsets = [s for k in range(1, 6) for s in itertools.combinations(range(5), k)]

    def best_within(budget):
        return min(
            problem.trace(problem.x, s) for s in subsets if sum(costs[f"y{j}"] for j in s) <= budget
        )

    ranking = gc.select_responses(problem.model, problem.x, costs=costs, budget=4.5, shortlist=3)
    assert ranking.to_frame()["cost"].max() <= 4.5
    assert problem.trace(problem.x, positions(ranking.best)) <= 1.02 * best_within(4.5)
    front = gc.cost_front(problem.model, problem.x, costs=costs, replicates=100)
    assert front.to_frame()["criterion"].is_monotonic_decreasing
    for budget in (1, 3, 6, 10):
        assert problem.trace(problem.x, positions(front.best_within(budget))) <= 1.04 * best_within(
            budget
        )


@pytest.mark.parametrize("seed", range(6))
def test_search_without_enumeration(seed):
    rng = np.random.default_rng(seed)
    slopes, costs = rng.normal(size=(16, 4)) * 3, rng.uniform(1, 3, 16).tolist()

    def score(subsets):
        return [
            np.trace(np.linalg.inv(np.eye(4) + slopes[list(s)].T @ slopes[list(s)]))
            for s in subsets
        ]

    options = Candidates(
        list(map(str, range(16))), *((4, None, None) if seed % 2 else (None, costs, 8))
    )
    allowed = [s for s in options.walk() if options.complete(s)]
    search = SubsetSearch(options, score, effort=300)
    best = search.run()[0]
    assert len(list(options.walk())) > 600
    assert best in allowed
    assert score([best])[0] <= 1.02 * min(score(allowed))


def test_four_of_forty():
    problem = Linear(3, m=40, n=2, noise=1, sd=1, correlation=0)
    ranking = gc.select_responses(problem.model, problem.x, size=4, shortlist=2)
    each = np.array([np.linalg.inv(scaled(problem, [j])) - np.eye(3) for j in range(40)])
    subsets = np.array(list(itertools.combinations(range(40), 4)))
    best = np.trace(np.linalg.inv(each[subsets].sum(1) + np.eye(3)), axis1=1, axis2=2).min()
    assert problem.trace(problem.x, positions(ranking.best)) <= 1.02 * best


def test_the_screen_ranks_the_beam_like_the_forecast(beam, beam_model):
    fixed = gc.Discrepancy(sd=0.1 * beam_model.emulator.scale, lengthscale=0.5)
    table = gc.select_responses(
        beam_model.replace(discrepancy=fixed), beam.plan, size=2, shortlist=15, replicates=1600
    ).to_frame()
    assert stats.spearmanr(table["screen"], table["criterion"]).statistic >= 0.95


def test_robustness_reports_the_closed_form_losses(problem):
    found = gc.ranking_robustness(
        problem.model, problem.x, size=1, sd=[0.05, 1], lengthscale=[0.4], shortlist=5
    )
    assert found.to_frame()["worst_loss"].is_monotonic_increasing
    for column, share in enumerate((0.05, 1)):
        other = Linear(2, m=5, n=3, noise=0.3, seed=1)
        other.sigma = np.diag((share * problem.emulator.scale.numpy()) ** 2)
        exact = np.array([other.trace(other.x, positions(names)) for names in found.subsets])
        np.testing.assert_allclose(1 + found.loss[:, column], exact / exact.min(), rtol=0.05)


@pytest.mark.parametrize("method", ["bayes", "screen"])
def test_subset_acquisition_under_botorchs_optimiser(problem, method):
    acquisition = gc.ResponseSubsetAcquisition(
        problem.model, problem.x, method=method, replicates=100
    )
    pairs, single = list(itertools.combinations(range(5), 2)), torch.eye(5, dtype=torch.float64)
    masks = torch.stack([single[list(pair)].sum(0) for pair in pairs])
    best, value = optimize_acqf_discrete(acquisition, q=1, choices=masks)
    exact = np.array([problem.trace(problem.x, pair) for pair in pairs])
    np.testing.assert_allclose((-acquisition(masks[:, None])).exp(), exact, rtol=0.05)
    assert problem.trace(problem.x, best[0].nonzero()[:, 0]) <= 1.03 * exact.min()
    greedy, values = optimize_acqf_discrete(acquisition, q=2, choices=single)
    assert values[-1] == acquisition(greedy.sum(0)[None]) <= value
    assert float(acquisition(torch.zeros(1, 1, 5))) == pytest.approx(-np.log(2))
    with pytest.raises(ValueError, match="only 0 and 1"):
        acquisition(torch.full((1, 1, 5), 0.5))


def test_design_acquisition_is_the_closed_form_with_pending_points(problem):
    X = torch.tensor([[[0.1], [0.7]], [[0.3], [0.3]]], dtype=torch.float64, requires_grad=True)
    acquisition = gc.DesignAcquisition(
        problem.model, ["y1", "y3"], X_pending=torch.tensor([[0.5]]).double()
    )
    exact = [problem.trace(np.r_[x, [[0.5]]], (1, 3)) for x in X.detach().numpy()]
    close((-acquisition(X)).exp(), np.array(exact), 1e-6)
    assert torch.autograd.gradcheck(acquisition, X, eps=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_optimised_settings_and_responses_beat_a_grid(problem):
    grid = [
        np.array(pair)[:, None]
        for pair in itertools.combinations_with_replacement(np.linspace(0, 1, 11), 2)
    ]
    acquisition = gc.DesignAcquisition(problem.model, "y1", nodes=1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        best, _ = optimize_acqf(
            acquisition, acquisition.bounds, q=2, num_restarts=4, raw_samples=64
        )
    assert problem.trace(best.numpy(), [1]) <= 1.001 * min(problem.trace(x, [1]) for x in grid)
    plan = gc.plan_experiment(problem.model, 2, size=1, shortlist=5, replicates=100)
    overall = min(problem.trace(x, [j]) for x in grid for j in range(5))
    assert problem.trace(plan.to_frame().to_numpy(), positions(plan.responses)) <= 1.03 * overall


def test_design_gradient_through_a_fitted_emulator_and_a_posterior(beam_posterior):
    acquisition = gc.DesignAcquisition(beam_posterior, ["displacement"], nodes=8)
    X = torch.tensor([[[1450.0], [2111.0]]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(acquisition, X, eps=0.1, atol=1e-7, rtol=0.02)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("size must be an integer from 1 to 5, not 6", {"size": 6}),
        ("size must be an integer from 2", {"size": 1, "required": ["y0", "y1"]}),
        ("give a size", {}),
        ("cheapest choice costs 4", {"size": 2, "costs": 2, "budget": 3}),
        ("costs needs a non-negative number for 'y1'", {"costs": {"y0": 1}, "budget": 3}),
        ("no response 'Y0'; did you mean 'y0'", {"size": 1, "excluded": ["Y0"]}),
        ("both required and excluded", {"size": 1, "required": "y0", "excluded": "y0"}),
        ("criterion must be one of", {"size": 1, "criterion": "volume"}),
        ("no parameter 'z'", {"size": 1, "parameters": ["z"]}),
        ("method must be one of", {"size": 1, "method": "full"}),
    ],
)
def test_impossible_requests_are_refused(problem, message, options):
    with pytest.raises(ValueError, match=message):
        gc.select_responses(problem.model, problem.x, **options)


def three_responses(**options):
    def simulator(x, t):
        return torch.cat([t * (1 + x), t * (1 + x), t * x**2], -1)

    return function_model(simulator, {"t": (0, 1)}, list("abc"), {"x": (0, 1)}, **options)


def test_useless_measurements_leave_an_unmeasured_predictions_prior_variance():
    discrepancy = gc.Discrepancy(sd=LogNormal(np.log(0.2), 0.8), correlation=0)
    model = three_responses(discrepancy=discrepancy, noise_sd=1e3)
    criterion = gc.PredictionVariance([1.0], "a")
    found = gc.select_responses(model, [0.0], size=1, criterion=criterion, replicates=50).to_frame()
    expected = (4 / 12 + 0.2**2 * np.exp(2 * 0.8**2)) / model.emulator.scale[0] ** 2
    np.testing.assert_allclose(found["criterion"], float(expected), rtol=0.08)


def test_modular_forecasts_keep_an_unmeasured_targets_stated_discrepancy():
    model = three_responses(discrepancy=gc.Discrepancy(sd={"a": 5.0}), noise_sd=0.05)
    options = {
        "criterion": gc.PredictionVariance([1.0], "a"),
        "method": "modular",
        "replicates": 20,
    }
    found = gc.select_responses(model, [0, 0.5, 1], size=1, required="b", **options).to_frame()
    assert found["criterion"][1] == pytest.approx(
        float(25 / model.emulator.scale[0] ** 2), rel=0.02
    )


def test_batches_of_designs_with_fixed_discrepancy_and_uncertain_noise():
    model = three_responses(discrepancy=gc.Discrepancy(sd=0.1, lengthscale=0.5))
    acquisition, X = (
        gc.DesignAcquisition(model, "a", nodes=4),
        torch.linspace(0, 1, 16).view(8, 2, 1),
    )
    close(acquisition(X), torch.cat([acquisition(each) for each in X]))


def test_the_front_finds_cheap_responses_among_many():
    slopes = torch.tensor([1.4] * 12 + [1.0] * 8, dtype=torch.float64)
    model = function_model(
        lambda x, t: t * slopes, {"t": (-2, 2)}, [f"y{j}" for j in range(20)], noise_sd=1.0
    )
    front = gc.cost_front(model, None, costs=[10] * 12 + [1] * 8, replicates=20)
    assert len(front.best_within(5)) >= 3


def test_an_oversized_plan_is_refused_before_anything_is_computed(monkeypatch):
    problem = Linear(m=8, n=80)
    monkeypatch.setattr("gpcalib.model.likelihood.Likelihood.emulate", None)
    with pytest.raises(ValueError, match="the limit for a forecast is 500"):
        gc.select_responses(problem.model, problem.x, size=7)


def test_a_default_choice_ties_only_what_is_within_two_percent():
    slopes = torch.tensor([1, 0.996, 0.97, 0.9, 0.5], dtype=torch.float64)
    stated = {"prior": torch.distributions.Normal(0.0, 1.0), "noise_sd": 0.01}
    model = function_model(lambda x, t: t * slopes, {"t": (-5, 5)}, list("abcde"), **stated)
    assert gc.select_responses(model, None, size=1).tied == [("a",), ("b",)]


def test_costly_forecasts_go_down_the_shortlist_while_the_screen_has_misled(monkeypatch):
    def simulator(x, t):
        return torch.cat([(40 * t).cos() * torch.arange(5, 10), t], -1)

    monkeypatch.setattr(race, "_ROUND_WORK", 0)
    monkeypatch.setattr(Screen, "confusion", Screen.local)
    model = function_model(simulator, {"t": (-1, 1)}, list("abcdef"), noise_sd=0.1)
    assert gc.select_responses(model, None, size=1).best == ("f",)


def test_the_bar_moves_early_and_often_towards_one_total(problem, monkeypatch):
    seen, update = [], tqdm.update
    monkeypatch.setattr(
        tqdm, "update", lambda bar, n=1: [update(bar, n), seen.append((bar.n, bar.total))]
    )
    gc.select_responses(problem.model, problem.x, size=2, shortlist=3, progress=True)
    positions, totals = np.array(seen).T
    assert set(totals) == {100}
    assert (np.diff(positions) >= 0).all()
    assert len(set(positions[positions < 20])) > 1
    assert positions[-1] == pytest.approx(100)
