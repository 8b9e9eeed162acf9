"""A managed cluster's engine is the Kubernetes engine, held to the nodes that we have claimed."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from burstlane.engines.engine import Order, Run
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import ApiError, Json, KubernetesApi, path_of
from burstlane.engines.kubernetes.cluster import Cluster, KubernetesListing
from burstlane.engines.kubernetes.engine import KubernetesEngine
from burstlane.engines.kubernetes.manifests import MAIN, Manifests
from burstlane.engines.kubernetes.objects import (
    DEFAULT_CONTAINER,
    KubernetesNode,
    Pod,
    read_job,
    total,
)
from burstlane.engines.kubernetes.outcomes import Outcomes
from burstlane.engines.kubernetes.placement import HOSTNAME, PodPlacement
from burstlane.engines.kubernetes.watch import Watch
from burstlane.managed import claims
from burstlane.managed.claims import Claim, ClaimRecord
from burstlane.managed.copier import as_first_container, copiers_part
from burstlane.managed.node_jobs import spot_tolerations
from burstlane.model.config.config import Config
from burstlane.model.config.kubernetes import PREFIX, KubernetesPool
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Offer
from burstlane.model.providers.cluster_presets import UNDISTURBED
from burstlane.model.providers.managed import ManagedPool
from burstlane.model.survey import MemberState, Survey
from burstlane.model.wire.replica_urls import url_of
from burstlane.supervisor.network.link_pod import WORK_PORT

# A pod waits for its predecessor's to leave the node, which takes at most this long.
_QUEUED_S = 60
# The chart's NetworkPolicy shuts the pods with this label off from the internet.
_SEALED = f"{PREFIX}sealed"


class ClaimedCluster(Cluster):
    """This cluster's rented nodes are those that have a live claim. No label says so."""

    def __init__(self, api: KubernetesApi, ours: marks.Marks, gpu_resource: str) -> None:
        super().__init__(api, ours, gpu_resource)
        selector = {"labelSelector": f"{marks.OWNER}={ours.owner},{claims.CLAIM}"}
        self._claims = Watch(
            api, path_of("jobs"), selector, lambda job: claims.claim_in(read_job(job))
        )

    def held(self) -> dict[str, Claim]:
        return {claim.record.node: claim for claim in filter(None, self._claims.items())}

    def records(self) -> dict[str, ClaimRecord]:
        return {name: claim.record for name, claim in self.held().items()}

    def snapshot(self) -> KubernetesListing:
        self._claims.start()
        seen, rented = super().snapshot(), {}
        for name, record in self.records().items():
            if record.released_at is None and (node := seen.nodes.get(record.host or "")):
                rented[name] = replace(node, labels=node.labels | {marks.NODE: name})
        nodes = seen.nodes | {node.name: node for node in rented.values()}
        return replace(seen, nodes=nodes, rented=rented, marked={})

    def close(self) -> None:
        self._claims.close()
        super().close()


class _OnClaimedNodes(PodPlacement):
    """This holds a run's pods to the very nodes that were rented and checked for it."""

    def requirements(self, order: Order, seen: KubernetesListing) -> list[Json]:
        nodes = (seen.rented[name] for name in order.run.nodes)
        hosts = sorted(node.labels.get(HOSTNAME, node.name) for node in nodes)
        return [{"key": HOSTNAME, "operator": "In", "values": hosts}]


class _LeasedManifests(Manifests):
    """This builds Jobs that end with their nodes' leases, and reach home through the link pods."""

    def __init__(
        self, config: Config, ours: marks.Marks, pool: ManagedPool, cluster: ClaimedCluster
    ) -> None:
        super().__init__(config, ours, _OnClaimedNodes(pool.kubernetes, ours))
        self._managed, self._claimed = pool, cluster

    def job(self, order: Order, seen: KubernetesListing) -> Json:
        job, known = super().job(order, seen), self._claimed.held()
        held = [known[name] for name in order.run.nodes]
        records = [claim.record for claim in held]
        job["spec"]["activeDeadlineSeconds"] = claims.seconds_until(_drain_at(records), time.time())
        # It and its Secret go with the claims at the latest, even if no engine tidies them away.
        job["metadata"]["ownerReferences"] = [
            {"apiVersion": "batch/v1", "kind": "Job", "name": claim.job.name, "uid": claim.job.uid}
            for claim in held
        ]
        template = job["spec"]["template"]
        metadata, pod = template["metadata"], template["spec"]
        template["metadata"] = {
            "labels": metadata["labels"] | ({_SEALED: "true"} if order.restricted else {}),
            "annotations": metadata["annotations"] | UNDISTURBED | {DEFAULT_CONTAINER: MAIN},
        }
        pod["tolerations"] += spot_tolerations(self._managed)
        links = (
            f"{name}={url_of(link.status['podIP'], WORK_PORT)}"
            for name in order.run.nodes
            if (link := _link_pod(seen, name))
        )
        main = pod["containers"][0]
        main["env"].append({"name": "BURSTLANE_LINK_PODS", "value": " ".join(links)})
        requests = _requests(order, records, seen)
        # The link pod runs burstlane's image, so the node has it.
        for copier in map(as_first_container, pod.pop("initContainers", ())):
            part = copiers_part(requests)
            requests |= {name: requests[name] - amount for name, amount in part.items()}
            copier["resources"]["requests"] = _quantities(part)
            pod["containers"].insert(0, copier)
        main["resources"]["requests"] = _quantities({k: v for k, v in requests.items() if v})
        return job


class ManagedEngine(KubernetesEngine):
    """This engine has no nodes of its own, and adopts nothing. `Engine` describes its methods."""

    _cluster: ClaimedCluster

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        self._managed = managed = config.pool_as(pool, ManagedPool)
        # To the Kubernetes engine, this is a pool like any other, with these of its keys.
        keys = {key: getattr(managed, key) for key in ("kubernetes", "mounts", "cache")}
        usual = KubernetesPool.model_construct(engine="kubernetes", **keys)
        config = config.model_copy(update={"pools": {pool: usual}})
        super().__init__(pool, config, home, installation)
        self._cluster = ClaimedCluster(self._api, self._marks, managed.kubernetes.gpu_resource)
        self._manifests = _LeasedManifests(config, self._marks, managed, self._cluster)
        # These runs could not be started, and this is how they ended.
        self._unstarted: dict[str, MemberState] = {}
        # A pool that has had no work is not called. Strays end with their nodes meanwhile.
        self._is_in_use = False

    def survey(self, runs: Collection[Run]) -> Survey:
        self._stopwatches.next_look()
        if not runs:
            return Survey(())
        seen = self._cluster.snapshot()
        outcomes = Outcomes(seen, self._settings, self._stopwatches, self._cluster.last_warning)
        states = {}
        for run in runs:
            if run.key in self._unstarted:
                states[run.key] = (self._unstarted[run.key],) * run.size
            elif members := self._states(run, outcomes):
                states[run.key] = tuple(self._with_cause(run, one, seen) for one in members)
        return Survey((), states)

    def start(self, order: Order) -> None:
        """Check the run's nodes once more, and only then hand its orders to the cluster."""
        self._is_in_use = True
        seen, records, run = self._cluster.snapshot(), self._cluster.records(), order.run
        for name in run.nodes:
            if (record := records.get(name)) is None or record.host is None:
                raise BurstlaneError(f"The claim of node {name} has not been seen yet.")
            node, link = seen.rented.get(name), _link_pod(seen, name)
            is_linked = link is not None and "podIP" in link.status
            if node is None or not is_linked or claims.mismatch(self._managed, record.pins, node):
                # An earlier try may have made its Job, which then says how it ended.
                if self._job_of(run) is None:
                    self._unstarted[run.key] = MemberState("ended", stopped="lost")
                return
        try:
            super().start(order)
        except ApiError as error:
            if "exceeded quota" not in str(error):
                raise
            # At home it would wait for the quota. Here its nodes are being paid for meanwhile.
            self._unstarted[run.key] = MemberState("ended", error=str(error))

    def join(self, node: str, offer: Offer) -> str:
        """Return no script, as the autoscaler's nodes join by themselves."""
        return ""

    def tidy(self, runs: Collection[Run]) -> None:
        """Remove stray Jobs, and move the others' deadlines to where their nodes' leases end."""
        self._is_in_use |= bool(runs)
        if not self._is_in_use:
            return
        super().tidy(runs)
        keys = {run.key for run in runs}
        self._unstarted = {key: end for key, end in self._unstarted.items() if key in keys}
        jobs, records = self._cluster.snapshot().jobs, self._cluster.records()
        for run in runs:
            if run.key in jobs and all(name in records for name in run.nodes):
                drain_at = _drain_at([records[name] for name in run.nodes])
                claims.set_deadline(self._api, jobs[run.key], drain_at)

    def release_held(self) -> Sequence[str]:
        return ()

    def _with_cause(self, run: Run, member: MemberState, seen: KubernetesListing) -> MemberState:
        """Return a member's state, with what the leases and the nodes say of its end."""
        if member.state == "queued":
            if self._stopwatches.lasted("queued", run.key) < _QUEUED_S:
                return member
            if seen.pods_by_run.get(run.key):  # Somebody else's pod has taken its place.
                return MemberState("ended", stopped="lost")
            return MemberState("ended", error=f"the cluster made no pod for it: {member.detail}")
        if member.stopped not in ("preempted", "lost"):
            return member
        if claims.expired_at(seen.jobs.get(run.key)):
            return replace(member, stopped="lease")
        name = member.node or run.nodes[0]
        if claims.is_being_taken(seen.rented.get(name), _link_pod(seen, name, ended_too=True)):
            return replace(member, stopped="reclaimed")
        return member


def _link_pod(seen: KubernetesListing, node: str, *, ended_too: bool = False) -> Pod | None:
    name = claims.link_name(node)
    links = (pod for pod in seen.pods if pod.owner and pod.controller and pod.controller[1] == name)
    return next((pod for pod in links if pod.live or ended_too), None)


def _drain_at(records: Sequence[ClaimRecord]) -> float:
    """Return when work on these nodes is told to stop, so that it is gone when a lease ends."""
    return min(record.lease_end - record.drain_s for record in records)


def _requests(
    order: Order, records: Sequence[ClaimRecord], seen: KubernetesListing
) -> dict[str, int]:
    """Return a member's requests, cut by the share of each node that its system keeps.

    Work is packed by the size at which the cloud sells the machine, and all of it has to fit.
    """
    needs = order.needs
    wanted = {"cpu": needs.millicpus, "memory": needs.memory, "ephemeral-storage": needs.disk}
    requests = dict(wanted)
    for record in records:
        free = _free_for_work(seen.rented[record.node], seen.pods)
        for name, has, sold in zip(wanted, free, record.size[1:], strict=True):
            requests[name] = min(requests[name], wanted[name] * max(has, 0) // max(sold, 1))
    return requests


def _quantities(requests: dict[str, int]) -> Json:
    return {name: f"{amount}{'m' if name == 'cpu' else ''}" for name, amount in requests.items()}


def _free_for_work(node: KubernetesNode, pods: Sequence[Pod]) -> tuple[int, int, int]:
    """Return the thousandths of a core, the memory and the disk that a node has for our work."""
    kept = total(pod.requests for pod in pods if pod.node == node.name and pod.live and not pod.run)
    has = node.allocatable
    return has.millicpus - kept.millicpus, has.memory - kept.memory, node.disk
