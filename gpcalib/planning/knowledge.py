"""What is known before an experiment."""

from functools import cached_property

import torch
from torch import Tensor

from gpcalib.calibration.posterior import Posterior
from gpcalib.data.names import Names, locate
from gpcalib.model.assumptions import assumptions
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design
from gpcalib.model.priors import Values
from gpcalib.numerics.random import Stream

__all__ = ["TILT", "Knowledge", "ModelOrPosterior", "Subset"]

TILT = _SHIFT, _STRETCH = 0.8, 1.3
"""Of a long-tailed site's normal score. Its top 5% then gets a quarter of the draws."""

ModelOrPosterior = CalibrationModel | Posterior
Subset = tuple[int, ...]
"""Positions of items, such as responses, in order."""


class Knowledge:
    """A model's prior, or a posterior with the measurements behind it.

    Planning works with the uncertain parameters in units of the prior's sds, about their mean.
    """

    def __init__(self, source: ModelOrPosterior) -> None:
        if not isinstance(source, CalibrationModel | Posterior):
            raise TypeError(f"model must be a CalibrationModel or a Posterior, not {source!r}")
        self.posterior = source if isinstance(source, Posterior) else None
        self.model = model = source.model if isinstance(source, Posterior) else source
        model.check_unchanged()
        if model.varying:
            raise ValueError(
                "a model with varying is forecast by preposterior(..., specimens=count); to choose "
                "what to measure on one specimen, plan with model.replace(varying=[])"
            )
        if self.posterior and self.posterior.method != "bayes":
            raise ValueError("to plan from a posterior, calibrate it with method='bayes'")
        if self.posterior is None and model.has_other_data:
            raise ValueError(
                "a term holds data that the prior lacks; plan from a posterior, or state that "
                "knowledge in the prior"
            )
        self.past = self.posterior.data if self.posterior else None
        self.samples = self.posterior.samples if self.posterior else model.prior_samples
        self.centre = self.samples.mean(0)[model.free]
        self.unit = model.free_sd
        covariance = self.posterior.covariance if self.posterior else model.prior_covariance
        self.covariance = model.scaled(covariance)

    @cached_property
    def assumptions(self) -> dict[str, str]:
        found = assumptions(self.model)
        if self.posterior is not None:
            count = int(self.posterior.tables.y.isfinite().sum())
            found["Earlier measurements"] = f"The plan adds to {count} that have been made."
        return found

    def scaled(self, theta: Tensor) -> Tensor:
        return (theta[..., self.model.free] - self.centre) / self.unit

    def widen(self, values: Tensor, dimensions: int, fill: float = 0.0) -> Tensor:
        """Make room for the fixed parameters in the last one or two dimensions."""
        free = torch.tensor(self.model.free, device=values.device)
        for dim in range(-dimensions, 0):
            shape = list(values.shape)
            shape[dim] = len(self.model.parameters)
            values = values.new_full(shape, fill).index_copy(dim, free, values)
        return values

    def locate_responses(self, responses: Names) -> Subset:
        if not (found := locate(responses, self.model.responses, "responses", "response")):
            raise ValueError("responses is empty; name at least one")
        return tuple(sorted(found))

    def draw(self, count: int, seed: int, skip: int = 0) -> Values:
        """Values of every unknown. Sites that the model fixes have no batch."""
        if self.posterior is None:
            values = self.model.draw(count, seed, skip=skip)
        else:
            order = Stream(seed, self.model.device).uniform(len(self.samples)).argsort()
            rows = order[torch.arange(skip, skip + count, device=order.device) % len(order)]
            values = {
                name: value.flatten(0, 1)[rows] for name, value in self.posterior.draws.items()
            }
        priors = self.model.priors
        return {
            name: v if priors[name].size else priors[name].typical for name, v in values.items()
        }

    def weighted_draws(self, count: int, seed: int, skip: int = 0) -> tuple[Values, Tensor]:
        """The same with any long tail drawn more often, and the weights that make up for that."""
        values, weight = self.draw(count, seed, skip), self.unit.new_ones(count)
        for name in self.long_tailed:
            prior = self.model.priors[name]
            score = prior.encode(values[name])
            values[name], after = prior.decode(_SHIFT + _STRETCH * score)
            weight = weight * _STRETCH * (after - prior.decode(score)[1]).exp()
        return values, weight

    @property
    def long_tailed(self) -> list[str]:
        sites = self.model.sites.items() if self.posterior is None else ()
        return [name for name, site in sites if site.has_long_tail and site.prior.size]

    def after(self, design: Design) -> Design:
        """The past measurements' design, followed by a new one."""
        return design if self.past is None else self.past.design.followed_by(design)

    @property
    def past_entries(self) -> int:
        return 0 if self.past is None else len(self.past.means)
