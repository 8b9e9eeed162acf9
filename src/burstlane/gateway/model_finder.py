"""Finds the model that a request's body names, however the bytes are cut up.

OpenAI's clients put `model` after the messages, so all of a large body may have to be read. Only
its last few kilobytes are kept here, and each part takes a few passes of built-in functions.
"""

import json
import re

from burstlane.gateway.messages import HttpRequest

# This is longer than anything that the patterns below match.
_CARRIED_BYTES = 2_500
_MEMBER = re.compile(rb'"model"\s{0,200}:\s{0,200}("[^"]{0,1600}")')
_BOUNDARY = re.compile(
    rb'content-type: *multipart/form-data *;.*boundary="?([^";\r\n]{1,70})', re.I
)
_OTHER_HEADERS = rb"(?:[^\r\n]{1,200}\r\n){0,3}"
_FIELD = re.compile(
    rb'\r\n%bcontent-disposition: ?form-data; ?name="?model"?\r\n%b\r\n([^\r\n]{0,300})\r\n'
    % (_OTHER_HEADERS, _OTHER_HEADERS),
    re.I,
)


class JsonModelFinder:
    """Finds the `model` of a JSON object itself, and not one in a message or a tool's schema."""

    __slots__ = ("_carry", "_depth", "_in_string")

    def __init__(self) -> None:
        self._carry, self._depth, self._in_string = b"", 0, False

    def feed(self, data: bytes) -> str | None:
        """Scan the next part of the body, and return the model if it has been found."""
        text, scanned = self._carry + data, 0
        if b"\\" in text:  # Once these are gone, every quote begins or ends a string.
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        for member in _MEMBER.finditer(text):
            self._follow(text[scanned : member.start()])
            scanned = member.start()
            if self._depth == 1 and not self._in_string:
                try:
                    return str(json.loads(member[1].decode()))
                except ValueError:
                    return member[1].decode(errors="replace")
        kept_from = max(scanned, len(text) - _CARRIED_BYTES)
        self._follow(text[scanned:kept_from])
        self._carry = text[kept_from:]
        return None

    def _follow(self, text: bytes) -> None:
        """Keep track of how many objects are open after this text, and whether a string is."""
        pieces = text.split(b'"')
        outside_strings = b"".join(pieces[self._in_string :: 2])
        self._depth += outside_strings.count(b"{") - outside_strings.count(b"}")
        self._in_string ^= len(pieces) % 2 == 0


class FormModelFinder:
    """Finds the field `model` of a multipart form, as audio and images are sent."""

    __slots__ = ("_carry", "_delimiter")

    def __init__(self, boundary: bytes) -> None:
        self._carry, self._delimiter = b"\r\n", b"\r\n--" + boundary

    def feed(self, data: bytes) -> str | None:
        """Scan the next part of the body, and return the model if it has been found."""
        text = self._carry + data
        self._carry = text[-_CARRIED_BYTES:]
        start = text.find(self._delimiter)
        while start >= 0:
            if field := _FIELD.match(text, start + len(self._delimiter)):
                return field[1].decode(errors="replace")
            start = text.find(self._delimiter, start + 1)
        return None


ModelFinder = JsonModelFinder | FormModelFinder


def finder_for(request: HttpRequest) -> ModelFinder:
    """Return the finder for the request's kind of body. `curl -d` sends JSON under another type."""
    for line in request.lines:
        if form := _BOUNDARY.match(line):
            return FormModelFinder(form[1].strip())
    return JsonModelFinder()
