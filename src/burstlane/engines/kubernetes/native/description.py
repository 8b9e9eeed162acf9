"""This module says what a native object needs, and whether it can be adopted at all."""

from collections.abc import Mapping, Sequence

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import Json
from burstlane.engines.kubernetes.cluster import KubernetesListing
from burstlane.engines.kubernetes.gpu_kinds import gpus_named, gpus_of_node, model_labels
from burstlane.engines.kubernetes.native.objects import NativeObject, PodGroup
from burstlane.engines.kubernetes.native.steering import original_scheduling
from burstlane.engines.kubernetes.objects import PodResources, other_gpus_of, requests_of
from burstlane.engines.kubernetes.packing import kept_apart, packings
from burstlane.engines.kubernetes.placement import REQUIRED
from burstlane.engines.kubernetes.volumes import innermost
from burstlane.model.config.kubernetes import PREFIX, KubernetesPool
from burstlane.model.errors import InputError
from burstlane.model.gpus import Gpus
from burstlane.model.survey import NativeJob

_OUR_ANNOTATIONS = (marks.OWNER, marks.RUN, marks.ORIGINAL)
_PORTABLE_VOLUMES = {"emptyDir", "configMap", "secret", "projected", "downwardAPI", "image"}
_TRUE_OF_ANY_NODE = {"kubernetes.io/os": "linux"}


class Describer:
    """This class turns one pool's native objects into the jobs that the control loop knows."""

    def __init__(self, pool: KubernetesPool, teams: Mapping[str, list[str]], rents: bool) -> None:
        """`teams` is by namespace, and `rents` says whether any burst pool joins this one."""
        self._pool, self._settings, self._teams, self._rents = pool, pool.kubernetes, teams, rents

    def describe(
        self, native: NativeObject, holder: NativeObject, seen: KubernetesListing
    ) -> NativeJob:
        """Return the object as a job. Raises InputError, with words for its owner, if it is none.

        `holder` is the object with its pod templates.
        """
        for test, words in native.kind.refused.items():
            if native.passes_any([test]):
                raise InputError(words)
        try:
            return self._describe(native, holder, seen)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError):
            # The API server checks little of a custom resource whose schema is loose.
            raise InputError("Its pod templates can't be read. Check them.") from None

    def _describe(
        self, native: NativeObject, holder: NativeObject, seen: KubernetesListing
    ) -> NativeJob:
        if not (groups := holder.groups()):
            raise InputError("It has no pod template where the table of kinds expects one.")
        originals = original_scheduling(native, groups)
        if self._rents and not native.kind.affinity and any(map(_may_stray, originals)):
            raise InputError(
                f"It tolerates the taint of rented nodes, and nothing else can keep a "
                f"{native.kind_name} off them. Name a key in each toleration."
            )
        needs = [self._requests(native, group, seen) for group in groups]
        selector = self._gpu_selector(groups, needs, originals)
        counts = [*zip((group.pods for group in groups), needs, strict=True)]
        widest, *tighter = packings(
            counts,
            lambda number: self._gpus(number, selector, seen),
            kept_apart(zip((group.spec for group in groups), needs, strict=True)),
        )
        keys = self._placement_keys(native, holder, groups, originals) | {
            name.removeprefix(PREFIX): value
            for name, value in native.annotations.items()
            if name.startswith(PREFIX) and name not in _OUR_ANNOTATIONS
        }
        # Anybody can write an annotation. The namespace says whose budget it is.
        teams, named = self._teams[native.namespace], keys.pop("team", None)
        runs = any(pod.node and pod.live for pod in seen.pods_labelled(native))
        limit = native.value_at(native.kind.time_limit) if native.kind.time_limit else None
        return NativeJob(
            id=native.id,
            name=native.name,
            state="held" if native.suspended else "running" if runs else "queued",
            submitted_at=native.created_at,
            team=named if named in teams else teams[0],
            **widest._asdict(),
            packings=tuple(tighter),
            total_gpus=sum(pods * each.gpus for pods, each in counts) or None,
            time_limit_s=float(limit) if limit else None,
            keys=keys,
        )

    def _requests(
        self, native: NativeObject, group: PodGroup, seen: KubernetesListing
    ) -> PodResources:
        """Return what one of the group's pods asks for, with the GPUs of its resource claims."""
        asked = requests_of(group.spec, self._settings.gpu_resource)
        claimed = 0
        for claim in group.spec.get("resourceClaims") or ():
            name = claim.get("resourceClaimTemplateName") or claim.get("resourceClaimName")
            gpus = seen.gpus_by_claim.get((native.namespace, name))
            if gpus is None:
                raise InputError(f"Its pods claim {name!r}, which its namespace lacks. Create it.")
            claimed += gpus
        return asked._replace(gpus=asked.gpus + claimed)

    def _gpu_selector(
        self, groups: Sequence[PodGroup], needs: Sequence[PodResources], originals: Sequence[Json]
    ) -> Mapping[str, str]:
        """Return the node selector that names the GPU model, which any of the groups may have."""
        by_model = {}
        for index in sorted(range(len(groups)), key=lambda index: needs[index].gpus):
            selector = originals[index]["nodeSelector"] or {}
            model = gpus_named(needs[index].gpus, selector, self._settings).model
            if model and groups[index].pods:
                by_model[model] = selector
        if len(by_model) > 1:
            raise InputError(
                f"Its groups ask for different GPUs ({', '.join(sorted(by_model))}), and it can be "
                "given nodes of only one kind. Name one model, or make an object for each."
            )
        return next(iter(by_model.values()), {})

    def _gpus(self, number: int, selector: Mapping[str, str], seen: KubernetesListing) -> Gpus:
        """Return that many GPUs, of the kind that the node selector picks out."""
        named = gpus_named(number, selector, self._settings)
        picked = (node for node in seen.nodes.values() if selector.items() <= node.labels.items())
        if named.model and (node := next(picked, None)):
            found = gpus_of_node(number, node, self._settings)
            return found if found.share < 1 else named
        return named

    def _placement_keys(
        self,
        native: NativeObject,
        holder: NativeObject,
        groups: Sequence[PodGroup],
        originals: Sequence[Json],
    ) -> dict[str, str]:
        """Return the workload keys that keep it away from where its volumes or nodes are not."""
        settings, paths = self._settings, set()
        claims = {volume.claim: path for path, volume in settings.volumes.items()}
        # A patch can add to a selector but take nothing away, so there every key stays in force.
        dropped = {*model_labels(settings), *settings.node_selector} if holder is native else set()
        tied = any(each.passes_any(each.kind.stays_home) for each in (native, holder))
        for group, original in zip(groups, originals, strict=True):
            selector = (original["nodeSelector"] or {}).items() - _TRUE_OF_ANY_NODE.items()
            tied |= any(key not in dropped for key, _ in selector)
            tied |= REQUIRED in (original["affinity"] or {}).get("nodeAffinity", {})
            tied |= bool(group.spec.get("nodeName") or group.spec.get("resourceClaims"))
            tied |= bool(other_gpus_of(group.spec, settings.gpu_resource))
            for volume in group.spec.get("volumes") or ():
                claim = volume.get("persistentVolumeClaim", {}).get("claimName")
                path = claims.get(claim) if claim else volume.get("hostPath", {}).get("path")
                if path and "," not in path and innermost(path, self._pool.mounts or ()):
                    paths.add(path)
                elif not _PORTABLE_VOLUMES & volume.keys():
                    tied = True
        keys = {"latency": "critical"} if tied else {}
        return keys | ({"paths": ",".join(sorted(paths))} if paths else {})


def _may_stray(scheduling: Json) -> bool:
    """Return whether pods with these fields could land on a rented node unbidden."""
    return any(
        entry.get("key") in (None, "", marks.RENTED_TAINT)
        and entry.get("effect") in (None, "", "NoSchedule")
        for entry in scheduling["tolerations"] or ()
    )
