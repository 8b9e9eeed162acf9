"""The names, labels and taints by which burstlane knows its own in a cluster."""

import hashlib
import re
from dataclasses import dataclass

from burstlane.model.config.kubernetes import PREFIX

# On our Jobs and their pods, on released Jobs' pods, and on rented nodes.
OWNER = f"{PREFIX}owner"
RUN = f"{PREFIX}run"
NODE = f"{PREFIX}node"
RENTED_TAINT = f"{PREFIX}rented"
# Set by a Job's owner, to hand it to burstlane.
ADOPT = f"{PREFIX}adopt"
# On an adopted Job: where its owner let it run, before we narrowed that.
ORIGINAL = f"{PREFIX}original"


def dns_label(text: str, room: int = 63) -> str:
    """`text` itself if it is a valid name. Different texts give different names."""
    plain = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    if plain == text and len(text) <= room:
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()[:10]
    return f"{plain[: room - 11].rstrip('-')}-{digest}".lstrip("-")


@dataclass(frozen=True)
class Marks:
    installation: str
    pool: str

    @property
    def owner(self) -> str:
        return dns_label(f"{self.pool}-{self.installation}")

    def of_run(self, key: str) -> dict[str, str]:
        return {OWNER: self.owner, RUN: key}

    def job_name(self, key: str) -> str:
        """Short enough for the host names `<job>-<rank>`."""
        digest = hashlib.sha256(f"{self.owner}/{key}".encode()).hexdigest()[:10]
        return f"{key.replace('.', '-')[:40].strip('-')}-{digest}"
