"""The beam study: choose two of six responses, calibrate on them, and save a figure."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from gpcalib.calibration.calibrate import calibrate
from gpcalib.emulation.fit import fit_emulator
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.discrepancy.beliefs import Discrepancy
from gpcalib.planning.choose.selection import select_responses
from gpcalib.problems.beam import Beam


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpcalib.problems", description=__doc__)
    parser.add_argument("figure", nargs="?", type=Path, default=Path("results/beam.png"))
    path = parser.parse_args().figure
    path.parent.mkdir(parents=True, exist_ok=True)

    beam = Beam()
    runs = beam.runs
    emulator = fit_emulator(runs[["force"]], runs[["modulus"]], runs[list(beam.responses)])
    discrepancy = Discrepancy(scale=lambda x: x["force"] > beam.first_yield)
    model = CalibrationModel(emulator, discrepancy=discrepancy, noise_sd=beam.noise_sd)
    ranking = select_responses(model, beam.plan, size=2, progress=True)
    print(ranking, end="\n\n")
    posterior = calibrate(model, beam.plan, beam.measure()[list(ranking.best)])
    print(posterior, f"The true modulus is {beam.truth} GPa.", sep="\n")

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    before, after = figure.subplots(1, 2)
    ranking.plot(before).set_title("Before: the forecast for each pair")
    posterior.plot(after)
    after.axvline(beam.truth, color="black", linestyle="--", label="truth")
    after.set_title("After: the posterior from the best pair")
    after.legend(frameon=False)
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
