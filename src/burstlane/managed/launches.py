"""This module takes a gang from its claims to nodes that are checked, linked and free for work.

Each call goes as far as it can without waiting. The controller repeats it until it is decided.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

from burstlane.clouds.cloud import Launch, LaunchRefusedError
from burstlane.clouds.gangs import LaunchPendingError
from burstlane.engines.kubernetes.api import ApiError, Json, path_of
from burstlane.engines.kubernetes.objects import condition
from burstlane.engines.kubernetes.placement import HOSTNAME
from burstlane.managed import answers, claims
from burstlane.managed.claims import ClaimRecord
from burstlane.managed.holdings import Holding, Holdings, scheduled_at
from burstlane.managed.lifetimes import machine_of
from burstlane.managed.node_jobs import NodeJobs
from burstlane.model.events import RefusalCause
from burstlane.model.providers.managed import ManagedPool
from burstlane.model.units import format_duration
from burstlane.model.wire.nodes import BootSpec

# An autoscaler may decline a pod and take it a moment later, so its refusal has to stand for this
# share of `provision_timeout`.
_REFUSAL_SHARE = 0.025
# Once the nodes have come they are being paid for, and each further step takes about a second.
_LINKING_RETRY_S = 0.5
# An unwanted node is awaited for at most this long after its claim. After ten minutes the
# controller would take the launch for a failed one.
_UNWANTED_AWAITED_S = 540
_MAX_WORDS = 400
# This stands for the name of a node that no server saw. No Node can be called so.
_UNSEEN = "UNSEEN"


class GangLaunch:
    """This is one try at a launch."""

    def __init__(
        self, launch: Launch, pool: ManagedPool, holdings: Holdings, jobs: NodeJobs
    ) -> None:
        self._launch, self._pool, self._holdings, self._jobs = launch, pool, holdings, jobs
        self._names = tuple(boot["node"] for boot in launch.boots)
        self._namespace = pool.kubernetes.namespace_of(launch.tags["team"])

    def advance(self, held: dict[str, Holding]) -> list[ClaimRecord]:
        """Return the gang's records once all its nodes can take work.

        Raises LaunchPendingError until then. If the gang can't be had, this withdraws all of it
        and raises LaunchRefusedError, which lists the nodes that had come.
        """
        gang = [self._with_its_node(held[name], held) for name in self._names if name in held]
        try:
            self._check_still_wanted(gang)
            if missing := [boot for boot in self._launch.boots if boot["node"] not in held]:
                for boot in missing:
                    self._create(self._jobs.claim(self._record(boot), self._names))
            elif self._have_come(gang):
                unlinked = [member for member in gang if not self._is_linked(member)]
                if not unlinked:
                    return [member.claim.record for member in gang]
                raise LaunchPendingError("Its link pods are starting.", _LINKING_RETRY_S)
        except LaunchRefusedError as refusal:
            raise self._withdraw(refusal) from None
        raise LaunchPendingError(f"The cluster is still bringing {self._names[0]}.")

    def _record(self, boot: BootSpec) -> ClaimRecord:
        offer, shape = self._launch.offer, self._launch.offer.shape
        return ClaimRecord(
            node=boot["node"],
            tags=self._launch.tags | {"pool": offer.pool},
            market=offer.market,
            price=offer.price,
            disk_price=offer.disk_price,
            pins=self._pool.pins(offer.type, offer.market, offer.zone),
            size=[shape.gpus, shape.millicpus, shape.memory, shape.disk],
            lease_end=boot["lease_end"],
            drain_s=boot["drain_s"],
        )

    def _with_its_node(self, member: Holding, held: dict[str, Holding]) -> Holding:
        """Return the holding, after recording the node that its claim has got, if that is news."""
        claim, pod = member.claim, member.claim_pod
        if claim.record.host is not None or claim.record.released_at is not None:
            return member
        if pod and pod.node:
            claim = self._holdings.place(claim, pod, held)
        elif completed_at := claims.completed_at(claim.job):
            # The node came and went while no server was up, and its pod went with it.
            came_at = max(completed_at - claims.holds_node_s(self._pool), claim.job.created_at)
            claim = claim.note(self._holdings.api, host=_UNSEEN, started_at=came_at, is_ours=True)
        return replace(member, claim=claim)

    def _check_still_wanted(self, gang: Sequence[Holding]) -> None:
        for record in (member.claim.record for member in gang):
            if record.refusal:
                raise LaunchRefusedError(*record.refusal)
            if record.released_at is not None:
                raise LaunchRefusedError("no-capacity", "a node was released during its launch")
        if any(claims.completed_at(member.claim.job) for member in gang):
            raise LaunchRefusedError("no-capacity", "a node came while the server was away")
        boot = self._launch.boots[0]
        if not boot["lease_end"]:
            # No autoscaler calls a machine off, and its claim keeps it under the cap and budget.
            if any(map(self._is_on_its_way, gang)) and not self._has_waited_too_long(gang):
                raise LaunchPendingError("A node that is no longer needed is on its way.")
            raise LaunchRefusedError("expired", "its work no longer needs it")
        if time.time() >= boot["lease_end"] - boot["drain_s"]:
            # Without a cool-off, a short lease would be spent on the same sold-out offer again.
            cause: RefusalCause = "no-capacity" if gang else "expired"
            raise LaunchRefusedError(cause, "the lease ran out before the node was ready")

    def _have_come(self, gang: Sequence[Holding]) -> bool:
        """Return whether every claim has its node. Raise if one is wrong, or will not come."""
        now, arrived = time.time(), sum(bool(member.claim.record.host) for member in gang)
        for member in gang:
            if member.claim.record.host:
                self._check_node(member)
                continue
            self._check_autoscaler(member, now)
            if self._has_waited_too_long(gang):
                came = f"only {arrived} of the gang's {len(gang)} nodes came"
                raise LaunchRefusedError(
                    "no-capacity", f"{came} in {format_duration(self._pool.gang_wait)}"
                )
        return arrived == len(gang)

    def _has_waited_too_long(self, gang: Sequence[Holding]) -> bool:
        """Return whether one of the gang's nodes has been fit for work for `gang_wait`.

        A Node is listed minutes before its GPU driver is installed, and only then takes its claim.
        """
        fit_since = [
            (member.claim_pod and scheduled_at(member.claim_pod.status)) or started_at
            for member in gang
            if (started_at := member.claim.record.started_at) is not None
        ]
        return bool(fit_since) and time.time() > min(fit_since) + self._pool.gang_wait

    def _is_on_its_way(self, member: Holding) -> bool:
        """Return whether the autoscaler has agreed to bring a claim's node, and still may."""
        job, pod, pool = member.claim.job, member.claim_pod, self._pool
        is_late = time.time() > job.created_at + min(pool.provision_timeout, _UNWANTED_AWAITED_S)
        if is_late or member.claim.record.host or pod is None or not pod.live:
            return False
        return answers.has_agreed(self._said_about(member), pool.facts.events)

    def _said_about(self, member: Holding) -> dict[str, Json]:
        """Return the events about a claim's pod, or else its Job, by their reason and message."""
        job = member.claim.job
        events = self._holdings.events_about((member.claim_pod or job).uid, job.namespace)
        return answers.by_words(events)

    def _check_node(self, member: Holding) -> None:
        """Raise unless the claim's node is still there, and is the one that was priced."""
        record = member.claim.record
        host = self._holdings.node_now(record.host or "")
        if host is None or host.uid != record.host_uid:
            raise LaunchRefusedError("no-capacity", "a node ended during its launch")
        if problem := claims.mismatch(self._pool, record.pins, host.node):
            raise LaunchRefusedError("error", f"{problem}, so it was given no work")
        if claims.is_being_taken(host.node, member.link_pod):
            raise LaunchRefusedError("no-capacity", "a node was reclaimed during its launch")

    def _check_autoscaler(self, member: Holding, now: float) -> None:
        """Raise if a claim that has no node has waited too long, or has been turned down."""
        job, pod, pool = member.claim.job, member.claim_pod, self._pool
        stands_s = pool.provision_timeout * _REFUSAL_SHARE
        said = self._said_about(member)
        if pod is None:
            failures = [words for words in said if words.startswith("FailedCreate:")]
            if job.finished or (failures and now > job.created_at + stands_s):
                words = _brief(failures[-1]) if failures else "its claim's pod was deleted"
                raise LaunchRefusedError("quota" if "exceeded quota" in words else "error", words)
        last = answers.last_answer(said, pool.facts.events)
        if last.startswith(pool.facts.events.refuses):
            since = claims.moment_of(said[last]["metadata"]["creationTimestamp"])
            if now > since + stands_s:
                raise LaunchRefusedError("no-capacity", f"the autoscaler says {_brief(last)}")
        if now > job.created_at + pool.provision_timeout:
            waiting = condition(pod.status, "PodScheduled", "False") if pod else None
            why = f": {_brief(waiting.get('message', ''))}" if waiting else ""
            waited = format_duration(pool.provision_timeout)
            raise LaunchRefusedError("no-capacity", f"no node came in {waited}{why}")

    def _is_linked(self, member: Holding) -> bool:
        """Start a node's link, then free its GPUs, and return whether both have been done.

        In this order the node is never empty, so its autoscaler does not take it back.
        """
        record, link, pod = member.claim.record, member.link, member.link_pod
        if link is None:
            host = self._holdings.node_now(record.host or "")
            hostname = host.node.labels.get(HOSTNAME) if host else None
            self._create(self._jobs.link(record, hostname or record.host or ""))
            return False
        if pod and pod.phase == "Running":
            self._holdings.suspend(member.claim)
            return not (member.claim_pod and member.claim_pod.live)
        is_late = time.time() > link.created_at + self._pool.kubernetes.pull_timeout
        if is_late or link.finished or (pod and not pod.live):
            events = self._holdings.events_about((pod or link).uid, link.namespace)
            said = [event.get("message", "") for event in events if event.get("type") == "Warning"]
            for container in pod.status.get("containerStatuses", ()) if pod else ():
                said += [state.get("message", "") for state in container["state"].values()]
            why = _brief(next(filter(None, reversed(said)), "the cluster gives no reason"))
            raise LaunchRefusedError(
                "error", f"its link pod did not start: {why}. Check `supervisor_image`"
            )
        return False

    def _create(self, job: Json) -> None:
        try:
            self._holdings.api.create(path_of("jobs", self._namespace), job)
        except ApiError as error:
            if error.code not in (400, 403, 404, 422):
                raise
            cause: RefusalCause = "quota" if "exceeded quota" in str(error) else "error"
            raise LaunchRefusedError(cause, f"{error}. Run `burstlane doctor`") from None

    def _withdraw(self, refusal: LaunchRefusedError) -> LaunchRefusedError:
        """Release every member, and return the refusal with the nodes that have to be paid for."""
        held, undone = self._holdings.read(), []
        for member in (held[name] for name in self._names if name in held):
            member = self._with_its_node(member, held)
            claim = self._holdings.release(member, refusal=(refusal.cause, str(refusal)))
            if claim.record.host and not claim.record.came_late:
                undone.append(machine_of(claim.record, claim.job.created_at))
        return LaunchRefusedError(refusal.cause, str(refusal), undone)


def _brief(text: str) -> str:
    return " ".join(text.split())[:_MAX_WORDS]
