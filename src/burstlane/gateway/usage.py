"""Counts requests, and the tokens that replies say they used, without holding a reply back."""

import json
import re
import secrets
import zlib

from burstlane.model.wire.gateway import Usage, UsageLine

# In generated text the quotes are escaped, so a model can't write its own bill.
_KEY = b'"usage"'
_OPENING = re.compile(rb'"usage"\s*(?::\s*(\{|\Z)|\Z)')
_MAX_OBJECT_BYTES = 2_000
_MAX_INFLATED_BYTES = 10_000_000
_MAX_TOKENS = 10**9
_decode = json.JSONDecoder().raw_decode


class UsageReader:
    """Finds `usage` objects in JSON or in a stream of events, however the bytes are cut up."""

    __slots__ = ("_carry", "_inflatable_bytes", "_inflater", "completion_tokens", "prompt_tokens")

    def __init__(self, encoding: bytes | None = None) -> None:
        self.prompt_tokens = self.completion_tokens = 0
        self._carry = b""
        self._inflatable_bytes = _MAX_INFLATED_BYTES
        packed = encoding in (b"gzip", b"deflate")
        self._inflater = zlib.decompressobj(32 + zlib.MAX_WBITS) if packed else None

    def feed(self, data: bytes) -> None:
        """Scan the next part of the body. The start of an unfinished object is kept for later."""
        if self._inflater:
            try:
                data = (
                    self._inflater.decompress(data, self._inflatable_bytes)
                    if self._inflatable_bytes
                    else b""
                )
                self._inflatable_bytes -= len(data)
            except zlib.error:
                data, self._inflatable_bytes = b"", 0
        data = self._carry + data
        self._carry = data[1 - len(_KEY) :]
        at = data.find(_KEY)
        while at >= 0:
            opening = _OPENING.match(data, at)
            whole = not opening or (opening[1] and self._read(data, opening.start(1)))
            if not whole and len(data) - at < _MAX_OBJECT_BYTES:
                self._carry = data[at:]
                return
            at = data.find(_KEY, at + 1)

    def _read(self, data: bytes, start: int) -> bool:
        """Take the counts from the object at `start`, and return whether it was whole."""
        try:
            usage, _ = _decode(data[start : start + _MAX_OBJECT_BYTES].decode("latin-1"))
        except (ValueError, RecursionError):
            return False
        # Where a stream gives usage more than once, the counts are running totals.
        prompt = usage.get("prompt_tokens", usage.get("input_tokens"))
        if type(prompt) is int and self.prompt_tokens < prompt <= _MAX_TOKENS:
            self.prompt_tokens = prompt
        completion = usage.get("completion_tokens", usage.get("output_tokens"))
        if type(completion) is int and self.completion_tokens < completion <= _MAX_TOKENS:
            self.completion_tokens = completion
        return True


class UsageBook:
    """The requests and tokens that each replica has served since the last batch was cut."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, str, str], UsageLine] = {}

    def line(self, service: str, replica: str, pool: str, home: bool, key: str) -> UsageLine:
        """Return the counts of one replica's requests that came with this key, or with none."""
        line = self._lines.get((service, replica, key))
        if line is None:
            line = self._lines[service, replica, key] = UsageLine(
                service=service,
                replica=replica,
                pool=pool,
                home=home,
                requests=0,
                prompt_tokens=0,
                completion_tokens=0,
                key=key,
                busy_s=0.0,
            )
        return line

    def cut(self, wall: float) -> Usage | None:
        """Return the counts so far as a batch with a key of its own, or None if there are none."""
        lines, self._lines = list(self._lines.values()), {}
        return Usage(key=secrets.token_hex(12), at=wall, lines=lines) if lines else None
