from . import kernels, problems
from .calibration.best_fit import BestFit
from .calibration.calibrate import calibrate, calibration_program
from .calibration.flags import Flag
from .calibration.misfit import Misfit
from .calibration.population_posterior import PopulationPosterior
from .calibration.posterior import Posterior
from .calibration.prediction import Prediction, Reality
from .calibration.program import Program
from .calibration.sampling import Chains, ManyChains, sample
from .diagnostics.checks import Check, check
from .diagnostics.sensitivity import Profile, Sensitivity, sensitivity
from .diagnostics.similarity import posterior_similarity, similarity_angle
from .emulation.base import Emulator
from .emulation.curves.emulator import CurveEmulator
from .emulation.fit import fit_emulator
from .emulation.gp.fitted import FittedEmulator
from .emulation.validation import CrossValidation
from .emulation.wrappers import WrappedEmulator, as_emulator
from .model.calibration_model import CalibrationModel
from .model.discrepancy.beliefs import Discrepancy
from .model.sensors import CorrelatedNoise, Gain, Offset
from .model.term import Entries, Term
from .numerics.errors import ConvergenceError
from .planning.acquisitions import (
    DesignAcquisition,
    MeasurementAcquisition,
    ResponseSubsetAcquisition,
)
from .planning.choose.front import Front, cost_front
from .planning.choose.measurements import select_measurements
from .planning.choose.ranking import Ranking, Selection
from .planning.choose.robustness import Robustness, ranking_robustness
from .planning.choose.selection import select_responses
from .planning.choose.settings import Plan, plan_experiment
from .planning.criteria import PredictionVariance
from .planning.forecast.preposterior import preposterior
from .planning.forecast.result import Forecast
from .planning.runs.acquisition import RunAcquisition
from .planning.runs.campaign import Campaign, run_and_calibrate
from .planning.runs.first import design_runs
from .planning.runs.further import next_runs
from .planning.screen.fisher import fisher_information
from .reports.page import report
from .samplers.adaptive import SamplerRecord
from .storage.files import load, save

__version__: str
__all__ = [
    "BestFit",
    "CalibrationModel",
    "Campaign",
    "Chains",
    "Check",
    "ConvergenceError",
    "CorrelatedNoise",
    "CrossValidation",
    "CurveEmulator",
    "DesignAcquisition",
    "Discrepancy",
    "Emulator",
    "Entries",
    "FittedEmulator",
    "Flag",
    "Forecast",
    "Front",
    "Gain",
    "ManyChains",
    "MeasurementAcquisition",
    "Misfit",
    "Offset",
    "Plan",
    "PopulationPosterior",
    "Posterior",
    "Prediction",
    "PredictionVariance",
    "Profile",
    "Program",
    "Ranking",
    "Reality",
    "ResponseSubsetAcquisition",
    "Robustness",
    "RunAcquisition",
    "SamplerRecord",
    "Selection",
    "Sensitivity",
    "Term",
    "WrappedEmulator",
    "as_emulator",
    "calibrate",
    "calibration_program",
    "check",
    "cost_front",
    "design_runs",
    "fisher_information",
    "fit_emulator",
    "kernels",
    "load",
    "next_runs",
    "plan_experiment",
    "posterior_similarity",
    "preposterior",
    "problems",
    "ranking_robustness",
    "report",
    "run_and_calibrate",
    "sample",
    "save",
    "select_measurements",
    "select_responses",
    "sensitivity",
    "similarity_angle",
]
