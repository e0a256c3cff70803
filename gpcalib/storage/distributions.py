"""Torch's and Pyro's distributions, by class name and constructor arguments."""

import inspect
from typing import Any

import pyro.distributions
import torch.distributions
from torch.distributions import Distribution, Transform

__all__ = ["describe_distribution", "rebuild_distribution"]

# Options, and the arguments that repeat another in a different form.
_SKIPPED = {"self", "validate_args", "cache_size", "covariance_matrix", "precision_matrix", "probs"}
_ATTRIBUTES = {"base_distribution": "base_dist"}


def _library_class(name: str) -> Any:
    for module in (torch.distributions, pyro.distributions):
        found = getattr(module, name, None)
        if inspect.isclass(found) and issubclass(found, Distribution | Transform):
            return found
    return None


def describe_distribution(item: Distribution | Transform) -> dict[str, Any]:
    name = type(item).__name__
    if type(item).__module__.startswith(("torch.", "pyro.")) and (kind := _library_class(name)):
        parameters = inspect.signature(kind.__init__).parameters
        held = {p: _ATTRIBUTES.get(p, p) for p in parameters if p not in _SKIPPED}
        if all(hasattr(item, attribute) for attribute in held.values()):
            return {"class": name} | {p: getattr(item, attribute) for p, attribute in held.items()}
    raise TypeError(
        f"cannot save a {name}: priors must be built from torch's and Pyro's own classes. "
        "Save the emulator alone, and state the model again after loading it"
    )


def rebuild_distribution(fields: dict[str, Any]) -> Distribution | Transform:
    kind = _library_class(fields["class"])
    if kind is None:
        raise ValueError(
            f"the file names {fields['class']!r}, which is no torch or Pyro distribution"
        )
    return kind(**{name: value for name, value in fields.items() if name != "class"})
