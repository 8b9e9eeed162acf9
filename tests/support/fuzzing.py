"""These strategies draw inputs that are nearly right, which get further into a parser than noise
does.

The same few are tried on every run. `FUZZ=5000` tries that many new ones for each parser.
"""

import copy
import os
import re

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

_DEPTH = int(os.environ.get("FUZZ", 0))

WORDS = [
    *["", " ", "0", "-1", "1", "0.5", "1e400", "1e-400", "1e300", "nan", "inf", "-inf", "1_0"],
    *["9" * 19, "9" * 400, "9" * 5000, "1,5", "1,000", "1..", "5-1", "1-", "²", "٣", "İ", "\u017f"],
    *["\0", "\n", "\r", "\t", "\x1f", "\x85", "\ufeff", "\U0001f600", '"\\ud800"', "x" * 300],
    *"\"'\\,;:|=[]{}()*&!%#@$/.-+~",
    *["..", "[]", "{}", "[[]]", "[x]", "{x: y}", "null", "true", "(null)", "N/A", "---\n", "<<"],
    *["0001-01-01", "9999-12-31T23:59:59-23:59", "25:61:61", "1h", "0s", "1GB", "A100:0", "100%"],
    *["http://[", "http://x:99999", "s3://", "~x", "::/0", "10.0.0.1/33", "* * * * *", "UTC/.."],
]
words = st.sampled_from(WORDS) | st.text(max_size=8)
values = st.sampled_from(
    [None, True, 0, -1, 0.5, 2**63, 10**400, 1e300, float("nan"), [], {}, [[]], [None], {"x": 1}]
)


def fuzz(*strategies, examples=20):
    chosen = settings(
        max_examples=_DEPTH or examples,
        derandomize=not _DEPTH,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: chosen(given(*strategies)(test))


def damaged_text(*samples):
    """Draw one of the samples, with a few of its words replaced, added, moved or cut off."""

    @st.composite
    def damage(draw):
        parts = re.findall(r"(?s)\w+|.", draw(st.sampled_from(samples)))
        for _ in range(draw(st.integers(1, 3))):
            places = st.sampled_from(range(len(parts)))
            at, how = draw(places), draw(st.sampled_from("rrrramlc"))
            if how == "c":
                del parts[at + 1 :]
            elif how == "l":  # The rest of its line.
                parts[at : [*parts, "\n"].index("\n", at)] = [draw(words)]
            elif how == "m":
                parts[at] = parts[draw(places)]
            else:
                parts[at] = draw(words) + parts[at] * (how == "a")
        return "".join(parts)

    return damage()


def damaged_data(*samples):
    """Draw one of the samples, with a few of its values replaced or removed."""

    @st.composite
    def damage(draw):
        root = [copy.deepcopy(draw(st.sampled_from(samples)))]
        for _ in range(draw(st.integers(1, 2))):
            parent, key = draw(st.sampled_from([*_places(root)]))
            if parent is not root and draw(st.integers(0, 4)) == 4:
                del parent[key]
            else:
                parent[key] = copy.deepcopy(draw(values | words))
        return root[0]

    return damage()


def _places(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        if isinstance(value, dict | list):
            yield from _places(value)
        yield data, key
