"""Users' terms, against the closed form of a linear Gaussian model."""

import numpy as np
import pytest
import torch
from pyro import poutine
from pyro.distributions import LogNormal, Normal
from pyro.infer import Predictive
from scipy import stats

import gpcalib as gc
from tests.reference import Linear, close, condition, function_model, grid_moments, matches, within


class Brownian(gc.Term):
    """Wanders from zero at x = 0, in the first two responses together."""

    def priors(self):
        return {"pace": 0.6}

    def covariance(self, values, one, other):
        both = one.measures(["y0", "y1"]) & other.measures(["y0", "y1"])
        return values["pace"] ** 2 * one["x"].minimum(other["x"]) * both


class Offset(gc.Term):
    part_of_reality = False

    def priors(self):
        return {"offset": Normal(0.2, 0.5)}

    def mean(self, values, entries):
        return values["offset"] * entries.measures("y1")


class Extended(Linear):
    def __init__(self):
        super().__init__()
        self.model = self.model.replace(terms=[Brownian(), Offset()])

    def joint(self, x):
        mean, covariance = super().joint(x)
        wander = 0.36 * np.kron(np.minimum(x, x.T), np.outer([1, 1, 0], [1, 1, 0]))
        covariance[2:, 2:] += np.kron(np.ones((3, 3)), wander)
        shifted = np.r_[np.zeros(2 + 6 * len(x)), np.tile([0, 1, 0], len(x))]
        return mean + 0.2 * shifted, covariance + 0.25 * np.outer(shifted, shifted)


@pytest.fixture(scope="module")
def case():
    problem = Extended()
    y = problem.measure(problem.x)
    return problem, y, gc.calibrate(problem.model, problem.x, y)


def test_terms_calibrate(case):
    problem, y, posterior = case
    matches(posterior, *problem.posterior(problem.x, y))
    assert gc.check(posterior).conflict_p > 0.01


@pytest.mark.parametrize(
    ("quantity", "part"), [("discrepancy", 0), ("reality", 1), ("measurement", 2)]
)
def test_terms_predict_also_after_saving(case, quantity, part, tmp_path):
    problem, y, posterior = case
    gc.save(posterior, tmp_path / "posterior")
    with pytest.raises(ValueError, match="pass terms= to load"):
        gc.load(tmp_path / "posterior", source=problem)
    posterior = gc.load(tmp_path / "posterior", source=problem, terms=[Brownian(), Offset()])
    mean, covariance = problem.given(np.r_[problem.x, [[0.65]]], np.r_[y, np.full((1, 3), np.nan)])
    own = slice(2 + 18 * part + 15, 2 + 18 * (part + 1))
    found, sd = posterior.predict([0.65], quantity=quantity), np.diag(covariance)[own] ** 0.5
    within(found.mean[0], mean[own], sd / 800**0.5)
    within(found.sd[0], sd, sd / 800**0.5)


def test_terms_plan_from_the_prior_and_from_a_posterior(case):
    problem, y, posterior = case
    expected = problem.covariance(problem.x, [0, 1])
    forecast = gc.preposterior(problem.model, problem.x, ["y0", "y1"])
    within(forecast.covariance, expected, forecast.stderr)
    information = np.linalg.inv(expected) - np.diag(problem.scale**-2.0)
    close(gc.fisher_information(problem.model, problem.x, ["y0", "y1"]), information, 2e-3)
    ranking = gc.select_responses(problem.model, problem.x, size=1, replicates=50)
    close(
        [ranking.screened[name,] for name in problem.names],
        [problem.trace(problem.x, [j]) for j in range(3)],
        2e-3,
    )

    expected = problem.posterior(np.r_[problem.x, [[0.3]]], np.r_[y, [[np.nan, 0, np.nan]]])[1]
    forecast = gc.preposterior(posterior, [0.3], "y1")
    within(forecast.covariance, expected, forecast.stderr)


class Proportional(gc.Term):
    def priors(self):
        return {"share": LogNormal(-2.0, 0.5)}

    def covariance(self, values, one, other):
        return values["share"] ** 2 * one.simulated * other.simulated


class Laboratory(gc.Term):
    def log_likelihood(self, values):
        return Normal(values["t"], 0.5).log_prob(torch.tensor(3.0))


def test_a_term_that_depends_on_theta_and_a_term_of_other_data():
    terms = [Proportional(), Laboratory()]
    model = function_model(lambda x, t: 100 * t, {"t": (1, 4)}, ["y"], noise_sd=5, terms=terms)
    theta = 1 + 3 * (np.arange(1000)[:, None] + 0.5) / 1000
    share = np.exp(stats.norm(-2, 0.5).ppf((np.arange(400) + 0.5) / 400))
    density = stats.norm.pdf(200, 100 * theta, np.hypot(5, 100 * theta * share)).mean(1)
    expected = grid_moments(theta, np.log(density) + stats.norm.logpdf(3, theta[:, 0], 0.5))
    posterior = gc.calibrate(model, None, [200.0])
    matches(posterior, *expected)
    with pytest.raises(ValueError, match="plan from a posterior"):
        gc.preposterior(model, None, "y")
    # A repeat shares the proportional error, so it teaches almost nothing.
    close(gc.preposterior(posterior, None, "y").sd, expected[1][0] ** 0.5, 0.06)


def test_a_response_that_no_term_reaches_has_exactly_no_discrepancy():
    problem = Linear()
    model = problem.model.replace(discrepancy=None, terms=[Brownian()])
    posterior = gc.calibrate(model, problem.x, problem.measure(problem.x), ess=100)
    found = posterior.predict([0.5], quantity="discrepancy")
    assert found.sd[0, 0] > 0
    assert found.sd[0, 2] == found.lower[0, 2] == found.upper[0, 2] == 0


def term(**methods):
    """With one unknown, `s`."""
    own = {name: staticmethod(method) for name, method in methods.items()}
    return type("Own", (gc.Term,), {"priors": lambda _: {"s": Normal(0.0, 2.0)}} | own)()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"cov": lambda v, a, b: v["s"]}, "gives no mean"),
        ({"mean": lambda v, e: v["s"] * (e["x"] - e["x"].mean())}, "mean mixes its entries"),
        ({"mean": lambda v, e: v["s"].mean() * e["x"]}, "mean mixes its entries"),
        ({"mean": lambda v, e: torch.tensor([0.1, 0.2, 0.3])}, "formula for one entry"),
        ({"mean": lambda v, e: e["x"] if v["s"] > 0 else -e["x"]}, "formula for one entry"),
        ({"mean": lambda v, e: v["s"].log()}, "undefined for part of the prior"),
        ({"covariance": lambda v, a, b: a["x"] ** 2}, "must be symmetric"),
        ({"covariance": lambda v, a, b: v["s"] * a["x"] * b["x"]}, "not positive semi-definite"),
    ],
)
def test_mistakes_in_a_term_are_named(methods, message):
    with pytest.raises(ValueError, match=message):
        Linear().model.replace(terms=[term(**methods)])


@pytest.mark.parametrize("sampler", ["chains", "quadrature"])
@pytest.mark.parametrize("total", [torch.sum, lambda each: each])
def test_several_readings_of_other_data_are_summed_for_each_draw(sampler, total):
    readings = torch.tensor([1.9, 2.0, 2.4])
    other = term(log_likelihood=lambda v: total(Normal(v["t"], 0.1).log_prob(readings)))
    model = function_model(lambda x, t: t, {"t": (1, 4)}, ["y"], noise_sd=0.1, terms=[other])
    posterior = gc.calibrate(model, None, [2.5], sampler=sampler)
    matches(posterior, np.array([2.2]), np.array([[0.01 / 4]]))


def test_the_screen_knows_an_offset_that_other_data_pin_down():
    offset = term(
        mean=lambda v, e: v["s"] * e.measures("b"),
        log_likelihood=lambda v: Normal(v["s"], 0.005).log_prob(torch.tensor(0.0)),
    )
    options = {"noise_sd": {"a": 0.1, "b": 0.01}, "terms": [offset]}
    model = function_model(lambda x, t: torch.cat([t, t], -1), {"t": (1, 4)}, ["a", "b"], **options)
    posterior = gc.calibrate(model, None, {"a": [2.5]})
    close(gc.fisher_information(posterior, None, "b"), [[1 / (0.01**2 + 0.005**2)]], 0.05)
    assert gc.select_responses(posterior, None, size=1, shortlist=1).best == ("b",)


def test_a_term_that_has_changed_is_refused(tmp_path):
    problem, outside = Linear(), {"level": 1.0}
    model = problem.model.replace(terms=[term(mean=lambda v, e: v["s"] + outside["level"])])
    posterior = gc.calibrate(model, problem.x, problem.measure(problem.x), ess=100)
    gc.save(model, tmp_path / "model")
    outside["level"] = 2.0
    with pytest.raises(ValueError, match="other values than when the model was built"):
        posterior.predict([0.5])
    with pytest.raises(ValueError, match="other values than those that were saved"):
        gc.load(tmp_path / "model", source=problem, terms=model.terms)


def test_a_mean_leaves_independent_measurements_independent():
    model = Linear().model.replace(discrepancy=None, terms=[Offset()])
    program = gc.calibration_program(model, np.linspace(0, 1, 80), np.zeros((80, 3)))
    assert program.likelihood.layout.entries.shape == (3, 80)


def test_terms_that_clash_are_refused():
    with pytest.raises(ValueError, match="terms has 'offset' more than once"):
        Linear().model.replace(terms=[Offset(), Offset()])
    with pytest.raises(TypeError, match="instances of Term"):
        Linear().model.replace(terms=[Offset])


@pytest.fixture(scope="module")
def repeated():
    """Repeats of known and of stated noise, with a gap; and their dense Gaussian given θ."""
    problem = Linear()
    x = problem.x[[0, 0, 2, 2, 2, 4]]
    y, known = problem.measure(x), np.full((6, 3), np.nan)
    y[1, 0], known[2:4, 1], known[5, 2] = np.nan, (0.3, 0.05), 0.2
    mean, covariance = problem.joint(x)
    noise = np.where(np.isnan(known), problem.noise, known)
    covariance[-18:, -18:] += np.diag((noise**2 - problem.noise**2).ravel())
    seen = 38 + np.flatnonzero(np.isfinite(y))

    def given(theta):
        found = condition(mean, covariance, [0, 1], np.asarray(theta))
        return found[0][seen], found[1][np.ix_(seen, seen)]

    return (problem.model, x, y), known, y[np.isfinite(y)], given


def test_the_observed_site_has_the_density_of_the_values_and_simulates_them(repeated):
    arguments, known, values, given = repeated
    program, theta = (
        gc.calibration_program(*arguments, noise_sd=known),
        torch.tensor([0.3, -0.2]).double(),
    )
    site = (
        poutine.trace(poutine.condition(program, {"theta": theta}))
        .get_trace()
        .nodes["measurements"]
    )
    mean, covariance = given(theta)
    close(site["value"], values)
    close(
        site["fn"].log_prob(site["value"]),
        stats.multivariate_normal(mean, covariance).logpdf(values),
        1e-7,
    )

    with torch.random.fork_rng():
        torch.manual_seed(0)
        draws = {"theta": theta.expand(4000, -1)}
        drawn = Predictive(poutine.uncondition(program), draws, parallel=True)()["measurements"]
    white = np.linalg.solve(np.linalg.cholesky(covariance), (drawn.view(4000, -1).numpy() - mean).T)
    within(white.mean(1), 0, 4000**-0.5)
    within(np.cov(white), np.eye(len(values)), (2 / 4000) ** 0.5)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Estimated shape parameter")
def test_arviz_gets_each_values_density_given_the_others(repeated):
    arviz = pytest.importorskip("arviz")
    arguments, known, values, given = repeated
    posterior = gc.calibrate(*arguments, noise_sd=known, ess=200)
    exported, expected = posterior.to_arviz(), []
    for i in range(len(values)):
        others = np.delete(np.arange(len(values)), i)
        mean, covariance = condition(*given(posterior.samples[0]), others, values[others])
        expected.append(stats.norm.logpdf(values[i], mean[i], covariance[i, i] ** 0.5))
    close(exported.log_likelihood["measurements"][0, 0], expected, 1e-7)
    assert arviz.loo(exported).p_loo > 0.5
    assert exported.posterior_predictive["measurements"].shape[-1] == len(values)
