"""This module reads the controller's running config, from which a rented node's own is made."""

import re
import socket
from dataclasses import dataclass
from typing import NamedTuple

from burstlane.engines.slurm.commands import SlurmCommands, SlurmError
from burstlane.model.config.bridge import parse_target

_UNSET = ("(null)", "(null type)", "N/A")
_NAME_AND_DETAIL = re.compile(r"([^(\s]+)(?:\(([^)\s]+)\))?")


class SlurmController(NamedTuple):
    """This is one of the cluster's controllers. It has no address if its name can't be found."""

    name: str
    address: str | None
    port: int


@dataclass(frozen=True)
class ClusterConfig:
    """This holds what `scontrol show config` prints, by key in lower case."""

    values: dict[str, str]

    def get(self, key: str) -> str:
        """Return a key's value without its unit, or an empty string if it is not set."""
        value = self.values.get(key.lower(), "")
        return "" if value in _UNSET else re.sub(r" (sec|percent)$", "", value)

    def items_of(self, key: str) -> list[str]:
        return [item for item in self.get(key).split(",") if item]

    @property
    def release(self) -> str:
        """Return the controller's release, such as 24.11."""
        return self.get("SLURM_VERSION")[:5]

    @property
    def slurm_user(self) -> tuple[str, int]:
        """Return the name and the uid of the user that the controller runs as."""
        found = re.fullmatch(r"(.+)\((\d+)\)", self.get("SlurmUser"))
        if not found:
            raise SlurmError("`scontrol show config` names no SlurmUser with a uid.")
        return found[1], int(found[2])

    def controllers(self, stated: str | None) -> list[SlurmController]:
        """Return the controllers, the primary first, with the addresses that this machine finds.

        `stated` is the pool's `slurm.controller`, which is where nodes find the primary.
        """
        port, controllers = (
            int(self.get("SlurmctldPort").partition("-")[0]),
            list[SlurmController](),
        )
        primary = parse_target(stated) if stated else None
        if primary and primary.ports:
            port = primary.ports[0]
        while found := _NAME_AND_DETAIL.match(self.get(f"SlurmctldHost[{len(controllers)}]")):
            host = primary.host if primary and not controllers else found[2] or found[1]
            controllers.append(SlurmController(found[1], address_of(host), port))
        if not controllers:
            raise SlurmError("`scontrol show config` names no SlurmctldHost.")
        return controllers


def read_cluster_config(commands: SlurmCommands) -> ClusterConfig:
    pairs = re.findall(r"(?m)^([\w\[\]]+) *= *(.*?) *$", commands.run("scontrol", "show", "config"))
    return ClusterConfig({key.lower(): value for key, value in reversed(pairs)})


def address_of(host: str) -> str | None:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        return None
