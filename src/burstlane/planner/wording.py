"""Formats figures for a reader, with no more digits than an estimate deserves."""

import re
from collections.abc import Sequence

from burstlane.model.units import format_duration

_SYMBOLS = {"USD": "$", "GBP": "£", "EUR": "€"}
_NAMES_SHOWN = 4


def price(amount: float, currency: str) -> str:
    digits = 0 if amount >= 1000 else 2 if amount >= 0.1 or not amount else 4
    return _with_symbol(f"{amount:,.{digits}f}", currency)


def money(amount: float, currency: str) -> str:
    """Format an amount to three significant figures, as in `$1,170,000`."""
    rounded = float(f"{amount:.3g}")
    return _with_symbol(f"{rounded:,.{2 if 0 < rounded < 10 else 0}f}", currency)


def short_money(amount: float, currency: str) -> str:
    """Format an amount for an axis, as in `$1.2M`."""
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if amount >= size:
            return _with_symbol(f"{amount / size:.3g}{letter}", currency)
    return _with_symbol(f"{amount:.3g}", currency)


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"


def gpu_range(least: int, most: int) -> str:
    return count(most, "GPU") if least == most else f"{least:,} to {most:,} GPUs"


def time(seconds: float, gap: str = " ") -> str:
    """Format a duration as in `1 h 30 min`, with `gap` between its parts.

    Minutes are `min`, since beside sums of money `15m` would read as millions.
    """
    parts = re.findall(r"([\d.]+)([dhms])", format_duration(round(seconds, 1)))
    return gap.join(f"{amount}{gap}{'min' if unit == 'm' else unit}" for amount, unit in parts)


def wait(seconds: float, gap: str = " ") -> str:
    return time(seconds, gap) if seconds >= 1 else "none"


def share(part: float) -> str:
    return "under 1%" if 0 < part < 0.005 else f"{round(part * 100)}%"


def listed(names: Sequence[str]) -> str:
    """Join names as in `a, b and c`. Of a long list, give the first few and how many more."""
    shown = list(names)
    if len(shown) > _NAMES_SHOWN:
        shown[_NAMES_SHOWN - 1 :] = [f"{len(shown) - _NAMES_SHOWN + 1:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def _with_symbol(digits: str, currency: str) -> str:
    return _SYMBOLS.get(currency, f"{currency} ") + digits
