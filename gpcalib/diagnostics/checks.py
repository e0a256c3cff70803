"""`check`: what limits a calibration, what is wrong with it, and what to do next."""

import textwrap
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib.calibration.flags import Flag, directions, unidentified
from gpcalib.calibration.posterior import Posterior
from gpcalib.data.display import Tabular
from gpcalib.data.experiments import Experiments, Labels, conditions
from gpcalib.data.names import listing
from gpcalib.diagnostics.agreement import Agreement
from gpcalib.diagnostics.residuals import residual_test
from gpcalib.diagnostics.shifts import shifts
from gpcalib.diagnostics.similarity import posterior_similarity
from gpcalib.diagnostics.sources import SOURCES, sources_of
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import correlation_of, eye_like
from gpcalib.numerics.random import resolve_seed

__all__ = ["UNSEEN", "Check", "check"]

UNSEEN = "No check can see a discrepancy that equals a shift in the parameters."

_CONFLICT_P, _EXCESS_NOISE = 0.02, 4.0  # the second in nats
_TRADE_OFF = 0.9  # multiple correlation
_EDGE = 0.05
_NO_SLOPE = 0.95  # of the prior's sd, left along a ridge that only the prior's ends cut short
_MISPLACING, _NO_GAIN = ("noise", "scatter"), 0.95
_ADVICE = {
    "noise": "measure more, as gc.select_measurements(posterior, candidates, size=...) advises",
    "emulator": "run the simulator at gc.next_runs(posterior, count)",
    "discrepancy": "state what you know of the flaws, as gc.Discrepancy's scale, rivals or sd",
}
_FOR_SPECIMENS = "measure more specimens, as gc.preposterior(..., specimens=count) forecasts"


class Check(Tabular):
    """The result of `check`. Its tensors have a row for each uncertain parameter.

    Attributes:
        flags: what was found to be wrong, each with a `kind`, `words` and a `remedy`.
        shares: of each variance, the parts from the noise, the emulator and the discrepancy.
        narrowed: the factor on each interval's width if the noise were halved, the emulator made
            exact, or the discrepancy halved.
        contraction: 1 − posterior variance / prior variance.
        directions: columns are combinations of the parameters, in prior sds, worst known first.
        direction_sd: the posterior sd along each direction, as a share of the prior's.
        trade_offs: for each parameter, the others with which it can be exchanged.
        held_out: how well each experiment is predicted from the others. It is `None` for specimens
            with their own θ, and rests on an even share of the readings if there are over 400.
        conflict_p: a p-value for the measurements under the noise model.
    """

    def __init__(
        self, posterior: Posterior, experiments: Labels, seed: int, progress: bool | None
    ) -> None:
        self._given, model = (posterior, seed, progress), posterior.model
        self.parameters = tuple(model.parameters[i] for i in model.free)
        self.contraction = posterior.contraction[model.free]
        self.directions, self.direction_sd = directions(model, posterior.samples)
        self.trade_offs = _trade_offs(model.scaled(posterior.covariance), self.parameters)
        self.shares, self.narrowed, axes, sds = sources_of(posterior)
        self.conflict_p, reason = residual_test(posterior)
        self.held_out, found, noise = None, [], reason * (self.conflict_p < _CONFLICT_P)
        if not model.varying:
            agreement = Agreement(posterior, _at_least_two(posterior, experiments))
            self.held_out, found = (
                agreement.held_out(),
                [*agreement.scatter(), *agreement.conflict()],
            )
            if agreement.excess_noise() > _EXCESS_NOISE:
                noise = "the misfit is too rough for the discrepancy, and too large for the noise"
        # Either of those would explain residuals that are too large.
        self.flags = [*posterior.flags, *(found or self._noise(noise))]
        if all(flag.kind != "unidentified" for flag in self.flags):
            self.flags += unidentified(model, axes, sds, _NO_SLOPE)

    def _noise(self, reason: str) -> Iterator[Flag]:
        if reason:
            remedy = (
                "Look at posterior.misfit().plot(). If the simulator goes wrong in one region, "
                "say so by gc.Discrepancy(scale=...). Raise noise_sd only if you doubt it, since "
                "that can hide a flaw."
            )
            yield Flag(
                "noise", f"the data conflict with the model, as {reason}", remedy, self.parameters
            )

    @property
    def limited_by(self) -> dict[str, str]:
        """For each parameter, the source that it would pay most to lessen."""
        return {
            n: SOURCES[i] for n, i in zip(self.parameters, self.narrowed.argmin(-1), strict=True)
        }

    @property
    def concerns(self) -> dict[str, list[str]]:
        """The words of the flags that bear on each parameter."""
        return {n: [f.words for f in self.flags if n in f.parameters] for n in self.parameters}

    @property
    def identified(self) -> dict[str, bool]:
        """Whether no flag puts each parameter in doubt, however narrow its interval."""
        return {name: not concerns for name, concerns in self.concerns.items()}

    @cached_property
    def shift(self) -> Tensor:
        """How far each mean moves, in sds, if δ is believed three times larger, smaller, smoother
        or rougher. It takes four short calibrations.
        """
        return shifts(*self._given)

    @cached_property
    def angle(self) -> float:
        """The median `posterior_similarity`, in degrees; NaN without δ or inputs."""
        posterior, seed, _ = self._given
        if not posterior.model.delta or not len(posterior.model.emulator.input_space):
            return np.nan
        return float(posterior_similarity(posterior, draws=50, seed=seed).median())

    @property
    def at_bound(self) -> Tensor:
        """The posterior mass beyond the prior's 5% or 95% point, whichever is larger."""
        samples, model = self._given[0].samples, self._given[0].model
        low, high = model.prior_samples.quantile(samples.new_tensor([_EDGE, 1 - _EDGE]), dim=0)
        return torch.stack([samples < low, samples > high]).double().mean(1).amax(0)[model.free]

    def advice(self, name: str) -> str:
        """What would narrow one parameter's interval the most, and the call that does it."""
        source, action = self.limited_by[name], _ADVICE[self.limited_by[name]]
        if source == "noise" and self._given[0].model.varying:
            source, action = "noise, with the scatter between specimens,", _FOR_SPECIMENS
        gain = 1 - float(self.narrowed[self.parameters.index(name)].min())
        change = "removing" if source == "emulator" else "halving"
        effect = f"{change} that would narrow it by about {gain:.0%}"
        return f"The {source} limits it most: {effect}. So {action}."

    def verdict(self, name: str) -> str:
        """One parameter's result in plain words."""
        concerns, partners = self.concerns[name], self.trade_offs[name]
        words = f"In doubt: {'; '.join(concerns)}." if concerns else "Identified."
        return words + (f" It trades off against {listing(partners)}." if partners else "")

    def sentences(self) -> list[str]:
        """Each flag with its remedy, and then the rest of what was found."""
        found = [f"{flag.words[0].upper()}{flag.words[1:]}. {flag.remedy}" for flag in self.flags]
        found = found or ["Nothing was found to be wrong."]
        if self._given[0].method == "modular":
            found.append("The modular method's intervals are too narrow; prefer the default.")
        if (table := self.held_out) is not None:
            covered = np.average(table["coverage"], weights=table["readings"])
            found.append(
                f"Of the readings held out in turn, {covered:.0%} lay in their 95% intervals."
            )
        # Narrowing an interval is no use while it may be in the wrong place.
        if not any(flag.kind in _MISPLACING for flag in self.flags):
            gaining = (
                n
                for n, own in zip(self.parameters, self.narrowed, strict=True)
                if own.min() < _NO_GAIN
            )
            found += [f"{name}: {self.advice(name)}" for name in gaining]
        return [*found, UNSEEN]

    def to_frame(self) -> pd.DataFrame:
        """One row for each uncertain parameter."""
        table = pd.DataFrame(
            self.shares.tolist(), pd.Index(self.parameters, name="parameter"), SOURCES
        )
        return table.assign(
            contraction=self.contraction.tolist(),
            identified=list(self.identified.values()),
            verdict=[self.verdict(name) for name in self.parameters],
        )

    def _shown(self) -> pd.DataFrame:
        return self.to_frame().drop(columns="verdict").round(2)

    def _caption(self) -> str:
        return "Shares of each parameter's variance, by source"

    def _footnote(self) -> str:
        return "\n".join(
            map(partial(textwrap.fill, width=96, subsequent_indent="    "), self.sentences())
        )


def check(
    posterior: Posterior,
    *,
    experiments: Labels = None,
    seed: int | None = 0,
    progress: bool | None = None,
) -> Check:
    """Say what limits each parameter and what to do next, and flag what can be seen to be wrong.

    It flags a poor emulator, a posterior at the edge of the runs or the prior, unidentified
    directions, a response that conflicts with the others, scatter between experiments, and
    residuals that conflict with the noise. docs/mathematics.md gives each rule.

    Args:
        experiments: a label for each measured row. By default an experiment is one sweep of one
            input; if there is only one sweep, each row is held out in turn.
        seed, progress: for the figures that are found only when read, `shift` and `angle`.
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior must come from calibrate, not be a {type(posterior).__name__}")
    posterior.model.check_unchanged()
    return Check(posterior, experiments, resolve_seed(seed), progress)


def _at_least_two(posterior: Posterior, stated: Labels) -> Experiments:
    found, space = posterior.experiments(stated), posterior.model.emulator.input_space
    if len(found.labels) > 1 or stated is not None or not len(space):
        return found
    return conditions(posterior.tables.x.cpu().numpy(), space.names, space.levels)


def _trade_offs(covariance: Tensor, names: tuple[str, ...]) -> dict[str, list[str]]:
    """Where the others nearly determine a parameter, those with the largest part in that."""
    identity = eye_like(covariance)
    precision = Gaussian(covariance[0], correlation_of(covariance) + 1e-10 * identity).solve(
        identity
    )
    explained = 1 - 1 / precision.diagonal()
    weights = (precision - precision.diagonal().diag()).abs()
    strong = (weights >= 0.5 * weights.amax(-1, keepdim=True)) & (explained > _TRADE_OFF**2)[
        :, None
    ]
    return {
        name: [names[j] for j in row.nonzero().flatten()]
        for name, row in zip(names, strong, strict=True)
    }
