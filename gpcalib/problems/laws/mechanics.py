"""Laws of mechanics and materials, in SI units unless a name says otherwise."""

import math

import torch
from torch import Tensor

from gpcalib.problems.law import law, solve_ode

GRAVITY = 9.81


@law("machines", "friction", {"effort": (0.2, 4)}, {"efficiency": (0.3, 1)}, ["work"])
def simple_machine(effort: Tensor, efficiency: Tensor, friction: float) -> list[Tensor]:
    """Brynjarsdóttir and O'Hagan (2014), whose reality has 0.65 and a friction of 1/20."""
    return [efficiency * effort / (1 + friction * effort)]


@law(
    "ballistics",
    "quadratic drag",
    {"time": (0.2, 2)},
    {"gravity": (8, 12)},
    ["depth", "speed"],
    rival="linear drag",
)
def falling_ball(time: Tensor, gravity: Tensor, drag: float, viscous: float) -> list[Tensor]:
    def rates(depth: Tensor, speed: Tensor) -> list[Tensor]:
        return [speed, gravity - drag * speed**2 - viscous * speed]

    return list(solve_ode(rates, [0, 0], time, 6))


@law(
    "ballistics",
    "quadratic drag",
    {"speed": (15, 30), "angle": (0.5, 1.2), "time": (0.3, 1.5)},
    {"gravity": (8, 12), "efficiency": (0.7, 1)},
    ["distance", "height"],
)
def projectile(
    speed: Tensor, angle: Tensor, time: Tensor, gravity: Tensor, efficiency: Tensor, drag: float
) -> list[Tensor]:
    def rates(distance: Tensor, height: Tensor, along: Tensor, up: Tensor) -> list[Tensor]:
        slowing = drag * torch.hypot(along, up)
        return [along, up, -slowing * along, -gravity - slowing * up]

    launch = efficiency * speed
    return list(solve_ode(rates, [0, 0, launch * angle.cos(), launch * angle.sin()], time, 4)[:2])


@law(
    "dynamics",
    "a finite swing",
    {"length": (0.3, 1.5), "swing": (0.1, 1)},
    {"gravity": (7, 13)},
    ["period"],
)
def pendulum(length: Tensor, swing: Tensor, gravity: Tensor, widest: float) -> list[Tensor]:
    """`swing` is a share of the widest amplitude, whose square is the effect's strength."""
    squared = widest * swing**2
    return [2 * math.pi * (length / gravity).sqrt() * (1 + squared / 16 + 11 * squared**2 / 3072)]


@law(
    "vibration",
    "a spring that stiffens",
    {"time": (0.2, 4)},
    {"stiffness": (1.5, 3), "damping": (0.2, 0.8), "release": (0.7, 1.3)},
    ["position", "velocity", "acceleration"],
    rival="quadratic damping",
)
def oscillator(
    time: Tensor, stiffness: Tensor, damping: Tensor, release: Tensor, cubic: float, drag: float
) -> list[Tensor]:
    def rates(position: Tensor, velocity: Tensor) -> list[Tensor]:
        spring = (stiffness + cubic * position**2) * position
        return [velocity, -spring - (damping + drag * velocity.abs()) * velocity]

    position, velocity = solve_ode(rates, [release, 0], time)
    return [position, *rates(position, velocity)]


@law(
    "structures",
    "a clamp that gives",
    {"load": (20, 100), "length": (0.6, 1)},
    {"modulus_gpa": (150, 250)},
    ["tip_deflection", "middle_deflection", "tip_slope", "root_strain"],
    rival="shear deformation",
)
def cantilever(
    load: Tensor, length: Tensor, modulus: Tensor, clamp: float, shear: float
) -> list[Tensor]:
    """A bar 30 mm wide and 10 mm deep."""
    curvature = load * length / (modulus * 1e9 * 0.03 * 0.01**3 / 12)
    rotation, slip = 1e-3 * clamp * load * length, 1e-3 * shear * load
    return [
        curvature * length**2 / 3 + (rotation + slip) * length,
        5 * curvature * length**2 / 48 + (rotation + slip) * length / 2,
        curvature * length / 2 + rotation + slip,
        curvature * 0.005,
    ]


@law(
    "rubber",
    "chains of finite length",
    {"stretch": (1.05, 2)},
    {"shear_modulus_mpa": (0.3, 0.9)},
    ["uniaxial_stress", "planar_stress", "biaxial_stress"],
    rival="Mooney's second invariant",
)
def rubber(stretch: Tensor, modulus: Tensor, locking: float, mooney: float) -> list[Tensor]:
    """Neo-Hookean nominal stresses. Reality follows Gent (1996)."""
    stresses = []
    for sideways in (stretch**-0.5, torch.ones_like(stretch), stretch):
        thickness = 1 / (stretch * sideways)
        invariant = stretch**2 + sideways**2 + thickness**2 - 3
        stiffening = 1 / (1 - locking * invariant).clamp_min(0.05) + mooney * sideways**2
        stresses.append(modulus * stiffening * (stretch**2 - thickness**2) / stretch)
    return stresses


@law(
    "acoustics",
    "the string's own stiffness",
    {},
    {"tension": (500, 900)},
    [f"partial_{n}" for n in range(1, 7)],
    rival="a bridge that yields",
)
def piano_string(tension: Tensor, stiffness: float, bridge: float) -> list[Tensor]:
    """0.62 m long, of 6 g/m."""
    fundamental = (tension / 0.006).sqrt() / (2 * 0.62)
    return [
        n * fundamental * (1 + stiffness * n**2 * 700 / tension).sqrt() * (1 + bridge / n**2)
        for n in range(1, 7)
    ]


@law(
    "hydraulics",
    "friction that falls with Reynolds' number",
    {"speed": (0.5, 3), "diameter": (0.03, 0.08), "length": (2, 20)},
    {"friction": (0.015, 0.04), "fittings": (1, 8)},
    ["head_loss"],
)
def pipe(
    speed: Tensor,
    diameter: Tensor,
    length: Tensor,
    friction: Tensor,
    fittings: Tensor,
    viscous: float,
) -> list[Tensor]:
    """Darcy and Weisbach's law for a fully rough pipe. Reality follows Altshul's."""
    friction = (friction**4 + viscous * 0.11**4 * 68e-6 / (speed * diameter)) ** 0.25
    return [(friction * length / diameter + fittings) * speed**2 / (2 * GRAVITY)]
