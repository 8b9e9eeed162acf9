"""The server and a direct node's agent exchange these messages, one line of JSON each way."""

import json
import socket
from pathlib import Path
from typing import Any, Literal, TypedDict

from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import MemberSpec, StopReason

_TIMEOUT_S = 20
# A node is not trusted to keep its answers short.
_MAX_REPLY_BYTES = 16_000_000


class StartRequest(TypedDict):
    """Start a member, unless that has been done. The answer is where its gang meets."""

    verb: Literal["start"]
    member: str
    spec: MemberSpec
    secrets: dict[str, str]
    # The first member's answer. The first member itself is sent None.
    meeting: dict[str, str] | None
    # The node's folders that a container has to see.
    mounts: list[str]


class StopRequest(TypedDict):
    """Stop a member within its grace period. The answer is empty."""

    verb: Literal["stop"]
    member: str
    reason: StopReason
    grace_s: float


class LookRequest(TypedDict):
    """Clear away all but the `live` members. The answer has the reports of those that ended."""

    verb: Literal["look"]
    watched: list[str]
    live: list[str]


Request = StartRequest | StopRequest | LookRequest


class NodeUnreachableError(BurstlaneError):
    """The node did not answer. It may or may not have done what it was asked."""


def ask(agent: Path, request: Request) -> Any:
    """Send a request to the socket that leads to a node's agent, and return its answer."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_S)
            connection.connect(str(agent))
            connection.sendall(json.dumps(request).encode() + b"\n")
            reply = json.loads(connection.makefile("rb").readline(_MAX_REPLY_BYTES))
    except (OSError, ValueError) as error:
        raise NodeUnreachableError(f"the link to its node is down ({error})") from None
    if "error" in reply:
        raise BurstlaneError(f"its node says: {str(reply['error'])[:500]}")
    return reply["answer"]
