"""The masker takes secrets out of a stream, wherever its reads happen to cut it."""

import base64
import json
import os
from collections.abc import Iterable, Iterator
from urllib.parse import quote

_MASK = b"***"
# Masking anything shorter would shred the log, and give the secret away by what is missing.
_MIN_BYTES = 4
_MIN_LINE_BYTES = 16
_MAX_LINES = 100


class Masker:
    """Replaces each secret in a stream of bytes with asterisks."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms = {
            form for secret in secrets if len(secret) >= _MIN_BYTES for form in _forms(secret)
        }
        self._held = b""
        # How much of what is held belongs to a secret whose mask has already gone out.
        self._covered = 0

    def feed(self, data: bytes) -> bytes:
        """Return the masked bytes. What may be the start of a secret waits for the next call."""
        if not self._forms:
            return data
        data = self._held + data
        return self._release(data, min(_unfinished_from(data, form) for form in self._forms))

    def finish(self) -> bytes:
        return self._release(self._held, len(self._held))

    def _release(self, data: bytes, cut: int) -> bytes:
        """Return the masked bytes before `cut`, and hold the rest."""
        parts, done = [], self._covered
        for start, end in sorted(span for form in self._forms for span in _spans(data, form, cut)):
            if start >= done:  # Secrets that overlap share one mask.
                parts += [data[done:start], _MASK]
            done = max(done, end)
        self._held, self._covered = data[cut:], max(done - cut, 0)
        return b"".join([*parts, data[done:cut]])


def _forms(secret: str) -> set[bytes]:
    """Return the forms in which programs leak a secret: JSON, URL, base64 or a line at a time."""
    raw = os.fsencode(secret)
    lines = [line for line in map(bytes.strip, raw.splitlines()) if len(line) >= _MIN_LINE_BYTES]
    encoded = (json.dumps(secret)[1:-1].encode(), quote(raw, safe="").encode())
    return {raw, *encoded, base64.b64encode(raw), *lines[:_MAX_LINES]}


def _spans(data: bytes, form: bytes, starting_before: int) -> Iterator[tuple[int, int]]:
    start = -1
    while 0 <= (start := data.find(form, start + 1)) < starting_before:
        yield start, start + len(form)


def _unfinished_from(data: bytes, form: bytes) -> int:
    """Return where an ending of `data` begins that may be the start of `form`, or its length."""
    view, start = memoryview(data), max(len(data) - len(form), -1)
    while (start := data.find(form[0], start + 1)) >= 0:
        if form.startswith(view[start:]):
            return start
    return len(data)
