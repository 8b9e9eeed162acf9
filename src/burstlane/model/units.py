"""These functions parse and format durations, sizes and speeds as people write them."""

import re

from burstlane.model.errors import InputError

HOUR = 3600.0
GB = 10**9
MAX_DURATION_S = 366 * 24 * HOUR
MAX_SIZE = 10**18

_NUMBER = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_SECONDS = {
    name: seconds
    for names, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 7 * 86400,
    }.items()
    for name in names.split()
}
_PART = rf"({_NUMBER})\s*([a-z]+)\s*"


def parse_duration(value: str | float) -> float:
    """Return the seconds in `90s`, `1h30m`, `2 days`, `01:30:00` or a bare number of seconds."""
    text = str(value).strip().lower()[:100]
    if not isinstance(value, str | bool):
        seconds = value
    elif re.fullmatch(_NUMBER, text):
        seconds = _number(text)
    elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        days, hours, minutes, rest = (int(part or 0) for part in clock.groups())
        seconds = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    else:
        parts = re.findall(_PART, text)
        if not parts or re.sub(_PART, "", text) or any(unit not in _SECONDS for _, unit in parts):
            raise InputError(f"{text!r} is not a duration. Write it like 90s, 10m or 1h30m.")
        seconds = sum(_number(amount) * _SECONDS[unit] for amount, unit in parts)
    if not 0 <= seconds <= MAX_DURATION_S:
        raise InputError(f"{text!r} is out of range. A duration is from 0s to 366d.")
    return float(seconds)


def parse_size(value: str | float) -> int:
    """Return the bytes in `2 TB` (powers of 1,000) or `64GiB` (powers of 1,024)."""
    text = str(value).strip()[:100]
    if text == "0":
        return 0
    found = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgtp])(i?)b?|b|bytes?)", text, re.IGNORECASE)
    if not found:
        raise InputError(f"{text!r} is not a size. Give a unit, like 500MB, 64GiB or 2 TB.")
    power = "kmgtp".index(found[2].lower()) + 1 if found[2] else 0
    size = round(_number(found[1]) * float((1024 if found[3] else 1000) ** power))
    if size > MAX_SIZE:
        raise InputError(f"{text!r} is out of range. A size is at most 1000 PB.")
    return size


def parse_speed(value: str | float) -> float:
    """Return the bytes a second in `500MB/s`, or in bits: `10Gbit/s`, `10 Gbps`, `10Gb/s`."""
    text = str(value).strip()[:100]
    bits = re.fullmatch(rf"({_NUMBER})\s*([kKmMgGtT]?)(?:bps|bits?(?:/s)?|b/s)", text)
    size = re.fullmatch(r"(.+?)\s*(?:/s|/sec|ps)", text)
    try:
        speed = (
            parse_size(f"{bits[1]}{bits[2]}B") / 8 if bits else parse_size(size[1] if size else "")
        )
    except InputError:
        speed = 0
    if speed <= 0:
        raise InputError(f"{text!r} is not a speed. Write it like 500MB/s or 10Gbit/s.")
    return speed


def format_duration(seconds: float) -> str:
    """Return a duration in its two largest units, such as `1h30m`."""
    if seconds < 10:
        return f"{max(seconds, 0):.2g}s"
    whole = round(seconds)
    for large, large_s, small, small_s in (
        ("d", 86400, "h", 3600),
        ("h", 3600, "m", 60),
        ("m", 60, "s", 1),
    ):
        if whole >= large_s:
            count, rest = divmod(whole, large_s)
            return f"{count}{large}" + (f"{rest // small_s}{small}" if rest >= small_s else "")
    return f"{whole}s"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.4g} PB"


def _number(text: str) -> float:
    return float(text.replace(",", ""))
