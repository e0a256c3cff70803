"""The simply supported beam of Jiang, Apley and Chen (2015), rebuilt from mechanics.

From the paper: the span, section, loads, moduli, designs and two noise levels. Assumed here:
Euler–Bernoulli bending about the weak axis, yield at 225 MPa, and the three hardening laws.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib.numerics.random import Stream, resolve_seed

__all__ = ["Beam"]

SPAN, WIDTH, DEPTH = 2.0, 0.0525, 0.020  # m
YIELD_STRESS = 225e6  # Pa
_SECTION_MODULUS = WIDTH * DEPTH**2 / 6


@dataclass(frozen=True)
class _Hardening:
    """σ = σ_y + `modulus` · ε_p^(1/`power`)."""

    modulus: float
    power: int

    def strains(self, excess: Tensor, young: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Total strain, plastic strain and dε/dσ, at a stress `excess` above yield."""
        ratio = excess / self.modulus
        plastic = ratio**self.power
        slope = 1 / young + self.power * ratio ** (self.power - 1) / self.modulus
        return (YIELD_STRESS + excess) / young + plastic, plastic, slope


_LINEAR, _STIFFER, _POWER_LAW = _Hardening(20e9, 1), _Hardening(40e9, 1), _Hardening(2068e6, 2)


def _gauss_legendre(order: int, like: Tensor) -> tuple[Tensor, Tensor]:
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return like.new_tensor((nodes + 1) / 2), like.new_tensor(weights / 2)


def _section(excess: Tensor, young: Tensor, law: _Hardening) -> tuple[Tensor, Tensor, Tensor]:
    """Moment, and energy and dissipation per length, with the outer fibre `excess` above yield."""
    nodes, weights = _gauss_legendre(4, excess)  # exact: the integrands are polynomials
    fibre = excess.unsqueeze(-1) * nodes
    strain, plastic, slope = law.strains(fibre, young.unsqueeze(-1))
    stress, measure = YIELD_STRESS + fibre, slope * excess.unsqueeze(-1) * weights
    work = plastic * (YIELD_STRESS + fibre * law.power / (law.power + 1))
    core = YIELD_STRESS**3 / (3 * young**2)
    outer = law.strains(excess, young)[0]
    moment = 3 * _SECTION_MODULUS * (core + (stress * strain * measure).sum(-1)) / outer**2
    stored = (core + (stress**2 * measure).sum(-1) / young) / 2
    dissipated = (work * measure).sum(-1)
    return moment, WIDTH * DEPTH * (stored + dissipated) / outer, WIDTH * DEPTH * dissipated / outer


def _excess_stress(moment: Tensor, young: Tensor, law: _Hardening) -> Tensor:
    """Newton's method, from first yield."""
    excess = torch.zeros_like(moment)
    for _ in range(10):
        strain, _, slope = law.strains(excess, young)
        carried = _section(excess, young, law)[0]
        stiffness = (3 * _SECTION_MODULUS * (YIELD_STRESS + excess) - 2 * carried) * slope / strain
        excess = (excess + (moment - carried) / stiffness).clamp_min(0)
    return excess


def _respond(force: Tensor, modulus: Tensor, law: _Hardening) -> Tensor:
    """Integrates along half the span: in closed form up to first yield, then by quadrature."""
    force, young = torch.broadcast_tensors(force, modulus * 1e9)
    rigidity, yield_moment = young * WIDTH * DEPTH**3 / 12, YIELD_STRESS * _SECTION_MODULUS
    elastic = (2 * yield_moment / force).clamp_max(SPAN / 2)
    nodes, weights = _gauss_legendre(16, force)
    nodes, weights = (torch.cat([t, t.new_tensor([end])]) for t, end in ((nodes, 1), (weights, 0)))
    position, length = elastic + (SPAN / 2 - elastic) * nodes, (SPAN / 2 - elastic) * weights
    excess = _excess_stress((force * position / 2).clamp_min(yield_moment), young, law)
    strain, plastic, _ = law.strains(excess, young)
    _, energy, dissipation = _section(excess, young, law)

    def total(density: Tensor) -> Tensor:
        return (density * length).sum(-1, keepdim=True)

    yielded, curvature = elastic < SPAN / 2, 2 * strain / DEPTH
    responses = [
        torch.where(yielded, strain[..., -1:], force * SPAN / (4 * young * _SECTION_MODULUS)),
        plastic[..., -1:] * yielded,
        force * elastic**2 / (4 * rigidity) + total(curvature),
        force**2 * elastic**3 / (12 * rigidity) + 2 * total(energy),
        force * elastic**3 / (6 * rigidity) + total(curvature * position),
        2 * total(dissipation),
    ]
    return torch.cat(responses, -1)


class Beam:
    """Find Young's modulus (GPa) from a beam under a midpoint force (N).

    The simulator hardens linearly, σ = σ_y + 20 GPa·ε_p, while reality follows
    σ = σ_y + 2068 MPa·ε_p^½. The rival simulator is wrong too: it hardens linearly at 40 GPa.

    Attributes:
        runs, rival_runs: the 4 × 4 grid of simulations, by each simulator.
        first_yield: the force below which both are exact.
        plan: the 11 forces of the experiment.
        noise_sd: the paper's for energy and displacement, else 1/300 of the runs' sd.
    """

    truth = 206.8
    first_yield = 4 * YIELD_STRESS * _SECTION_MODULUS / SPAN
    responses = (
        "strain",
        "plastic_strain",
        "angle",
        "internal_energy",
        "displacement",
        "plastic_dissipation",
    )

    def __init__(self) -> None:
        self.inputs, self.parameters = {"force": (1300.0, 2300.0)}, {"modulus": (150.0, 300.0)}
        self.plan = pd.DataFrame({"force": np.linspace(*self.inputs["force"], 11)})
        ranges = self.inputs | self.parameters
        levels = (torch.linspace(*ends, 4, dtype=torch.float64) for ends in ranges.values())
        grid = torch.cartesian_prod(*levels)
        self.runs, self.rival_runs = (
            pd.DataFrame(
                torch.cat([grid, simulate(grid[:, :1], grid[:, 1:])], -1).numpy(),
                columns=[*ranges, *self.responses],
            )
            for simulate in (self.simulate, self.rival)
        )
        self.noise_sd = (self.runs[list(self.responses)].std() / 300).to_dict()
        self.noise_sd |= {"internal_energy": 0.0070**0.5, "displacement": 2.943e-9**0.5}

    @staticmethod
    def simulate(force: Tensor, modulus: Tensor) -> Tensor:
        """The simulator, from `... x 1` and `... x 1` to `... x 6`."""
        return _respond(force, modulus, _LINEAR)

    @staticmethod
    def rival(force: Tensor, modulus: Tensor) -> Tensor:
        """The second simulator."""
        return _respond(force, modulus, _STIFFER)

    @staticmethod
    def reality(force: Tensor, modulus: Tensor) -> Tensor:
        """The real beam, without noise."""
        return _respond(force, modulus, _POWER_LAW)

    def measure(
        self, plan: pd.DataFrame | None = None, *, modulus: float = truth, seed: int | None = 0
    ) -> pd.DataFrame:
        """Noisy measurements of all six responses of the real beam, beside their forces."""
        plan = self.plan if plan is None else plan
        force = torch.tensor(plan[["force"]].to_numpy(dtype=float))
        exact = self.reality(force, force.new_tensor([modulus]))
        noise = Stream(resolve_seed(seed), force.device).normal(*exact.shape)
        y = exact + noise * exact.new_tensor([self.noise_sd[name] for name in self.responses])
        return plan[["force"]].assign(**dict(zip(self.responses, y.mT.numpy(), strict=True)))
