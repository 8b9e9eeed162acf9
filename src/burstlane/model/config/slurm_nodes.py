"""The `slurm.rented` section says what a machine is given as it joins a Slurm cluster."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from burstlane.model.errors import InputError
from burstlane.model.yaml.documents import Section
from burstlane.model.yaml.fields import Several, Text

# With another value for one of these, the node would not be the one that was rented.
_FIXED_KEYS = ("clustername", "slurmuser", "slurmduser", "slurmctldhost", "nodename", "include")


def _release(text: str) -> str:
    if not (found := re.fullmatch(r"(\d\d\.\d\d)(\.\d+)?", text.strip(), re.ASCII)):
        raise InputError(f"{text[:60]!r} is not a release of Slurm. Write it like 25.05.")
    return found[1]


def _package(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][\w.+~:=-]{0,200}|/[\w./+~*-]{1,1000}", text, re.ASCII):
        raise InputError(
            f"{text[:80]!r} is not a package. Write a name like lmod, or a full path with no "
            "spaces, like /shared/debs/slurm-smd-slurmd_*.deb."
        )
    return text


def _key(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]{0,60}", text):
        raise InputError(f"{text[:60]!r} is not a key of slurm.conf. Write one like Epilog.")
    if text.lower() in _FIXED_KEYS:
        raise InputError("burstlane sets this key itself. Remove it.")
    return text


def _value(text: str) -> str:
    if not text.strip() or not text.isprintable() or len(text) > 1000:
        raise InputError("a value in slurm.conf is one line of 1 to 1,000 characters.")
    return text.strip()


class RentedNodeSettings(Section):
    """What a rented machine is given as it joins the cluster."""

    release: Annotated[Text, AfterValidator(_release)] | None = None
    """The release of the `slurmd` that your own `image` has or can install, or that `bridge.setup`
    installs, such as 25.05. It is compared with the controller's before anything is rented."""
    packages: Several[Annotated[Text, AfterValidator(_package)]] = Field(default=(), max_length=200)
    """The packages that a cloud's machine installs before it joins. Each is a name, or the path of
    a file in one of the pool's `mounts`, in which `*` matches anything."""
    conf: dict[Annotated[str, AfterValidator(_key)], Annotated[Text, AfterValidator(_value)]] = (
        Field(default_factory=dict, max_length=100)
    )
    """More keys for the node's own slurm.conf, like `Epilog: /shared/cloud-epilog`. They replace
    those that are taken from the cluster."""
