"""This module asks about Slurm's own jobs, with a token if there is one and otherwise by MUNGE."""

import os
import re
from functools import cached_property
from typing import cast

from burstlane.client._munge import munge
from burstlane.client._transport import Transport, own_home
from burstlane.model.api.cluster_jobs import SLURM_ID, ClusterJobView, proof_text
from burstlane.model.errors import InputError


class ClusterJobs:
    """These are the calls behind `ps`, `why` and `cancel` for Slurm's ids."""

    def __init__(self) -> None:
        url, token = os.environ.get("BURSTLANE_URL"), os.environ.get("BURSTLANE_TOKEN")
        self._http = Transport(url, token, own_home())

    @cached_property
    def uses_munge(self) -> bool:
        """Return whether the user has no token, and the server would take MUNGE's word."""
        if not self._http.lacks_token():
            return False
        socket = self._http.json("GET", "/sign-in/munge")["socket"]
        if socket is None or munge(socket, "burstlane") is None:
            return False
        self._http.prove = lambda method, path: f"Munge {munge(socket, proof_text(method, path))}"
        return True

    def own(self) -> list[ClusterJobView]:
        return cast("list[ClusterJobView]", self._ask("GET", ""))

    def get(self, job: str) -> ClusterJobView:
        return cast("ClusterJobView", self._ask("GET", _path(job)))

    def cancel(self, job: str) -> ClusterJobView:
        return cast("ClusterJobView", self._ask("POST", f"{_path(job)}/cancel"))

    def _ask(self, method: str, path: str) -> object:
        _ = self.uses_munge  # Finding that out also sets the proof up.
        return self._http.json(method, f"/cluster-jobs{path}")


def _path(job: str) -> str:
    if not re.fullmatch(SLURM_ID, job, re.ASCII):
        raise InputError(f"{job[:60]!r} is not a Slurm job's id. Write one like 4711 or 4711_3.")
    return f"/{job}"
