"""This module works out what became of a run's pods, and whose fault that is.

The user's failure is an `error` or an exit code, and is not restarted. The node's is `stopped`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from burstlane.engines.engine import Run
from burstlane.engines.kubernetes.api import Json
from burstlane.engines.kubernetes.cluster import KubernetesListing, Stopwatches
from burstlane.engines.kubernetes.manifests import COPIER
from burstlane.engines.kubernetes.objects import KubernetesJob, Pod, condition
from burstlane.model.config.kubernetes import KubernetesSettings
from burstlane.model.survey import MemberState

_MAX_WORDS = 500
# This is long enough for the Job controller to make a pod, or the kubelet to begin on one.
_SETTLING_S = 3
# This means SIGTERM, as from a draining node. If the command exits so, its supervisor says.
_TERMINATED = 143
_HOPELESS = {"InvalidImageName", "ErrImageNeverPull"}
_PULLING = {"ErrImagePull", "ImagePullBackOff"}
_UNSTARTABLE = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}
_NO_SUCH_IMAGE = re.compile(r"not found|manifest unknown|access denied|unauthorized", re.IGNORECASE)
_NO_SUCH_CLAIM = re.compile(r'persistentvolumeclaim "[^"]*" not found')
_OVER_OWN_LIMIT = re.compile(r"exceeds the (total )?limit|exceeded its local ephemeral storage")
_POLICY_REFUSAL = re.compile(r"PodSecurity|denied (the )?request|is invalid|must specify|maximum")


@dataclass(frozen=True)
class Outcomes:
    """This class judges pods by one listing, and by how long each problem has lasted."""

    seen: KubernetesListing
    settings: KubernetesSettings
    stopwatches: Stopwatches
    last_warning: Callable[[KubernetesJob | Pod], str]

    def of_run(
        self, run: Run, job: KubernetesJob | None, pods: Sequence[Pod]
    ) -> tuple[MemberState, ...]:
        """Return each rank's state. Members stop waiting if their gang can't be completed."""
        by_rank = {pod.rank: pod for pod in sorted(pods, key=lambda pod: -pod.created_at)}
        states = [
            self.of_pod(by_rank[rank]) if rank in by_rank else self.without_pod(job)
            for rank in range(run.size)
        ]
        waiting = sum(state.state == "queued" for state in states)
        if waiting and self.lost_a_rented_node(run):
            states = _give_up_waiting(states, MemberState("ended", stopped="lost"))
        elif 0 < waiting < run.size and self._outlasts(self.settings.gang_timeout, "gang", run.key):
            # Two half-placed gangs would hold each other's nodes for ever.
            states = _give_up_waiting(states, MemberState("ended", stopped="preempted"))
        if any(state.error or (state.code and not state.stopped) for state in states):
            # The Job controller ends the others, which must not pass for a reason to restart.
            states = [
                replace(state, stopped="peer") if state.stopped else state for state in states
            ]
        return tuple(states)

    def of_pod(self, pod: Pod) -> MemberState:
        return replace(self._state_of(pod), pod=f"{pod.namespace}/{pod.name}")

    def _state_of(self, pod: Pod) -> MemberState:
        node = self.seen.our_name(pod.node)
        if not pod.live:
            return replace(_ending(pod), node=node)
        if pod.node is None:
            return self._unscheduled(pod)
        if self.is_lost(pod.node):
            return MemberState("ended", node, stopped="lost")
        if pod.phase == "Pending" and not pod.deleting and (error := self._cannot_start(pod)):
            return MemberState("ended", node, error=error)
        return MemberState("running", node)

    def without_pod(self, job: KubernetesJob | None) -> MemberState:
        """Return the state of a member whose Job has no pod for it."""
        if job is None or job.deleting or job.finished or condition(job.status, "FailureTarget"):
            return MemberState("ended", stopped="lost")
        if job.suspended:
            return MemberState("queued", detail="its Job is suspended")
        waited = self._outlasts(_SETTLING_S, "no pod", job.uid)
        why = _brief(self.last_warning(job)) if waited else ""
        if _POLICY_REFUSAL.search(why):
            return MemberState("ended", error=f"the cluster refuses its pod: {why}")
        return MemberState("queued", detail=why)

    def is_lost(self, name: str) -> bool:
        """Return whether a node has gone, or has not been ready for `node_timeout`.

        This is not left to eviction, which Kubernetes pauses when many nodes fail at once.
        """
        if (node := self.seen.nodes.get(name)) is None:
            # The pods' watch may be ahead of the nodes'.
            return self._outlasts(1, "no node", name)
        return not node.ready and self._outlasts(self.settings.node_timeout, "not ready", name)

    def lost_a_rented_node(self, run: Run) -> bool:
        rented = self.seen.rented
        return any(name not in rented or self.is_lost(rented[name].name) for name in run.nodes)

    def _unscheduled(self, pod: Pod) -> MemberState:
        if pod.deleting:
            return MemberState("ended", stopped="preempted")
        why = _brief((condition(pod.status, "PodScheduled", "False") or {}).get("message", ""))
        claim = _NO_SUCH_CLAIM.search(why)
        if claim and self._outlasts(self.settings.pull_timeout, "claim", pod.uid):
            return MemberState("ended", error=f"{claim[0]}. Create it in {pod.namespace}.")
        return MemberState("queued", detail=why)

    def _cannot_start(self, pod: Pod) -> str | None:
        """Return why a pending pod will never start, or None if it still may."""
        limit_s = self.settings.pull_timeout
        for container in _containers(pod):
            waiting = container.get("state", {}).get("waiting", {})
            reason, said = waiting.get("reason"), _brief(waiting.get("message", ""))
            if reason in _HOPELESS | _PULLING:
                sure = reason in _HOPELESS or _NO_SUCH_IMAGE.search(said)
                if sure or self._outlasts(limit_s, "image", pod.uid):
                    return f"bad image {container.get('image')!r}: {said or reason}"
            if reason in _UNSTARTABLE and self._outlasts(limit_s, "container", pod.uid):
                return f"its container could not be made: {said or reason}"
        no_sandbox = condition(pod.status, "PodReadyToStartContainers", "False")
        overdue = no_sandbox and self._outlasts(limit_s, "sandbox", pod.uid)
        # A slow download also keeps this condition false, but warns of nothing.
        why = _brief(self.last_warning(pod)) if overdue else ""
        return f"its pod could not be set up: {why}" if why else None

    def _outlasts(self, limit_s: float, *problem: str) -> bool:
        return self.stopwatches.lasted(*problem) >= limit_s


def has_failed(pod: Pod) -> bool:
    """Return whether a pod has ended by a failure of its own, and not by its node's."""
    return pod.phase == "Failed" and not pod.deleting and not _ending(pod).stopped


def _ending(pod: Pod) -> MemberState:
    """Return how a finished pod ended: by its own failure, by preemption, or with its node."""
    if pod.phase == "Succeeded":
        return MemberState("ended", code=0)
    reason, said = pod.status.get("reason"), _brief(pod.status.get("message", ""))
    if reason == "Evicted" and _OVER_OWN_LIMIT.search(said):
        return MemberState("ended", error=f"out of disk: {said}")
    if reason == "DeadlineExceeded":
        return MemberState("ended", stopped="timeout")
    if pod.deleting or reason == "Evicted" or condition(pod.status, "DisruptionTarget"):
        return MemberState("ended", stopped="preempted")
    for container in _containers(pod):
        end = container.get("state", {}).get("terminated", {})
        code, how, words = end.get("exitCode"), end.get("reason"), end.get("message", "")
        # With a reason of its own, the pod was turned away or shut down by its node.
        if not code or reason or how in ("ContainerStatusUnknown", "Unknown"):
            continue
        if how == "OOMKilled":
            return MemberState("ended", code=code, error="out of memory. Ask for more `memory`.")
        if how in ("StartError", "ContainerCannotRun"):
            if _copier_began_after(pod, end.get("finishedAt")):
                continue
            return MemberState("ended", error=f"its container could not start: {_brief(words)}")
        if container["name"] == COPIER:
            return MemberState("ended", error=f"the supervisor was not copied: {_brief(words)}")
        if code == _TERMINATED:
            return MemberState("ended", stopped="preempted")
        # Only the supervisor writes the termination message, so that is its own crash.
        return MemberState("ended", code=min(code, 255), error=_last_line(words))
    return MemberState("ended", stopped="lost")


def _give_up_waiting(states: list[MemberState], instead: MemberState) -> list[MemberState]:
    return [instead if state.state == "queued" else state for state in states]


def _containers(pod: Pod) -> list[Json]:
    """Return the containers' statuses, with the copier's first, since the others depend on it."""
    found = [*pod.status.get("initContainerStatuses", ()), *pod.status.get("containerStatuses", ())]
    return sorted(found, key=lambda container: container.get("name") != COPIER)


def _copier_began_after(pod: Pod, timestamp: str | None) -> bool:
    """Return whether the node got burstlane's image only after it had tried to run the command."""
    first = _containers(pod)[0]
    began = first.get("state", {}).get("terminated", {}).get("startedAt")
    return bool(first["name"] == COPIER and began and timestamp and began > timestamp)


def _brief(text: str) -> str:
    return " ".join(text.split())[:_MAX_WORDS]


def _last_line(text: str) -> str | None:
    return _brief(text.strip().rpartition("\n")[2]) or None
