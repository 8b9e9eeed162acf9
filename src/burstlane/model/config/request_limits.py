"""The `limits` section of the config: how much of the server one caller may take."""

from pydantic import Field

from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.fields import PositiveDuration


class RequestLimits(Section):
    """Each server counts for itself. Nodes, attempts, gateways and the bridge have no rate."""

    requests_per_second: int = Field(default=500, ge=1, le=1_000_000)
    """From one caller, who may save up ten seconds' worth."""
    failed_sign_ins_per_minute: int = Field(default=60, ge=1, le=1_000_000)
    """From one address."""
    connections: int = Field(default=4000, ge=16, le=1_000_000)
    """From all callers, and at most half of the open files that the system allows the server.
    Past it, idle ones are closed first, and a node's call never is."""
    stall_timeout: PositiveDuration = Field(default=60, json_schema_extra={"default": "1m"})
    """How long a client may leave a request unfinished, or a reply unread."""
