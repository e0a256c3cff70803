import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from gpcalib.problems import LAWS
from tests.reference import close, within


def test_the_bank_is_varied_and_a_third_is_set_aside():
    laws = LAWS.values()
    assert {len(law.inputs) for law in laws} == {0, 1, 2, 3}
    assert {len(law.parameters) for law in laws} == {1, 2, 3, 4, 5, 6}
    assert {1, 12} <= {len(law.responses) for law in laws}
    assert 3 * sum(law.set_aside for law in laws) >= len(laws) >= 20


@pytest.mark.parametrize("name", LAWS)
def test_an_effect_has_the_size_that_was_asked_for(name):
    law = LAWS[name]
    right, wrong = law.trial(0), law.trial(0.1)
    assert not any(right.discrepancy_sd.values())
    close((torch.tensor(list(wrong.discrepancy_sd.values())) / law.spread).max(), 0.1, 1e-5)
    x = torch.empty(1, 0) if right.x is None else torch.tensor(right.x.to_numpy())
    simulated = law.respond(x, right.truth.expand(len(x), -1))
    within(right.y, simulated, 0.01 * law.spread)


def test_the_ode_solver_against_scipy():
    def rates(_, state):
        return [
            -0.3 * state[0] - 0.2 * state[0] ** 2,
            0.3 * state[0] - 0.1 * state[1],
            0.1 * state[1],
        ]

    expected = solve_ivp(rates, (0, 8), [1, 0, 0], rtol=1e-10, atol=1e-12).y[:, -1]
    x, theta = (torch.tensor(np.array(v)) for v in ([8.0, 350], [0.3, 30, 0.1, 30]))
    close(LAWS["reactor"].respond(x, theta, 0.2), expected, 1e-4)
