"""Laws of heat, electricity, light and gases."""

import math

import torch
from torch import Tensor

from gpcalib.problems.law import law, solve_ode

GAS_CONSTANT = 8.314
_FIN_STATIONS = [i / 8 for i in range(1, 9)]
_WAVELENGTHS = range(400, 700, 30)  # nm
_BANDS = (460, 45), (540, 60), (620, 40)  # each dye's peak and width


@law(
    "heat transfer",
    "radiation",
    {"minutes": (1, 20), "start": (400, 700)},
    {"rate": (0.04, 0.15), "ambient": (280, 320)},
    ["temperature"],
)
def cooling(
    minutes: Tensor, start: Tensor, rate: Tensor, ambient: Tensor, radiation: float
) -> list[Tensor]:
    def rates(temperature: Tensor) -> list[Tensor]:
        radiated = 1e-10 * radiation * (temperature**4 - ambient**4)
        return [rate * (ambient - temperature) - radiated]

    return list(solve_ode(rates, [start], minutes))


@law(
    "heat transfer",
    "heat lost from the tip",
    {"watts": (2, 10)},
    {"conductivity": (120, 240), "film_coefficient": (15, 45)},
    [f"thermocouple_{i}" for i in range(1, 9)],
    rival="a heater that leaks",
)
def fin(watts: Tensor, conductivity: Tensor, film: Tensor, tip: float, leak: float) -> list[Tensor]:
    """The rise above ambient along a rod 0.3 m long and 12 mm across, heated at one end."""
    area, perimeter = math.pi * 0.006**2, math.pi * 0.012
    decay = 0.3 * (film * perimeter / (conductivity * area)).sqrt()
    conductance = (film * perimeter * conductivity * area).sqrt()
    biot = tip * film * area / conductance

    def profile(left: float) -> Tensor:
        return (decay * left).cosh() + biot * (decay * left).sinh()

    outflow = conductance * (decay.sinh() + biot * decay.cosh()) + 0.01 * leak * profile(1)
    return [watts * profile(1 - station) / outflow for station in _FIN_STATIONS]


@law(
    "thermodynamics",
    "attraction between molecules",
    {"temperature": (280, 450), "litres": (0.5, 2)},
    {"moles": (0.7, 1.3), "heat_capacity": (20, 35)},
    ["pressure_kpa", "energy"],
)
def gas(
    temperature: Tensor, litres: Tensor, moles: Tensor, capacity: Tensor, attraction: float
) -> list[Tensor]:
    """Ideal. Reality has van der Waals' first term."""
    cohesion = 100 * attraction * moles**2 / litres
    pressure = (moles * GAS_CONSTANT * temperature - cohesion) / litres
    return [pressure, moles * capacity * temperature - cohesion]


@law(
    "electronics",
    "series resistance",
    {"log10_amperes": (-5, -1), "temperature": (270, 350)},
    {"ideality": (1, 2), "log10_saturation": (-12, -9)},
    ["volts"],
)
def diode(
    current: Tensor, temperature: Tensor, ideality: Tensor, saturation: Tensor, resistance: float
) -> list[Tensor]:
    thermal = 8.617e-5 * temperature
    return [ideality * thermal * math.log(10) * (current - saturation) + resistance * 10**current]


@law(
    "electronics",
    "the probe's capacitance",
    {"log10_kilohertz": (-1, 1)},
    {"kilohms": (0.7, 1.5), "henries": (0.1, 0.25), "microfarads": (0.1, 0.25)},
    ["gain", "phase"],
)
def band_pass(
    frequency: Tensor, kilohms: Tensor, henries: Tensor, microfarads: Tensor, probe: float
) -> list[Tensor]:
    """The voltage across the resistor of a series circuit."""
    omega = 2 * math.pi * 10**frequency
    reactance = omega * henries - 1 / (omega * microfarads)
    real, imaginary = 1 - 0.01 * probe * omega * reactance, reactance / kilohms
    return [1 / torch.hypot(real, imaginary), -torch.atan2(imaginary, real)]


@law(
    "electric machines",
    "windings that warm up",
    {"volts": (12, 24), "torque": (0.02, 0.15)},
    {"constant": (0.04, 0.07), "ohms": (0.8, 1.6), "friction": (0.005, 0.03)},
    ["speed", "current", "heat"],
    rival="a drop across the brushes",
)
def motor(
    volts: Tensor,
    torque: Tensor,
    constant: Tensor,
    ohms: Tensor,
    friction: Tensor,
    warming: float,
    brushes: float,
) -> list[Tensor]:
    current = (torque + friction) / constant
    drop = current * ohms * (1 + 0.01 * warming * current**2 * ohms) + brushes
    return [(volts - drop) / constant, current, drop * current]


@law(
    "electrochemistry",
    "capacity that falls with the current",
    {"drawn": (0.05, 1.6), "amperes": (0.5, 4)},
    {
        "open_circuit": (3.6, 3.9),
        "ohms": (0.03, 0.09),
        "polarisation": (0.01, 0.04),
        "surge": (0.2, 0.5),
        "surge_decay": (2, 5),
    },
    ["volts"],
)
def battery(
    drawn: Tensor,
    amperes: Tensor,
    open_circuit: Tensor,
    ohms: Tensor,
    polarisation: Tensor,
    surge: Tensor,
    decay: Tensor,
    peukert: float,
) -> list[Tensor]:
    """Shepherd's curve for a cell of 2.2 Ah. Reality follows Peukert's law too."""
    left = (1 - drawn * (amperes / 0.5) ** peukert / 2.2).clamp_min(0.02)
    return [open_circuit - (ohms + polarisation / left) * amperes + surge * (-decay * drawn).exp()]


@law(
    "spectroscopy",
    "stray light",
    {"path_cm": (0.2, 2)},
    {"blue_dye": (0.1, 0.6), "green_dye": (0.1, 0.6), "red_dye": (0.1, 0.6)},
    [f"absorbance_{nm}" for nm in _WAVELENGTHS],
    rival="scattering",
)
def absorbance(
    path: Tensor, blue: Tensor, green: Tensor, red: Tensor, stray: float, scattering: float
) -> list[Tensor]:
    """Beer and Lambert's law for a mixture."""
    readings = []
    for nm in _WAVELENGTHS:
        a, b, c = (math.exp(-0.5 * ((nm - peak) / width) ** 2) for peak, width in _BANDS)
        ideal = path * (a * blue + b * green + c * red + scattering * 500 / nm)
        readings.append(-((10**-ideal + stray) / (1 + stray)).log10())
    return readings


@law(
    "spectroscopy",
    "centrifugal distortion",
    {},
    {"band_origin": (2880, 2890), "rotation": (9.5, 11.5)},
    [f"{branch}{j}" for branch in "PR" for j in range(1, 7)],
    rival="a bond that lengthens as it vibrates",
)
def rotational_lines(
    origin: Tensor, rotation: Tensor, distortion: float, coupling: float
) -> list[Tensor]:
    """A rigid rotor's infrared lines in cm⁻¹, near those of hydrogen chloride."""
    numbers = [*range(-1, -7, -1), *range(2, 8)]
    return [
        origin + 2 * rotation * n - 4 * distortion * n**3 - coupling * n * (n + 1) for n in numbers
    ]
