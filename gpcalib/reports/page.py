"""`report`: a result's sections, written into one HTML file."""

import base64
import datetime
import io
import os
import platform
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from gpcalib.data.display import number
from gpcalib.reports.contents import contents_of

__all__ = ["report"]

_PACKAGES = "gpcalib", "torch", "gpytorch", "pyro-ppl", "botorch"


def report(item: Any, path: str | os.PathLike[str], *, title: str | None = None) -> Path:
    """Write one HTML page that needs no other file, to hand to a colleague.

    It gives the answer in plain words, then the figures, the checks, every assumption, and the
    versions and seed. An existing file is replaced.

    Args:
        item: a `Posterior` or `Campaign`; or a plan, which is a `Ranking`, `Selection`, `Plan`,
            `Front` or `Forecast`.
    """
    if not (path := Path(path)).parent.is_dir():
        raise FileNotFoundError(f"path is in the folder {str(path.parent)!r}, which does not exist")
    contents = contents_of(item)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gpcalib.reports", ""), autoescape=True
    )
    templates.filters |= {"image": _image, "table": _table}
    versions = {"Python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    page = templates.get_template("page.html").render(
        contents._asdict(),
        title=title or contents.title,
        versions=versions,
        today=datetime.date.today(),
    )
    path.write_text(page, encoding="utf-8")
    return path


def _image(plot: Callable[[], Any]) -> str:
    import matplotlib.pyplot as plt  # slow to load, so only for those who draw

    with plt.ioff():
        figure, file = np.ravel(plot())[0].figure, io.BytesIO()
    figure.savefig(file, format="png", dpi=144)
    plt.close(figure)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _table(table: pd.DataFrame) -> str:
    """Pandas escapes every cell and label."""
    table = table.reset_index(allow_duplicates=True).rename(columns={"index": ""})
    return table.to_html(index=False, float_format=number, na_rep="", border=0, max_rows=120)
