"""Problems with a known answer: the beam, and the practitioner's test suite."""

from gpcalib.problems.beam import Beam
from gpcalib.problems.suite import Cell, SuiteProblem, suite_cells, suite_problem

__all__ = ["Beam", "Cell", "SuiteProblem", "suite_cells", "suite_problem"]
