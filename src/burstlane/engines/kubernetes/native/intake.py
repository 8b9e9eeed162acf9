"""This module decides which native objects are this pool's to adopt, and says why not the rest."""

import time
from collections.abc import Iterator, Mapping, Sequence

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import ApiError
from burstlane.engines.kubernetes.cluster import KubernetesListing
from burstlane.engines.kubernetes.native.description import Describer
from burstlane.engines.kubernetes.native.notes import Notes
from burstlane.engines.kubernetes.native.objects import NativeObject
from burstlane.engines.kubernetes.native.steering import KUEUES, Steering
from burstlane.engines.kubernetes.native.watches import NativeWatches
from burstlane.engines.kubernetes.objects import Pod
from burstlane.model.config.config import Config
from burstlane.model.config.kubernetes import KubernetesPool
from burstlane.model.errors import InputError, near_miss
from burstlane.model.survey import NativeJob

_OPT_OUT = "false"
# A controller or the scheduler gets this long to do its part for a new object.
_SETTLING_S = 3
_MAX_TAKEN_AT_ONCE = 50


class Intake:
    """This class sorts the marked objects, and marks those that wait in a namespace that is."""

    def __init__(
        self,
        config: Config,
        pool_name: str,
        teams: Mapping[str, list[str]],
        watches: NativeWatches,
        steering: Steering,
        notes: Notes,
    ) -> None:
        self._config, self._teams = config, teams
        self._watches, self._steering, self._notes = watches, steering, notes
        pool = config.pool_as(pool_name, KubernetesPool)
        rents = any(name != pool_name == config.engine_pool(name) for name in config.pools)
        self._describer = Describer(pool, teams, rents)
        cluster = pool.kubernetes.kubeconfig, pool.kubernetes.context
        self._pools = [
            name
            for name, other in config.pools_of(KubernetesPool).items()
            if (other.kubernetes.kubeconfig, other.kubernetes.context) == cluster
        ]
        self._is_first = self._pools[0] == pool_name
        self._label_values = {pool_name, *(["true"] if self._is_first else [])}
        # These are TrainJobs' JobSets, by the TrainJob's uid. Their pods' sizes never change.
        self._jobsets: dict[str, NativeObject] = {}
        self._asked_about: set[str] = set()
        self._refusals: list[tuple[NativeObject, str]] = []

    def marked(self, seen: KubernetesListing) -> Iterator[NativeObject]:
        """Yield the unfinished objects that are handed to this pool, and are theirs to hand."""
        for native in seen.marked.values():
            is_ours = self._is_addressed(native) and not self._obstacle(native)
            if is_ours and not (native.finished or native.deleting):
                yield native

    def jobs(self, seen: KubernetesListing) -> list[NativeJob]:
        """Return the marked objects as jobs, and note why any of them can't be one."""
        self._jobsets = {uid: self._jobsets[uid] for uid in self._asked_about & {*self._jobsets}}
        self._asked_about, self._refusals, jobs = set(), [], list[NativeJob]()
        parents = {native.uid for native in seen.marked.values()}
        for native in seen.marked.values():
            # Controllers copy their object's labels to what they make.
            is_copy = native.controller is not None and native.controller[2] in parents
            if native.finished or native.deleting or is_copy:
                continue
            try:
                jobs += filter(None, [self._as_job(native, seen)])
            except InputError as error:
                self._refusals.append((native, str(error)))
            else:
                if self._runs_by_itself(native):
                    words = "It is not suspended, so it runs by itself and is only metered."
                    fix = f"To hand it over, create it with `{native.kind.suspend}: true`."
                    self._refusals.append((native, f"{words} {fix}"))
        return jobs

    def announce_refusals(self) -> None:
        for native, words in self._refusals:
            self._notes.tell(native, words, refused=True)

    def take_from_namespaces(self, seen: KubernetesListing) -> None:
        """Mark and suspend what waits in the namespaces that have opted in.

        Whatever the cluster could start at once is left to run, so that no work is lost.
        """
        opted = {
            namespace: value
            for namespace, value in self._watches.namespaces().items()
            if value in self._label_values
            and any(map(self._config.enforces, self._teams.get(namespace, ())[:1]))
        }
        waiting = [
            native
            for native in (self._watches.unmarked() if opted else ())
            if native.namespace in opted and self._is_waiting(native, seen)
        ]
        for native in waiting[:_MAX_TAKEN_AT_ONCE]:
            try:
                self._steering.hold(native, opted[native.namespace])
            except ApiError as error:
                self._notes.tell(native, f"It could not be suspended. {error}", refused=True)

    def _is_waiting(self, native: NativeObject, seen: KubernetesListing) -> bool:
        """Return whether an unmarked object could be adopted, and has not begun."""
        # Any other controller may have plans of its own for what it has made.
        is_free = native.controller is None or native.controller[0] == "CronJob"
        if not is_free or native.is_kueues:
            return False
        if native.suspended:
            waits = not native.edited  # One that was suspended later has been paused on purpose.
        else:
            pods = seen.pods_labelled(native)
            is_stuck = any(pod.live and pod.unschedulable for pod in pods)
            waits = is_stuck and not has_begun(pods) and not native.status.get("succeeded")
        try:
            return waits and self._described(native, seen) is not None
        except InputError:
            return False

    def _as_job(self, native: NativeObject, seen: KubernetesListing) -> NativeJob | None:
        """Return a marked object as a job, or None if it is not for this pool to judge now."""
        value, known = native.labels[marks.ADOPT], ("true", _OPT_OUT, *self._pools)
        if self._is_first and value not in known:
            raise InputError(f"The label {marks.ADOPT} is {value!r}. {near_miss(value, known)}")
        if not self._is_addressed(native):
            return None
        if obstacle := self._obstacle(native):
            raise InputError(obstacle)
        return self._described(native, seen)

    def _described(self, native: NativeObject, seen: KubernetesListing) -> NativeJob | None:
        self._asked_about.add(native.uid)
        is_new = time.time() - native.created_at < _SETTLING_S
        holder = self._jobsets.get(native.uid) or self._steering.with_templates(native)
        if holder is None:
            if is_new:
                return None
            raise InputError("It has no JobSet. Check its runtime, and that Trainer is running.")
        if holder is not native:
            self._jobsets[native.uid] = holder
        return self._describer.describe(native, holder, seen)

    def _is_addressed(self, native: NativeObject) -> bool:
        return native.labels[marks.ADOPT] in self._label_values

    def _runs_by_itself(self, native: NativeObject) -> bool:
        is_untouched = not native.suspended and marks.RUN not in native.annotations
        return is_untouched and self._is_addressed(native)

    def _obstacle(self, native: NativeObject) -> str | None:
        """Return why burstlane must not touch a marked object, or None if it may."""
        if native.is_kueues:
            return f"{KUEUES} Remove one of the two labels."
        if native.controller and native.controller[0] in self._watches.kinds:
            kind, name, _ = native.controller
            return f"It is part of {kind} {name}, and is never adopted alone. Mark the {kind}."
        if native.namespace not in self._teams:
            return (
                f"Namespace {native.namespace} is no team's. Create it in your team's namespace, "
                "or have this one listed in the pool's `kubernetes.namespaces`."
            )
        return None


def has_begun(pods: Sequence[Pod]) -> bool:
    """Return whether an object's pods have nodes. With GPU pods among them, only those count.

    A Ray head finds room at once, and does no work until its workers do.
    """
    return any(pod.node for pod in [pod for pod in pods if pod.requests.gpus] or pods)
