"""Names for matplotlib's axes, which annotations can use without importing matplotlib."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["Panel", "Panels"]

Panel: TypeAlias = "Axes"
Panels: TypeAlias = "Axes | np.ndarray[Any, np.dtype[np.object_]]"
