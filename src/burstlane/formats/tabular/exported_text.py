"""Text from a file's bytes, whichever program saved it."""

import codecs
import re

from burstlane.model.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# A byte that is not UTF-8 is most often Windows-1252, even in a file that is otherwise UTF-8.
_STRAY_BYTES = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)
}
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)
_BINARY = re.compile(r"[\x02-\x08\x0e-\x19]")


def decode(data: bytes, name: str) -> str:
    """The text with Unix line ends, less the debris of terminals and editors. No line moves."""
    text = _characters(data)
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


def _characters(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    opening = data[:512]
    even, odd = opening[::2].count(0), opening[1::2].count(0)
    if abs(odd - even) > len(opening) / 4:
        return data.decode("utf-16-le" if odd > even else "utf-16-be", "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode(errors="surrogateescape").translate(_STRAY_BYTES)
