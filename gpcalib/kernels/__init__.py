"""GPyTorch Σ⊗R kernels and means, and the covariance formulas that the batched path shares."""

from gpcalib.kernels.means import RegressionMean
from gpcalib.kernels.separable import CalibrationKernel, SeparableKernel, SpatialKernel

__all__ = ["CalibrationKernel", "RegressionMean", "SeparableKernel", "SpatialKernel"]
