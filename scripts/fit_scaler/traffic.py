"""Turns recorded request rates into the noisy traffic that the fit replays."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from burstlane.model.errors import InputError
from burstlane.model.units import HOUR

DAY_S, STEP_S, TICK_S = int(24 * HOUR), 600, 15
_NOISE, _NOISE_MEMORY_S = 0.05, 60
# A request takes 5 s, and a replica runs 16 at once.
SERVICE_S, SLOTS = 5.0, 16
REPLICA_RPS = SLOTS / SERVICE_S
_PEAK_REPLICAS = (32, 48)


class Stretch(NamedTuple):
    """Some whole days of one recorded series."""

    file: str
    first_day: int
    days: int


class Traffic(NamedTuple):
    """The requests a second in each tick, and how many owned replicas serve them for free."""

    rates: np.ndarray
    owned: int


def read_rates(folder: Path, stretch: Stretch) -> np.ndarray:
    """Return the stretch's rate in each tick. A step at zero is a gap in the record."""
    try:
        times, rates = np.loadtxt(folder / stretch.file, delimiter=",", skiprows=1, unpack=True)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{folder / stretch.file} can't be read: {error}. It needs a heading, and then the "
            "seconds and the requests a second of each ten minutes. Name its folder with --data."
        ) from None
    times -= stretch.first_day * DAY_S
    length_s = stretch.days * DAY_S
    kept = (rates > 0) & (times >= 0) & (times < length_s)
    if not kept.any():
        raise InputError(f"{stretch.file} has no requests from day {stretch.first_day} on.")
    ticks = np.arange(0, length_s, TICK_S)
    return np.interp(ticks, times[kept] + STEP_S / 2, rates[kept], period=length_s)


def vary(rates: np.ndarray, shift: int, dice: np.random.Generator) -> Traffic:
    """Return the rates begun `shift` ticks later, resized, and with noise."""
    rates = np.roll(rates, -shift)
    rates *= dice.uniform(*_PEAK_REPLICAS) * REPLICA_RPS / rates.max()
    owned = int(np.ceil(np.quantile(rates[: len(rates) // 2], 0.3) / REPLICA_RPS))
    fading = np.exp(-np.arange(40) * TICK_S / _NOISE_MEMORY_S)
    wobble = np.convolve(dice.standard_normal(len(rates)), fading, "same")
    wobble *= _NOISE / np.linalg.norm(fading)
    return Traffic(dice.poisson(rates * TICK_S * np.exp(wobble - _NOISE**2 / 2)) / TICK_S, owned)
