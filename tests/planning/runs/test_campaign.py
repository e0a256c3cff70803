import _thread
import json
import signal
import threading
import time
import uuid
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import gpcalib as gc
from gpcalib.planning.runs.dispatch import Job
from tests.reference import close, within

TIME = np.array([0.5, 1, 2, 4])
MEASURED = pd.DataFrame({"time": TIME, "level": 2 * np.exp(-0.5 * TIME)})
STATED = {
    "inputs": {"time": (0, 4)},
    "parameters": {"start": (1, 3), "rate": (0.1, 1)},
    "responses": ["level"],
    "noise_sd": 0.01,
    "discrepancy": None,
}


def decay(x, theta):
    return theta[0] * np.exp(-theta[1] * x[0])


def loop(simulator=decay, measured=MEASURED, **options):
    return gc.run_and_calibrate(simulator, measured, **STATED | options)


def test_it_stops_at_the_simulators_own_posterior_and_reports_failures(tmp_path):
    calls = []

    def fragile(x, theta):
        calls.append(x)
        if theta[0] > 2.7:
            raise FloatingPointError("the mesh <b>tangled</b>")
        return {"level": decay(x, theta)}

    found = loop(fragile, runs=80, first=24, path=tmp_path / "runs")
    assert found.converged
    assert len(calls) == len(found.runs) < 50
    assert list(found.failures.index) == list(found.runs.index[found.runs["start"] > 2.7])
    assert "failed, first with FloatingPointError: the mesh" in repr(found)
    assert "<b>" not in found._repr_html_()
    slopes = np.exp(-0.5 * TIME) * np.stack([np.ones(4), -2 * TIME]) / 0.01
    sd, posterior = np.diag(np.linalg.inv(slopes @ slopes.T)) ** 0.5, found.posterior
    within(posterior.mean, [2, 0.5], 0.05 * sd)
    within(posterior.sd, sd, 0.025 * sd)
    assert posterior.model.prior_samples[:, 0].max() > 2.99  # though no run got so far

    with (tmp_path / "runs").open("a") as file:
        file.write('{"run": 3, "val')
    again = loop(fragile, runs=80, path=tmp_path / "runs")
    assert len(calls) == len(found.runs)
    assert again.posterior.samples.equal(posterior.samples)


def test_an_interrupted_loop_on_a_cluster_repeats_no_finished_run(tmp_path, request):
    # A shell starts background jobs with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    distributed = pytest.importorskip("distributed")
    (folder := tmp_path / "calls").mkdir()

    def slow(x, theta):
        time.sleep(0.1)
        (folder / uuid.uuid4().hex).write_text(repr([*x, *theta]))
        return theta[0] * np.exp(-theta[1] * x[0])

    def interrupt():
        while len(list(folder.iterdir())) < 5:
            time.sleep(0.01)
        _thread.interrupt_main()

    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with distributed.Client(**cluster, dashboard_address="127.0.0.1:0") as client:
        options = {"runs": 16, "path": tmp_path / "runs", "executor": client.get_executor()}
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            loop(slow, **options)
        assert 5 <= len(list(folder.iterdir())) < 16
        found = loop(slow, **options)
    made = [file.read_text() for file in folder.iterdir()]
    assert len(made) == len(set(made)) == 16
    assert "the budget is spent" in repr(found)
    runs = found.runs
    close(runs["level"], decay([runs["time"]], [runs["start"], runs["rate"]]))


def test_a_broken_function_is_named_and_can_be_mended(tmp_path):
    with pytest.raises(ValueError, match=r"failed in every run.*of shape .2,. for 1 response"):
        loop(lambda x, theta: theta, runs=10, path=tmp_path / "runs")
    calls = []

    def stopping(x, theta):
        if len(calls) == 4:
            raise KeyboardInterrupt
        calls.append(x)
        return decay(x, theta)

    with pytest.raises(KeyboardInterrupt):
        loop(stopping, runs=10, path=tmp_path / "runs")
    found = loop(lambda x, t: calls.append(x) or decay(x, t), runs=10, path=tmp_path / "runs")
    assert len(calls) == 10
    assert found.failures.empty
    assert all(map(json.loads, (tmp_path / "runs").read_text().splitlines()))
    with pytest.raises(ValueError, match="holds runs with other columns"):
        loop(runs=10, path=tmp_path / "runs", parameters={"rate": (0.1, 1), "start": (1, 3)})


def test_a_run_that_takes_its_worker_down_is_found_and_recorded(tmp_path):
    class Fragile(ThreadPoolExecutor):
        def submit(self, run, point):
            def crash():
                raise BrokenExecutor

            return super().submit(crash if point[2] == 1 else lambda: run(point))

    with Fragile(2) as executor:
        options = {"runs": 10, "path": tmp_path / "runs", "executor": executor}
        for _ in range(3):
            with pytest.raises(BrokenExecutor, match="same call again"):
                loop(**options)
        assert list(loop(**options).failures["rate"]) == [1]


def test_curves_that_may_stop_early():
    grid = np.linspace(0, 4, 50)

    def curve(x, theta):
        return decay([grid], theta)[: 40 if theta[1] > 0.9 else None]

    found = loop(curve, inputs=None, grid={"time": grid}, runs=14)
    assert list(found.runs) == ["start", "rate", "error"]
    within(found.posterior.mean, [2, 0.5], found.posterior.sd / 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"measured": MEASURED.rename(columns={"level": "Level"})}, "did you mean 'level'"),
        ({"measured": MEASURED.assign(time=TIME * 60)}, "far outside"),
        ({"prior": {"speed": 1.0}}, "no parameter 'speed'"),
        ({"noise_sd": {"height": 1}}, "no response 'height'"),
        ({"first": 50}, "first must be"),
    ],
)
def test_mistakes_cost_no_run(options, words):
    with pytest.raises(ValueError, match=words):
        loop(lambda x, theta: pytest.fail("it ran"), runs=20, **options)


def test_another_file_is_left_alone(tmp_path):
    (path := tmp_path / "notes.csv").write_text("a,b\n1,2")
    with pytest.raises(ValueError, match="is no record of runs"):
        loop(runs=20, path=path)
    assert path.read_text() == "a,b\n1,2"


def test_levels_keep_their_labels_beside_a_coarse_grid_and_failure_codes():
    def by_metal(x, theta):
        warmth = decay([TIME], [(2, 3)[int(x[0])], theta[0]])
        return np.full(4, -999.0) if 0.7 < theta[0] < 0.85 else pd.DataFrame({"level": warmth})

    stated = {"inputs": {"metal": ["tin", "lead"]}, "parameters": {"rate": (0.1, 1)}}
    found = loop(by_metal, MEASURED.assign(metal="tin"), **stated, grid={"time": TIME}, runs=12)
    assert (found.runs["metal"][10:] == "tin").all()
    assert list(found.failures.index) == list(found.runs.query("0.7 < rate < 0.85").index) != []
    within(found.posterior.mean, [0.5], found.posterior.sd / 2)


@pytest.mark.parametrize(
    ("found", "points", "expected"),
    [
        (pd.Series({"b": 10, "a": 1}), 1, [[1], [10]]),
        (pd.DataFrame({"b": [10, 20, 30], "a": [1, 2, np.inf]}), 3, [[1, 2, None], [10, 20, 30]]),
        (np.ones((3, 2)), 3, None),
        (np.ones((2, 4)), 3, None),
    ],
)
def test_results_are_read_by_name_or_refused(found, points, expected):
    assert Job(lambda x, theta: found, 0, ["a", "b"], points).run([0]).get("values") == expected


def test_an_executor_that_refuses_the_work_fails_no_run(tmp_path):
    (executor := ThreadPoolExecutor(1)).shutdown()
    for _ in range(5):
        with pytest.raises(RuntimeError, match="after shutdown"):
            loop(runs=10, path=tmp_path / "runs", executor=executor)
    assert '"error"' not in (tmp_path / "runs").read_text()
