"""This module writes the script with which a rented machine becomes a Kubernetes node."""

import shlex

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import KubernetesApi
from burstlane.engines.kubernetes.kubeadm import kubeadm_script, read_join_command, release_of
from burstlane.model.config.config import Config
from burstlane.model.config.kubernetes import KubernetesPool
from burstlane.model.errors import InputError
from burstlane.model.fleet import Offer

# A node's name starts with its pool's, and has to fit in a label's 63 characters.
_MAX_POOL_NAME = 40


def check_burst_pools(config: Config, home: str) -> None:
    """Raise InputError if a burst pool that names this cluster could not join it."""
    for name, pool in config.pools.items():
        if pool.owned or config.engine_pool(name) != home:
            continue
        settings = config.pool_as(home, KubernetesPool).kubernetes
        if config.enforces_any and settings.kubeadm:
            read_join_command(settings.kubeadm)
        elif config.enforces_any and not settings.join:
            raise InputError(
                f"Pool {name!r} joins {home!r}, which does not say how. "
                "Set its `kubernetes.kubeadm`, or `kubernetes.join` to a script of your own."
            )
        if len(name) > _MAX_POOL_NAME:
            raise InputError(f"Pool {name!r}: shorten the name to {_MAX_POOL_NAME} characters.")


def join_script(
    config: Config, api: KubernetesApi, ours: marks.Marks, node: str, offer: Offer
) -> str:
    """Return the pool's join script, with the node's name, labels and taint set for it.

    The kubelet registers with the taint, so there is no moment in which other people's pods fit.
    """
    labels = f"{marks.OWNER}={ours.owner},{marks.NODE}={node}"
    taints = f"{marks.RENTED_TAINT}={ours.owner}:NoSchedule"
    variables = {
        "BURSTLANE_NODE_NAME": marks.dns_label(node),
        "BURSTLANE_NODE_LABELS": labels,
        "BURSTLANE_NODE_TAINTS": taints,
        "BURSTLANE_KUBELET_ARGS": f"--node-labels={labels} --register-with-taints={taints}",
        "BURSTLANE_POOL": offer.pool,
    }
    lines = ["#!/bin/sh", "set -e"]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    if cache := config.pools[offer.pool].cache:
        lines.append(f"install -d -m 1777 {shlex.quote(cache)}")
    settings = config.pool_as(ours.pool, KubernetesPool).kubernetes
    if settings.kubeadm:
        release = release_of(api)
        lines.append(kubeadm_script(settings.kubeadm, release, marks.dns_label(node), offer))
    return "\n".join([*lines, settings.join or "", ""])
