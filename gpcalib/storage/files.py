"""`save` and `load`: a safetensors file whose metadata holds a JSON tree and a checksum."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpcalib.emulation.wrappers import Source
from gpcalib.model.calibration_model import Constraint
from gpcalib.model.discrepancy.beliefs import Scale
from gpcalib.model.term import Term
from gpcalib.storage.migrations import migrate
from gpcalib.storage.objects import KINDS, Supplied, describe, rebuild
from gpcalib.storage.tree import flatten, unflatten

__all__ = ["FORMAT_VERSION", "load", "save"]

FORMAT_VERSION = 2


def save(item: object, path: str | os.PathLike[str]) -> None:
    """Write an emulator, model, posterior, forecast, ranking or other plan to `path`.

    A file already there is replaced only once the new one is whole. Code is never stored, so a
    wrapped simulator, GPyTorch kernel, constraint, `scale` or term of your own must be handed to
    `load` again.
    """
    if type(item) not in KINDS.values() or not type(item).__module__.startswith("gpcalib"):
        kinds = "an emulator, model, posterior or plan"
        raise TypeError(f"item must be {kinds}, not a {type(item).__name__}")
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(flatten(item, tensors, describe))
    metadata = {"gpcalib": str(FORMAT_VERSION), "tree": tree, "sha256": _checksum(tree, tensors)}
    path = Path(path).expanduser().resolve()  # so that a link is written through, not replaced
    if path.exists() and not path.is_file():
        raise ValueError(f"path must be a file, and {path} is not")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with open(draft := Path(folder, path.name), "wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(safetensors.torch.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


@torch.inference_mode(False)
def load(
    path: str | os.PathLike[str],
    *,
    source: Source | None = None,
    kernel: Kernel | None = None,
    discrepancy_kernel: Kernel | None = None,
    constraint: Constraint | None = None,
    terms: Sequence[Term] | None = None,
    scale: Scale | Mapping[str, Scale] | None = None,
    rivals: Sequence[Source] | None = None,
    device: torch.device | str = "cpu",
) -> Any:
    """Read what `save` wrote. No code in the file is run.

    Args:
        source: the function or BoTorch model that `as_emulator` wrapped, if any. It is checked
            against the saved responses.
        kernel, discrepancy_kernel: any GPyTorch kernels, as they were first given.
        constraint, terms, scale: the model's own code, if it had any.
        rivals: the sources of any wrapped rivals, in order.

    Raises:
        ValueError: if the file is damaged or from a newer release, or needs one of the above.
    """
    try:
        with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
            metadata = file.metadata() or {}
            # Copies, so that the file can be overwritten while the result is in use.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version = int(metadata["gpcalib"])
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a gpcalib file") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, from a newer gpcalib; "
            f"this one reads up to version {FORMAT_VERSION}, so upgrade it"
        )
    if metadata.get("sha256") != _checksum(metadata.get("tree", ""), tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    supplied = Supplied(source, kernel, discrepancy_kernel, constraint, terms, scale, rivals)
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    tree = json.loads(metadata["tree"])
    return unflatten(
        tree, tensors, lambda kind, fields: rebuild(kind, migrate(version, kind, fields), supplied)
    )


def _checksum(tree: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(tree.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
