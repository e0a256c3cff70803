import numpy as np
import pytest
import torch
from pyro.distributions import Normal

import gpcalib as gc
from tests.reference import close, function_model

X = np.linspace(0, 1, 9)


def test_sobol_indices_of_the_ishigami_function():
    def ishigami(x, t):
        return x.sin() * (1 + 0.1 * t[..., 1:] ** 4) + 7 * t[..., :1].sin() ** 2

    ends = (-np.pi, np.pi)
    emulator = gc.as_emulator(
        ishigami, inputs={"a": ends}, parameters={"b": ends, "c": ends}, responses=["y"]
    )
    parts = np.array([(1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0.01 * np.pi**8 * 8 / 225])
    a, b, ac = parts / parts.sum()
    found = gc.sensitivity(emulator, samples=2**15)
    close(found.first[:, 0], [a, b, 0], 0.01)
    close(found.total[:, 0], [a + ac, b, ac], 0.01)
    close(found.pairs[..., 0], [[0, 0, ac], [0, 0, 0], [ac, 0, 0]], 0.03)
    close(found.with_inputs[:, 0], [0, ac], 0.02)
    close(found.interaction, [ac], 0.02)
    close(found.main_effects[1, :, 0], 7 * np.sin(np.linspace(*ends, 21)) ** 2, 0.02)


def test_similarity_angle():
    curves = np.outer([1, 1, 0], [1, 2, 3]) * 1e-9
    close(gc.similarity_angle(curves, [[1, 1, 1], [1, -1, 0], [0, 0, 0]]), [0, 90, 45])
    with pytest.raises(ValueError, match="curves has 3 rows, but delta has 2"):
        gc.similarity_angle(curves, [1, 2])


def line(**options):
    return function_model(
        lambda x, t: t * (x - 0.5),
        {"t": (-1, 1)},
        ["y"],
        {"x": (0, 1)},
        **({"noise_sd": 0.002} | options),
    )


def test_a_discrepancy_unlike_the_curves_has_a_wide_posterior_angle():
    angles = {}
    for slope in (0, 0.5):
        model = line(
            prior=Normal(0.0, 0.2 if slope == 0 else 0.005),
            discrepancy=gc.Discrepancy(sd=0.1, lengthscale=1.0),
        )
        posterior = gc.calibrate(
            model, X, 0.3 * ((X - 0.5) ** 2 if slope == 0 else slope * (X - 0.5))
        )
        angles[slope] = gc.posterior_similarity(posterior)
    assert angles[0.5].median() < 5 < 30 < angles[0].median()


def test_a_sound_calibration_passes():
    model = line(discrepancy=gc.Discrepancy(sd=0.002, lengthscale=0.3))
    found = gc.check(gc.calibrate(model, X, 0.3 * (X - 0.5)))
    assert found.identified == {"t": True}
    assert "t: Identified." in repr(found)


@pytest.mark.parametrize(
    ("options", "y", "words"),
    [
        ({"noise_sd": 2.0}, 0 * X, "of its prior variance"),
        ({"noise_sd": 0.03}, 1.03 * (X - 0.5), "upper end"),
        ({}, 0.1 * np.sin(9 * X), "residuals are larger"),
        ({"noise_sd": None}, 3 * np.sin(40 * X), "noise in 'y' is larger"),
    ],
)
def test_each_failure_is_named(options, y, words):
    found = gc.check(gc.calibrate(line(**options), X, y))
    assert words in found.verdict("t")
    assert not found.identified["t"]


def test_dependence_on_the_discrepancy_prior_is_found():
    model = function_model(
        lambda x, t: t,
        {"t": (-4, 4)},
        ["y"],
        prior=Normal(0.0, 1.0),
        noise_sd=0.01,
        discrepancy=gc.Discrepancy(sd=0.5),
    )
    found = gc.check(gc.calibrate(model, None, [2.0]))
    assert float(found.shift) == pytest.approx((2 / 1.25 - 2 / 3.25) / 0.2**0.5, abs=0.35)
    assert "three times larger" in found.verdict("t")


def test_a_discrepancy_that_the_simulator_could_mimic_is_flagged():
    def simulator(x, t):
        return t + 3 * x + t**2 * x**2 + t**3 * x**3

    model = function_model(
        simulator, {"t": (0, 1)}, ["y"], {"x": (0, 1)}, discrepancy=gc.Discrepancy(), noise_sd=0.01
    )
    found = gc.check(gc.calibrate(model, X, 0.5 + 3.6 * X + 0.25 * X**2 + 0.125 * X**3))
    assert "from the simulator's own curves" in found.verdict("t")


def test_trade_offs_name_the_direction():
    def simulator(x, t):
        return torch.stack([t[..., 0] + t[..., 1], t[..., 2]], -1)

    model = function_model(simulator, dict.fromkeys("abc", (0, 1)), ["u", "v"], noise_sd=0.02)
    found = gc.check(gc.calibrate(model, None, [1.0, 0.5]))
    assert found.trade_offs == {"a": ["b"], "b": ["a"], "c": []}
    close(found.directions[:, 0] * found.directions[0, 0].sign(), [0.5**0.5, -(0.5**0.5), 0], 0.02)
