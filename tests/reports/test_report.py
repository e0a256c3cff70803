import re
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch

import gpcalib as gc
from tests.reference import function_model

NAME = "<script>$x{{ 1 }}</script>"
X, FEW = {"x": [0.2, 0.6, 1.0]}, {"replicates": 32}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def model():
    def simulator(x, t):
        return t * torch.cat([x, 3 * x], -1)

    responses, ranges = [f"y{NAME}", "v"], {NAME: (0, 900)}
    return function_model(simulator, ranges, responses, {"x": (0, 1)}, noise_sd=3.0)


ITEMS = {
    "posterior": lambda m: gc.calibrate(m, X, {"v": [300, 900, 1500]}, seed=7),
    "forecast": lambda m: gc.preposterior(m, X, "v", seed=7, **FEW),
    "ranking": lambda m: gc.select_responses(m, X, size=1, seed=7, **FEW),
    "front": lambda m: gc.cost_front(m, X, seed=7, **FEW),
    "plan": lambda m: gc.plan_experiment(m, 2, size=1, seed=7, **FEW),
    "selection": lambda m: gc.select_measurements(
        m, pd.DataFrame(X).assign(response="v"), size=1, seed=7, **FEW
    ),
}


@pytest.mark.parametrize("kind", ITEMS)
def test_a_page_stands_alone_and_keeps_names_as_text(model, kind, tmp_path):
    gc.save(ITEMS[kind](model), tmp_path / "item")
    code = {"source": model.emulator.source} if kind == "posterior" else {}
    before = plt.get_fignums()
    page = Page(gc.report(gc.load(tmp_path / "item", **code), tmp_path / "page.html", title=NAME))
    assert plt.get_fignums() == before
    assert "script" not in page.tags
    assert "img" in page.tags
    assert all(link.startswith("data:") for link in page.links)
    order = (
        "Figures.*Checks.*Assumptions.*Uniform, with.*taken to be exact.*gpcalib 0.*The seed was 7"
    )
    assert re.search(order, page.text, re.DOTALL)
    answer = page.text.split("Figures")[0]
    if kind == "posterior":  # the sd is 0.845
        assert re.search(r"is about 500, and lies from 498\.[234] to 501\.[678]", answer)
    elif kind in ("forecast", "ranking"):
        assert re.search(re.escape(f"Expect to know {NAME} to ± ") + r"0\.8\d ", answer)


def test_flags_follow_the_answer_and_mistakes_are_named(model, tmp_path):
    posterior = gc.calibrate(model, X, {"v": [560, 1650, 2750]})
    assert "upper end" in Page(gc.report(posterior, tmp_path / "page")).text.split("Figures")[0]
    with pytest.raises(TypeError, match="posterior or a plan, not a CalibrationModel"):
        gc.report(model, tmp_path / "page")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        gc.report(posterior, tmp_path / "none" / "page")
