"""Laws of devices and processes. All were set aside, to confirm the defaults."""

import math
from functools import partial

import torch
from torch import Tensor

from gpcalib.problems.law import law as any_law
from gpcalib.problems.law import solve_ode
from gpcalib.problems.laws.mechanics import GRAVITY

law = partial(any_law, set_aside=True)

_BANDS = (0.7, 0.9, 1.2, 1.6, 2.2)  # µm
_BOREHOLES = (10, 30, 90)  # m


@law(
    "electronics",
    "dielectric absorption",
    {"seconds": (0, 6)},
    {"volts": (8, 12), "time_constant": (1, 2.5)},
    ["voltage"],
)
def capacitor(seconds: Tensor, volts: Tensor, time: Tensor, absorbed: float) -> list[Tensor]:
    quick, slow = (-seconds / time).exp(), (-seconds / 15).exp()
    return [volts * (quick + absorbed * slow) / (1 + absorbed)]


@law(
    "photovoltaics",
    "a shunt across the junction",
    {"volts": (0.1, 0.55), "suns": (0.4, 1)},
    {"short_circuit": (2.5, 3.5), "open_circuit": (0.58, 0.66)},
    ["current", "power"],
)
def solar_cell(
    volts: Tensor, suns: Tensor, short_circuit: Tensor, open_circuit: Tensor, shunt: float
) -> list[Tensor]:
    current = short_circuit * (suns - ((volts - open_circuit) / 0.04).exp()) - shunt * volts
    return [current, current * volts]


@law(
    "thermometry",
    "self-heating",
    {"kelvin": (280, 340)},
    {"kilohms": (8, 12), "beta": (3300, 4100)},
    ["resistance"],
)
def thermistor(kelvin: Tensor, kilohms: Tensor, beta: Tensor, heating: float) -> list[Tensor]:
    def resistance(temperature: Tensor) -> Tensor:
        return kilohms * (beta * (1 / temperature - 1 / 298.15)).exp()

    return [resistance(kelvin + heating * resistance(kelvin))]


@law(
    "hydraulics",
    "viscous loss in the outlet",
    {"minutes": (0.5, 8)},
    {"discharge": (0.08, 0.14), "first_level": (0.8, 1.2)},
    ["level", "outflow"],
)
def draining_tank(minutes: Tensor, discharge: Tensor, first: Tensor, loss: float) -> list[Tensor]:
    """Torricelli's law. Reality spends part of the head on a loss that is linear in the speed."""

    def outflow(level: Tensor) -> Tensor:
        return discharge * ((level.abs() + loss**2).sqrt() - loss)

    (level,) = solve_ode(lambda level: [-outflow(level)], [first], minutes, 4)
    return [level, outflow(level)]


@law(
    "pyrometry",
    "an emissivity that falls with wavelength",
    {},
    {"kelvin": (1700, 1900), "emissivity": (0.4, 0.8)},
    [f"radiance_{round(1000 * band)}" for band in _BANDS],
    rival="a window that absorbs the short waves",
)
def pyrometer(kelvin: Tensor, emissivity: Tensor, fall: float, window: float) -> list[Tensor]:
    """Planck's law for a grey body."""
    dimming = ((1 + fall * (band - 0.6)) * math.exp(window / band**4) for band in _BANDS)
    return [
        emissivity * 1.19e5 / band**5 / (14388 / band / kelvin).expm1() / each
        for band, each in zip(_BANDS, dimming, strict=True)
    ]


@law(
    "microbiology",
    "a lag phase",
    {"hours": (1, 14)},
    {"growth_rate": (0.4, 0.7), "capacity": (0.8, 1.4), "inoculum": (0.02, 0.05)},
    ["density"],
)
def culture(
    hours: Tensor, rate: Tensor, capacity: Tensor, inoculum: Tensor, lag: float
) -> list[Tensor]:
    """Logistic growth. Reality has Baranyi and Roberts' adjustment."""
    gain = ((rate * hours).exp() + lag) / (1 + lag)
    return [capacity / (1 + (capacity / inoculum - 1) / gain)]


@law(
    "rocketry",
    "air drag",
    {"seconds": (1, 10)},
    {"exhaust_speed": (900, 1300), "burn_rate": (0.03, 0.05)},
    ["speed", "height", "acceleration"],
    rival="a nozzle that erodes",
)
def rocket(
    seconds: Tensor, exhaust: Tensor, burn: Tensor, drag: float, erosion: float
) -> list[Tensor]:
    """The burn rate is a share of the first mass in each second."""

    def acceleration(time: Tensor, speed: Tensor) -> Tensor:
        force = exhaust * burn / (1 + erosion * time) - 1e-3 * drag * speed**2
        return force / (1 - burn * time) - GRAVITY

    def rates(time: Tensor, speed: Tensor, height: Tensor) -> list[Tensor]:
        return [time * 0 + 1, acceleration(time, speed), speed]

    time, speed, height = solve_ode(rates, [0, 0, 0], seconds + 0 * burn, 4)
    return [speed, height, acceleration(time, speed)]


@law(
    "surface chemistry",
    "further layers of gas",
    {"bar": (0.1, 3), "kelvin": (280, 330)},
    {"capacity": (2, 4), "affinity": (0.8, 2), "enthalpy": (15, 30)},
    ["loading"],
)
def adsorption(
    bar: Tensor, kelvin: Tensor, capacity: Tensor, affinity: Tensor, enthalpy: Tensor, layers: float
) -> list[Tensor]:
    """Langmuir's isotherm, with the enthalpy in kJ/mol."""
    activity = affinity * bar * (enthalpy * (1 / kelvin - 1 / 300) / 8.314e-3).exp()
    return [capacity * activity / (1 + activity) * (1 + layers * bar)]


@law(
    "optics",
    "absorption in the infrared",
    {"micrometres": (0.4, 1)},
    {"index": (1.49, 1.52), "dispersion": (0.003, 0.006)},
    ["deviation"],
)
def prism(micrometres: Tensor, index: Tensor, dispersion: Tensor, infrared: float) -> list[Tensor]:
    """Cauchy's formula, at the least deviation of a 60° prism."""
    refraction = index + dispersion / micrometres**2 - 0.01 * infrared * micrometres**2
    return [2 * (refraction / 2).asin() - math.pi / 3]


@law(
    "hydrogeology",
    "a river that recharges the aquifer",
    {"hours": (2, 48)},
    {"transmissivity": (8, 16), "storativity": (5e-4, 1.5e-3)},
    [f"drawdown_{metres}" for metres in _BOREHOLES],
    rival="a pump that slows",
)
def pumping_test(
    hours: Tensor, transmissivity: Tensor, storativity: Tensor, river: float, slowing: float
) -> list[Tensor]:
    """Cooper and Jacob's logarithm, kept positive at early times. The river is an image well."""

    def well(metres: float) -> Tensor:
        spread = 2.25 * transmissivity * hours / (storativity * metres**2)
        return 50 / (4 * math.pi * transmissivity) * spread.log1p()

    return [(well(each) - river * well(400 - each)) / (1 + slowing * hours) for each in _BOREHOLES]


@law(
    "metallurgy",
    "primary creep",
    {"mpa": (80, 140), "hours": (50, 1000)},
    {"modulus": (150, 190), "creep_rate": (0.5, 1.5), "exponent": (3, 5)},
    ["microstrain"],
)
def creep(
    mpa: Tensor, hours: Tensor, modulus: Tensor, rate: Tensor, exponent: Tensor, primary: float
) -> list[Tensor]:
    """Norton's law, with the modulus in GPa and the rate in microstrain an hour at 100 MPa."""
    time = hours - 100 * primary * (-hours / 150).expm1()
    return [1e3 * mpa / modulus + rate * (mpa / 100) ** exponent * time]


@law(
    "heat transfer",
    "films that thin as the flow grows",
    {"hot_flow": (0.5, 1.5), "cold_flow": (1.6, 3)},
    {"conductance": (0.8, 2)},
    ["hot_outlet", "cold_outlet", "duty"],
    rival="heat lost from the shell",
)
def heat_exchanger(
    hot: Tensor, cold: Tensor, conductance: Tensor, thinning: float, loss: float
) -> list[Tensor]:
    """In counterflow between 90 °C and 20 °C. The flows are heat capacity rates, in kW/K."""
    conductance = conductance * (hot * cold / 2.3) ** thinning
    decay = (conductance * (1 / cold - 1 / hot)).exp()
    duty = 70 * hot * (1 - decay) / (1 - decay * hot / cold)
    return [90 - duty / hot, 20 + duty / cold / (1 + loss), duty]


@law(
    "aerodynamics",
    "flow that begins to separate",
    {"degrees": (-2, 12)},
    {"slope": (0.07, 0.1), "camber": (1, 4), "least_drag": (0.015, 0.03), "induced": (0.04, 0.07)},
    ["lift", "drag"],
)
def wing(
    degrees: Tensor, slope: Tensor, camber: Tensor, least: Tensor, induced: Tensor, stall: float
) -> list[Tensor]:
    """Reality has Kirchhoff's loss of lift, as the separation point moves forwards."""
    attached = 1 / (1 + stall * torch.exp((degrees - 12) / 4))
    lift = slope * (degrees + camber) * ((1 + attached.sqrt()) / 2) ** 2
    return [lift, least + induced * lift**2 + 0.05 * (1 - attached) ** 2]
