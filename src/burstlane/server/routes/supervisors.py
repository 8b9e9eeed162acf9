"""Supervisors call these routes. Each has a token for its own attempt or node alone."""

import logging
import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Path
from fastapi.responses import FileResponse
from pydantic import AfterValidator, BaseModel, Field

from burstlane.bridge.archive import clients_archive, uv_archive
from burstlane.control.act.neighbours import checked_endpoint, neighbours_of
from burstlane.control.reports import SupervisorReport
from burstlane.control.vault import Vault
from burstlane.db import enrolments, queries
from burstlane.model.errors import NotFoundError
from burstlane.model.events import Event, NodeDraining, NodeFailed, NodeJoined, NodeNeverJoined
from burstlane.server.installation import CurrentInstallation
from burstlane.server.rules import machine
from burstlane.supervisor.network.reports import MAX_BATCH

router = APIRouter()
log = logging.getLogger(__name__)

NodeWords = Annotated[str, Field(max_length=2000)]


class NodeStatus(BaseModel):
    """A rented node reports this each time that it asks for its lease."""

    draining: Literal["reclaimed", "lease"] | None = None
    # A direct node has proved its GPUs, and takes work.
    ready: bool = False
    # It has shut out the internet.
    sealed: bool = False
    warning: NodeWords | None = None
    # Why it could not be set up. It is about to destroy itself.
    failure: NodeWords | None = None
    # Its WireGuard listens at this address and port in its cloud's own network.
    endpoint: Annotated[str, Field(max_length=21), AfterValidator(checked_endpoint)] | None = None


class Lease(BaseModel):
    """This tells a node until when it may run, and how long before that to start draining."""

    lease_end: float
    drain_s: float
    # Restricted work is coming, so the node is to shut out the internet.
    seal: bool = False
    neighbours: list[dict[str, Any]] = Field(default_factory=list)


def printable(words: str) -> str:
    return "".join(character if character.isprintable() else " " for character in words).strip()


@router.post("/attempts/{attempt}/{rank}/reports", dependencies=[machine("attempt/{attempt}")])
def report(
    installation: CurrentInstallation,
    attempt: str,
    rank: Annotated[int, Path(ge=0, lt=2**20)],
    reports: Annotated[list[SupervisorReport], Body(max_length=MAX_BATCH)],
) -> dict[str, int]:
    """Take a member's reports, and return the number of the last one heard.

    `save` is 1 if the job is to be paused, and so should save a checkpoint now.
    """
    now = time.time()
    installation.loop.inbox.append([entry.event(attempt, rank, now) for entry in reports])
    reply = {"heard": max((entry.number for entry in reports), default=0)}
    may_pause = any(lane.delay_cost is not None for lane in installation.fleet.config.lanes)
    if may_pause and rank == 0 and all(entry.kind == "reading" for entry in reports):
        with installation.database.reading() as connection:
            known = queries.find_attempt(connection, attempt)
        if known and known.save_asked_at is not None:
            reply["save"] = 1
    return reply


@router.post("/attempts/{attempt}/{rank}/secrets", dependencies=[machine("attempt/{attempt}")])
def secrets(installation: CurrentInstallation, attempt: str, rank: int) -> dict[str, str]:
    """Return an attempt's secrets, which stay out of any job script that a cluster may keep.

    The token in such a script is of no use once the work has ended.
    """
    with installation.database.reading() as connection:
        workload = queries.find_workload(connection, attempt.partition(".")[0])
        known = queries.find_attempt(connection, attempt)  # A ticket's is not, yet.
    if workload.ended_at is not None:
        raise NotFoundError(f"{workload.job.name} has ended.")
    if known and known.ended_at is not None:  # A service outlives its attempts by months.
        raise NotFoundError(f"Attempt {attempt} has ended.")
    pool = known.pool if known else None
    return Vault(installation.database, installation.home).for_job(
        installation.fleet.config, workload.job, pool
    )


@router.post("/attempts/{attempt}/{rank}/uv", dependencies=[machine("attempt/{attempt}")])
def uv(installation: CurrentInstallation, attempt: str, rank: int) -> FileResponse:
    """Return the installer for `requirements`, gzipped. A rented node boots without it."""
    return FileResponse(uv_archive(installation.home.path / "supervisor"))


@router.post(
    "/attempts/{attempt}/{rank}/clients/{queue}", dependencies=[machine("attempt/{attempt}")]
)
def clients(
    installation: CurrentInstallation, attempt: str, rank: int, queue: Literal["redis", "sqs"]
) -> FileResponse:
    """Return what `burstlane.queues` needs for this queue, for a worker whose image lacks it."""
    return FileResponse(clients_archive(installation.home.path / "supervisor", queue))


@router.post("/attempts/{attempt}/{rank}/stop", dependencies=[machine("attempt/{attempt}")])
def stop_reason(
    installation: CurrentInstallation, attempt: str, rank: int
) -> dict[str, str | None]:
    """Return why the server is stopping the attempt, if it is. A cluster's signal does not say."""
    with installation.database.reading() as connection:
        known = queries.find_attempt(connection, attempt)
    return {"reason": known.stop_reason if known else None}


@router.post("/nodes/{name}/sync", dependencies=[machine("node/{name}")])
def sync(installation: CurrentInstallation, name: str, status: NodeStatus) -> Lease:
    """Take a node's status, and return its lease. A lease is handed out only once committed."""
    with installation.database.reading() as connection:
        node, enrolment = queries.find_node(connection, name), enrolments.find(connection, name)
    if node is None:
        return Lease(lease_end=0, drain_s=0)
    news: list[Event] = []
    config = installation.fleet.config
    # A node of a cluster has joined only when the cluster says so.
    pool = node.offer.pool
    ready = pool in config.pools and (
        status.ready if config.pools[pool].direct else config.runs_on_server(pool)
    )
    if status.warning:
        log.warning("Node %s: %s", name, printable(status.warning))
    if status.sealed and enrolment and not enrolment.sealed:
        with installation.database.writing() as connection:
            enrolments.change(connection, name, sealed=True)
    if status.endpoint and enrolment:
        with installation.database.writing() as connection:
            enrolments.save_cloud_endpoint(connection, name, status.endpoint)
    if status.failure is not None:
        detail, now = f"Its boot failed: {printable(status.failure)}", time.time()
        log.warning("Node %s: %s", name, detail)
        news.append(NodeFailed(now, name) if node.joined else NodeNeverJoined(now, name, detail))
    elif status.draining and not node.leaving:
        news.append(NodeDraining(time.time(), name, status.draining))
    elif not status.draining and not node.joined and ready:
        news.append(NodeJoined(time.time(), name))
    installation.loop.inbox.append(news)
    seal = bool(enrolment and enrolment.seal_wanted)
    neighbours = [*map(dict, neighbours_of(installation.database, config, node))]
    return Lease(lease_end=node.lease_end, drain_s=node.drain_s, seal=seal, neighbours=neighbours)
