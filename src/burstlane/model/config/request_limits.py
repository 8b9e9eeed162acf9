"""The config's `limits` section says how much of the server one caller may take."""

from pydantic import Field

from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.fields import PositiveDuration


class RequestLimits(Section):
    """Each server applies these limits for itself. The rates do not apply to nodes, attempts,
    gateways or the bridge.
    """

    requests_per_second: int = Field(default=500, ge=1, le=1_000_000)
    """One caller may make this many requests a second, and may save up ten seconds' worth."""
    failed_sign_ins_per_minute: int = Field(default=60, ge=1, le=1_000_000)
    """One address may fail to sign in this many times a minute."""
    connections: int = Field(default=4000, ge=16, le=1_000_000)
    """All callers together may hold this many connections, and at most half of the open files that
    the system allows the server. Past the limit, idle ones are closed first, and a node's call
    never is.
    """
    stall_timeout: PositiveDuration = Field(default=60, json_schema_extra={"default": "1m"})
    """A client may leave a request unfinished, or a reply unread, for this long."""
