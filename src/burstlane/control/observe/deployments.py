"""This module finds the ready pods of a Deployment that a team runs itself. It only reads."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from burstlane.model.config.config import Config
from burstlane.model.config.kubernetes import KubernetesPool
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.replica_urls import checked_url, url_of
from burstlane.model.workload.serving import MAX_REPLICAS, Baseline

_OPERATORS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


class DeploymentReader:
    """A poller uses this reader to follow a service's baseline Deployment."""

    def __init__(self, config: Config, pool: str, team: str, baseline: Baseline) -> None:
        from burstlane.engines.kubernetes.api import KubernetesApi
        from burstlane.engines.kubernetes.credentials import sign_in

        if not isinstance(cluster := config.pools.get(pool), KubernetesPool):
            raise BurstlaneError(f"pool {pool!r} has left the config")
        settings = cluster.kubernetes
        namespace, _, self._name = (baseline.deployment or "").rpartition("/")
        self._namespace, self._port = namespace or settings.namespace_of(team), baseline.port
        self._api = KubernetesApi(partial(sign_in, settings.kubeconfig, settings.context))

    def read(self) -> tuple[str, ...]:
        """Return the URLs of the Deployment's ready pods."""
        within = f"namespaces/{self._namespace}"
        named = {"fieldSelector": f"metadata.name={self._name}"}
        if not (found := self._api.items(f"/apis/apps/v1/{within}/deployments", named)):
            raise BurstlaneError(f"there is no Deployment {self._name} in {self._namespace}")
        selector = ",".join(_terms(found[0]["spec"]["selector"]))
        pods = self._api.items(f"/api/v1/{within}/pods", {"labelSelector": selector})
        return tuple(sorted(self._url(pod) for pod in pods if _is_ready(pod))[:MAX_REPLICAS])

    def close(self) -> None:
        self._api.close()

    def _url(self, pod: dict[str, Any]) -> str:
        containers = pod["spec"]["containers"]
        declared = (
            port["containerPort"] for container in containers for port in container.get("ports", ())
        )
        if (port := self._port or next(declared, None)) is None:
            raise BurstlaneError(f"the pods of {self._name} declare no port. Give `baseline.port`")
        return checked_url(url_of(pod["status"]["podIP"], port))


def _terms(selector: dict[str, Any]) -> Iterator[str]:
    """Yield a Deployment's selector as the terms of a `labelSelector` query."""
    for key, value in selector.get("matchLabels", {}).items():
        yield f"{key}={value}"
    for expression in selector.get("matchExpressions", ()):
        yield _OPERATORS[expression["operator"]].format(
            expression["key"], ",".join(expression.get("values", ()))
        )


def _is_ready(pod: dict[str, Any]) -> bool:
    status = pod.get("status", {})
    conditions = {
        condition["type"]: condition["status"] for condition in status.get("conditions", ())
    }
    going = pod["metadata"].get("deletionTimestamp")
    return conditions.get("Ready") == "True" and bool(status.get("podIP")) and not going
