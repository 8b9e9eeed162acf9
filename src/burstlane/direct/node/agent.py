"""A direct node's agent takes the server's requests, and hands them to the one-machine engine.

Its socket lies in a folder that only root can enter, and the server reaches it through SSH.
"""

import json
import socketserver
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from burstlane.direct import layout
from burstlane.direct.messages import Request, StartRequest
from burstlane.direct.node import containers
from burstlane.direct.node.launcher import MemberLauncher
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import BUCKET_RELAY
from burstlane.supervisor.host import Host
from burstlane.supervisor.network.addresses import cloud_interface
from burstlane.system.detached import reap_children


class Agent:
    """Answers the server's requests to start, stop and report on members, one at a time."""

    def __init__(self, bucket_relay: str, *, with_gpus: bool) -> None:
        self._host = Host(layout.MEMBERS, other_user=True)
        self._launcher = MemberLauncher()
        self._bucket_relay, self._with_gpus = bucket_relay, with_gpus
        self._interface, self._address = cloud_interface()
        self._one_at_a_time = threading.Lock()

    def serve(self) -> None:
        """Begin to answer, on threads of its own."""
        layout.AGENT_SOCKET.unlink(missing_ok=True)
        handler = partial(_Handler, self.answer)
        server = socketserver.ThreadingUnixStreamServer(str(layout.AGENT_SOCKET), handler)
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def answer(self, request: Request) -> object:
        with self._one_at_a_time:
            if request["verb"] == "start":
                return self._start(request)
            if request["verb"] == "stop":
                self._host.stop(request["member"], request["reason"], request["grace_s"])
                return None
            reap_children()
            found = {name: self._host.last_reports(name) for name in request["watched"]}
            self._host.tidy(request["live"])
            return {name: reports for name, reports in found.items() if reports is not None}

    def _start(self, request: StartRequest) -> dict[str, str]:
        """Start a member, in a container if it has an image, and return where its gang meets."""
        name, spec = request["member"], request["spec"]
        meeting = request["meeting"] or self._host.meeting(name, self._address)
        # Left to themselves, NCCL may take Docker's bridge, and Gloo whatever the host's name is.
        interfaces = dict.fromkeys(("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), self._interface)
        spec["env"] = interfaces | spec["env"]
        variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", BUCKET_RELAY: self._bucket_relay}
        variables |= spec["store_env"] | request["secrets"]
        if spec["image"]:
            launch = containers.launch_in(spec, variables, request["mounts"], self._with_gpus)
        else:
            launch = partial(self._launcher.launch, variables)
        self._host.start(name, spec, meeting, launch)
        return meeting


class _Handler(socketserver.StreamRequestHandler):
    """Reads one request from a connection, and writes its answer or its error."""

    def __init__(self, answer: Callable[[Request], object], *arguments: Any) -> None:
        self._answer = answer
        super().__init__(*arguments)

    def handle(self) -> None:
        try:
            reply = {"answer": self._answer(json.loads(self.rfile.readline()))}
        except (BurstlaneError, OSError, ValueError) as error:
            reply = {"error": str(error)}
        self.wfile.write(json.dumps(reply).encode() + b"\n")
