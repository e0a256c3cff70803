import numpy as np
import pytest
import torch

import gpcalib as gc
from tests.reference import Linear, close, within


@pytest.fixture(scope="module")
def case():
    problem, new = Linear(), np.array([[0.1], [0.65]])
    y = problem.measure(problem.x)
    y[:, 2], y[1, 0] = np.nan, np.nan
    mean, covariance = problem.given(np.r_[problem.x, new], np.r_[y, np.full((2, 3), np.nan)])
    one = np.eye(len(mean))[2:].reshape(3, 21, -1)[:, 15:]
    maps = {
        "discrepancy": one[0],
        "reality": one[1],
        "measurement": one[2],
        "simulator": one[1] - one[0],
    }
    expected = {name: (rows @ mean, rows @ covariance @ rows.T) for name, rows in maps.items()}
    return gc.calibrate(problem.model, problem.x, y), new, expected


@pytest.mark.parametrize("quantity", ["reality", "simulator", "discrepancy", "measurement"])
def test_closed_form_with_an_unmeasured_response(case, quantity):
    posterior, new, expected = case
    mean, sd = (
        expected[quantity][0].reshape(2, 3),
        np.sqrt(np.diag(expected[quantity][1])).reshape(2, 3),
    )
    found, error = posterior.predict(new, quantity=quantity), sd / 800**0.5
    within(found.mean, mean, error)
    within(found.sd, sd, error)
    within(found.upper, mean + 1.96 * sd, 2.7 * error)
    assert found.to_frame().loc[("y1", 0.65), "lower"] == found.lower[1, 1]


def test_reality_as_a_botorch_model(case):
    posterior, new, expected = case
    reality, sd = posterior.reality(draws=1000), np.sqrt(np.diag(expected["reality"][1]))
    found = reality.posterior(torch.tensor(new))
    close(found.mean, posterior.predict(new).mean)
    within(
        found.distribution.covariance_matrix,
        expected["reality"][1],
        np.outer(sd, sd) * (2 / 800) ** 0.5,
    )
    few = posterior.reality(draws=4)
    X = torch.tensor(new, requires_grad=True)
    assert torch.autograd.gradcheck(lambda X: few.posterior(X).variance + few.posterior(X).mean, X)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_summary_and_arviz_agree(beam_posterior):
    arviz = pytest.importorskip("arviz")
    exported, row = beam_posterior.to_arviz(), beam_posterior.summary().loc["modulus"]
    assert exported.posterior["modulus"].shape == beam_posterior.draws["theta"].shape[:2]
    assert float(exported.posterior["modulus"].mean()) == pytest.approx(row["mean"])
    assert float(exported.posterior["discrepancy_sd"].sel(response="angle").std()) > 0
    assert float(arviz.rhat(exported)["modulus"]) == pytest.approx(row["r_hat"], abs=1e-3)
    assert float(arviz.ess(exported)["modulus"]) > 0.9 * row["ess"]
    assert row["contraction"] == pytest.approx(1 - row["sd"] ** 2 / (150**2 / 12))
    assert row["2.5%"] == pytest.approx(np.quantile(beam_posterior.samples, 0.025))
