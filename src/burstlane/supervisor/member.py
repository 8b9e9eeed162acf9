"""A cluster runs one node's part of an attempt with `supervisor member`.

The engine says where it is in the environment: BURSTLANE_NODE, and optionally BURSTLANE_ADDRESS
(how peers reach it), BURSTLANE_SCRATCH and BURSTLANE_CACHE. A stop is a bare signal.
"""

import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from burstlane.model.errors import BurstlaneError
from burstlane.model.keys import run_key
from burstlane.model.wire.nodes import MemberSpec
from burstlane.storage import gates
from burstlane.storage.locations import open_store
from burstlane.storage.store import Store
from burstlane.supervisor.attempt.supervisor import STOP_SIGNALS, STOPPED, AttemptSupervisor
from burstlane.supervisor.folders import MemberFolder
from burstlane.supervisor.network.addresses import CLOUD_INTERFACE, cloud_interface
from burstlane.supervisor.network.calls import call
from burstlane.supervisor.network.link_pod import with_own_link_pod
from burstlane.supervisor.network.ports import free_port
from burstlane.system.json_files import write_json

_GANG_WITHIN_S = 3600
_SECRETS_WITHIN_S = 300
_DEFAULT_CACHE = "/var/tmp"


def supervise_member(payload: str, rank: int) -> int:
    """Meet the gang, run this member, and return the command's exit code.

    It reports nothing until it has passed the run's gate, since the run may have been withdrawn.
    """
    # As a container's first process it would ignore a signal that has no handler.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(STOPPED))
    order = json.loads(with_own_link_pod(payload, _node()))
    spec: MemberSpec = order["members"][rank]
    secrets = order["secrets"] or _fetch_secrets(spec)
    if secrets is None:
        return _stand_down("the server did not hand over the secrets")
    os.environ.update(spec["store_env"] | secrets)
    folder = Path(tempfile.mkdtemp(prefix="burstlane-", dir=os.environ.get("BURSTLANE_SCRATCH")))
    try:
        store = open_store(spec["store"])
        gang = _meet(store, spec, len(order["members"]))
        if gang is None or not gates.settle(store, spec["run_key"], "begun"):
            return _stand_down("this run was withdrawn, has run before, or lacks its peers")
        write_json(folder / "spec.json", _settled(spec, gang) | {"wrapper": order["wrapper"]})
        return AttemptSupervisor(MemberFolder(folder)).run()
    except BurstlaneError as error:
        # With no store there is no log, so this is the only way in which the user hears of it.
        report = {"number": 1, "at": time.time(), "kind": "exit"}
        words = f"node {_node()} can't use the store: {error}"[:2000]
        call(spec["contact"], _path(spec, "reports"), [report | {"error": words}])
        print(f"burstlane: {words}", file=sys.stderr)
        return 1
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _stand_down(why: str) -> int:
    """Say why nothing was run, and return the exit code for that."""
    print(f"burstlane: nothing was run: {why}", file=sys.stderr)
    return STOPPED


def _node() -> str:
    return os.environ.get("BURSTLANE_NODE") or socket.gethostname()


def _path(spec: MemberSpec, what: str) -> str:
    return f"/v1/attempts/{spec['attempt']}/{spec['rank']}/{what}"


def _fetch_secrets(spec: MemberSpec) -> dict[str, str] | None:
    """Ask the server for the workload's secrets. Return None if it does not hand them over."""
    deadline = time.monotonic() + _SECRETS_WITHIN_S
    while spec["secrets"] and time.monotonic() < deadline:
        if (secrets := call(spec["contact"], _path(spec, "secrets"), {})) is not None:
            return dict(secrets)
        time.sleep(1)
    return None if spec["secrets"] else {}


def _meet(store: Store, spec: MemberSpec, size: int) -> list[dict[str, Any]] | None:
    """Wait until every member holds its node, and return their addresses by rank.

    Return None if this member has run before, or its peers do not come in time.
    """
    folder, rank = run_key(spec["run_key"]), spec["rank"]
    address = os.environ.get("BURSTLANE_ADDRESS") or socket.gethostname()
    own = {"node": _node(), "address": address, "port": None if rank else free_port("")}
    if not store.create(f"{folder}/member-{rank}", json.dumps(own).encode()):
        return None
    gang, began = [], time.monotonic()
    for peer in range(size):
        while peer != rank and not store.exists(f"{folder}/member-{peer}"):
            if (waited := time.monotonic() - began) > _GANG_WITHIN_S:
                return None
            time.sleep(min(0.02 + waited / 20, 2))
        gang.append(own if peer == rank else json.loads(store.get(f"{folder}/member-{peer}")))
    return gang


def _settled(spec: MemberSpec, gang: list[dict[str, Any]]) -> MemberSpec:
    """Return the spec, completed with what only this node knows."""
    meeting = {"MASTER_ADDR": gang[0]["address"], "MASTER_PORT": str(gang[0]["port"])}
    env = spec["env"] | meeting | {f"PET_{name}": value for name, value in meeting.items()}
    env["BURSTLANE_NODE"] = _node()
    if env.get("GLOO_SOCKET_IFNAME") == CLOUD_INTERFACE:
        env["GLOO_SOCKET_IFNAME"] = cloud_interface()[0]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        env.setdefault("CUDA_VISIBLE_DEVICES", os.environ["CUDA_VISIBLE_DEVICES"])
    cache = spec["cache"] or os.environ.get("BURSTLANE_CACHE") or _DEFAULT_CACHE
    with suppress(OSError):  # If this user is the first to need it, the others have to get in too.
        Path(cache).mkdir(parents=True)
        Path(cache).chmod(0o1777)
    # Neither users nor teams may feed each other code or data through it.
    own = f"{cache}/burstlane-{os.getuid()}-{env['BURSTLANE_TEAM']}"
    settled = spec.copy()
    settled.update(
        {"node": _node(), "nodes": [peer["node"] for peer in gang], "env": env, "cache": own}
    )
    return settled
