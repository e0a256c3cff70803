"""How far a posterior rests on the prior of its discrepancy."""

import torch
from torch import Tensor

from gpcalib.calibration.calibrate import posterior_of
from gpcalib.calibration.posterior import Posterior
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.discrepancy.beliefs import Discrepancy
from gpcalib.numerics.progress import progress_bar

__all__ = ["shifts"]

_FACTOR, _ESS = 3.0, 400


def shifts(posterior: Posterior, seed: int, progress: bool | None) -> Tensor:
    """The furthest that each uncertain parameter's mean moves under other beliefs, in its sds."""

    def calibrated(model: CalibrationModel) -> Posterior:
        bar.update()
        return posterior_of(posterior.program(model), "chains", _ESS, seed, False)

    with progress_bar("Checking", None, progress) as bar:
        # Compare like with like, or a change of method would be blamed on the prior.
        base = posterior if posterior.method == "bayes" else calibrated(posterior.model)
        means = torch.stack([calibrated(model).mean for model in _other_beliefs(posterior.model)])
    return ((means - base.mean).abs() / base.sd).amax(0)[posterior.model.free]


def _other_beliefs(model: CalibrationModel) -> list[CalibrationModel]:
    if model.delta is None:
        return [model.replace(discrepancy=Discrepancy())]
    roles = ["size", "lengthscale"][: 1 + bool(len(model.emulator.input_space))]
    return [model.believing(role, factor) for role in roles for factor in (_FACTOR, 1 / _FACTOR)]
