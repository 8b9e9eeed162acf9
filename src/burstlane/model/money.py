"""This module parses, formats and charges money.

What is booked is whole millionths of the config's currency. Estimates may be floats.
"""

import re
from decimal import Decimal

from burstlane.model.errors import InputError
from burstlane.model.units import HOUR

MICROS = 10**6
MAX_AMOUNT = 10**12
_TINY = Decimal("0.001")

# A symbol and the currencies that it may stand for.
_SYMBOLS = {
    "$": {"USD", "CAD", "AUD", "NZD", "SGD", "HKD", "MXN", "TWD"},
    "US$": {"USD"},
    "£": {"GBP"},
    "€": {"EUR"},
    "¥": {"JPY", "CNY"},
    "₹": {"INR"},
    "₩": {"KRW"},
    "KR": {"SEK", "NOK", "DKK", "ISK"},
}
_AMOUNT = re.compile(
    r"([^\d\s.,+-]{0,3})\s*((?:[1-9]\d{0,2}(?:[,_ \u00a0\u202f]\d{3})+|\d+)(?:\.\d*)?|\.\d+)"
    r"(e[+-]?\d{1,2})?(k\b)?\s*([^\d\s.,+-]{0,3})",
    re.IGNORECASE,
)


def parse_money(value: str | float | Decimal, currency: str | None) -> Decimal:
    """Parse `5000`, `£5,000`, `5k` or `5000 GBP`. A symbol has to match `currency`."""
    text = str(value).strip()[:100]
    found = _AMOUNT.fullmatch(text)
    if not found:
        raise InputError(
            f"{text!r} is not an amount. Write it like 5000, 5,000 or 0.90: "
            "not negative, and with a point for decimals."
        )
    for symbol in filter(None, (found[1].upper(), found[5].upper())):
        if currency and currency not in _SYMBOLS.get(symbol, {symbol}):
            raise InputError(
                f"{text!r} is not in {currency}, the config's currency. "
                f"Give the amount in {currency}, or change `currency`."
            )
    amount = Decimal(re.sub(r"[^\d.]", "", found[2]) + (found[3] or "")) * (1000 if found[4] else 1)
    if amount > MAX_AMOUNT:
        raise InputError(f"{text!r} is out of range. An amount is at most {MAX_AMOUNT:,}.")
    return amount


def to_micros(amount: Decimal) -> int:
    return int((amount * MICROS).to_integral_value())


def decimal_string(micros: float) -> str:
    """Return an amount as exact text for JSON, with at least two decimals: `3.00`, `0.004167`."""
    whole, part = divmod(abs(round(micros)), MICROS)
    return f"{'-' if round(micros) < 0 else ''}{whole}.{f'{part:06d}'.rstrip('0'):0<2}"


def format_money(amount: str, currency: str) -> str:
    """Format a decimal string for people. Small sums keep enough digits to be told apart."""
    value = Decimal(amount)
    digits = 4 if abs(value) < 1 and value != round(value, 2) else 2
    if abs(value) < _TINY and value != round(value, 4):
        digits = 6  # The cost of one task is often this small.
    symbol = {"USD": "$", "GBP": "£", "EUR": "€"}.get(currency, f"{currency} ")
    return f"{'-' * (value < 0)}{symbol}{abs(value):,.{digits}f}"


def charge(price_per_hour: int, seconds: float) -> int:
    """Return the cost of `seconds` at an hourly price.

    It is rounded down, so that the parts of a lease never come to more than was reserved.
    """
    return int(price_per_hour * seconds / HOUR)
