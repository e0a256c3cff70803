import pytest
import torch

import gpcalib as gc
from tests.reference import close, within

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def pipeline(beam, device):
    runs, measured = (
        torch.tensor(t.to_numpy(), device=device) for t in (beam.runs, beam.measure())
    )
    emulator = gc.fit_emulator(runs[:, :1], runs[:, 1:2], runs[:, 2:])
    model, x = gc.CalibrationModel(emulator, noise_sd=list(beam.noise_sd.values())), measured[:, :1]
    posterior = gc.calibrate(model, x, measured[:, 1:], ess=400)
    modular = gc.preposterior(model, x, [2, 3], method="modular", replicates=50)
    ranking = gc.select_responses(model, x, size=2, shortlist=2, replicates=50)
    results = {
        "information": gc.fisher_information(model, x, [2, 3]),
        "design": gc.DesignAcquisition(model, [2, 3])(x),
        "mean": posterior.mean,
        "error": posterior.sd / posterior.ess.sqrt(),
        "prediction": posterior.predict(x).mean,
        "modular": modular.sd,
        "forecast": ranking.forecasts[ranking.best].sd,
    }
    assert all(t.device.type == device and t.dtype == torch.float64 for t in results.values())
    return {name: t.cpu() for name, t in results.items()}


@NO_GPU
def test_results_follow_the_device_and_agree_with_the_cpus(beam):
    found, expected = pipeline(beam, "cuda"), pipeline(beam, "cpu")
    for name in ("information", "design"):
        close(found[name], expected[name], 1e-3)
    within(found["mean"], expected["mean"], torch.hypot(found["error"], expected["error"]))


def test_the_default_dtype_and_inference_mode_change_nothing(beam):
    expected = pipeline(beam, "cpu")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            found = pipeline(beam, "cpu")
    finally:
        torch.set_default_dtype(torch.float32)
    for name in ("information", "design", "modular"):
        close(found[name], expected[name], 1e-4)
    within(found["mean"], expected["mean"], torch.hypot(found["error"], expected["error"]))
