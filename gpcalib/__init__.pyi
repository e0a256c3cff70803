from . import kernels, problems
from .calibration.calibrate import calibrate, calibration_program
from .calibration.discrepancy import Discrepancy
from .calibration.model import CalibrationModel
from .calibration.posterior import Posterior
from .calibration.chains import ManyChains
from .calibration.sampling import sample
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
from .storage.files import load, save

__version__: str
__all__ = [
    "kernels",
    "problems",
    "calibrate",
    "calibration_program",
    "Discrepancy",
    "CalibrationModel",
    "Posterior",
    "ManyChains",
    "sample",
    "check",
    "sensitivity",
    "posterior_similarity",
    "similarity_angle",
    "Emulator",
    "fit_emulator",
    "as_emulator",
    "ConvergenceError",
    "DesignAcquisition",
    "ResponseSubsetAcquisition",
    "cost_front",
    "PredictionVariance",
    "plan_experiment",
    "fisher_information",
    "Forecast",
    "preposterior",
    "Ranking",
    "ranking_robustness",
    "select_responses",
    "load",
    "save",
]
