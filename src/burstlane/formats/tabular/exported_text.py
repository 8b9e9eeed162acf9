"""Turns the bytes of an exported table into text, whichever program saved it."""

import logging
import re

from burstlane.model.errors import InputError

# A file with no byte-order mark is read in the first of these that fits. Any bytes fit the last.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)
_BINARY = re.compile(r"[\x02-\x08\x0e-\x19]")

# The library would otherwise print a warning about an empty file, before our own error.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


def decode(data: bytes, name: str) -> str:
    """Return the text with Unix line ends, and without the debris of terminals and editors.

    Every line keeps its number, so that errors can point at it.
    """
    from bs4.dammit import UnicodeDammit  # It is slow to import, and most processes read no table.

    text = UnicodeDammit(data, user_encodings=_ENCODINGS).unicode_markup or ""
    for debris in ("\ufeff", "\x00", "\x1a"):
        text = text.replace(debris, "")
    opening = text[:4096]
    if len(set(_BINARY.findall(opening))) > 4:
        raise InputError(f"{name} is not text. Export it again as CSV or JSON.")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    return _FENCE.sub("", text) if opening.lstrip().startswith("```") else text
