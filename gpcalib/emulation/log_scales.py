"""Which columns of some runs belong on a log scale."""

from itertools import compress

import torch
from torch import Tensor

from gpcalib.data.columns import Outputs
from gpcalib.data.tables import Table
from gpcalib.emulation.gp.estimation import Recipe, Training, estimate

__all__ = ["better_as_logs", "log_spaced"]

# The least ratio of the largest value to the smallest. Within it, the scale hardly matters.
_DESIGN_SPAN, _RESPONSE_SPAN = 10, 100
_CLEAR = 2.0  # nats of evidence for a design
_FOR_EACH_RUN, _IN_ALL = 0.5, 10.0  # nats for a response, whose logarithm extrapolates worse


def log_spaced(table: Table) -> list[str]:
    """The inputs or parameters whose values are clearly likelier to be log-uniform than uniform."""

    def is_log_spaced(column: Tensor) -> bool:
        levels = column.unique()
        low, high = levels[0], levels[-1]
        if not 0 < _DESIGN_SPAN * low <= high:
            return False
        # The two ends fit any scale, so only the levels between them count.
        gain = ((high - low) / (levels[1:-1] * (high / low).log())).log().sum()
        return bool(gain > min(_CLEAR, 0.15 * (len(levels) - 2)))

    return list(compress(table.names, map(is_log_spaced, table.values.mT)))


def better_as_logs(runs: Training, responses: Table, recipe: Recipe) -> list[str]:
    """The responses that span decades, and have a far greater marginal likelihood as logs."""
    candidates = [j for j, column in enumerate(responses.values.mT) if _spans_decades(column)]
    if not candidates:
        return []
    names, y = tuple(responses.names[j] for j in candidates), responses.values[:, candidates]
    recipe = recipe._replace(groups="auto")

    def loss(log: tuple[str, ...]) -> Tensor:
        """For each degree of freedom, with the Jacobian that takes it to the user's units."""
        outputs = Outputs.spanning(names, y, log)
        total = outputs.stretch(y).log().nanmean(0)
        for fit in estimate(runs._replace(y=outputs.to_unit(y)), recipe, names):
            total[fit.responses] += fit.process.losses() / fit.process.runs.dof
        return total

    needed = _FOR_EACH_RUN + _IN_ALL / y.isfinite().sum(0)
    return list(compress(names, (loss(()) - loss(names) > needed).tolist()))


def _spans_decades(column: Tensor) -> bool:
    """One that only passes close to zero does not: a normal fits it better than a log-normal."""
    values = column[column.isfinite()]
    if not 0 < _RESPONSE_SPAN * values.min() <= values.max():
        return False
    logs = torch.log(values)
    return bool(logs.std().log() + logs.mean() < values.std().log())
