import numpy as np
import pandas as pd
import pytest
from scipy.stats import qmc

import gpcalib as gc

RANGES = {"inputs": {"load": (0, 5), "metal": ["lead", "tin"]}, "parameters": {"k": (0.01, 100)}}


def test_it_is_an_even_latin_hypercube_on_the_stated_scales():
    table = gc.design_runs(**RANGES, runs=20, log="k")
    assert list(table) == ["load", "metal", "k"]
    np.testing.assert_allclose(np.sort(table["load"]), np.linspace(0, 5, 20))
    np.testing.assert_allclose(np.sort(table["k"]), np.geomspace(0.01, 100, 20))
    assert table["metal"].value_counts().to_dict() == {"lead": 10, "tin": 10}
    unit = gc.design_runs(parameters=dict.fromkeys("abc", (0, 1)), runs=30).to_numpy()
    plain = [qmc.discrepancy(qmc.LatinHypercube(3, seed=s).random(30)) for s in range(9)]
    assert qmc.discrepancy(unit) < np.median(plain)


def test_a_constraint_and_a_crossing():
    table = gc.design_runs(
        parameters={"inner": (0, 1), "outer": (0, 1)},
        runs=12,
        constraint=lambda p: p["inner"] < p["outer"],
        crossed_with={"time": [1, 2, 4]},
    )
    assert list(table) == ["time", "inner", "outer"]
    assert (table["inner"] < table["outer"]).all()
    assert [*table.groupby("inner")["time"].agg(tuple)] == [(1, 2, 4)] * 12


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"runs": 1}, "runs must be"),
        ({"log": "load"}, "'load' starts at 0"),
        ({"constraint": lambda p: p["k"] < 0}, "constraint holds for only 0.00%"),
        ({"crossed_with": pd.DataFrame({"load": [1]})}, "'load' more than once"),
    ],
)
def test_bad_designs(options, words):
    with pytest.raises(ValueError, match=words):
        gc.design_runs(**RANGES, **{"runs": 10} | options)
