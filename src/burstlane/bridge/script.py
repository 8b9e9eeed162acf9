"""The script that a cloud hands to a new machine. Its secrets last only until it has enrolled."""

import json
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote

from burstlane.model.errors import InputError

# AWS takes 16 KB, and the others more.
MAX_SCRIPT_BYTES = 15_000

_DIRECT_MODULE = "burstlane.direct.node.booting"
_METADATA = "http://169.254.169.254"
_APIS = {"gcp": "https://compute.googleapis.com", "azure": "https://management.azure.com"}


@dataclass(frozen=True)
class SshDoor:
    """What a direct node's sshd is given: its first host key, and the keys that it lets in."""

    host_key: str
    server_key: str
    gateway_key: str


@dataclass(frozen=True)
class BootFacts:
    node: str
    cloud: str
    token: str
    # A machine that has not enrolled by then destroys itself.
    deadline: float
    servers: tuple[str, ...]
    ca: str = ""
    via: str = ""
    metadata_url: str | None = None
    api_url: str | None = None
    identity: str | None = None
    # For a spot machine on Google Cloud: from its notice to its end.
    preemption_s: int | None = None
    door: SshDoor | None = None


def boot_script(facts: BootFacts) -> str:
    metadata = (facts.metadata_url or _METADATA).rstrip("/")
    for_python = {"node": facts.node, "cloud": facts.cloud, "metadata": metadata}
    for_python |= {"servers": " ".join(facts.servers), "via": facts.via, "token": facts.token}
    variables = {
        "NODE": facts.node,
        "CLOUD": facts.cloud,
        "TOKEN": facts.token,
        "DEADLINE": str(int(facts.deadline)),
        "SERVERS": " ".join(facts.servers),
        "VIA": facts.via,
        "METADATA": metadata,
        "API": (facts.api_url or _APIS.get(facts.cloud, "")).rstrip("/"),
        "IDENTITY": "given" if facts.identity else "",
        "AS": _choice_of_identity(facts),
        "FACTS": json.dumps(for_python | {"preemption_s": facts.preemption_s}),
        "CA": facts.ca,
    }
    door = facts.door or SshDoor("", "", "")
    variables |= {
        "MODULE": _DIRECT_MODULE if facts.door else "burstlane.bridge.booting",
        "HOST_KEY": door.host_key,
        "SERVER_KEY": door.server_key,
        "GATEWAY_KEY": door.gateway_key,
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
    return f"MODULE={_DIRECT_MODULE}" in script.splitlines()


def _choice_of_identity(facts: BootFacts) -> str:
    """An Azure policy may give a machine a second one. Unasked, it would get that, or none."""
    is_id = facts.cloud == "azure" and facts.identity and facts.identity.startswith("/")
    return f"&msi_res_id={quote(facts.identity or '', safe='')}" if is_id else ""


@cache
def _body() -> str:
    text = Path(__file__).with_name("node.sh").read_text()
    lines = (line.strip() for line in text.splitlines())
    return "".join(f"{line}\n" for line in lines if line and not line.startswith("#"))
