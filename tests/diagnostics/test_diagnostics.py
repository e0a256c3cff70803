import numpy as np
import pytest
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
