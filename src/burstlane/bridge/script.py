"""This module writes the script that a cloud hands to a new machine.

Its secrets last only until it has enrolled.
"""

import json
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote

from burstlane.model.errors import InputError
from burstlane.model.providers.provider import Provider
from burstlane.model.wire.nodes import CloudOrders

# The smallest limit on user data among the built-in clouds is 16 KB.
MAX_SCRIPT_BYTES = 15_000

_DIRECT_MODULE = "burstlane.direct.node.booting"


@dataclass(frozen=True)
class SshKeys:
    """What a direct node's sshd is given: its first host key, and the keys that it lets in."""

    host_key: str
    server_key: str
    gateway_key: str


@dataclass(frozen=True)
class BootFacts:
    """Everything that one machine's boot script is made from."""

    node: str
    provider: Provider
    token: str
    # A machine that has not enrolled by then destroys itself.
    deadline: float
    servers: tuple[str, ...]
    ca: str = ""
    via: str = ""
    metadata_url: str | None = None
    api_url: str | None = None
    identity: str | None = None
    # This is the time left after the notice, on a spot machine whose power button is its notice.
    shutdown_s: int | None = None
    # Only a direct node has these.
    ssh_keys: SshKeys | None = None


def boot_script(facts: BootFacts) -> str:
    """Return `node.sh` with this machine's variables. Raise InputError if it can't be sent."""
    metadata = (facts.metadata_url or facts.provider.metadata_url).rstrip("/")
    for_python = {"node": facts.node, "cloud": facts.provider.name, "metadata": metadata}
    for_python |= {"servers": " ".join(facts.servers), "via": facts.via, "token": facts.token}
    keys = facts.ssh_keys or SshKeys("", "", "")
    variables = {
        "NODE": facts.node,
        "TOKEN": facts.token,
        "DEADLINE": str(int(facts.deadline)),
        "SERVERS": " ".join(facts.servers),
        "VIA": facts.via,
        "METADATA": metadata,
        **_deletion_variables(facts),
        "FACTS": json.dumps(for_python | {"preemption_s": facts.shutdown_s}),
        "CA": facts.ca,
        "MODULE": _DIRECT_MODULE if facts.ssh_keys else "burstlane.bridge.booting",
        "HOST_KEY": keys.host_key,
        "SERVER_KEY": keys.server_key,
        "GATEWAY_KEY": keys.gateway_key,
    }
    lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    # `set -f`: a server's URL may hold `[`, and is split unquoted.
    script = "\n".join(["#!/bin/sh", "set -f", *lines, _body()])
    if not script.isascii():
        raise InputError("A server's URL is not ASCII. Write its host name as xn--... instead.")
    if len(script) > MAX_SCRIPT_BYTES:
        raise InputError(
            f"A node's boot script would be {len(script):,} bytes, and the limit is "
            f"{MAX_SCRIPT_BYTES:,}. Its certificates take {len(facts.ca):,}: give every server "
            "the same --tls-ca, with only the certificate that signed theirs."
        )
    return script


def boots_direct_node(script: str) -> bool:
    """Return whether a stored boot script is that of a direct node."""
    return f"MODULE={_DIRECT_MODULE}" in script.splitlines()


def cloud_orders(provider: Provider) -> CloudOrders:
    """Return what a node is told about its cloud when it enrols. It has no descriptor to read."""
    return CloudOrders(
        notice_reader=provider.notice_reader,
        notice_script=provider.notice_script,
        notice_s=provider.notice_s,
        hides_identity=provider.hides_identity,
        private_services=list(provider.private_services),
    )


def _deletion_variables(facts: BootFacts) -> dict[str, str]:
    """Return the variables with which `node.sh` asks the cloud to delete the machine."""
    deletion = facts.provider.self_deletion
    if deletion is None or (deletion.needs_identity and not facts.identity):
        return {"TRIES": "0"}
    return {
        "TRIES": str(deletion.tries),
        "API": (facts.api_url or deletion.api_url).rstrip("/"),
        "IDENTITY": quote(facts.identity or "", safe=""),
        "DELETION": deletion.script.strip(),
    }


@cache
def _body() -> str:
    text = Path(__file__).with_name("node.sh").read_text()
    lines = (line.strip() for line in text.splitlines())
    return "".join(f"{line}\n" for line in lines if line and not line.startswith("#"))
