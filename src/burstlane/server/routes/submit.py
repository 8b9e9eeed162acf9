"""These routes accept code and workloads."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterable
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, Field, field_validator

from burstlane.control.controller import Controller
from burstlane.control.stores.pool_stores import as_found
from burstlane.control.stores.server_store import store_url
from burstlane.control.vault import Vault
from burstlane.db import queries
from burstlane.db.inbox import Receipt
from burstlane.model.api.workloads import DecisionView, SubmissionView
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.events import Event, Submission, Submitted
from burstlane.model.keys import code_key
from burstlane.model.limits import MAX_FILE_BYTES, MAX_WORKLOADS_PER_FILE
from burstlane.model.roles import EVERY_TEAM, Caller
from burstlane.model.workload.continuation import GitState, Origin
from burstlane.model.workload.remote import HUB_SCHEME
from burstlane.model.workload.routine import ScheduleSet
from burstlane.model.yaml.fields import Name
from burstlane.operations.data import code_expiry
from burstlane.operations.intake.code_binding import DownloadedFile, binding_of
from burstlane.operations.intake.exposed_outputs import refuse_exposed_outputs
from burstlane.operations.intake.remote_data import RemoteResolver, SentOutputs
from burstlane.operations.intake.retries import Inheritor, Retry
from burstlane.operations.intake.schedules import schedule_of, schedule_view
from burstlane.operations.intake.submissions import (
    Code,
    Stage,
    make_jobs,
    read_stages,
    stage_to_retry,
    with_resume_from,
)
from burstlane.policy.scheduler.admission import dry_run
from burstlane.policy.scheduler.quotes import quote
from burstlane.policy.state import topics
from burstlane.server.errors import note_refusal
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.routes.submitter import submitter
from burstlane.server.routes.views import decision_view, quote_view
from burstlane.server.rules import MEMBER, Member
from burstlane.server.store_calls import ask_store, transfer

router = APIRouter()

_DIGEST = "^[0-9a-f]{64}$"
_USER = r"^[^\x00-\x20/:,-][^\x00-\x1f/:,]{0,255}$"


class GitRequest(BaseModel):
    """This names the commit that the sent folder is at."""

    model_config = ConfigDict(extra="forbid")

    commit: str = Field(pattern="^([0-9a-f]{40}|[0-9a-f]{64})$")
    branch: str | None = Field(None, pattern=r"^[^\x00-\x1f]{1,200}$")
    dirty: bool = False


class SubmitRequest(BaseModel):
    """This holds a workload file, and says which uploaded code and environments go with it."""

    model_config = ConfigDict(extra="forbid")

    text: str = Field(description="The workload file: YAML or JSON.")
    filename: str = Field("workload.yaml", max_length=4096)
    code: str | None = Field(None, pattern=_DIGEST, description="SHA-256 of the code archive.")
    folder: str | None = Field(None, max_length=4096, description="Where the code came from.")
    file: str | None = Field(None, max_length=4096, description="Where the file lies, for a retry.")
    resume_from: Name | None = Field(None, description="Sets that key of the file's one job.")
    user: str | None = Field(None, pattern=_USER, description="The submitter's Unix user.")
    credential: str | None = Field(None, max_length=4096, description="MUNGE's proof of `user`.")
    environments: dict[str, Annotated[str, Field(pattern=_DIGEST)]] = Field(
        default_factory=dict,
        max_length=MAX_WORKLOADS_PER_FILE,
        description="For each `environment`, the digest of its packed form.",
    )
    environment_folders: list[Annotated[str, Field(max_length=4096)]] = Field(
        default_factory=list, max_length=MAX_WORKLOADS_PER_FILE, description="Where those lie."
    )
    downloads: list[DownloadedFile] = Field(
        default_factory=list, max_length=1000, description="Their tiers bind the job."
    )
    probe: str | None = Field(None, max_length=200, description="The pool that `doctor` tests.")
    idempotency_key: str | None = Field(None, pattern=r"^[^\x00]{1,200}$")
    overrides: dict[str, Any] = Field(
        default_factory=dict, max_length=100, description="These keys override the file's."
    )
    git: GitRequest | None = None

    @field_validator("overrides")
    @classmethod
    def _within_a_files_limit(cls, overrides: dict[str, Any]) -> dict[str, Any]:
        # They are stored with the job, so they have to be text that a database takes.
        if (
            len(json.dumps(overrides, ensure_ascii=False, allow_nan=False).encode())
            > MAX_FILE_BYTES
        ):
            raise ValueError(f"they may come to at most {MAX_FILE_BYTES:,} bytes")
        return overrides


@router.put("/code/{digest}", status_code=204, dependencies=[MEMBER])
async def upload_code(
    installation: CurrentInstallation,
    digest: Annotated[str, Path(pattern=_DIGEST)],
    request: Request,
) -> None:
    """Store a gzipped tar of a workload's folder."""
    archive = await request.body()
    if hashlib.sha256(archive).hexdigest() != digest:
        raise InputError("The archive does not match its digest. Send it again.")
    if installation.fleet.config.retention.code_period:
        await transfer(lambda: code_expiry.wait_for_deletion(installation.store, digest))
    await transfer(lambda: installation.store.put(code_key(digest), archive))


@router.post("/workloads")
async def submit(
    installation: CurrentInstallation, caller: Member, body: SubmitRequest, request: Request
) -> SubmissionView:
    """Accept a workload file. The status is 409 if it is valid but its code is not yet uploaded."""
    return await hand_in(installation, caller, body, request)


async def hand_in(
    installation: Installation,
    caller: Caller,
    body: SubmitRequest,
    request: Request,
    retry: Retry | None = None,
) -> SubmissionView:
    """Accept a submission or a retry, or write its refusal in the audit log."""
    absent = await not_uploaded(installation, [body.code, *body.environments.values()])
    # This takes one trip to a worker thread. A plain `def` would take a second one for the reply.
    try:
        return await run_in_threadpool(_accept, installation, caller, body, absent, retry)
    except InputError as error:
        await run_in_threadpool(note_refusal, request, error, _only_team(installation, caller))
        raise


@router.post("/dry-runs")
def weigh_only(
    installation: CurrentInstallation, caller: Member, body: SubmitRequest
) -> list[DecisionView]:
    """Return each workload's options and their costs. Nothing is accepted or rented."""
    jobs, currency = (
        checked_submissions(installation, caller, body),
        installation.fleet.config.currency,
    )
    installation.loop.inbox.wait_until_handled()

    def weigh(controller: Controller, job: Submission) -> DecisionView:
        state, now = controller.state, time.time()
        view = decision_view(job.name, dry_run(state, job, now), job.warnings, currency)
        if job.spec.kind == "job":
            view["quote"] = quote_view(quote(state, job, now), job.spec.task_count)
        return view

    return installation.loop.ask(lambda controller: [weigh(controller, job) for job in jobs])


async def not_uploaded(installation: Installation, digests: Iterable[str | None]) -> set[str]:
    """Return those of these archives that the store does not have."""
    store, named = installation.store, set(filter(None, digests))
    if not named:
        return set()
    expires = installation.fleet.config.retention.code_period is not None

    def is_there(digest: str) -> bool:
        return (not expires or code_expiry.claim(store, digest)) and store.exists(code_key(digest))

    return await ask_store(store, lambda: {digest for digest in named if not is_there(digest)})


def _accept(
    installation: Installation,
    caller: Caller,
    body: SubmitRequest,
    absent: set[str],
    retry: Retry | None,
) -> SubmissionView:
    """Put the workloads in the inbox, or repeat the first answer for a known idempotency key.

    `absent` holds the digests of the archives that the store does not have.
    """
    given, inbox = body.idempotency_key, installation.loop.inbox
    # Each caller has keys of their own, or one could fetch or block another's answer.
    key = given and json.dumps([caller.actor, given])
    content = body.text + (body.resume_from or "")
    content += json.dumps(body.overrides, sort_keys=True) if body.overrides else ""
    if retry:
        content += json.dumps([retry.earlier.job.id, retry.only_failed, retry.fresh])
    fingerprint = hashlib.sha256(content.encode(errors="replace")).hexdigest()
    try:
        jobs = checked_submissions(installation, caller, body, retry)
        if any(job.spec.kind == "service" for job in jobs):
            inbox.wait_until_handled()  # One that was handed in a moment ago has its name too.
            installation.gateways.check_names(jobs)
        for job in jobs:
            if job.spec.environment is not None and job.environment is None:
                raise InputError(f"{job.name} has an `environment`. Submit it with `burstlane`.")
        if absent & {body.code, *(job.environment for job in jobs)}:
            raise HTTPException(409, "Upload the code first.")
    except (InputError, HTTPException):
        # What was accepted once is answered alike, whatever has changed since.
        if not key or (receipt := inbox.receipt(key)) is None:
            raise
    else:
        warnings = [f"{job.name}: {warning}" for job in jobs for warning in job.warnings]
        warnings += _replacement_warnings(installation, jobs)
        events: list[Event] = [Submitted(job.submitted_at, job) for job in jobs]
        if not retry and any(job.spec.cron for job in jobs):
            events, reply = _schedule(installation, caller, body, jobs, warnings)
        else:
            ids, urls = [job.id for job in jobs], installation.gateways.open_for(jobs)
            reply = SubmissionView(id=ids[-1], ids=ids, urls=urls, warnings=warnings)
        receipt = Receipt(key, fingerprint, json.dumps(reply)) if key else None
        receipt = inbox.append(events, receipt)
        if reply["urls"]:
            inbox.wait_until_handled()  # Its caller may use the URL at once.
        if receipt is None:
            return reply
    if receipt.fingerprint != fingerprint:
        raise InputError(f"The idempotency key {given!r} was used for another file. Use a new key.")
    first: SubmissionView = json.loads(receipt.reply)
    return first


def _schedule(
    installation: Installation,
    caller: Caller,
    body: SubmitRequest,
    jobs: list[Submission],
    warnings: list[str],
) -> tuple[list[Event], SubmissionView]:
    """Return the event that sets the file's schedule, and the reply to its submitter."""
    with installation.reading() as connection:
        existing = queries.facts_on(connection, topics.SCHEDULES)
    request = body.model_dump_json(exclude={"credential", "idempotency_key"})
    schedule = schedule_of(jobs, request, caller, existing)
    if (old := existing.get(schedule.key)) and old.owner != schedule.owner:
        warnings = [*warnings, f"{schedule.name}: It replaces the schedule that {old.owner} set."]
    view = schedule_view(schedule, installation.fleet.config.time_zone)
    reply = SubmissionView(id=schedule.name, ids=[], urls=[], warnings=warnings, schedule=view)
    return [ScheduleSet(schedule.set_at, schedule)], reply


def _replacement_warnings(installation: Installation, jobs: list[Submission]) -> list[str]:
    """Warn of each live service or worker that will be replaced.

    A name that is used again by mistake would take a teammate's service over.
    """
    notes = []
    for job in (submitted for submitted in jobs if submitted.spec.kind != "job"):
        with installation.reading() as connection:
            live = queries.list_workloads(
                connection, False, 1000, None, [job.team], search=job.name, kinds=[job.spec.kind]
            )
        if ids := [
            other.job.id for other in live if other.job.name == job.name and not other.cancelling
        ]:
            notes.append(f"{job.name}: It replaces {ids[-1]}, which is live, in a rolling update.")
    return notes


def checked_submissions(
    installation: Installation,
    caller: Caller,
    body: SubmitRequest,
    retry: Retry | None = None,
    known_user: str | None = None,
) -> list[Submission]:
    """Check the file, the caller's rights and the secrets, and return a submission for each stage.

    `known_user` is the Unix user who was proved to be the submitter when a schedule was set.
    """
    fleet, vault = installation.fleet, Vault(installation.database, installation.home)
    if installation.stores.has_buckets:
        with installation.reading() as connection:
            fleet = as_found(connection, fleet)
    if body.probe is not None:
        caller.require(EVERY_TEAM, "admin")
        if body.probe not in fleet.config.pools:
            raise InputError(f"There is no pool {body.probe!r}. See `burstlane nodes --all`.")
    stages = _stages(installation, caller, body, fleet.config, retry)
    origin = Origin(body.folder, body.file) if body.folder else None
    folders = filter(None, [body.folder, *body.environment_folders])
    store = store_url(fleet.config, installation.home)
    binding = binding_of(fleet.config, folders, body.downloads, store)
    git = GitState(**body.git.model_dump()) if body.git else None
    code = Code(body.code, binding, origin, git)
    environments, trusted = body.environments, caller.is_admin
    if retry:
        earlier = retry.earlier.job
        own = earlier.actor == caller.actor
        # An admin who retries a member's job does not vouch for its commands.
        trusted = trusted and (earlier.trusted or own)
        if not retry.resent:
            code = Code(earlier.code, origin=earlier.origin if own else None, git=earlier.git)
        if earlier.spec.environment and earlier.environment:
            environments = {earlier.spec.environment: earlier.environment} | environments
    for stage in stages:
        team = stage.spec.team or next(iter(fleet.config.team_names))
        caller.require(team, "member")
        for name in set(stage.spec.secrets) - set(fleet.config.secrets_with(())):
            try:
                vault.read(team, name, trusted=trusted)
            except InputError as error:
                raise InputError(stage.tree.error(("secrets",), str(error))) from None
    inheritor = Inheritor(installation.reading, fleet.config, time.time(), caller.teams, retry)
    jobs = make_jobs(
        stages,
        fleet,
        code,
        inheritor.now,
        lambda: secrets.token_hex(6),
        inheritor.stage_before,
        known_user or submitter(fleet.config, body.model_dump()),
        environments,
        actor=caller.actor,
        trusted=trusted,
        probe=body.probe,
        inheritor=inheritor,
        resolver=_resolver(installation, fleet.config, vault, retry),
    )

    def live_jobs() -> list[Submission]:
        with installation.reading() as connection:
            return [live.job for live in queries.list_workloads(connection, False, 2**31 - 1, None)]

    refuse_exposed_outputs(fleet.config, jobs, live_jobs)
    return jobs


def _resolver(
    installation: Installation, config: Config, vault: Vault, retry: Retry | None
) -> RemoteResolver:
    def sent_outputs() -> SentOutputs:
        with installation.reading() as connection:
            return queries.facts_on(connection, topics.SENT_OUTPUTS)

    # The checkpoints and the finished tasks that a retry keeps were made from these commits.
    kept = retry.earlier.job.inputs if retry and (retry.only_failed or not retry.fresh) else ()
    pinned = {found.place.url: found.version for found in kept if found.place.scheme == HUB_SCHEME}
    return RemoteResolver(config, vault.of_team, sent_outputs, pinned)


def _stages(
    installation: Installation,
    caller: Caller,
    body: SubmitRequest,
    config: Config,
    retry: Retry | None,
) -> list[Stage]:
    """Parse the file into its stages, or make the one stage of a retry."""
    text, filename = body.text, body.filename
    if retry:
        return [stage_to_retry(retry, text, filename, config)]
    stages = read_stages(text, filename, config, _only_team(installation, caller), body.overrides)
    return with_resume_from(stages, body.resume_from) if body.resume_from else stages


def _only_team(installation: Installation, caller: Caller) -> str | None:
    """Return the caller's team if they are a member of just one, so that they need not name it."""
    teams = [team for team in installation.fleet.config.team_names if caller.may(team, "member")]
    return teams[0] if len(teams) == 1 else None
