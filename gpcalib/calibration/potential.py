"""A Pyro model's density at a batch of unconstrained points."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor
from torch.distributions import biject_to

from gpcalib.calibration.priors import Prior
from gpcalib.numerics.random import seeded, sobol_normal, substream

__all__ = ["Evaluation", "Potential"]


class Evaluation(NamedTuple):
    log_prior: Tensor
    log_likelihood: Tensor
    values: Tensor  # the latent sites, flattened side by side


class Potential:
    """Runs the model with one leading batch dimension on every latent site."""

    def __init__(self, model: Callable[[], Any], chunk: int, device: torch.device) -> None:
        self.model, self.chunk, self.device = model, chunk, device
        with seeded(0, device), poutine.block():
            trace = prune_subsample_sites(poutine.trace(model).get_trace())
        self.shapes: dict[str, torch.Size] = {}
        self.columns: dict[str, slice] = {}
        self.size = 0
        for name, site in trace.nodes.items():
            if site["type"] != "sample" or site["is_observed"]:
                continue
            if site["fn"].batch_shape or site["fn"].support.is_discrete:
                raise ValueError(
                    f"site {name!r} must be continuous, and declare its shape with to_event "
                    "rather than a plate, because the sampler takes the batch for its chains"
                )
            shape = self.shapes[name] = site["value"].shape
            size = torch.Size(biject_to(site["fn"].support).inverse_shape(shape)).numel()
            self.columns[name], self.size = slice(self.size, self.size + size), self.size + size

    def __call__(self, z: Tensor) -> Evaluation:
        """At `count x size` points."""
        pieces = [self._run(piece) for piece in z.split(self.chunk)]
        return (
            pieces[0]
            if len(pieces) == 1
            else Evaluation(*map(torch.cat, zip(*pieces, strict=True)))
        )

    def log_density(self, z: Tensor) -> Tensor:
        log_prior, log_likelihood, _ = self(z)
        return log_prior + log_likelihood

    def draw(self, count: int, seed: int) -> Tensor:
        """Points from the prior."""
        z = sobol_normal(count, self.size, seed).to(self.device)
        for number, piece in enumerate(z.split(self.chunk)):
            self._run(piece, substream(seed, number))
        return z

    def unpack(self, values: Tensor) -> dict[str, Tensor]:
        pieces = values.split([shape.numel() for shape in self.shapes.values()], -1)
        named = zip(self.shapes.items(), pieces, strict=True)
        return {name: piece.reshape(piece.shape[:-1] + shape) for (name, shape), piece in named}

    def _run(self, z: Tensor, seed: int | None = None) -> Evaluation:
        with _Decode(self, z, seed) as decoded:
            self.model()
        return Evaluation(decoded.log_prior, decoded.log_likelihood, torch.cat(decoded.values, -1))


class _Decode(Messenger):
    """Gives each latent site its value from z. With a seed, first overwrites z by prior draws."""

    def __init__(self, potential: Potential, z: Tensor, seed: int | None) -> None:
        super().__init__()
        self.potential, self.z, self.seed = potential, z, seed
        self.log_prior = self.log_likelihood = z.new_zeros(len(z))
        self.values: list[Tensor] = []

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        msg["stop"], count = True, len(self.z)
        if msg["is_observed"]:
            term = msg["fn"].log_prob(msg["value"]) * msg["scale"]
            term = (
                term if msg["mask"] is None else torch.where(torch.as_tensor(msg["mask"]), term, 0)
            )
            if term.dim() > 1:
                raise ValueError(f"site {msg['name']!r} must declare its shape with to_event")
            self.log_likelihood = self.log_likelihood + term
        elif msg["name"] in self.potential.columns:
            z, fn = self.z[:, self.potential.columns[msg["name"]]], msg["fn"]
            if self.seed is not None:
                z.copy_(self._draw(fn, z, substream(self.seed, len(self.values))))
            value, log_density = fn.decode(z) if isinstance(fn, Prior) else _decode(fn, z)
            msg["value"], msg["done"] = value, True
            self.log_prior = self.log_prior + log_density
            self.values.append(value.reshape(count, -1))

    @staticmethod
    def _draw(fn: Any, scores: Tensor, seed: int) -> Tensor:
        if isinstance(fn, Prior):
            return fn.draw(scores, seed)
        with seeded(seed, scores.device):
            value = fn.sample(() if fn.batch_shape else scores.shape[:1])
        return biject_to(fn.support).inv(value.to(scores)).reshape(scores.shape)


def _decode(fn: Any, z: Tensor) -> tuple[Tensor, Tensor]:
    transform = biject_to(fn.support)
    z = z.reshape(len(z), *transform.inverse_shape(fn.event_shape))
    value = transform(z)
    stretch = transform.log_abs_det_jacobian(z, value).reshape(len(z), -1).sum(-1)
    return value, fn.log_prob(value) + stretch
