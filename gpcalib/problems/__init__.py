"""Problems with a known answer: the beam, a bank of physical laws, and the practitioner's suite."""

from gpcalib.problems.beam import Beam
from gpcalib.problems.law import Law, Trial
from gpcalib.problems.laws import LAWS
from gpcalib.problems.suite import Cell, SuiteProblem, suite_cells, suite_problem

__all__ = ["LAWS", "Beam", "Cell", "Law", "SuiteProblem", "Trial", "suite_cells", "suite_problem"]
