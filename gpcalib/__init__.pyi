from . import kernels, problems
from .calibration.calibrate import calibrate, calibration_program
from .calibration.discrepancy import Discrepancy
from .calibration.model import CalibrationModel
from .calibration.posterior import Posterior
from .calibration.sampling import ManyChains, sample
from .diagnostics.checks import check
from .diagnostics.sensitivity import sensitivity
from .diagnostics.similarity import posterior_similarity, similarity_angle
from .emulation.base import Emulator
from .emulation.fit import fit_emulator
from .emulation.wrappers import as_emulator
from .numerics.errors import ConvergenceError
from .planning.acquisition import DesignAcquisition, ResponseSubsetAcquisition
from .planning.budget import cost_front
from .planning.criteria import PredictionVariance
from .planning.design import plan_experiment
from .planning.fisher import fisher_information
from .planning.forecast import Forecast, preposterior
from .planning.ranking import Ranking
from .planning.robustness import ranking_robustness
from .planning.selection import select_responses
from .samplers.adaptive import SamplerRecord
from .storage.files import load, save

__version__: str
__all__ = [
    "CalibrationModel",
    "ConvergenceError",
    "DesignAcquisition",
    "Discrepancy",
    "Emulator",
    "Forecast",
    "ManyChains",
    "Posterior",
    "PredictionVariance",
    "Ranking",
    "ResponseSubsetAcquisition",
    "SamplerRecord",
    "as_emulator",
    "calibrate",
    "calibration_program",
    "check",
    "cost_front",
    "fisher_information",
    "fit_emulator",
    "kernels",
    "load",
    "plan_experiment",
    "posterior_similarity",
    "preposterior",
    "problems",
    "ranking_robustness",
    "sample",
    "save",
    "select_responses",
    "sensitivity",
    "similarity_angle",
]
