"""The bank of textbook laws, each with one real effect that its simulator omits."""

from types import MappingProxyType

from gpcalib.problems.law import Law
from gpcalib.problems.laws import engineering, kinetics, mechanics, physics

__all__ = ["LAWS"]

LAWS = MappingProxyType(
    {
        name: found
        for module in (mechanics, physics, kinetics, engineering)
        for name, found in vars(module).items()
        if isinstance(found, Law)
    }
)
"""Every `Law`, by name."""
