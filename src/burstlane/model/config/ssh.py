"""This module defines the `ssh` section of a direct pool: how the server reaches its nodes."""

from typing import Annotated, Literal

from pydantic import Field

from burstlane.model.config.bridge import Network
from burstlane.model.config.cloud_keys import Address
from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.fields import Several, Text, choice

Via = Literal["public", "private", "bridge"]


class SshSettings(Section):
    """The server opens one SSH connection to each direct node, and nothing connects to home."""

    via: Annotated[Via, choice("public", "private", "bridge")] | None = None
    """Which of a node's addresses is used. By default it is the public one, if there is one."""
    proxy_command: Text | None = None
    """OpenSSH's ProxyCommand. Beside %h and %p it may hold {machine}, {zone} and {region}."""
    sources: Several[Network] = Field(default=(), max_length=50)
    """Networks that port 22 admits beside the server's own address, such as a gateway's."""
    address_url: Address | None = None
    """A URL that answers with its caller's public address. By default it is
    $BURSTLANE_ADDRESS_URL, or else AWS's checkip service."""
