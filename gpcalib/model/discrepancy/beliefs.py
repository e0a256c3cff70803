"""What the user believes about the discrepancy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from gpytorch.kernels import Kernel
from torch import Tensor

from gpcalib.data.names import check_choice
from gpcalib.data.tables import PerName, TableLike, named, read_matrix
from gpcalib.emulation.base import Emulator
from gpcalib.kernels.correlation import check_family
from gpcalib.model.priors import Belief
from gpcalib.numerics.copying import snapshot

__all__ = ["Discrepancy", "Scale", "is_matrix"]

Scale = Callable[[Mapping[str, Tensor]], Tensor] | float


@dataclass(frozen=True, kw_only=True, eq=False)
class Discrepancy:
    """Beliefs about δ, a Gaussian process over x. A number fixes a value; a distribution does not.

    By default δ acts partly like a drift in θ, across all the responses at once, and its size is
    learned from the misfit. What you state replaces only that part of the default. With every `sd`
    and the `correlation` stated, δ is the paper's Σ_δ ⊗ R_δ (Eq. 5).

    Args:
        sd: δ's root mean square over the inputs' ranges, in each response's units: one value for
            all, or a mapping by response.
        correlation: between responses: one value for all pairs, a matrix, or an `LKJCholesky`.
        pattern: a correlation matrix that one value of `correlation` scales, off the diagonal.
            Given alone, that value is uniform on [0, 1].
        lengthscale: a fraction of each input's range: one value, or a mapping by input. The
            paper's ω is 1/(2ℓ²). Unstated ones are log-normal, with a median of 2, or of 0.6 if
            every `sd` is stated.
        kernel: `"matern52"` by default, but `"rbf"` (Eq. 6) for the paper's form. Or a one-output
            GPyTorch kernel, which is used as it stands, on the inputs scaled to the unit cube and
            divided by any `lengthscale`.
        mean: `"zero"`, or `"constant"` for an unknown offset in each response, integrated out.
        scale: maps `{input: tensor}` to a non-negative or Boolean tensor that multiplies all of δ:
            0 where the simulator is exact, and about 1 where it is as wrong as usual. One function
            or number, or a mapping of them by response.
        rivals: emulators of other plausible simulators, with the same names. δ then resembles
            their differences from ours, and the other beliefs describe only what is left, which
            by default is then ten times smaller.
    """

    sd: PerName[Belief] = None
    correlation: Belief | TableLike = None
    pattern: TableLike = None
    lengthscale: PerName[Belief] = None
    kernel: str | Kernel | None = None
    mean: str = "zero"
    scale: Scale | Mapping[str, Scale] | None = None
    rivals: Sequence[Emulator] = ()

    def __post_init__(self) -> None:
        check_choice(self.mean, ("zero", "constant"), "mean")
        if not isinstance(self.kernel, Kernel | None):
            check_family(self.kernel)
        rivals = [self.rivals] if isinstance(self.rivals, Emulator) else self.rivals
        if not isinstance(rivals, Sequence) or not all(isinstance(r, Emulator) for r in rivals):
            raise TypeError("rivals must be a list of emulators, from fit_emulator or as_emulator")
        vars(self).update(snapshot(vars(self) | {"rivals": ()}))
        vars(self)["rivals"] = tuple(rival.private_copy() for rival in rivals)

    def by_name(self, emulator: Emulator) -> "Discrepancy":
        """The same beliefs, with whatever went by position tied to the emulator's names."""
        responses, matrices = emulator.responses, {}
        for field in ("correlation", "pattern"):
            if is_matrix(stated := getattr(self, field)):
                matrix = read_matrix(stated, responses, field).numpy()
                matrices[field] = pd.DataFrame(matrix, responses, responses)
        return replace(
            self,
            sd=named(self.sd, responses, "sd", "response"),
            lengthscale=named(self.lengthscale, emulator.input_space.names, "lengthscale", "input"),
            scale=named(self.scale, responses, "scale", "response"),
            **matrices,
        )


def is_matrix(stated: Any) -> bool:
    return isinstance(stated, list | tuple) or int(getattr(stated, "ndim", 0)) > 0
