"""A direct node fetches a member's weights and packages while it is checked, and while it pulls."""

import json
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from burstlane.direct import layout
from burstlane.direct.node import users
from burstlane.direct.node.launcher import in_memory_file
from burstlane.model.wire.nodes import FetchOrders, MemberSpec
from burstlane.model.workload.remote import TEAM_KEYS

_PATH = "/usr/local/bin:/usr/bin:/bin"


def start_fetching(
    orders: FetchOrders, spec: MemberSpec | None = None, variables: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes] | None:
    """Begin to fill the job user's caches, as that user. If that fails, the member does it."""
    user = users.job_user()
    given = {"orders": orders, "spec": spec, "variables": variables or {}}
    with suppress(OSError), in_memory_file(given) as stdin:
        return subprocess.Popen(
            [f"{layout.PROGRAMS}/python", "-m", "burstlane.supervisor.preparation.ahead"],
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": _PATH, "LANG": "C.UTF-8"} | users.login_variables(user),
            user=user.pw_uid,
            group=user.pw_gid,
            extra_groups=[],
            start_new_session=True,
        )
    return None


@contextmanager
def fetching_for(spec: MemberSpec, variables: Mapping[str, str]) -> Iterator[None]:
    """Fetch what the member needs beside its image, until the block is left."""
    inputs, process = spec.get("remote_inputs", []), None
    if spec["cache"] and (inputs or spec["environment"] or spec.get("requirements")):
        orders = FetchOrders(
            cache=spec["cache"],
            team=spec["env"].get("BURSTLANE_TEAM", ""),
            inputs=inputs,
            keys=json.loads(variables.get(TEAM_KEYS, "{}")),
        )
        process = start_fetching(orders, spec, variables)
    try:
        yield
    finally:
        if process and process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
