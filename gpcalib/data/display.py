"""Results that print as a table, in a terminal and in Jupyter."""

import html
from abc import ABC, abstractmethod

import pandas as pd

__all__ = ["Tabular", "number"]


class Tabular(ABC):
    """Gives a result its text and HTML forms, from a caption and a frame."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The result as a table."""

    @abstractmethod
    def _caption(self) -> str: ...

    def _shown(self) -> pd.DataFrame:
        return self.to_frame()

    def _footnote(self) -> str:
        return ""

    def __repr__(self) -> str:
        table = self._shown().to_string(float_format=number, max_rows=40, na_rep="")
        return f"{self._caption()}\n{table}\n{self._footnote()}".rstrip("\n")

    def _repr_html_(self) -> str:
        table = self._shown().to_html(float_format=number, max_rows=40, na_rep="")
        # MathJax would read a name between two dollar signs as a formula.
        opening = '<div class="tex2jax_ignore mathjax_ignore">'
        caption, footnote = map(html.escape, (self._caption(), self._footnote()))
        return f"{opening}<p>{caption}</p>{table}{footnote and f'<p>{footnote}</p>'}</div>"


def number(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"
