"""This module implements the engine Protocol for Kubernetes."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from burstlane.engines.engine import WIND_DOWN_S, Order, OrderRefusedError, Run
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.adoption import Adoption, is_on_rented_nodes
from burstlane.engines.kubernetes.api import ApiError, KubernetesApi, path_of
from burstlane.engines.kubernetes.cluster import Cluster, KubernetesListing, Stopwatches
from burstlane.engines.kubernetes.credentials import sign_in
from burstlane.engines.kubernetes.inventory import others_work, owned_nodes
from burstlane.engines.kubernetes.join_script import check_burst_pools, join_script
from burstlane.engines.kubernetes.manifests import Manifests, orders_of, secret_for
from burstlane.engines.kubernetes.objects import KubernetesJob, Pod, read_job
from burstlane.engines.kubernetes.outcomes import Outcomes
from burstlane.engines.kubernetes.placement import PodPlacement
from burstlane.model.config.config import Config
from burstlane.model.config.kubernetes import KubernetesPool
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Offer
from burstlane.model.survey import MemberState, RentedNode, Survey
from burstlane.model.wire.nodes import StopReason

# No retry mends these: bad request, forbidden, no such namespace, too large and invalid.
_REFUSALS = (400, 403, 404, 413, 422)


class KubernetesEngine:
    """This engine runs each attempt as an indexed Job. `Engine` describes its methods."""

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        check_burst_pools(config, pool)
        self._config, self._marks = config, marks.Marks(installation, pool)
        settings = self._settings = config.pool_as(pool, KubernetesPool).kubernetes
        self._teams: dict[str, list[str]] = defaultdict(list)  # by namespace
        for team in config.team_names:
            self._teams[settings.namespace_of(team)].append(team)
        self._api = KubernetesApi(partial(sign_in, settings.kubeconfig, settings.context))
        self._cluster = Cluster(self._api, self._marks, settings.gpu_resource)
        self._placement = placement = PodPlacement(settings, self._marks)
        self._manifests = Manifests(config, self._marks, placement)
        self._adoption = Adoption(self._cluster, config, self._marks, placement, self._teams)
        self._stopwatches = Stopwatches()
        self._strays: set[str] = set()

    def survey(self, runs: Collection[Run]) -> Survey:
        self._stopwatches.next_look()
        seen, settings, placement = self._cluster.snapshot(), self._settings, self._placement
        outcomes = Outcomes(seen, settings, self._stopwatches, self._cluster.last_warning)
        states = {
            run.key: (self._adoption.states if run.adopted else self._states)(run, outcomes)
            for run in runs
        }
        own, marked = placement.own_nodes(seen), list(self._adoption.marked(seen))
        others = others_work(seen, own, settings, self._teams, {job.uid for job in marked})
        return Survey(
            nodes=tuple(owned_nodes(seen, own, settings, placement.is_open, self._marks.owner)),
            runs={key: members for key, members in states.items() if members},
            rented={
                name: RentedNode(placement.is_open(node), node.allocatable.gpus)
                for name, node in seen.rented.items()
            },
            jobs=(*map(self._adoption.describe, marked), *others),
        )

    def start(self, order: Order) -> None:
        seen = self._cluster.snapshot()
        try:
            (self._adoption.release if order.run.adopted else self._create)(order, seen)
        except ApiError as error:
            if error.code not in _REFUSALS or "exceeded quota" in str(error):
                raise
            fix = f" Give team {order.run.team!r} its namespace, through the chart's `teams`."
            lacking = error.code == 404 or "cannot create resource" in str(error)
            raise OrderRefusedError(f"{error}.{fix if lacking else ''}") from None

    def withdraw(self, run: Run) -> bool:
        if (job := self._job_of(run)) is None:
            return True
        pods_now = partial(self._cluster.pods_now, job.namespace, run.key)
        if job.finished or any(pod.node for pod in pods_now()):
            return False
        if run.adopted:
            # Deleting its pods ourselves would count against the Job's retries.
            self._adoption.hold_and_wait(job)
            return not any(pod.node for pod in pods_now())
        self._delete_job(job)
        # A pod that is being deleted can't be scheduled, and the reply says whether it just was.
        scheduled = [self._delete_pod(pod, WIND_DOWN_S) for pod in pods_now()]
        return not any(scheduled)

    def stop(self, run: Run, reason: StopReason, grace_s: float) -> None:
        if run.adopted and reason == "cancelled":
            # Delete it whether or not it was released, unless its owner has resumed it by hand.
            job = self._adoption.find(run.adopted)
            if job and not job.finished and (job.suspended or marks.RUN in job.annotations):
                self._delete_job(job)
        elif (job := self._job_of(run)) and run.adopted:
            self._adoption.hold(job)
        elif job and not job.finished:
            self._delete_job(job)
            for pod in self._cluster.pods_now(job.namespace, run.key):
                self._delete_pod(pod, grace_s + WIND_DOWN_S)

    def join(self, node: str, offer: Offer) -> str:
        return join_script(self._config, self._api, self._marks, node, offer)

    def remove(self, node: str) -> None:
        seen = self._cluster.snapshot()
        if (found := seen.rented.get(node)) is None:
            return
        there = [
            pod for pod in seen.pods if pod.node == found.name and pod.owner == self._marks.owner
        ]
        for job in self._adoption.marked(seen):
            # It is held first, so that the lost pod does not use up one of the Job's own retries.
            if any(pod.live and self._adoption.is_released_as(job, pod.run or "") for pod in there):
                with suppress(OrderRefusedError):  # It has ended meanwhile.
                    self._adoption.hold_and_wait(job)
        self._api.delete(path_of("nodes", name=found.name))
        # No kubelet is left to confirm that they ended, and their Jobs would wait for it.
        for pod in there:
            if pod.live or pod.deleting:
                self._delete_pod(pod, 0)

    def tidy(self, runs: Collection[Run]) -> None:
        seen, wanted = self._cluster.snapshot(), {run.key for run in runs}
        released = {
            key: job
            for job in self._adoption.marked(seen)
            if self._adoption.is_released_as(job, key := job.annotations.get(marks.RUN, ""))
            and not job.suspended
        }
        strays = (seen.jobs.keys() | released.keys()) - wanted
        for key in strays & self._strays:
            if key in released:
                self._adoption.hold(released[key])
            elif not seen.jobs[key].deleting:
                self._delete_job(seen.jobs[key])
        self._strays = strays

    def release_held(self) -> Sequence[str]:
        """Release the held Jobs, and those on rented nodes too.

        The latter would wait for ever once the leases ran out.
        """
        marked = self._adoption.marked(self._cluster.snapshot())
        held = [job for job in marked if job.suspended or is_on_rented_nodes(job)]
        for job in held:
            self._adoption.let_go(job)
        return [job.id for job in held]

    def close(self) -> None:
        self._cluster.close()

    def _create(self, order: Order, seen: KubernetesListing) -> None:
        """Create the run's Job and then its Secret, skipping whatever an earlier try has made."""
        run, orders = order.run, orders_of(order)
        if (job := seen.jobs.get(run.key)) is None:
            path = path_of("jobs", self._settings.namespace_of(run.team))
            made = self._api.create(path, self._manifests.job(order, seen))
            job = read_job(made) if made else self._job_of(run)
        if job is None:
            raise BurstlaneError("Its Job was deleted as it was made.")
        pods = seen.pods_by_run.get(run.key, ())
        if not job.deleting and all(pod.phase == "Pending" for pod in pods):
            self._api.create(path_of("secrets", job.namespace), secret_for(job, orders))

    def _states(self, run: Run, outcomes: Outcomes) -> tuple[MemberState, ...] | None:
        """Return the state of each member of a run, or None if the cluster has no trace of it."""
        seen = outcomes.seen
        job = seen.jobs.get(run.key) or self._job_of(run)
        pods = seen.pods_by_run.get(run.key, [])
        if (
            job
            and len(pods) < run.size
            and (job.deleting or job.finished or job.status.get("failed"))
        ):
            # The pods' watch may be behind the Jobs', and a pod that it lacks would count as lost.
            pods = self._cluster.pods_now(job.namespace, run.key)
        if job and len(pods) < run.size:
            # A pod that has vanished counts as lost, unless it ended on a node that is still well.
            for pod in self._cluster.deleted_pods(run.key):
                if (node := seen.nodes.get(pod.node or "")) and node.ready:
                    pods = [*pods, pod]
        if job:
            pods = [pod for pod in pods if pod.controller and pod.controller[2] == job.uid]
        return outcomes.of_run(run, job, pods) if job or pods else None

    def _job_of(self, run: Run) -> KubernetesJob | None:
        """Return the run's Job straight from the API server, or None if it has none."""
        if run.adopted:
            job = self._adoption.find(run.adopted)
            return job if job and self._adoption.is_released_as(job, run.key) else None
        known = self._cluster.snapshot().jobs.get(run.key)
        namespace = known.namespace if known else self._settings.namespace_of(run.team)
        return self._cluster.job_now(namespace, self._marks.job_name(run.key))

    def _delete_job(self, job: KubernetesJob) -> None:
        """Delete a Job in such a way that it stays listed until its pods have gone."""
        path = path_of("jobs", job.namespace, job.name)
        self._api.delete(path, propagationPolicy="Foreground", preconditions={"uid": job.uid})

    def _delete_pod(self, pod: Pod, grace_s: float) -> bool:
        """Delete a pod, and return whether it had been given a node."""
        path = path_of("pods", pod.namespace, pod.name)
        last = self._api.delete(path, gracePeriodSeconds=math.ceil(grace_s)) or {}
        return bool(pod.node or last.get("spec", {}).get("nodeName"))
