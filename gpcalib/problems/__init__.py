"""Problems with a known answer: the beam, and the practitioner's test suite."""

from gpcalib.problems.beam import Beam

__all__ = ["Beam"]
