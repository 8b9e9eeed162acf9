"""A member keeps one spare tunnel open to a server, so its node needs no open port.

When the server calls on that tunnel, it carries one command or one connection, and the member opens
the next spare.
"""

import os
import pwd
import random
import subprocess
import threading
import time
from contextlib import suppress

from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.inside import MAX_TUNNELS_PER_MEMBER, Conditions
from burstlane.model.wire.nodes import MemberSpec
from burstlane.supervisor.inside.activity import Activity
from burstlane.supervisor.inside.command import AttachedCommand, StartAttached
from burstlane.supervisor.inside.port import ForwardedConnection, MakeSocket
from burstlane.supervisor.network.calls import RefusedError, open_tunnel
from burstlane.system.frames import Frame, FramedSocket, FrameKind

# A server that has no room for another spare admits it when somebody waits for it.
REFUSED_PAUSE_S = 25
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 4
_ENDING = "The attempt is ending. `burstlane ps --all` says why, and whether another follows."

_Far = AttachedCommand | ForwardedConnection


class TunnelService:
    """Serves `exec` and `forward` for one member, from when its command starts until it ends."""

    def __init__(
        self, spec: MemberSpec, start: StartAttached, make_socket: MakeSocket, activity: Activity
    ) -> None:
        self._contact, self._is_isolated = spec["contact"], "enclosure" in spec
        self._path = f"/v1/attempts/{spec['attempt']}/{spec['rank']}/tunnels"
        self._start, self._make_socket, self._activity = start, make_socket, activity
        self._lock, self._ending = threading.Lock(), threading.Event()
        self._open: set[_Far] = set()
        self._spare: FramedSocket | None = None

    def start(self) -> None:
        threading.Thread(target=self._keep_a_spare, daemon=True).start()

    def end(self) -> None:
        """Hang up on everybody. No command starts once this has returned."""
        with self._lock:
            self._ending.set()
            for far in self._open:
                far.hang_up()
        if self._spare:
            self._spare.close()

    def _keep_a_spare(self) -> None:
        pause_s = 0.0
        # The pauses vary, or all members would come back at once to a server that has restarted.
        while not self._ending.wait(pause_s * random.uniform(0.7, 1)):
            began = time.monotonic()
            try:
                was_called = self._await_a_call()
            except RefusedError:
                pause_s = REFUSED_PAUSE_S
                continue
            if was_called or time.monotonic() - began > REFUSED_PAUSE_S:
                pause_s = 0
            else:
                pause_s = min(max(2 * pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)

    def _await_a_call(self) -> bool:
        """Open a spare tunnel, and return whether it was called on before it closed."""
        if (connected := open_tunnel(self._contact, self._path)) is None:
            return False
        self._spare = tunnel = FramedSocket(connected)
        with suppress(OSError):
            tunnel.send(Frame(FrameKind.READY))
            if tunnel.receive().kind == FrameKind.CALL:
                self._spare = None
                threading.Thread(target=self._serve, args=[tunnel], daemon=True).start()
                return True
        tunnel.close()
        return False

    def _serve(self, tunnel: FramedSocket) -> None:
        """Carry out the request that comes through the tunnel."""
        with tunnel, suppress(OSError):
            tunnel.send(Frame(FrameKind.READY))
            request = tunnel.receive()
            try:
                far = self._begin(request)
            except (BurstlaneError, OSError, subprocess.SubprocessError) as error:
                tunnel.send(Frame.of(FrameKind.FAILED, str(error)))
                tunnel.receive()
                return
            try:
                self._carry(tunnel, far)
            finally:
                far.hang_up()
                with self._lock:
                    self._open.discard(far)

    def _begin(self, request: Frame) -> _Far:
        """Connect to the port, or start the command. The server has checked the request."""
        if len(self._open) >= MAX_TUNNELS_PER_MEMBER:
            raise BurstlaneError(
                f"It has its limit of {MAX_TUNNELS_PER_MEMBER} commands and connections open. "
                "End some."
            )
        wanted, far = request.value, None
        self._require(wanted["conditions"])
        if "port" in wanted:
            far = ForwardedConnection(wanted["port"], self._make_socket, self._activity)
        with self._lock:
            if self._ending.is_set():
                raise BurstlaneError(_ENDING)
            begun = far or AttachedCommand(wanted, self._start, self._activity)
            self._open.add(begun)
        self._activity.note()
        return begun

    def _require(self, conditions: Conditions) -> None:
        if conditions["isolated"] and not self._is_isolated:
            raise BurstlaneError(
                "The attempt began before its pool had `isolation`, so only an admin of the "
                "installation may look inside it."
            )
        if (user := conditions["unix_user"]) is None:
            return
        with suppress(KeyError):
            if pwd.getpwnam(user).pw_uid == os.getuid():
                return
        raise BurstlaneError(f"The attempt does not run as {user}. Its pool's config has changed.")

    def _carry(self, tunnel: FramedSocket, far: _Far) -> None:
        def take_input() -> None:
            far.take_input(tunnel)
            far.hang_up()
            tunnel.close()

        with suppress(OSError):  # What follows has to run all the same, to clear up.
            tunnel.send(Frame(FrameKind.OPENED))
        threading.Thread(target=take_input, daemon=True).start()
        code = far.send_output(tunnel)
        ending = self._ending.is_set()
        tunnel.send(
            Frame.of(FrameKind.FAILED, _ENDING) if ending else Frame.of(FrameKind.EXIT, code)
        )
        # Closing first could reset the connection, and lose what the person has yet to read.
        tunnel.closed.wait()
