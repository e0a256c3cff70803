import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import gpcalib as gc
from tests.reference import Linear, close, function_model

AWKWARD = r"_cost $\bad{$"


@pytest.fixture(scope="module")
def model():
    z = pd.DataFrame(
        np.random.default_rng(0).random((20, 3)), columns=["x" + AWKWARD, AWKWARD, "b"]
    )
    y = pd.DataFrame({"y" + AWKWARD: z.sum(axis=1) ** 2, "v": z.prod(axis=1)})
    emulator = gc.fit_emulator(z.iloc[:, :1], z.iloc[:, 1:], y)
    return gc.CalibrationModel(
        emulator, discrepancy=gc.Discrepancy(sd=0.1, lengthscale=0.5), noise_sd=0.1
    )


X = [0.2, 0.5, 0.8]
FEW = {"replicates": 20}


def posterior(model):
    return gc.calibrate(model, X, {"y" + AWKWARD: [1.4, 2.2, 3.3]}, ess=100)


PLOTS = {
    "cross-validation": lambda m: m.emulator.cross_validate().plot,
    "sensitivity": lambda m: gc.sensitivity(m.emulator, samples=256).plot,
    "marginals": lambda m: posterior(m).plot,
    "pairs": lambda m: posterior(m).plot_pairs,
    "prediction": lambda m: posterior(m).predict(X).plot,
    "residuals": lambda m: posterior(m).misfit().plot,
    "correlations": lambda m: posterior(m).plot_correlations,
    "forecast": lambda m: gc.preposterior(m, X, "v", **FEW).plot,
    "ranking": lambda m: gc.select_responses(m, X, size=1, **FEW).plot,
    "front": lambda m: gc.cost_front(m, X, **FEW).plot,
    "robustness": lambda m: gc.ranking_robustness(m, X, size=1, sd=[0.1], **FEW).plot,
}


@pytest.mark.parametrize("name", PLOTS)
def test_plots_take_and_return_axes_and_keep_names_as_text(model, name):
    plot = PLOTS[name](model)
    axes = np.asarray(plot())
    figure, own = plt.subplots(*axes.shape)
    assert list(np.ravel(plot(own))) == list(np.ravel(own))
    figure.canvas.draw()
    texts = [text.get_text().replace("\n", " ") for text in figure.findobj(plt.Text)]
    assert any(r"\$\bad{\$" in text for text in texts)
    plt.close("all")


def test_experiments_have_colours_and_bands_show_the_simulator_and_the_runs_end():
    ranges = {"load": (0, 1), "metal": ["tin", "lead"]}
    model = function_model(
        lambda x, t: t * x[..., :1] + x[..., 1:], {"k": (0, 2)}, ["y"], ranges,
        discrepancy=gc.Discrepancy(), noise_sd=0.01,
    )  # fmt: skip
    x = pd.DataFrame({"load": [0.2, 0.7, 1.2] * 2, "metal": ["tin"] * 3 + ["lead"] * 3})
    found = gc.calibrate(model, x, x["load"].to_numpy() ** 2 + [0, 0, 0, 1, 1, 1], ess=100)
    (ax,) = found.predict(x).plot()
    labels = {text.get_text() for text in ax.figure.legends[0].get_texts()}
    assert {"tin", "lead", "simulator alone", "beyond the runs"} <= labels
    dashed = [line for line in ax.lines if line.get_linestyle() == "--"]
    assert len({line.get_color() for line in dashed}) == 2
    close(dashed[1].get_ydata(), float(found.mean) * np.array([0.2, 0.7, 1.2]) + 1)
    plt.close("all")


def test_a_ranking_is_in_the_parameters_units_and_the_posterior_fills_its_axes():
    model = function_model(
        lambda x, t: t * t.new_tensor([1, 2]), {"k": (0, 900)}, ["u", "v"], noise_sd=3.0
    )
    ax = gc.select_responses(model, None, costs=[1, 4], size=1).plot()
    assert [text.get_text() for text in ax.texts] == ["k to ± 1.5, cost 4", "k to ± 3, cost 1"]
    close(ax.lines[0].get_xdata(), [1.5], 0.02)
    (ax,) = gc.calibrate(model, None, {"u": [500]}).plot()
    close(ax.get_xlim(), [500 - 3.92 * 3, 500 + 3.92 * 3], 0.003)
    close(ax.lines[0].get_ydata()[1:-1] * 900, np.ones(66), 0.02)
    plt.close("all")


def test_the_correlations_are_the_stated_ones():
    problem = Linear(2, correlation=0.4)
    found = gc.calibrate(problem.model, problem.x, problem.measure(problem.x), ess=100)
    simulator, discrepancy = (ax.images[0].get_array() for ax in found.plot_correlations())
    close(discrepancy, np.where(np.eye(3), 1, 0.4))
    slopes = (
        np.cos(np.linspace(0, 1, 8)[:, None, None] * problem.frequency + problem.phase)
        * problem.scale
    )
    covariance = np.einsum("nir,njr->ij", slopes, slopes)
    close(simulator, covariance / np.sqrt(np.outer(*[np.diag(covariance)] * 2)), 0.03)
    plt.close("all")
