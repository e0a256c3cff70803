import numpy as np

from gpcalib.data.experiments import along, experiments_in


def test_the_swept_input_leaves_the_fewest_conditions():
    """Four balls, each with its own radius and density, are dropped from three heights."""
    x = np.array([(radius, height, radius**2) for radius in range(4) for height in (5, 10, 20)])
    assert along(x) == 1
    found = experiments_in(x, ["radius", "height", "density"], {}, 1)
    assert list(found.of_row) == list(np.arange(4).repeat(3))
    assert found.labels[2] == "radius = 2, density = 4"


def test_scattered_settings_are_grouped_only_by_their_repeats():
    x = np.tile(np.random.default_rng(0).random((6, 2)), (2, 1))
    found = experiments_in(x, "ab", {}, along(x))
    assert (list(found.of_row), found.labels) == ([0] * 6 + [1] * 6, ["repeat 1", "repeat 2"])
