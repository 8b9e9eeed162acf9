"""Defines each setting of a plan once, for its flag, its key in `--assume FILE` and reports.

This module imports little, because `plan --summary` builds its flags from it.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from burstlane.model.countries import parse_country
from burstlane.model.errors import InputError, near_miss
from burstlane.model.money import parse_money
from burstlane.model.units import (
    format_size,
    parse_duration,
    parse_size,
    parse_speed,
)
from burstlane.planner import wording

MAX_GPUS = 1_000_000


@dataclass(frozen=True)
class Kind:
    """The way that a value is parsed and shown. Both functions are also given the currency."""

    metavar: str
    parse: Callable[[str, str], Any]
    show: Callable[[Any, str], str] = lambda value, _: str(value)


@dataclass(frozen=True)
class Setting:
    """One thing that a plan assumes, and that a user can state."""

    key: str
    label: str
    kind: Kind
    default: str | None = None  # It is written as a user would write it.
    source: str = "default"  # This says where the default comes from.

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")


def _number(low: float, high: float, *, whole: bool = False) -> Kind:
    """Return the kind of a number from `low` to `high`, which may be written as a percentage."""

    def parse(text: str, _: str) -> float:
        digits = text.strip()
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", digits):
            digits = digits.replace(",", "")
        try:
            value = float(digits[:-1]) / 100 if digits.endswith("%") else float(digits)
        except ValueError:
            value = math.nan
        if not low <= value <= high or (whole and not value.is_integer()):
            noun = "a whole number" if whole else "a number, with a point for decimals,"
            raise InputError(f"{text[:40]!r} is not {noun} from {low:,.10g} to {high:,.10g}.")
        return int(value) if whole else value

    return Kind("N", parse, lambda value, _: f"{value:,.10g}")


def _share(high: float) -> Kind:
    """Return the kind of a setting that is a share from 0 to `high`, written like 40% or 0.4."""

    def parse(text: str, currency: str) -> float:
        try:
            share: float = _number(0, high).parse(text, currency)
        except InputError:
            raise InputError(
                f"{text[:40]!r} is not a share from 0% to {high:.0%}. Write it like 40% or 0.4."
            ) from None
        return share

    return Kind("SHARE", parse, lambda value, _: f"{value * 100:.3g}%")


def _choice(*words: str) -> Kind:
    def parse(text: str, _: str) -> str:
        word = re.sub(r"[ _]", "-", text.strip().lower())
        if word not in words:
            raise InputError(f"{word[:40]!r} is not a choice here. {near_miss(word, words)}")
        return word

    return Kind("|".join(words), parse)


def _yes_or_no(text: str, _: str) -> bool:
    word = text.strip().lower()
    if word not in ("yes", "true", "auto", "no", "false", "none"):
        raise InputError(f"{word[:40]!r} is neither yes nor no.")
    return word in ("yes", "true", "auto")


def _price(text: str, currency: str) -> float:
    if (amount := float(parse_money(text, currency))) < 1e-4:
        raise InputError(f"{text[:40]!r} is too low. No GPU is free: give at least 0.0001.")
    return amount


def _delay_cost(text: str, currency: str) -> float:
    if (amount := float(parse_money(text, currency))) < 1e-4:
        raise InputError(f"{text[:40]!r} is too low. Give at least 0.0001, or leave it out.")
    return amount


def _currency(text: str, _: str) -> str:
    if not re.fullmatch(r"[A-Za-z]{3}", text.strip()):
        raise InputError(f"{text[:20]!r} is not a currency code. Use one like USD, GBP or EUR.")
    return text.strip().upper()


def _name(text: str, _: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 ._-]{0,39}", text.strip()):
        raise InputError(f"{text[:40]!r} is not a name. Use up to 40 letters, digits and `._-`.")
    return text.strip()


_PRICE = Kind("AMOUNT", _price, wording.price)
_DELAY_COST = Kind("AMOUNT", _delay_cost, wording.price)
_AMOUNT = Kind("AMOUNT", lambda text, currency: float(parse_money(text, currency)), wording.price)
_DURATION = Kind(
    "TIME", lambda text, _: parse_duration(text), lambda seconds, _: wording.time(seconds)
)
_SIZE = Kind("SIZE", lambda text, _: parse_size(text), lambda size, _: format_size(size))
_SPEED = Kind(
    "SPEED", lambda text, _: parse_speed(text), lambda speed, _: f"{speed / 125e6:g} Gbit/s"
)
_COUNTRY = Kind("CODE", lambda text, _: parse_country(text))
_YES_OR_NO = Kind("yes|no", _yes_or_no, lambda value, _: "yes" if value else "no")
_NAME = Kind("NAME", _name)
_GPUS = _number(0, MAX_GPUS, whole=True)

PRICES = (
    Setting("currency", "Currency", Kind("CODE", _currency), "USD"),
    Setting("usd_rate", "Units of that currency to the US dollar", _number(1e-6, 1e6)),
    Setting("gpu", "GPU model", _NAME),
    Setting("region", "Cloud region", _NAME),
    Setting("on_demand_price", "On-demand price of a GPU-hour", _PRICE),
    Setting("spot_price", "Spot price of a GPU-hour", _PRICE),
    Setting("spot_discount", "Spot discount", _share(0.99)),
    Setting("owned_price", "Cost of an owned or reserved GPU-hour", _PRICE),
    Setting("commitment", "Term of the reservation", _choice("1y", "3y")),
    Setting("egress_price", "Price of a GB out of the cloud", _AMOUNT),
)
FLEET = (
    Setting("fleet", "GPUs owned today", _GPUS),
    Setting("fleet_cost", "What they cost a month, all in", _PRICE),
    Setting("gpus_per_node", "GPUs in a node", _number(1, 1024, whole=True), "8"),
    Setting("country", "Country of the owned GPUs", _COUNTRY),
    Setting("cloud_country", "Country of the cloud region", _COUNTRY),
    Setting("max_gpus", "Most GPUs rented at once", _GPUS),
    Setting("boot_time", "Time for a rented node to start", _DURATION, "5m"),
    Setting("idle_timeout", "Time before an idle node goes back", _DURATION, "5m"),
    Setting("bandwidth", "Link to the cloud", _SPEED, "1Gbit/s"),
    Setting("interruption_rate", "Spot interruptions per node-hour", _number(0, 60), "0.06"),
    Setting("checkpoint_time", "Time that a checkpoint stalls a job", _DURATION, "90s"),
    Setting("restart_time", "Time to resume after an interruption", _DURATION, "5m"),
    Setting("seed", "Seed of the interruptions", _number(0, 2**32, whole=True), "0"),
    Setting("min_saving", "Least saving that is worth bursting for", _share(1), "10%"),
    Setting("max_delay", "Most waiting, as a share of all jobs' running time", _share(10), "10%"),
    Setting("growth", "Change in demand to test", _share(4), "25%"),
)
# What a history can't show. Each may also be given for one team or type, in the file.
PROFILE = (
    Setting("max_wait", "Longest wait for an owned GPU before bursting", _DURATION, "24h"),
    Setting("delay_cost", "Worth of an hour of one job's delay", _DELAY_COST),
    Setting("checkpoint", "Jobs can checkpoint", _YES_OR_NO),
    Setting("latency", "Latency class", _choice("tolerant", "sensitive", "critical")),
    Setting("tier", "Where the data may be", _choice("on-prem", "uk-only", "uk-or-eu", "open")),
    Setting("data_size", "Size of the data that jobs read", _SIZE),
    Setting("cloud_copy", "The cloud has a copy of that data", _YES_OR_NO),
    Setting("output_size", "Data that a job brings home", _SIZE),
)
SETTINGS = {setting.key: setting for setting in (*PRICES, *FLEET, *PROFILE)}
