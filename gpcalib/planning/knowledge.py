"""What is known before an experiment, and where it will measure."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from gpcalib.calibration.posterior import Posterior
from gpcalib.data.names import Names, locate
from gpcalib.data.tables import TableLike
from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design, check_side
from gpcalib.model.known_noise import NoiseCovariance, read_noise_covariance
from gpcalib.model.logs.knots import LONG
from gpcalib.model.priors import Values
from gpcalib.numerics.random import Stream
from gpcalib.planning.long_plans import DRAWS, condense_plan

__all__ = ["TILT", "Experiment", "Knowledge", "ModelOrPosterior", "Subset"]

_MAX_ROWS = 200_000
_MOST_EXACT = 500  # settings, where independent or stated errors are planned for as they stand
TILT = _SHIFT, _STRETCH = 0.8, 1.3
"""Of a long-tailed site's normal score. Its top 5% then gets a quarter of the draws."""

ModelOrPosterior = CalibrationModel | Posterior
Subset = tuple[int, ...]
"""Positions of responses, in order."""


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


class Experiment(Knowledge):
    """The same, with the settings at which each chosen response will be measured."""

    def __init__(
        self,
        source: ModelOrPosterior,
        x: TableLike,
        noise_covariance: NoiseCovariance = None,
        responses: Names | None = None,
    ) -> None:
        """A bare `noise_covariance` covers the `responses` in their order, or else all of them."""
        super().__init__(source)
        emulator = self.model.emulator
        table = emulator.input_space.to_unit(given := emulator.input_space.settings(x))
        if len(table) > _MAX_ROWS:
            raise ValueError(f"x has {len(table)} rows; the limit for a plan is {_MAX_ROWS}")
        self.settings, row = distinct_rows(table)
        self.count, self.noise = torch.bincount(row), None
        self.condensed, names = None, emulator.responses
        listed = locate(names if responses is None else responses, names, "responses", "response")
        has_own = self.model.independent_errors or self.model.has_stated_correlation
        if (
            noise_covariance is None
            and listed
            and len(self.settings) > (_MOST_EXACT if has_own else LONG)
        ):
            logs = self.posterior.condensed if self.posterior else None
            values, learned = self.draw(DRAWS, 0), logs.noise if logs else []
            self.condensed = condense_plan(self.model, given, listed, values, learned)
        if self.condensed:
            self.settings = self.condensed.settings
            self.count = row.new_ones(len(self.condensed.settings))
        elif noise_covariance is not None:
            # Repeats stay apart, since their errors may differ in how they are correlated.
            self.settings, self.count = table, torch.ones_like(row)
            wanted = torch.ones(len(table), len(names), dtype=torch.bool)
            columns, labels = [names[j] for j in listed], getattr(x, "index", None)
            labels = labels if isinstance(labels, pd.Index) and len(labels) == len(table) else None
            stated = read_noise_covariance(noise_covariance, names, columns, wanted, labels)
            unit = emulator.scale.repeat(len(table))
            self.noise = stated.to(unit) / unit[:, None] / unit

    def side(self, size: int) -> int:
        """The number of entries when `size` responses are measured."""
        return self.past_entries + size * len(self.settings)

    @property
    def independent(self) -> bool:
        """Whether neither the likelihood nor the screen needs a matrix."""
        is_shared = (
            self.noise is not None
            or self.condensed
            or (self.past and self.past.design.shared is not None)
        )
        return self.model.independent_errors and not is_shared and not self.model.terms

    def matrix_size(self, size: int) -> int:
        """About how many numbers the likelihood of `size` responses holds for each θ."""
        side = self.side(size)
        return side * (min(side, 1 + len(self.unit)) if self.independent else side)

    def check_size(self, size: int) -> None:
        if not self.independent:
            check_side(self.side(size))

    def design(self, responses: Sequence[int]) -> Design:
        design = Design.crossing(self.settings, responses, self.count)
        if self.condensed:
            design = design.as_estimates(
                torch.block_diag(*map(self.condensed.covariances.get, responses))
            )
        elif self.noise is not None:
            cell = design.setting * len(self.model.responses) + design.response
            design = design.with_covariance(self.noise[cell[:, None], cell])
        return self.after(design)
