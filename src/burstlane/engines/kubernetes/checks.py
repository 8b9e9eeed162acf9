"""This module has `doctor`'s checks of a cluster, one of which also comes before each launch."""

from burstlane.engines.kubernetes.api import ApiError, KubernetesApi, path_of
from burstlane.engines.kubernetes.devices import device_paths
from burstlane.engines.kubernetes.kubeadm import kubeadm_script, release_of
from burstlane.engines.kubernetes.native.objects import collection_path
from burstlane.model.api.doctor import CheckView, finding
from burstlane.model.config.kubernetes import KubernetesSettings
from burstlane.model.errors import InputError
from burstlane.model.fleet import Offer


def check_kubeadm(
    api: KubernetesApi, settings: KubernetesSettings, offer: Offer
) -> list[CheckView]:
    """Return whether the shipped script could join a machine, if the pool uses it."""
    if settings.kubeadm is None:
        return []
    release = release_of(api)
    try:
        kubeadm_script(settings.kubeadm, release, "any", offer)
    except InputError as error:
        problem, _, fix = str(error).partition(". ")
        return [finding("join", offer.pool, "failure", f"{problem}.", fix)]
    return [finding("join", offer.pool, "ok", f"Machines will join with kubeadm {release}.")]


def check_rights(api: KubernetesApi, settings: KubernetesSettings, pool: str) -> list[CheckView]:
    """Return a warning if the server may not list something, which then looks empty to it."""
    paths = [*map(collection_path, settings.all_kinds.values()), path_of("namespaces")]
    closed = []
    for path in (*paths, *device_paths()):
        try:
            api.get(path, {"limit": "1"})
        except ApiError as error:
            closed += [path.rpartition("/")[2]] if error.code == 403 else []
    if not closed:
        return []
    detail = f"The server may not list {', '.join(closed)}, so it sees none."
    return [finding("rights", pool, "warning", detail, "Upgrade the chart with this config.")]
