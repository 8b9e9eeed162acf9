"""A visit is one person's tunnel into one member: checked, audited, and ended with their access."""

import asyncio
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from burstlane.control.vault import Vault
from burstlane.db.books import audit_log
from burstlane.db.database import DatabaseError
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.events import Submission
from burstlane.model.keys import task_index
from burstlane.model.roles import EVERY_TEAM, Caller, ForbiddenError, NotSignedInError
from burstlane.model.wire.inside import MAX_COMMAND_BYTES, Conditions
from burstlane.operations.look_inside import check_access
from burstlane.policy.state.records import Attempt
from burstlane.server.auth.identities import BEARER_KINDS
from burstlane.server.inside.streams import TunnelEnd
from burstlane.server.inside.switchboard import ANSWER_WITHIN_S
from burstlane.server.installation import Installation
from burstlane.supervisor.inside.tunnels import REFUSED_PAUSE_S
from burstlane.system.frames import Frame, FrameKind

_CHECK_EVERY_S = 5
# A browser makes a connection for every few requests, and they are all one use of the port.
_FORWARDS_AUDITED_EVERY_S = 600
_FIND_WITHIN_S = REFUSED_PAUSE_S + 10
_AUDITED_CHARACTERS = 2000

_Side = Annotated[int, Field(ge=0, lt=2**16)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class _Terminal(_Strict):
    kind: str = Field(pattern=r"^[\w.+-]{1,100}$")
    rows: _Side
    columns: _Side


class _Command(_Strict):
    command: list[Annotated[str, Field(pattern=r"^[^\x00]*$")]]
    terminal: _Terminal | None


class _Port(_Strict):
    port: int = Field(ge=1, lt=2**16)


@dataclass(frozen=True)
class Visit:
    """This says who wants to be inside which member. Their access is checked by `token`."""

    installation: Installation
    job: Submission
    attempt: Attempt
    rank: int
    caller: Caller
    token: str
    unix_user: str | None
    address: str

    def check(self) -> Conditions:
        """Raise an error unless the caller has access at this moment. This may block."""
        installation, job, team_secrets = self.installation, self.job, []
        identities = installation.identities
        caller = identities.root(self.token) or identities.identify(self.token, BEARER_KINDS)
        if job.spec.secrets:
            listing = Vault(installation.database, installation.home).listing()
            team_secrets = [
                row.name
                for row in listing
                if row.team in (job.team, EVERY_TEAM) and row.set_at <= job.submitted_at
            ]
        config = installation.fleet.config
        return check_access(config, job, self.attempt.pool, caller, self.unix_user, team_secrets)

    async def carry_out(self, near: TunnelEnd) -> None:
        """Read the person's request, pass it to the member, and stay until either hangs up."""
        try:
            request = _checked(await near.receive(ANSWER_WITHIN_S))
            conditions = await run_in_threadpool(self.check)
            await run_in_threadpool(self._audit, request)
            far = await self._find_member(near)
        except BurstlaneError as error:
            near.send(Frame.of(FrameKind.FAILED, str(error)))
            return near.close()
        except OSError:
            return near.abort()
        far.send(Frame.of(FrameKind.OPEN, request.model_dump() | {"conditions": conditions}))
        near.join(far)
        try:
            while (await asyncio.wait([near.closed], timeout=_CHECK_EVERY_S))[1]:
                with suppress(DatabaseError):  # An outage takes nobody's access away.
                    await run_in_threadpool(self.check)
        except (ForbiddenError, NotSignedInError):
            near.abort()
            far.abort()
        return None

    async def _find_member(self, near: TunnelEnd) -> TunnelEnd:
        """Return a tunnel to the member, from this server or from another."""
        switchboard, peers = self.installation.switchboard, self.installation.peers
        member, began = (self.attempt.id, self.rank), time.monotonic()
        while (waited_s := time.monotonic() - began) < _FIND_WITHIN_S and not near.closed.done():
            if far := await switchboard.call(member, min(waited_s, 1)):
                return far
            if far := await peers.call(await run_in_threadpool(peers.addresses), member):
                return far
        raise BurstlaneError(
            f"Node {self.attempt.slots[self.rank].node} has no tunnel to the server. Its attempt "
            "may have just ended, or have begun under an older burstlane. A proxy between them "
            "has to pass on the `Upgrade` header."
        )

    def _audit(self, request: _Command | _Port) -> None:
        """Write the visit in the audit log. If that fails, nobody is let in."""
        job, attempt, actor = self.job, self.attempt, self.caller.actor
        where = f"task {task_index(attempt.task)} of {job.name}"
        details: dict[str, Any] = {"attempt": attempt.id, "rank": self.rank, "from": self.address}
        details |= {"user": self.unix_user} if self.unix_user else {}
        now, audited_until = time.monotonic(), self.installation.forwards_audited_until
        if isinstance(request, _Port):
            action, message = "forward", f"{actor} reached port {request.port} in {where}"
            details["port"] = request.port
            if now < audited_until.get(repr((actor, details)), 0):
                return
        else:
            command = shlex.join(request.command)[:_AUDITED_CHARACTERS]
            what = f"ran `{command}`" if command else "opened a shell"
            action, message = "exec", f"{actor} {what} in {where}"
            details |= {"command": command, "terminal": request.terminal is not None}
        pool = self.installation.fleet.config.pools.get(attempt.pool)
        about: dict[str, Any] = {
            "team": job.team,
            "workload": job.id,
            "node": attempt.slots[self.rank].node,
        }
        about |= {"pool": attempt.pool, "country": pool and pool.country}
        with self.installation.database.writing() as connection:
            audit_log.record(connection, action, message, actor=actor, details=details, **about)
        if action == "forward":
            for key in [key for key, until in audited_until.copy().items() if until <= now]:
                audited_until.pop(key, None)
            audited_until[repr((actor, details))] = now + _FORWARDS_AUDITED_EVERY_S


def _checked(frame: Frame) -> _Command | _Port:
    """Return the request in a person's first frame, or raise InputError."""
    try:
        request: _Command | _Port = _requests().validate_json(frame.payload)
    except ValidationError:
        raise InputError(
            "That is no port from 1 to 65535, and no command of UTF-8 text without NUL."
        ) from None
    if isinstance(request, _Command):
        size = len(shlex.join(request.command).encode())
        if size > MAX_COMMAND_BYTES:
            raise InputError(
                f"The command is over the limit of {MAX_COMMAND_BYTES:,} bytes. Pipe it into "
                "`burstlane exec NAME -- bash`."
            )
    return request


@cache
def _requests() -> TypeAdapter[_Command | _Port]:
    return TypeAdapter(_Command | _Port)
