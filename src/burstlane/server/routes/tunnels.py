"""These routes upgrade their connections to the tunnels behind `exec` and `forward`."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, HTTPException, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from burstlane.db import queries
from burstlane.model.errors import InputError, NotFoundError
from burstlane.model.keys import task_index
from burstlane.model.wire import inside
from burstlane.operations.look_inside import NotRunningYetError, running_attempt
from burstlane.server.errors import address_of
from burstlane.server.inside import peers
from burstlane.server.inside.streams import require_upgrade, take_over
from burstlane.server.inside.visits import Visit
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.routes.submitter import submitter
from burstlane.server.rules import Member, OwnWorkload, machine

router = APIRouter()

Rank = Annotated[int, Path(ge=0, lt=2**20)]
_UPGRADES: dict[str, Any] = {"status_code": 101, "response_class": Response}
# A member opens its next spare as soon as one is taken, so a peer waits a moment for that.
_PEERS_WAIT_S = 0.05


def _visit(
    installation: CurrentInstallation,
    caller: Member,
    workload: OwnWorkload,
    request: Request,
    name: str,
    task: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    rank: Annotated[int, Query(ge=0, lt=2**20)] = 0,
    user: Annotated[str | None, Header(alias=inside.USER_HEADER, max_length=200)] = None,
    proof: Annotated[str | None, Header(alias=inside.CREDENTIAL_HEADER, max_length=2000)] = None,
) -> Visit:
    """Return the visit that the request asks for, if the caller may make it."""
    job = workload.job
    with installation.database.reading() as connection:
        attempts = queries.live_attempts_of(connection, job.id)
        tasks = () if task is None else queries.tasks_of(connection, job.id)
    if any(task_index(known.id) == task and known.ending for known in tasks):
        raise InputError(f"Task {task} of {job.name} has ended. `burstlane top` lists what runs.")
    try:
        attempt = running_attempt(workload, attempts, task, rank)
    except NotRunningYetError as error:
        raise HTTPException(inside.NOT_RUNNING_YET, str(error)) from None
    claim = inside.proof_subject(name) | {"user": user, "credential": proof}
    unix_user = submitter(installation.fleet.config, claim)
    token = request.headers.get("authorization", "").partition(" ")[2]
    visit = Visit(installation, job, attempt, rank, caller, token, unix_user, address_of(request))
    visit.check()
    return visit


@router.post("/workloads/{name}/tunnels", **_UPGRADES)
async def look_inside(request: Request, visit: Annotated[Visit, Depends(_visit)]) -> None:
    """Open a tunnel into a running attempt, for one command or one connection to a port."""
    require_upgrade(request)
    visit.installation.switchboard.run(visit.carry_out(take_over(request)))


@router.post(
    "/attempts/{attempt}/{rank}/tunnels", dependencies=[machine("attempt/{attempt}")], **_UPGRADES
)
async def keep_spare(
    installation: CurrentInstallation, request: Request, attempt: str, rank: Rank
) -> None:
    """Take a member's spare tunnel, and keep it until somebody wants to look inside."""
    require_upgrade(request)
    switchboard = installation.switchboard
    if not switchboard.has_room_for((attempt, rank)):
        raise HTTPException(429, "Spare tunnels have their half of `limits.connections`.")
    await run_in_threadpool(_require_member, installation, attempt, rank)
    switchboard.run(switchboard.keep((attempt, rank), take_over(request)))


@router.post("/peers/tunnels/{attempt}/{rank}", dependencies=[machine(peers.SCOPE)], **_UPGRADES)
async def hand_over(
    installation: CurrentInstallation, request: Request, attempt: str, rank: Rank
) -> None:
    """Join another server, which has checked and audited its caller, to a member's tunnel."""
    require_upgrade(request)
    if not (far := await installation.switchboard.call((attempt, rank), _PEERS_WAIT_S)):
        raise NotFoundError("This server has no tunnel to that member.")
    take_over(request).join(far)


def _require_member(installation: Installation, attempt: str, rank: int) -> None:
    """Refuse a member that does not exist, since a job can read its attempt's token."""
    with installation.database.reading() as connection:
        workload = queries.find_workload(connection, attempt.partition(".")[0])
        known = queries.find_attempt(connection, attempt)  # A ticket's is not, yet.
    has_ended = workload.ended_at is not None or (known and known.ended_at is not None)
    if has_ended or rank >= workload.job.spec.nodes:
        raise NotFoundError(f"Attempt {attempt} has no running member {rank}.")
