"""Plots of plain arrays and names. Each takes and returns matplotlib axes.

Matplotlib is imported when the first plot is drawn.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
