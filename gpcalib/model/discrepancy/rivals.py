"""Reality differs from the simulator much as its rivals do."""

import torch
from torch import Tensor

from gpcalib.data.columns import Space
from gpcalib.data.names import listing
from gpcalib.emulation.base import Emulator
from gpcalib.kernels.kronecker import Cells
from gpcalib.model.discrepancy.drift import along_directions
from gpcalib.model.discrepancy.separable import SeparableDiscrepancy
from gpcalib.model.local_scale import LocalScale
from gpcalib.model.priors import Prior, Values, log_normal
from gpcalib.model.term import Grid, Site, Term
from gpcalib.numerics.linalg import eye_like

__all__ = ["RivalDiscrepancy"]

_AMPLITUDE = 1.0, 1.0  # log-normal, in rivals' differences: the median, and the sd of the logarithm
_OWN_SHARE = 0.5  # a response's own sd, in its differences: no rival has quite the right shape
_INDEPENDENT = 0.5  # the share of that variance which similar responses do not have in common
_REACH = 0.25  # of a fitted rival's range: how far beyond it the rival may be asked


class RivalDiscrepancy(Term):
    """Each rival's difference from the simulator is a direction of δ. R is the rest's own."""

    def __init__(self, rest: SeparableDiscrepancy, local: LocalScale, log_errors: Tensor) -> None:
        self.log_errors = log_errors
        self.rest, alike = rest, local.correlation
        self.own_correlation = alike + _INDEPENDENT * (eye_like(alike) - alike)
        self.rivals = [
            _Rival(rival, local, f"rivals[{number}]")
            for number, rival in enumerate(rest.stated.rivals)
        ]
        self.simulations = len(self.rivals)

    def sites(self, emulator: Emulator) -> dict[str, Site]:
        device = emulator.scale.device
        prior = Prior([log_normal(*_AMPLITUDE, device)], device)
        return {"rival_amplitude": Site(prior, role="size")}

    def links(self) -> bool:
        return True

    def standardised_covariance(
        self, values: Values, grid: Grid, rows: Cells, columns: Cells
    ) -> Tensor:
        differences, own = grid.once("rivals", self._differences)
        amplitude, index = values["rival_amplitude"].unsqueeze(-1), grid.responses
        alike = self.own_correlation[index[:, None], index]
        directions, spatial = differences * amplitude.unsqueeze(-1), self.rest.spatial(values, grid)
        covariance = along_directions(directions, own * amplitude, alike, spatial, rows, columns)
        return self.rest.multiplier.apply(covariance, grid, rows, columns)

    def _differences(self, grid: Grid) -> tuple[Tensor, Tensor]:
        ours, logged = grid.simulated, self.log_errors[grid.responses, None]
        each = []
        for theirs in (rival.simulate(grid) for rival in self.rivals):
            both = logged & (ours > 0) & (theirs > 0)
            ratio = theirs.where(both, 1.0) / ours.where(both, 1.0)
            each.append((ours * ratio.log()).where(both, theirs - ours))
        differences = torch.stack(each, -3) / len(each) ** 0.5
        # The root has no derivative where every rival agrees with the simulator.
        return differences, _OWN_SHARE * (differences.square().sum(-3) + 1e-100).sqrt()


class _Rival:
    """Its columns are matched by name. It may lack inputs and parameters, but has no others."""

    def __init__(self, rival: Emulator, local: LocalScale, argument: str) -> None:
        ours = local.emulator
        if absent := [name for name in ours.responses if name not in rival.responses]:
            raise ValueError(
                f"{argument} has no response {listing(absent)}; it has {listing(rival.responses)}"
            )
        self.rival = rival.own_copy().to(ours.scale.device)
        self.responses = [rival.responses.index(name) for name in ours.responses]
        self.columns = []
        ends = local.samples.quantile(local.samples.new_tensor([0.05, 0.95]), dim=0)
        for kind, own, theirs, asked in (
            ("input", ours.input_space, self.rival.input_space, ours.input_space.bounds),
            ("parameter", ours.parameter_space, self.rival.parameter_space, ends),
        ):
            if others := [name for name in theirs.names if name not in own.names]:
                raise ValueError(
                    f"{argument} has the {kind} {listing(others)}, which the emulator lacks. Hold "
                    "it fixed, with one rival for each plausible value"
                )
            for name in theirs.names:
                if (levels := own.levels.get(name, ())) != theirs.levels.get(name, ()):
                    raise ValueError(
                        f"{argument} must have the emulator's levels of {name!r}, in this order: "
                        f"[{listing(levels)}]"
                    )
            self.columns.append([own.names.index(name) for name in theirs.names])
            if not rival.exact:
                _check_reach(theirs, asked[:, self.columns[-1]], argument)

    def simulate(self, grid: Grid) -> Tensor:
        """On the simulator's own standardised scale, `... x k x n`."""
        rival, ours, (inputs, parameters) = self.rival, grid.emulator, self.columns
        x = rival.input_space.to_unit(ours.input_space.from_unit(grid.x)[..., inputs])
        theta = rival.parameter_space.to_unit(grid.theta[..., parameters]).unsqueeze(-2)
        wanted = [self.responses[j] for j in grid.responses.tolist()]
        values = rival.outputs.select(wanted).from_unit(rival.mean(x, theta, wanted).mT)
        return ours.outputs.select(grid.responses.tolist()).to_unit(values).mT


def _check_reach(space: Space, asked: Tensor, argument: str) -> None:
    beyond = ((space.to_unit(asked) - 0.5).abs() > 0.5 + _REACH).any(0)
    for column in beyond.nonzero().flatten().tolist():
        (low, high), (least, most) = space.bounds[:, column].tolist(), asked[:, column].tolist()
        raise ValueError(
            f"{argument} was simulated for {space.names[column]!r} in [{low:g}, {high:g}], but the "
            f"model needs [{least:g}, {most:g}]; check its units, or simulate a wider range"
        )
