"""Rate laws of chemistry, biology and the environment."""

import math

from torch import Tensor

from gpcalib.problems.law import law, solve_ode

_WELLS = (10, 20, 30, 40, 50)  # metres downstream


@law(
    "chemical engineering",
    "a side reaction, 2A → D",
    {"minutes": (1, 10), "temperature": (330, 370)},
    {"rate_1": (0.15, 0.4), "energy_1": (20, 45), "rate_2": (0.08, 0.25), "energy_2": (20, 45)},
    ["A", "B", "C"],
    rival="a reverse reaction, B → A",
)
def reactor(
    minutes: Tensor,
    temperature: Tensor,
    rate_1: Tensor,
    energy_1: Tensor,
    rate_2: Tensor,
    energy_2: Tensor,
    side: float,
    reverse: float,
) -> list[Tensor]:
    """A → B → C, with Arrhenius' rates about 350 K and energies in kJ/mol."""
    coldness = (1 / temperature - 1 / 350) / 8.314e-3
    first, second = rate_1 * (-energy_1 * coldness).exp(), rate_2 * (-energy_2 * coldness).exp()

    def rates(a: Tensor, b: Tensor, c: Tensor) -> list[Tensor]:
        made, used = first * a - reverse * b, second * b
        return [-made - side * a**2, made - used, used]

    return list(solve_ode(rates, [1, 0, 0], minutes))


@law(
    "biochemistry",
    "inhibition by the substrate",
    {"substrate": (0.2, 10)},
    {"top_rate": (0.7, 1.5), "michaelis": (0.5, 2.5)},
    ["rate"],
)
def enzyme(substrate: Tensor, top: Tensor, michaelis: Tensor, inhibition: float) -> list[Tensor]:
    return [top * substrate / (michaelis + substrate + inhibition * substrate**2)]


@law(
    "pharmacology",
    "elimination that saturates",
    {"hours": (0.5, 10), "dose": (50, 200)},
    {"absorption": (0.6, 1.5), "elimination": (0.15, 0.4), "litres": (20, 45)},
    ["plasma", "excreted"],
)
def oral_dose(
    hours: Tensor,
    dose: Tensor,
    absorption: Tensor,
    elimination: Tensor,
    litres: Tensor,
    saturation: float,
) -> list[Tensor]:
    def rates(gut: Tensor, body: Tensor) -> list[Tensor]:
        cleared = elimination * body / (1 + saturation * body.abs() / litres)
        return [-absorption * gut, absorption * gut - cleared]

    gut, body = solve_ode(rates, [dose, 0], hours)
    return [body / litres, dose - gut - body]


@law(
    "epidemiology",
    "immunity that wanes",
    {"days": (3, 40)},
    {"transmission": (0.3, 0.6), "recovery": (0.08, 0.2), "first_cases": (0.005, 0.02)},
    ["infected", "immune", "new_cases"],
    rival="caution that grows with the cases",
)
def epidemic(
    days: Tensor,
    transmission: Tensor,
    recovery: Tensor,
    first: Tensor,
    waning: float,
    caution: float,
) -> list[Tensor]:
    """Kermack and McKendrick's model, in shares of the population."""

    def new_cases(infected: Tensor, immune: Tensor) -> Tensor:
        return transmission * infected * (1 - infected - immune) / (1 + caution * infected)

    def rates(infected: Tensor, immune: Tensor) -> list[Tensor]:
        recovered = recovery * infected
        return [new_cases(infected, immune) - recovered, recovered - waning * immune]

    state = solve_ode(rates, [first, 0], days, 16)
    return [*state, new_cases(*state)]


@law(
    "ecology",
    "crowding among the prey",
    {"years": (0.3, 8)},
    {
        "births": (0.5, 0.7),
        "predation": (0.02, 0.03),
        "deaths": (0.7, 0.9),
        "conversion": (0.02, 0.03),
        "first_prey": (25, 40),
        "first_predators": (8, 14),
    },
    ["prey", "predators"],
)
def predator_prey(
    years: Tensor,
    births: Tensor,
    predation: Tensor,
    deaths: Tensor,
    conversion: Tensor,
    first_prey: Tensor,
    first_predators: Tensor,
    crowding: float,
) -> list[Tensor]:
    """Lotka and Volterra's."""

    def rates(prey: Tensor, predators: Tensor) -> list[Tensor]:
        growth = births - predation * predators - 0.01 * crowding * prey
        return [growth * prey, (conversion * prey - deaths) * predators]

    return list(solve_ode(rates, [first_prey, first_predators], years))


@law(
    "hydrogeology",
    "a solute that decays",
    {"days": (10, 80)},
    {"mass": (70, 130), "speed": (0.5, 0.9), "dispersion": (1, 3)},
    [f"well_{metres}" for metres in _WELLS],
    rival="dispersion that grows with time",
)
def plume(
    days: Tensor, mass: Tensor, speed: Tensor, dispersion: Tensor, decay: float, growth: float
) -> list[Tensor]:
    variance = 2 * dispersion * days * (1 + 0.01 * growth * days)
    peak = mass * (-0.01 * decay * days).exp() / (2 * math.pi * variance).sqrt()
    return [peak * (-((metres - speed * days) ** 2) / (2 * variance)).exp() for metres in _WELLS]


@law(
    "nuclear physics",
    "the counter's dead time",
    {"minutes": (0, 10)},
    {"activity": (600, 1400), "half_life": (2, 5)},
    ["counts"],
)
def decay_counts(
    minutes: Tensor, activity: Tensor, half_life: Tensor, dead_time: float
) -> list[Tensor]:
    rate = activity * 2 ** (-minutes / half_life)
    return [rate / (1 + 1e-3 * dead_time * rate)]
