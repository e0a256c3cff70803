"""Rank-normalised diagnostics of Markov chains (Vehtari et al., Bayesian Analysis 16, 2021)."""

import torch
from pyro.ops import stats
from torch import Tensor

__all__ = ["diagnose"]


def diagnose(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Effective sample size and split R-hat of `chains x draws x quantities`.

    Each is the worse of the figures for the location and for the spread. A constant quantity has
    as many effective draws as draws, and an R-hat of 1.
    """
    chains, length, _ = draws.shape
    halves = draws[:, length % 2 :].reshape(2 * chains, length // 2, -1)
    pooled = halves.flatten(0, 1)
    both = torch.cat([pooled, (pooled - pooled.median(0).values).abs()], -1)
    scores = _normal_scores(both).unflatten(0, halves.shape[:2])
    ess = len(pooled) / _autocorrelation_time(scores).unflatten(0, (2, -1)).amax(0)
    r_hat = stats.gelman_rubin(scores).unflatten(0, (2, -1)).amax(0)
    constant = (pooled == pooled[0]).all(0)
    return ess.masked_fill(constant, chains * length), r_hat.masked_fill(constant, 1.0)


def _normal_scores(values: Tensor) -> Tensor:
    """Ties, which rejected proposals leave, share their average rank."""
    columns = values.mT.contiguous()
    ordered = columns.sort().values
    ranks = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    return torch.special.ndtri(ranks.double() / (2 * len(values))).mT


def _autocorrelation_time(chains: Tensor) -> Tensor:
    """Geyer's initial monotone sum. Pyro's own needs memory quadratic in the chains' length."""
    length = chains.shape[1]
    within = chains.var(1).mean(0)
    total = within * (length - 1) / length + chains.mean(1).var(0)
    spectrum = torch.fft.rfft(chains - chains.mean(1, keepdim=True), 2 * length, dim=1)
    lagged = torch.fft.irfft(spectrum.abs().square().mean(0), dim=0) / (length - 1)
    correlation = 1 - (within - lagged[: length - length % 2]) / total
    pairs = correlation.unflatten(0, (-1, 2)).sum(1).clamp_min(0)
    return (2 * pairs.cummin(0).values.sum(0) - 1).clamp_min(1)
