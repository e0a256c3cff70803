"""A Pyro model as a sampler's target: its density at a batch of unconstrained points."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import config_enumerate
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from gpcalib.model.coordinates import draw_from
from gpcalib.model.priors import Prior, Unknowns
from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.parallel import LIBRARY_LOCK
from gpcalib.numerics.random import seeded, sobol_normal, substream
from gpcalib.samplers.target import Evaluation

__all__ = ["Potential"]

_CHANGING_SITES = "model must have the same latent sites each time that it runs"

_ORDINARY_BATCH = 256
_DRAWN_AT_ONCE = 16  # fixed, so that the draws do not depend on the chunk size
_PROBES = 5
_ROUNDING = 1e-4  # relative; a model may work in single precision
_NO_LATENTS = "model has no continuous latent site, so there is nothing to sample"


class _Site(NamedTuple):
    """A continuous latent site, as the model sees it without a batch."""

    columns: slice  # of z
    free_shape: torch.Size  # of its unconstrained value
    value: Tensor
    fn: Any


class Potential:
    """Runs the model on many points at once if that gives the same density, and else one by one.

    A batch is a new dimension to the left of every plate. Discrete sites are summed out. Values
    are float64, unless the model works only in the precision of its priors.

    Args:
        chunk: the largest batch to give the model.
        batch: as in `Target`, for a model that is known to broadcast.
    """

    def __init__(self, model: Callable[[], Any], chunk: int, batch: int | None = None) -> None:
        self.model, self.chunk, self.evaluations = model, chunk, 0
        with LIBRARY_LOCK, seeded(0, torch.device("cpu")), _Survey() as survey, torch.no_grad():
            model()
        if not survey.sites:
            raise ValueError(_NO_LATENTS)
        self.sites, self.size, self.nesting = survey.sites, survey.size, survey.nesting
        self.device = next(iter(self.sites.values())).value.device
        self.main = torch.zeros(self.size, dtype=torch.bool, device=self.device)
        self.main[self.sites["theta"].columns if "theta" in self.sites else slice(None)] = True
        self.uses_float64 = True
        self.discrete, self.broadcasts, self._batch = survey.discrete, False, batch
        if batch is not None:
            self.broadcasts = True
            return
        try:
            self(probes := self.draw(_PROBES, seed=0))
        except RuntimeError:  # some of torch's operations refuse to mix the two precisions
            self.uses_float64 = False
            probes = self.draw(_PROBES, seed=0)
        if not _same(self(probes), self(probes)):
            raise ValueError(
                "model gives a different density each time that it runs; sampling needs one that "
                "draws no random numbers of its own"
            )
        self.broadcasts = not self.discrete and chunk >= _DRAWN_AT_ONCE
        self.verify(probes)

    @property
    def batch(self) -> int:
        return (self._batch or _ORDINARY_BATCH) if self.broadcasts else 1

    @torch.no_grad()
    def verify(self, z: Tensor) -> bool:
        """Whether a batch of these points gives what each does alone. If not, stop batching."""
        if not self.broadcasts or self._batch:
            return True
        z = z[:: max(1, len(z) // _PROBES)][:_PROBES]
        alone = in_chunks(self._alone, 1, z)
        try:
            self.broadcasts = _same(self._run(z), alone)
        except Exception:  # a model may fail on a batch in any way, since it never promised one
            self.broadcasts = False
        return self.broadcasts

    def __call__(self, z: Tensor) -> Evaluation:
        self.evaluations += len(z)
        if self.broadcasts:
            return in_chunks(self._together, self.chunk, z)
        return in_chunks(self._alone, 1, z)

    @torch.no_grad()
    def draw(self, count: int, seed: int) -> Tensor:
        """Points from the prior: quasi-random if all the sites are gpcalib's own."""
        z = sobol_normal(count, self.size, seed).to(self.device)
        if all(isinstance(site.fn, Prior) for site in self.sites.values()):
            return Unknowns({name: site.fn for name, site in self.sites.items()}).draw(z, seed)
        with seeded(substream(seed, 0), self.device):
            for piece in z.split(_DRAWN_AT_ONCE) if self.broadcasts else z:
                try:  # noqa: SIM105
                    self._run(piece, draw=True)
                except torch.linalg.LinAlgError:
                    pass  # the point has no density, and will be resampled away
        return z

    def unpack(self, values: Tensor) -> dict[str, Tensor]:
        """From `... x length`, as in an `Evaluation`, to each site's own shape."""
        pieces = values.split([site.value.numel() for site in self.sites.values()], -1)
        return {
            name: piece.reshape(piece.shape[:-1] + site.value.shape)
            for (name, site), piece in zip(self.sites.items(), pieces, strict=True)
        }

    def _together(self, z: Tensor) -> Evaluation:
        try:
            return self._run(z)
        except torch.linalg.LinAlgError:
            return in_chunks(self._alone, 1, z)

    def _alone(self, z: Tensor) -> Evaluation:
        """One row. As in Pyro's NUTS, a failed factorisation makes the point impossible."""
        try:
            return Evaluation(*(part[None] for part in self._run(z[0])))
        except torch.linalg.LinAlgError:
            length = sum(site.value.numel() for site in self.sites.values())
            return Evaluation(0 * z.sum(-1), z.new_full((1,), -torch.inf), z.new_zeros(1, length))

    def _run(self, z: Tensor, *, draw: bool = False) -> Evaluation:
        # Like Pyro's own samplers, leave it to the densities to rule out extreme points.
        with LIBRARY_LOCK, pyro.validation_enabled(False), _Decode(self, z, draw) as decoded:
            if not self.discrete:
                self.model()
                log_likelihood = decoded.log_likelihood
            else:
                model = poutine.enum(config_enumerate(self.model), -1 - self.nesting)
                trace = poutine.trace(model).get_trace()
                log_joint = TraceEinsumEvaluator(trace, True, self.nesting).log_prob(trace)
                log_likelihood = log_joint + decoded.log_jacobian - decoded.log_prior
        if list(decoded.values) != list(self.sites):
            raise ValueError(_CHANGING_SITES)
        values = torch.cat(list(decoded.values.values()), -1)
        return Evaluation(decoded.log_prior, log_likelihood, values)


def _same(one: Evaluation, other: Evaluation) -> bool:
    pairs = zip(one, other, strict=True)
    return all(a.shape == b.shape and a.allclose(b, _ROUNDING, _ROUNDING, True) for a, b in pairs)


class _Survey(Messenger):
    """Notes the sites of one run."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, _Site] = {}
        self.size, self.nesting, self.discrete = 0, 0, False

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        msg["stop"], fn = True, msg["fn"]
        if site_is_subsample(msg):
            if fn.subsample_size not in (None, fn.size):
                raise ValueError(f"plate {msg['name']!r} subsamples, which MCMC cannot allow")
        elif not msg["is_observed"] and not fn.support.is_discrete:
            transform = biject_to(fn.support)
            free_shape = torch.Size(transform.inverse_shape(fn.batch_shape + fn.event_shape))
            try:
                msg["value"] = fn.sample()
            except NotImplementedError:  # an improper prior
                msg["value"] = transform(torch.zeros(free_shape))
            columns = slice(self.size, self.size + free_shape.numel())
            self.sites[msg["name"]] = _Site(columns, free_shape, msg["value"], fn)
            self.size = columns.stop
        elif not msg["is_observed"]:
            if not fn.has_enumerate_support:
                raise ValueError(f"site {msg['name']!r} is discrete, with too many values to sum")
            self.discrete = True

    def _pyro_post_sample(self, msg: dict[str, Any]) -> None:
        if not site_is_subsample(msg):
            own = torch.as_tensor(msg["value"]).dim() - msg["fn"].event_dim
            self.nesting = max(self.nesting, own, len(msg["fn"].batch_shape))


class _Decode(Messenger):
    """Gives each latent site its value from z, which is one point or a batch of them.

    Attributes:
        log_prior: the density of z that `draw` follows, which ignores any scale or mask.
        log_likelihood: the rest of the model's density.
    """

    def __init__(self, potential: Potential, z: Tensor, draw: bool) -> None:
        super().__init__()
        self.potential, self.z, self.draw, self.batch = potential, z, draw, z.shape[:-1]
        self.log_prior = self.log_likelihood = self.log_jacobian = z.new_zeros(self.batch)
        self.values: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        msg["stop"], name, fn = True, msg["name"], msg["fn"]
        weighed = partial(scale_and_mask, scale=msg["scale"], mask=msg["mask"])
        if msg["is_observed"] and not self.potential.discrete:
            self.log_likelihood = self.log_likelihood + self._total(
                weighed(fn.log_prob(msg["value"]))
            )
        if msg["is_observed"] or site_is_subsample(msg) or fn.support.is_discrete:
            return
        if name not in self.potential.sites:
            raise ValueError(_CHANGING_SITES)
        site = self.potential.sites[name]
        gap = (self.potential.nesting + fn.event_dim - site.value.dim()) * len(self.batch)
        leading = torch.Size([*self.batch, *[1] * gap])
        if self.draw:
            self._draw(site, fn, leading)
        z = self.z[..., site.columns].reshape(leading + site.free_shape)
        plain = msg["mask"] is None and not isinstance(msg["scale"], Tensor) and msg["scale"] == 1
        if isinstance(fn, Prior) and plain and not self.potential.discrete:
            value, log_density = fn.decode(z)  # exact in the tails, where a probit rounds off
            self.log_prior = self.log_prior + self._total(log_density)
        else:
            transform = biject_to(fn.support)
            value = transform(z)
            stretch = transform.log_abs_det_jacobian(z, value)
            stretch = self._total(stretch.expand(z.shape[: z.dim() - transform.domain.event_dim]))
            value = value if self.potential.uses_float64 else value.to(site.value.dtype)
            log_prob = fn.log_prob(value)
            self.log_jacobian = self.log_jacobian + stretch
            # A density that varies with an enumerated site is left to the sum over those.
            if self.batch or log_prob.dim() <= self.potential.nesting:
                self.log_prior = self.log_prior + self._total(log_prob) + stretch
            if not plain:
                self.log_likelihood = (
                    self.log_likelihood + self._total(weighed(log_prob)) - self._total(log_prob)
                )
        msg["value"], msg["done"] = value, True
        self.values[name] = value.reshape(*self.batch, site.value.numel()).double()

    def _total(self, term: Tensor) -> Tensor:
        """Summed over everything but the batch, which a constant term does not have."""
        batched = self.batch and term.dim() > self.potential.nesting
        return term.reshape(*self.batch, -1).sum(-1) if batched else term.sum()

    def _draw(self, site: _Site, fn: Any, leading: torch.Size) -> None:
        """Overwrite the site's normal scores, which stay if it cannot be drawn from."""
        shape = leading + site.value.shape[: site.value.dim() - fn.event_dim]
        if len(fn.batch_shape) > len(shape):  # it varies with an enumerated site
            return
        try:
            free = biject_to(fn.support).inv(draw_from(fn.expand(shape)).double())
        except NotImplementedError:
            return
        z = self.z[..., site.columns]
        z.copy_(torch.where(free.isfinite().view_as(z), free.view_as(z), z))
