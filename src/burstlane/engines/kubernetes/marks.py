"""burstlane knows its own objects in a cluster by these names, labels and taints."""

import hashlib
import re
from dataclasses import dataclass

from burstlane.model.config.kubernetes import PREFIX

# This label is on our Jobs and their pods, on released Jobs' pods, and on rented nodes.
OWNER = f"{PREFIX}owner"
RUN = f"{PREFIX}run"
NODE = f"{PREFIX}node"
RENTED_TAINT = f"{PREFIX}rented"
# This label hands an object, or all that waits in a namespace, to burstlane.
ADOPT = f"{PREFIX}adopt"
# On an adopted Job, this annotation says where its owner let it run before we narrowed that.
ORIGINAL = f"{PREFIX}original"
# Our events name this as their source.
EVENT_SOURCE = "burstlane"


def dns_label(text: str, max_length: int = 63) -> str:
    """Return `text` if it is a valid name, else a valid name that no other text gives."""
    plain = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    if plain == text and len(text) <= max_length:
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()[:10]
    return f"{plain[: max_length - 11].rstrip('-')}-{digest}".lstrip("-")


@dataclass(frozen=True)
class Marks:
    """Marks are the labels and names that belong to one pool of one installation."""

    installation: str
    pool: str

    @property
    def owner(self) -> str:
        return dns_label(f"{self.pool}-{self.installation}")

    def of_run(self, key: str) -> dict[str, str]:
        return {OWNER: self.owner, RUN: key}

    def job_name(self, key: str) -> str:
        """Return the name of a run's Job, which is short enough for host names `<job>-<rank>`."""
        digest = hashlib.sha256(f"{self.owner}/{key}".encode()).hexdigest()[:10]
        return f"{key.replace('.', '-')[:40].strip('-')}-{digest}"
