"""Handing in code and workloads."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterable
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, Field

from burstlane.control.stores.pool_stores import as_found
from burstlane.control.stores.server_store import store_url
from burstlane.control.vault import Vault
from burstlane.db import queries
from burstlane.db.inbox import Receipt
from burstlane.model.api.workloads import DecisionView, SubmissionView
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.events import Submission, Submitted
from burstlane.model.keys import code_key
from burstlane.model.limits import MAX_WORKLOADS_PER_FILE
from burstlane.model.roles import EVERY_TEAM, Caller
from burstlane.model.workload.continuation import Origin
from burstlane.model.yaml.fields import Name
from burstlane.operations.data import code_expiry
from burstlane.operations.intake.code_binding import DownloadedFile, binding_of
from burstlane.operations.intake.retries import Inheritor, Retry
from burstlane.operations.intake.submissions import (
    Code,
    Stage,
    make_jobs,
    read_stages,
    stage_to_retry,
    with_resume_from,
)
from burstlane.policy.scheduler.admission import dry_run
from burstlane.server.errors import note_refusal
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.routes.submitter import submitter
from burstlane.server.routes.views import decision_view
from burstlane.server.rules import MEMBER, Member
from burstlane.server.store_calls import ask_store, transfer

router = APIRouter()

_DIGEST = "^[0-9a-f]{64}$"
_USER = r"^[^\x00-\x20/:,-][^\x00-\x1f/:,]{0,255}$"


class SubmitRequest(BaseModel):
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


@router.put("/code/{digest}", status_code=204, dependencies=[MEMBER])
async def upload_code(
    here: CurrentInstallation, digest: Annotated[str, Path(pattern=_DIGEST)], request: Request
) -> None:
    """A gzipped tar of the workload's folder."""
    archive = await request.body()
    if hashlib.sha256(archive).hexdigest() != digest:
        raise InputError("The archive does not match its digest. Send it again.")
    if here.fleet.config.retention.code_period:
        await transfer(lambda: code_expiry.wait_for_deletion(here.store, digest))
    await transfer(lambda: here.store.put(code_key(digest), archive))


@router.post("/workloads")
async def submit(
    here: CurrentInstallation, caller: Member, submission: SubmitRequest, request: Request
) -> SubmissionView:
    """Answers 409 if the file is fine but its code has yet to be uploaded."""
    return await hand_in(here, caller, submission, request)


async def hand_in(
    here: Installation,
    caller: Caller,
    submission: SubmitRequest,
    request: Request,
    retry: Retry | None = None,
) -> SubmissionView:
    """Accept a submission or a retry, or write its refusal in the audit log."""
    absent = await not_uploaded(here, [submission.code, *submission.environments.values()])
    # One trip to a worker thread, where a plain `def` would take a second one for the reply.
    try:
        return await run_in_threadpool(_accept, here, caller, submission, absent, retry)
    except InputError as error:
        await run_in_threadpool(note_refusal, request, error, _only_team(here, caller))
        raise


@router.post("/dry-runs")
def weigh_only(
    here: CurrentInstallation, caller: Member, submission: SubmitRequest
) -> list[DecisionView]:
    """The options and their costs, with nothing accepted or rented."""
    jobs, currency = _jobs(here, caller, submission), here.fleet.config.currency
    here.loop.inbox.wait_until_handled()
    decisions = here.loop.ask(lambda it: [dry_run(it.state, job, time.time()) for job in jobs])
    return [
        decision_view(job.name, decision, job.warnings, currency)
        for job, decision in zip(jobs, decisions, strict=True)
    ]


async def not_uploaded(here: Installation, digests: Iterable[str | None]) -> set[str]:
    """Return those of these archives that the store does not have."""
    store, named = here.store, set(filter(None, digests))
    if not named:
        return set()
    expires = here.fleet.config.retention.code_period is not None

    def is_there(digest: str) -> bool:
        return (not expires or code_expiry.claim(store, digest)) and store.exists(code_key(digest))

    return await ask_store(store, lambda: {digest for digest in named if not is_there(digest)})


def _accept(
    here: Installation,
    caller: Caller,
    submission: SubmitRequest,
    absent: set[str],
    retry: Retry | None,
) -> SubmissionView:
    given, inbox = submission.idempotency_key, here.loop.inbox
    # Each caller has keys of their own, or one could fetch or block another's answer.
    key = given and json.dumps([caller.actor, given])
    asked = submission.text + (submission.resume_from or "")
    if retry:
        asked += json.dumps([retry.earlier.job.id, retry.only_failed, retry.fresh])
    fingerprint = hashlib.sha256(asked.encode(errors="replace")).hexdigest()
    try:
        jobs = _jobs(here, caller, submission, retry)
        if any(job.spec.kind == "service" for job in jobs):
            inbox.wait_until_handled()  # One that was handed in a moment ago has its name too.
            here.gateways.check_names(jobs)
        for job in jobs:
            if job.spec.environment is not None and job.environment is None:
                raise InputError(f"{job.name} has an `environment`. Submit it with `burstlane`.")
        if absent & {submission.code, *(job.environment for job in jobs)}:
            raise HTTPException(409, "Upload the code first.")
    except (InputError, HTTPException):
        # What was accepted once is answered alike, whatever has changed since.
        if not key or (receipt := inbox.receipt(key)) is None:
            raise
    else:
        warnings = [f"{job.name}: {warning}" for job in jobs for warning in job.warnings]
        warnings += _replaced(here, jobs)
        ids, urls = [job.id for job in jobs], here.gateways.open_for(jobs)
        reply = SubmissionView(id=ids[-1], ids=ids, urls=urls, warnings=warnings)
        receipt = Receipt(key, fingerprint, json.dumps(reply)) if key else None
        receipt = inbox.append([Submitted(job.submitted_at, job) for job in jobs], receipt)
        if receipt is None:
            return reply
    if receipt.fingerprint != fingerprint:
        raise InputError(f"The idempotency key {given!r} was used for another file. Use a new key.")
    first: SubmissionView = json.loads(receipt.reply)
    return first


def _replaced(here: Installation, jobs: list[Submission]) -> list[str]:
    """A name that was used again by mistake takes a teammate's service over."""
    notes = []
    for job in (it for it in jobs if it.spec.kind != "job"):
        with here.reading() as connection:
            live = queries.list_workloads(
                connection, False, 1000, None, [job.team], search=job.name, kinds=[job.spec.kind]
            )
        if ids := [it.job.id for it in live if it.job.name == job.name and not it.cancelling]:
            notes.append(f"{job.name}: It replaces {ids[-1]}, which is live, in a rolling update.")
    return notes


def _jobs(
    here: Installation, caller: Caller, submission: SubmitRequest, retry: Retry | None = None
) -> list[Submission]:
    fleet, vault = here.fleet, Vault(here.database, here.home)
    if here.stores.has_buckets:
        with here.reading() as connection:
            fleet = as_found(connection, fleet)
    if submission.probe is not None:
        caller.require(EVERY_TEAM, "admin")
        if submission.probe not in fleet.config.pools:
            raise InputError(f"There is no pool {submission.probe!r}. See `burstlane nodes --all`.")
    stages = _stages(here, caller, submission, fleet.config, retry)
    origin = Origin(submission.folder, submission.file) if submission.folder else None
    folders = filter(None, [submission.folder, *submission.environment_folders])
    store = store_url(fleet.config, here.home)
    binding = binding_of(fleet.config, folders, submission.downloads, store)
    code = Code(submission.code, binding, origin)
    environments, trusted = submission.environments, caller.is_admin
    if retry:
        earlier = retry.earlier.job
        own = earlier.actor == caller.actor
        # An admin who retries a member's job does not vouch for its commands.
        trusted = trusted and (earlier.trusted or own)
        if not retry.resent:
            code = Code(earlier.code, origin=earlier.origin if own else None)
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
    inheritor = Inheritor(here.reading, fleet.config, time.time(), caller.teams, retry)
    return make_jobs(
        stages,
        fleet,
        code,
        inheritor.now,
        lambda: secrets.token_hex(6),
        inheritor.stage_before,
        submitter(fleet.config, submission.model_dump()),
        environments,
        actor=caller.actor,
        trusted=trusted,
        probe=submission.probe,
        inheritor=inheritor,
    )


def _stages(
    here: Installation,
    caller: Caller,
    submission: SubmitRequest,
    config: Config,
    retry: Retry | None,
) -> list[Stage]:
    text, filename = submission.text, submission.filename
    if retry:
        return [stage_to_retry(retry, text, filename, config)]
    stages = read_stages(text, filename, config, _only_team(here, caller))
    return with_resume_from(stages, submission.resume_from) if submission.resume_from else stages


def _only_team(here: Installation, caller: Caller) -> str | None:
    """For which a caller who works in just one need not say so."""
    teams = [it for it in here.fleet.config.team_names if caller.may(it, "member")]
    return teams[0] if len(teams) == 1 else None
