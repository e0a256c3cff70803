"""The one statement of a problem, for planning and for calibration."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution

from gpcalib.data.display import Tabular
from gpcalib.data.names import Names, check_distinct, listing, locate
from gpcalib.data.tables import PerName, named
from gpcalib.emulation.base import Emulator
from gpcalib.model.discrepancy.beliefs import Discrepancy
from gpcalib.model.discrepancy.drift import DriftDiscrepancy
from gpcalib.model.discrepancy.rivals import RivalDiscrepancy
from gpcalib.model.discrepancy.separable import SeparableDiscrepancy, states_sigma
from gpcalib.model.local_scale import LocalScale
from gpcalib.model.noise import Noise
from gpcalib.model.parameters import check_range, exact_covariance, read_prior
from gpcalib.model.priors import Belief, Unknowns, Values
from gpcalib.model.probe import DRAWS, Probe, check_term
from gpcalib.model.specimens.scatter import Scatter
from gpcalib.model.term import Site, Term
from gpcalib.numerics.copying import snapshot
from gpcalib.numerics.linalg import covariance_of
from gpcalib.numerics.random import sobol_normal, substream

__all__ = ["CalibrationModel"]

Constraint = Callable[[Mapping[str, Tensor]], Tensor]

_LEAST_FEASIBLE = 0.01


class CalibrationModel(Tabular):
    """y(x) = η(x, θ) + δ(x) + ε (Eq. 1), with the beliefs about each term.

    Args:
        emulator: η, from `fit_emulator` or `as_emulator`.
        prior: a mapping from parameter names to torch or Pyro distributions, or to numbers, which
            hold a parameter fixed. Unstated ones are uniform over the simulated range, or
            log-uniform on a log scale. Or one joint distribution of all the parameters, in order.
        discrepancy: beliefs about δ, or `None` to leave it out.
        noise_sd: one value, or a mapping by response, of numbers or distributions. Unstated noise
            has a constant part and one proportional to the response, and both are learned.
        constraint: maps `{name: tensor}` to a Boolean tensor that says which θ are possible,
            such as `lambda p: p["inner"] < p["outer"]`. The prior is truncated to those.
        terms: further parts of the model: a `Gain`, `Offset` or `CorrelatedNoise`, or your own
            subclass of `Term`.
        varying: the parameters that differ between specimens. The `prior` is then of the
            population's mean, and the scatter and its correlations are learned.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        emulator: Emulator,
        *,
        prior: PerName[Belief] = None,
        discrepancy: Discrepancy | None = Discrepancy(),  # noqa: B008 (it is immutable)
        noise_sd: PerName[Belief] = None,
        constraint: Constraint | None = None,
        terms: Sequence[Term] = (),
        varying: Names = (),
    ) -> None:
        if not isinstance(emulator, Emulator):
            raise TypeError("emulator must come from fit_emulator or as_emulator")
        if not isinstance(discrepancy, Discrepancy | None):
            raise TypeError(f"discrepancy must be a Discrepancy or None, not {discrepancy!r}")
        emulator = emulator.private_copy()
        self.emulator = emulator
        self.discrepancy = discrepancy
        self.constraint = snapshot(constraint)
        self.device = emulator.scale.device
        self.parameters, self.responses = emulator.parameter_space.names, emulator.responses
        if not isinstance(terms, Sequence) or not all(isinstance(term, Term) for term in terms):
            raise TypeError(f"terms must be a list of instances of Term, not {terms!r}")
        self.priors = {"theta": read_prior(prior, emulator.parameter_space)}
        self.free = sorted(self.priors["theta"].free)
        if not self.free:
            raise ValueError("prior holds every parameter fixed, so there is nothing to calibrate")
        check_range(self.prior_samples, emulator.parameter_space)
        self.local = LocalScale(emulator, self.prior_samples, self.free)
        self.noise, self.terms = Noise(noise_sd, self.local), tuple(map(snapshot, terms))
        added = {j for term in self.terms for j in term.adds_to(emulator)}
        self.added_to = torch.tensor([j in added for j in range(len(self.responses))]).to(
            self.device
        )
        scatter = Scatter(varying, self.local)
        self.scatter, self.varying = scatter if scatter.names else None, scatter.names
        self.delta = None
        self.all_terms = [self.noise, *self.terms, *[scatter] * bool(self.varying)]
        if discrepancy is not None:
            self.delta = (
                SeparableDiscrepancy(discrepancy, emulator)
                if states_sigma(discrepancy, emulator)
                else DriftDiscrepancy(discrepancy, self.local, shift_apart=bool(self.varying))
            )
            if discrepancy.rivals:
                self.all_terms.insert(0, RivalDiscrepancy(self.delta, self.local, self.log_errors))
            self.all_terms.insert(0, self.delta)
        sites = [("theta", Site(self.priors["theta"], "parameter"))]
        sites += [site for term in self.all_terms for site in term.sites(emulator).items()]
        own = [name for term in self.terms for name in term.priors()]
        check_distinct([*(name for name, _ in sites), "measurements", "other_data"], "terms")
        check_distinct([*own, *self.parameters], "terms and parameters together")
        self.sites = dict(sites)
        self.priors = {name: site.prior for name, site in sites}
        with torch.no_grad():
            for term in self.terms:
                check_term(term, emulator, self.probe)
            self.fingerprints = [self.probe.fingerprint(term, emulator) for term in self.terms]
        self.has_other_data = any(term.provides("log_likelihood") for term in self.terms)
        joint = isinstance(self.priors["theta"].beliefs, Distribution)
        self.stated = {
            "prior": snapshot(
                prior if joint else named(prior, self.parameters, "prior", "parameter")
            ),
            "discrepancy": discrepancy and discrepancy.by_name(emulator),
            "noise_sd": snapshot(named(noise_sd, self.responses, "noise_sd", "response")),
        }

    def replace(self, **changes: Any) -> "CalibrationModel":
        """A copy with some of the constructor's arguments changed.

        Stated beliefs follow their names, and the rest take the new model's defaults.
        """
        kept: dict[str, Any] = {
            "emulator": self.emulator,
            "constraint": self.constraint,
            "terms": self.terms,
            "varying": self.varying,
        }
        model = CalibrationModel(**kept | self.stated | changes)
        joint = isinstance(self.priors["theta"].beliefs, Distribution) and "prior" not in changes
        if joint and model.parameters != self.parameters:
            raise ValueError(
                f"prior is a joint distribution of {listing(self.parameters)}, but emulator has "
                f"{listing(model.parameters)}; give the prior again, in that order"
            )
        return model

    @cached_property
    def dependent(self) -> Tensor:
        """`m x m`: whether two responses' measurements are correlated, given θ and φ."""
        linked = torch.eye(len(self.responses), dtype=torch.bool)
        for term in self.all_terms:
            linked |= term.links()
        for group in map(torch.tensor, self.emulator.groups):
            linked[group[:, None], group] = True
        return linked

    def believing(self, role: str, factor: float) -> "CalibrationModel":
        """A twin in which δ's `"size"` or `"lengthscale"` is believed `factor` times as large."""
        twin = copy.copy(self)
        twin.priors = {
            name: site.prior.times(factor) if site.role == role else site.prior
            for name, site in self.sites.items()
        }
        return twin

    def derived(self, values: Values) -> Values:
        """The same values, with every response's `discrepancy_sd` and `noise_sd` filled in."""
        return values | {k: v for term in self.all_terms for k, v in term.derived(values).items()}

    def sds(self, values: Values) -> Values:
        """The sd of each response's discrepancy and noise, by those words."""
        values = self.derived(values)
        own = {site.sd_of: f"{site.sd_of}_sd" for site in self.sites.values() if site.sd_of}
        return {word: values[name] for word, name in own.items()}

    @cached_property
    def independent_errors(self) -> bool:
        """Whether all the measurements are independent, so that no matrix need be built."""
        smooth = self.delta or any(term.provides("covariance") for term in self.terms)
        return self.emulator.exact and not smooth

    @property
    def has_stated_correlation(self) -> bool:
        """Whether a term says how the instruments' errors are correlated."""
        return any(not term.part_of_reality and term.provides("covariance") for term in self.terms)

    @cached_property
    def positive(self) -> Tensor:
        """Which responses are known to be positive: those on a log scale, or that span decades."""
        if isinstance(self.delta, DriftDiscrepancy):
            return self.emulator.is_log | (self.delta.proportional & self.delta.unstated)
        return self.emulator.is_log

    @cached_property
    def log_errors(self) -> Tensor:
        """Which responses' errors act on their logarithm. Whatever is stated to add, adds."""
        delta = self.delta
        if (
            not isinstance(delta, DriftDiscrepancy)
            or delta.stated.mean == "constant"
            or self.varying
        ):
            return torch.zeros_like(self.positive)
        return delta.on_log_scale & delta.unstated & ~self.added_to

    def labels(self, along: str) -> tuple[str, ...]:
        """The names that go with `Site.along`."""
        inputs = self.emulator.input_space.names
        return {"parameter": self.parameters, "response": self.responses, "input": inputs}[along]

    def unknowns(self, responses: Sequence[int], noisy: Sequence[int]) -> Unknowns:
        """What measuring `responses` depends on, when the `noisy` ones have the model's noise."""
        priors = dict(self.priors)
        for term in self.all_terms:
            for name, positions in term.involved(responses, noisy).items():
                priors[name] = priors[name].only(positions)
        return Unknowns(priors)

    def other_log_likelihood(self, values: Values) -> Tensor | float:
        """Of the terms' other data."""
        parts = (term.batched_log_likelihood(values, self.emulator) for term in self.terms)
        return sum((part for part in parts if part is not None), 0.0)

    def check_unchanged(self) -> None:
        """Raise if the user's code has changed through a variable that could not be copied."""
        for emulator in (self.emulator, *(self.discrepancy.rivals if self.discrepancy else ())):
            emulator.check_unchanged()
        if self.delta and not self.delta.multiplier.recognises(self.delta.multiplier.fingerprint):
            raise ValueError(
                "scale gives other values than when the model was built, through a variable that "
                "could not be copied; build the model again"
            )
        if self.terms and not self.has_terms_of(self.probe, self.fingerprints):
            raise ValueError(
                "a term gives other values than when the model was built, as when a variable that "
                "it uses has changed; build the model again, and keep such values on the term"
            )

    def has_terms_of(self, probe: Probe, fingerprints: Sequence[Values]) -> bool:
        """Whether the terms give these values at this probe."""
        return len(fingerprints) == len(self.terms) and all(
            probe.recognises(term, self.emulator, fingerprint)
            for term, fingerprint in zip(self.terms, fingerprints, strict=True)
        )

    @cached_property
    def probe(self) -> Probe:
        wanted = ["theta", *(name for term in self.terms for name in term.priors())]
        unknowns = Unknowns({name: self.priors[name] for name in wanted})
        return Probe.of(self.emulator, self.draw(DRAWS, 0, unknowns))

    def constrained(self, log_prob: Tensor, theta: Tensor) -> Tensor:
        """Minus infinity where it is undefined, or θ breaks the constraint."""
        possible = ~log_prob.isnan()
        if self.constraint is not None:
            possible = possible & self.feasible(theta)
        return torch.where(possible, log_prob, -torch.inf)

    def locate_parameters(self, wanted: Names | None) -> list[int]:
        """The positions of some uncertain parameters; `None` means all of them."""
        if wanted is None:
            return self.free
        positions = locate(wanted, self.parameters, "parameters", "parameter")
        if not positions or not set(positions) <= set(self.free):
            raise ValueError(f"parameters must name some that are not held fixed, not {wanted!r}")
        return positions

    def feasible(self, theta: Tensor) -> Tensor:
        """Whether each θ meets the constraint."""
        if self.constraint is None:
            return torch.ones(theta.shape[:-1], dtype=torch.bool, device=self.device)
        met = self.constraint(dict(zip(self.parameters, theta.unbind(-1), strict=True)))
        if not isinstance(met, Tensor) or met.dtype != torch.bool or met.shape != theta.shape[:-1]:
            raise ValueError("constraint must return a Boolean tensor shaped like each parameter")
        return met

    def draw(
        self, count: int, seed: int, unknowns: Unknowns | None = None, skip: int = 0
    ) -> Values:
        """Quasi-random draws from the prior, each `count x length`; `skip` gives further ones."""
        unknowns = unknowns or Unknowns(self.priors)
        seed, skip = (substream(seed, skip), 0) if self.constraint else (seed, skip)
        # A constraint discards draws, so try ever more until enough are left.
        for total in (count, 4 * count, 32 * count, 256 * count + 1024):
            scores = sobol_normal(total, unknowns.size, seed, skip).to(self.device)
            values = unknowns.decode(unknowns.draw(scores, substream(seed, skip)))[0]
            feasible = self.feasible(values["theta"])
            if feasible.sum() >= count:
                kept = feasible.nonzero()[:count, 0] if self.constraint else slice(None)
                return {name: value.expand(total, -1)[kept] for name, value in values.items()}
            if total > 1000 and feasible.double().mean() < _LEAST_FEASIBLE:
                break
        raise ValueError(f"constraint holds for under {_LEAST_FEASIBLE:.0%} of the prior")

    @cached_property
    def prior_samples(self) -> Tensor:
        """Draws of θ from the prior, `n x r`."""
        return self.draw(8192, 0, Unknowns({"theta": self.priors["theta"]}))["theta"]

    @cached_property
    def prior_covariance(self) -> Tensor:
        """`r x r`: in closed form where the distributions give it, and otherwise from draws."""
        drawn = covariance_of(self.prior_samples)
        return drawn if self.constraint else exact_covariance(self.priors["theta"], drawn)

    @property
    def free_sd(self) -> Tensor:
        """The prior's sd of each uncertain parameter."""
        return self.prior_covariance.diagonal()[self.free].sqrt()

    def sd_over_range(self, theta: Tensor) -> Tensor:
        """`... x 1 x r`, which turns the `local` slopes into slopes for each of the prior's sds."""
        return (self.free_sd / self.local.reach(theta)[..., self.free]).unsqueeze(-2)

    def scaled(self, covariance: Tensor) -> Tensor:
        """A covariance of the uncertain parameters alone, in units of the prior's sds."""
        return covariance[..., self.free, :][..., self.free] / self.free_sd[:, None] / self.free_sd

    def to_frame(self) -> pd.DataFrame:
        """The central 95% of each belief."""
        names = {"theta": self.parameters}
        names |= {f"{word}_sd": self.responses for word in self.sds(self.draw(1, 0))}
        names |= {"discrepancy_lengthscale": self.labels("input")} if self.delta else {}
        names |= {name: ("",) for term in self.terms for name in term.priors()}
        draws = self.derived(self.draw(4096, 0))
        if self.scatter:
            names["between_sd"] = self.varying
            draws["between_sd"] = self.scatter.between(draws).diagonal(dim1=-2, dim2=-1).sqrt()
        levels = self.prior_samples.new_tensor([0.025, 0.5, 0.975])
        rows = {
            (site, name): column.quantile(levels).tolist()
            for site in names
            for name, column in zip(names[site], draws[site].mT, strict=True)
        }
        return pd.DataFrame(rows, index=["2.5%", "50%", "97.5%"]).T

    def _caption(self) -> str:
        return "Calibration model " + ("with" if self.discrepancy else "without") + " discrepancy"
