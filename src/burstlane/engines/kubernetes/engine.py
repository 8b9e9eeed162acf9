"""This module implements the engine Protocol for Kubernetes."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from burstlane.engines.engine import WIND_DOWN_S, Order, OrderRefusedError, Run
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import ApiError, KubernetesApi, path_of
from burstlane.engines.kubernetes.books import PodBooks
from burstlane.engines.kubernetes.checks import check_kubeadm, check_rights
from burstlane.engines.kubernetes.cluster import Cluster, KubernetesListing, Stopwatches
from burstlane.engines.kubernetes.credentials import sign_in
from burstlane.engines.kubernetes.devices import DeviceWatches, claim_template, claim_templates_path
from burstlane.engines.kubernetes.inventory import others_work, owned_nodes
from burstlane.engines.kubernetes.join_script import check_burst_pools, join_script
from burstlane.engines.kubernetes.manifests import Manifests, orders_of, secret_for
from burstlane.engines.kubernetes.native.adoption import Adoption
from burstlane.engines.kubernetes.native.intake import Intake, has_begun
from burstlane.engines.kubernetes.native.notes import Notes
from burstlane.engines.kubernetes.native.objects import NativeObject
from burstlane.engines.kubernetes.native.steering import Steering
from burstlane.engines.kubernetes.native.watches import NativeWatches
from burstlane.engines.kubernetes.objects import KubernetesJob, Pod, read_job
from burstlane.engines.kubernetes.outcomes import Outcomes, has_failed
from burstlane.engines.kubernetes.placement import PodPlacement
from burstlane.engines.kubernetes.pod_logs import read_output
from burstlane.engines.output import Output
from burstlane.model.api.doctor import CheckView
from burstlane.model.config.config import Config
from burstlane.model.config.kubernetes import KubernetesPool
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Offer
from burstlane.model.survey import MemberState, RentedNode, Survey
from burstlane.model.wire.nodes import StopReason

# No retry mends these: bad request, forbidden, no such namespace, too large and invalid.
_REFUSALS = (400, 403, 404, 413, 422)
# A supervisor reports its command's end a moment before its pod shows it. A failed pod is kept, so
# that moment is waited for: briefly while the rest of a gang runs on, and longer afterwards.
_PEER_FAILS_WITHIN_S, _POD_ENDS_WITHIN_S = 5, 20
_MAX_FAILED_KEPT = 100
_TIME_TO_LIVE = "ttlSecondsAfterFinished"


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
        native = NativeWatches(self._api, settings.all_kinds)
        devices = DeviceWatches(self._api, settings.gpu_driver)
        self._cluster = Cluster(self._api, self._marks, settings.gpu_resource, native, devices)
        self._placement = placement = PodPlacement(settings, self._marks)
        self._manifests = Manifests(config, self._marks, placement)
        self._steering, self._notes = Steering(self._api, native), Notes(self._api)
        self._adoption = Adoption(self._api, settings, self._marks, placement, self._steering)
        self._intake = Intake(config, pool, self._teams, native, self._steering, self._notes)
        self._books = PodBooks(settings, self._marks.owner, self._teams)
        self._stopwatches = Stopwatches()
        self._strays: set[str] = set()
        # These are the runs that the records wanted, for as long as their Jobs are there.
        self._once_wanted: set[str] = set()
        self._surveyed: KubernetesListing | None = None

    def survey(self, runs: Collection[Run]) -> Survey:
        self._stopwatches.next_look()
        seen, settings, placement = self._cluster.snapshot(), self._settings, self._placement
        outcomes = Outcomes(seen, settings, self._stopwatches, self._cluster.last_warning)
        states = {
            run.key: (self._adoption.states if run.adopted else self._states)(run, outcomes)
            for run in runs
        }
        self._surveyed, marked = seen, self._intake.jobs(seen)
        # An object's mark names its run until it is released as another, so its last pods count.
        ours = {native.annotations.get(marks.RUN, "") for native in self._intake.marked(seen)}
        theirs = {pod.uid for job in marked for pod in seen.pods_labelled(seen.marked[job.id])}
        seen = self._books.without_false_marks(seen, ours | states.keys() | seen.jobs.keys())
        own = placement.own_nodes(seen)
        return Survey(
            nodes=tuple(owned_nodes(seen, own, settings, placement.is_open, self._marks.owner)),
            runs={key: members for key, members in states.items() if members},
            rented={
                name: RentedNode(placement.is_open(node), node.allocatable.gpus)
                for name, node in seen.rented.items()
            },
            jobs=(*marked, *others_work(seen, own, settings, self._teams, theirs)),
            uses=self._books.uses(seen.pods, own),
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
        if job.finished or has_begun(pods_now()):
            return False
        if isinstance(job, NativeObject):
            # Deleting its pods ourselves would count against its retries.
            self._steering.hold_and_wait(job)
            return not has_begun(pods_now())
        self._delete_job(job)
        # A pod that is being deleted can't be scheduled, and the reply says whether it just was.
        scheduled = [self._delete_pod(pod, WIND_DOWN_S) for pod in pods_now()]
        return not any(scheduled)

    def stop(self, run: Run, reason: StopReason, grace_s: float) -> None:
        if run.adopted and reason == "cancelled":
            # Delete it whether or not it was released, unless its owner has resumed it by hand.
            native = self._steering.find(run.adopted)
            is_ours = native and (native.suspended or marks.RUN in native.annotations)
            if native and is_ours and not (native.finished or native.is_kueues):
                self._delete_job(native)
        elif isinstance(job := self._job_of(run), NativeObject):
            self._steering.hold(job)
        elif job and not job.finished:
            if not (reason == "peer" and self._shows_a_failure(run)):
                self._delete_job(job)
            for pod in self._cluster.pods_now(job.namespace, run.key):
                if not has_failed(pod):
                    self._delete_pod(pod, grace_s + WIND_DOWN_S)

    def join(self, node: str, offer: Offer) -> str:
        return join_script(self._config, self._api, self._marks, node, offer)

    def check_join(self, offer: Offer) -> list[CheckView]:
        return check_kubeadm(self._api, self._settings, offer)

    def examine(self) -> list[CheckView]:
        return check_rights(self._api, self._settings, self._marks.pool)

    def remove(self, node: str) -> None:
        seen = self._cluster.snapshot()
        if (found := seen.rented.get(node)) is None:
            return
        there = [
            pod for pod in seen.pods if pod.node == found.name and pod.owner == self._marks.owner
        ]
        for job in self._intake.marked(seen):
            # It is held first, so that the lost pod does not use up one of the Job's own retries.
            if any(pod.live and self._adoption.is_released_as(job, pod.run or "") for pod in there):
                with suppress(OrderRefusedError):  # It has ended meanwhile.
                    self._steering.hold_and_wait(job)
        self._api.delete(path_of("nodes", name=found.name))
        # No kubelet is left to confirm that they ended, and their Jobs would wait for it.
        for pod in there:
            if pod.live or pod.deleting:
                self._delete_pod(pod, 0)

    def tidy(self, runs: Collection[Run]) -> None:
        seen, wanted = self._cluster.snapshot(), {run.key for run in runs}
        released = {
            key: job
            for job in self._intake.marked(seen)
            if self._adoption.is_released_as(job, key := job.annotations.get(marks.RUN, ""))
            and not job.suspended
        }
        strays = (seen.jobs.keys() | released.keys()) - wanted
        self._once_wanted = wanted | (self._once_wanted & seen.jobs.keys())
        for key in strays & self._strays:
            if key in released:
                self._steering.hold(released[key])
            else:
                self._clear_away(key, seen)
        self._strays = strays
        kept = [job for job in seen.jobs.values() if _TIME_TO_LIVE in job.spec and not job.deleting]
        for job in sorted(kept, key=lambda job: -job.created_at)[_MAX_FAILED_KEPT:]:
            self._delete_job(job)
        if self._surveyed:  # Only a pool's own survey finds what to say and what to take.
            self._intake.announce_refusals()
            self._intake.take_from_namespaces(seen)

    def tell(self, notes: Mapping[str, str]) -> None:
        marked = self._surveyed.marked if self._surveyed else {}
        for name, words in notes.items():
            if name in marked:
                self._notes.tell(marked[name], words, refused=words.startswith("It stays held"))

    def output_sources(self, run: Run) -> Sequence[str]:
        return list(self._pods_with_output(run))

    def read_output(self, run: Run, source: str, cursor: str) -> Output:
        pod = self._pods_with_output(run).get(source)
        return read_output(self._api, pod, cursor) if pod else Output(b"", cursor)

    def release_held(self) -> Sequence[str]:
        """Release the held objects, and those on rented nodes too.

        The latter would wait for ever once the leases ran out.
        """
        seen, released, problems = self._cluster.snapshot(), [], []
        for native in self._intake.marked(seen):
            try:
                if native.suspended or self._adoption.is_on_rented_nodes(native):
                    self._adoption.let_go(native, seen)
                    released.append(native.id)
            except (BurstlaneError, KeyError, TypeError, ValueError) as error:
                # One that is malformed, or whose controller is away, must not hold up the rest.
                problems.append(f"{native.namespace}/{native.name}: {error}")
        if problems:
            first = f"The first is {problems[0]}"
            raise BurstlaneError(f"{len(released)} were released, and {len(problems)} not. {first}")
        return released

    def close(self) -> None:
        self._cluster.close()

    def _create(self, order: Order, seen: KubernetesListing) -> None:
        """Create the run's Job and then its Secret, skipping whatever an earlier try has made."""
        run, orders = order.run, orders_of(order)
        self._once_wanted.add(run.key)  # It may have ended before the next tidying.
        if (job := seen.jobs.get(run.key)) is None:
            namespace = self._settings.namespace_of(run.team)
            if self._manifests.claims_gpus(order, seen):
                template = claim_template(self._settings.gpu_driver, order.needs.gpus)
                self._api.create(claim_templates_path(namespace), template)
            path = path_of("jobs", namespace)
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
            job = self._steering.find(run.adopted)
            return job if job and self._adoption.is_released_as(job, run.key) else None
        known = self._cluster.snapshot().jobs.get(run.key)
        namespace = known.namespace if known else self._settings.namespace_of(run.team)
        return self._cluster.job_now(namespace, self._marks.job_name(run.key))

    def _pods_with_output(self, run: Run) -> dict[str, Pod]:
        """Return by uid the run's pods that have started on a node that answers, GPU pods first."""
        if (seen := self._surveyed) is None:
            return {}
        pods = seen.pods_by_run.get(run.key, ())
        return {
            pod.uid: pod
            for pod in sorted(pods, key=lambda pod: (-pod.requests.gpus, pod.name))
            if pod.phase != "Pending" and (node := seen.nodes.get(pod.node or "")) and node.ready
        }

    def _shows_a_failure(self, run: Run) -> bool:
        """Wait for one of the run's pods to stop running, and return whether it has failed."""
        deadline = time.monotonic() + _PEER_FAILS_WITHIN_S
        while self._settings.keep_failed:
            pods = self._cluster.snapshot().pods_by_run.get(run.key, ())
            running = sum(pod.phase == "Running" and not pod.deleting for pod in pods)
            if running < run.size or time.monotonic() > deadline:
                return any(map(has_failed, pods))
            time.sleep(0.2)
        return False

    def _clear_away(self, key: str, seen: KubernetesListing) -> None:
        """Delete a Job that no run wants or, if its pod has failed, have Kubernetes do so later."""
        job, pods, keep_s = (
            seen.jobs[key],
            seen.pods_by_run.get(key, ()),
            self._settings.keep_failed,
        )
        if job.deleting or _TIME_TO_LIVE in job.spec:
            return
        if keep_s and any(map(has_failed, pods)):
            later = {"spec": {_TIME_TO_LIVE: math.ceil(keep_s)}}
            self._api.patch(job.path, later)
            return
        # A pod that fails at once may report that before its kubelet has said that it runs.
        is_on_a_node = any(pod.live and pod.node for pod in pods)
        may_fail = keep_s and key in self._once_wanted and is_on_a_node
        if not may_fail or self._stopwatches.lasted("ending", key) >= _POD_ENDS_WITHIN_S:
            self._delete_job(job)

    def _delete_job(self, job: KubernetesJob) -> None:
        """Delete a Job in such a way that it stays listed until its pods have gone."""
        self._api.delete(job.path, propagationPolicy="Foreground", preconditions={"uid": job.uid})

    def _delete_pod(self, pod: Pod, grace_s: float) -> bool:
        """Delete a pod, and return whether it had been given a node."""
        path = path_of("pods", pod.namespace, pod.name)
        last = self._api.delete(path, gracePeriodSeconds=math.ceil(grace_s)) or {}
        return bool(pod.node or last.get("spec", {}).get("nodeName"))
