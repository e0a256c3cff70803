import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import gpcalib as gc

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
