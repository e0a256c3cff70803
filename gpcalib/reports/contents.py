"""What a report says about each kind of result."""

import math
from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

import pandas as pd
import torch

from gpcalib.calibration.population_posterior import PopulationPosterior
from gpcalib.calibration.posterior import Posterior
from gpcalib.data.columns import frame_of
from gpcalib.data.experiments import along
from gpcalib.diagnostics.checks import UNSEEN, Check, check
from gpcalib.emulation.curves.emulator import CurveEmulator
from gpcalib.emulation.gp.fitted import FittedEmulator
from gpcalib.model.assumptions import assumptions
from gpcalib.numerics.random import even_share
from gpcalib.planning.choose.front import Front
from gpcalib.planning.choose.ranking import Ranking, Selection, in_words
from gpcalib.planning.choose.settings import Plan
from gpcalib.planning.forecast.result import Forecast
from gpcalib.planning.runs.campaign import Campaign

__all__ = ["Contents", "contents_of"]

Exhibits = dict[str, pd.DataFrame | Callable[[], Any]]
"""Tables, and functions that draw plots, by their captions."""

_FEW = 200  # replicates
_MOST_PANELS, _MOST_PAIRED, _MOST_CURVES, _POINTS = 24, 6, 10, 40


class Contents(NamedTuple):
    title: str
    answer: list[str]
    warnings: list[str]
    figures: Exhibits
    findings: list[str]
    checks: Exhibits
    assumptions: dict[str, str]
    seed: int | None


@singledispatch
def contents_of(item: Any) -> Contents:
    raise TypeError(f"item must be a posterior or a plan, not a {type(item).__name__}")


def _rounded(value: float, width: float) -> str:
    """To the second digit of an interval's width."""
    digits = math.floor(math.log10(abs(value) or 1)) - math.floor(math.log10(width or 1)) + 2
    rounded = float(f"{value:.{max(1, digits)}g}")
    return f"{rounded:.{max(digits, 6)}g}"


@contents_of.register
def _of_posterior(posterior: Posterior) -> Contents:
    model, found, answer = posterior.model, check(posterior), []
    for name, row in posterior.summary().iloc[model.free].iterrows():
        width = row["97.5%"] - row["2.5%"]
        mean, low, high = (_rounded(row[column], width) for column in ("mean", "2.5%", "97.5%"))
        answer.append(
            f"{name} is about {mean}, and lies from {low} to {high} with 95% probability."
        )
    if isinstance(posterior, PopulationPosterior):
        count = len(posterior.specimens)
        answer.append(f"Those are the means of the population from which {count} specimens came.")
    stated, tables = assumptions(model), posterior.tables
    if posterior.method == "modular":
        stated = {
            t: words for t, words in stated.items() if t in ("Simulator", "Prior", "Constraint")
        }
        stated["Discrepancy and noise"] = "Both are stationary, and fixed at their likeliest sizes."
    if tables.noise_sd.isfinite().any() or tables.noise_covariance is not None:
        stated["Known errors"] = "Some or all of the readings came with their sds or covariance."
    sentences, count = found.sentences(), len(found.flags)
    shown = sentences[:count], _figures(posterior), sentences[count:], _checks(posterior, found)
    seed = posterior.record.seed if posterior.record else None
    return Contents("Calibration", answer, *shown, stated, seed)


def _figures(posterior: Posterior) -> Exhibits:
    r, m = len(posterior.model.free), len(posterior.model.responses)
    misfit, fit = posterior.misfit(), posterior.best_fit()
    figures: Exhibits = {
        f"{posterior._caption()}. Contraction is the variance removed.": posterior._shown(),
        "What is known of each parameter, against what was believed before.": posterior.plot,
    }
    if 1 < r <= _MOST_PAIRED:
        figures["The parameters in pairs. A narrow, slanting cloud is a trade-off."] = (
            posterior.plot_pairs
        )
    if m <= _MOST_PANELS:
        prediction = posterior.predict(_sweeps(posterior), draws=200)
        figures["The real system, the simulator alone, and the measurements."] = prediction.plot
        figures["Residuals. A pattern in the dots is something that the model misses."] = (
            misfit.plot
        )
    if 1 < m <= _MOST_PANELS:
        figures["How the responses move together."] = posterior.plot_correlations
    if isinstance(posterior, PopulationPosterior):
        figures["Each specimen."] = posterior.specimen_summary()
    figures[f"{fit._caption()}. Use it to predict with the simulator alone."] = fit.to_frame()
    return figures | {f"{misfit._caption()}.": misfit.to_frame()}


def _checks(posterior: Posterior, found: Check) -> Exhibits:
    checks: Exhibits = {f"{found._caption()}.": found._shown()}
    if found.held_out is not None:
        words = (
            "Each experiment, predicted from the others. A standardised rms over 2 is too large."
        )
        checks[words] = found.held_out
    if isinstance(emulator := posterior.model.emulator, FittedEmulator | CurveEmulator):
        checks["The emulator, with each run left out in turn."] = (
            emulator.cross_validate().to_frame()
        )
    if posterior.condensed:
        checks["The noise that the long logs showed."] = posterior.learned_noise()
    return checks


def _sweeps(posterior: Posterior) -> pd.DataFrame | None:
    """Along the measured range, for each condition; or the measured settings, if there are many."""
    x, space = posterior.tables.x, posterior.model.emulator.input_space
    if not len(space):
        return None
    swept = along(x.cpu().numpy())
    conditions = x.index_fill(-1, torch.tensor(swept, device=x.device), 0).unique(dim=0)
    if len(conditions) > _MOST_CURVES or space.names[swept] in space.levels:
        x = x.unique(dim=0)
        return frame_of(x[even_share(len(x), _MOST_CURVES * _POINTS)], space.names, space.levels)
    ends = space.to_unit(x)[:, swept].aminmax()
    unit = space.to_unit(x[:1]).repeat(_POINTS, 1)
    unit[:, swept] = torch.linspace(ends.min, ends.max, _POINTS, dtype=x.dtype).to(x)
    points = conditions.repeat_interleave(_POINTS, 0)
    points[:, swept] = space.as_given(unit)[:, swept].repeat(len(conditions))
    return frame_of(points.unique(dim=0), space.names, space.levels)


@contents_of.register
def _of_campaign(campaign: Campaign) -> Contents:
    found = contents_of(campaign.posterior)
    found.answer.append(f"{campaign._caption()}.")
    if len(campaign.failures):
        found.checks["The runs that failed."] = campaign.failures
    return found


@contents_of.register
def _of_forecast(forecast: Forecast) -> Contents:
    table = forecast.uncertain
    answer = [
        f"Expect to know {row.Index} to ± {_rounded(row.sd, row.sd)} (one sd), "
        f"against ± {_rounded(row.prior_sd, row.prior_sd)} under the prior."
        for row in table.itertuples()
    ]
    findings = [
        f"The experiment was simulated and calibrated {forecast.replicates} times, with the truth "
        "known. The real error (rmse) should match the sd, and the coverage should be near 0.95.",
        "With so few, both are rough. " * (forecast.replicates < _FEW)
        + f"That tests the analysis, and not the assumptions. {UNSEEN}",
    ]
    spread: Exhibits = {
        "The forecast is an average. One experiment may come out anywhere here.": forecast.plot
    }
    stated, audit = forecast.assumptions, {"The forecast, and its audit.": table}
    return Contents(
        "Plan",
        [f"Measure {in_words(forecast.responses)}.", *answer],
        [],
        spread,
        findings,
        audit,
        stated,
        forecast.seed,
    )


@contents_of.register
def _of_plan(plan: Plan) -> Contents:
    return _with(
        plan.forecast, f"{plan._caption()} the settings below.", {"The settings.": plan.to_frame()}
    )


@contents_of.register
def _of_ranking(ranking: Ranking) -> Contents:
    best, figures = ranking.entries[0], {}
    words = f"Measure {in_words(ranking.best)}"
    if isinstance(ranking, Selection):
        words, figures = (
            f"Make the {len(ranking.measurements)} measurement(s) below",
            {"The measurements.": ranking.measurements},
        )
    words += "." if best.cost is None else f", at a cost of {best.cost:g}."
    words += f" {len(ranking.tied) - 1} other choice(s) would do as well." * (len(ranking.tied) > 1)
    figures |= {
        "The best choices, with two standard errors.": ranking.plot,
        "The same in full. A criterion is a variance, and so a square.": Ranking._shown(ranking),
    }
    return _with(best.forecast, words, figures)


@contents_of.register
def _of_front(front: Front) -> Contents:
    last = front.to_frame().iloc[-1]
    chosen = last[front.ranking.column]
    words = f"The dearest choice that helps is {in_words(chosen)}, at {last['cost']:g}."
    figures: Exhibits = {
        "What each level of spending buys.": front.plot,
        "The same in full.": front._shown(),
    }
    return _with(front.ranking.forecasts[chosen], words, figures)


def _with(forecast: Forecast, words: str, figures: Exhibits) -> Contents:
    found = contents_of(forecast)
    return found._replace(answer=[words, *found.answer[1:]], figures=figures | found.figures)
