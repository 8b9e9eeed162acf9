"""This module builds what a direct node is told when it enrols."""

import json
import logging
from contextlib import suppress
from urllib.parse import urlsplit

from sqlalchemy import Connection

from burstlane.bridge.reach import reach_of_direct_node
from burstlane.control.act.enrolment import is_restricted
from burstlane.control.act.inputs import remote_inputs
from burstlane.control.stores.pool_stores import Stores
from burstlane.control.vault import Vault
from burstlane.db import enrolments, queries
from burstlane.direct import layout
from burstlane.direct.keys import Keys
from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool
from burstlane.model.errors import BurstlaneError
from burstlane.model.events import Submission
from burstlane.model.wire.nodes import DirectOrders, FetchOrders, Welcome, pull_orders
from burstlane.model.workload.remote import TEAM_KEYS
from burstlane.policy.state.records import Node
from burstlane.storage.backends.bucket import BucketStore

log = logging.getLogger(__name__)


def for_direct_node(
    welcome: Welcome,
    connection: Connection,
    stores: Stores,
    keys: Keys,
    node: Node,
    vault: Vault | None = None,
) -> Welcome:
    """Return the welcome of a joined node, with what differs for a direct one.

    With `vault`, it is told what to fetch ahead, and given the secrets that this needs.
    """
    config, enrolment = stores.config, enrolments.find(connection, node.id)
    job = queries.find_workload(connection, node.tags["job_id"]).job
    orders = DirectOrders(
        host_key=keys.host_key(node.id).private,
        gpus=node.offer.shape.gpus,
        containers=job.spec.image is not None,
        seal=bool(enrolment and enrolment.seal_wanted),
        buckets=_bucket_urls(stores),
    )
    # Restricted work fetches only once its node is sealed.
    if vault and not (orders["seal"] or is_restricted(config, job)):
        with suppress(BurstlaneError):  # The attempt will say which secret can't be read.
            _add_fetching(orders, config, job, node.offer.pool, vault)
    contact = layout.through_the_link(welcome["boot"]["contact"])
    return welcome | {
        "boot": welcome["boot"] | {"contact": contact, "attempts_dir": str(layout.MEMBERS)},
        "setup": config.pool_as(node.offer.pool, CloudPool).node_setup or "",
        "reach": reach_of_direct_node(config),
        "direct": orders,
    }


def _add_fetching(
    orders: DirectOrders, config: Config, job: Submission, pool: str, vault: Vault
) -> None:
    """Add the image and the inputs of the work that the node was rented for."""
    inputs = remote_inputs(config, job, pool)
    secrets = vault.for_job(config, job, pool) if inputs or job.spec.image else {}
    if inputs:
        cache, keys = config.pools[pool].cache or str(layout.CACHE), json.loads(secrets[TEAM_KEYS])
        orders["fetch"] = FetchOrders(cache=cache, team=job.team, inputs=inputs, keys=keys)
    if job.spec.image:
        orders["pull"] = pull_orders(job.spec.image, job.spec.env | secrets)


def _bucket_urls(stores: Stores) -> list[str]:
    """Return how the URLs that the server signs begin, for each of its buckets."""
    buckets = [stores.of_pool(name) for name, pool in stores.config.pools.items() if pool.store]
    if isinstance(stores.base, BucketStore):
        buckets.append(stores.base)
    urls = set()
    for bucket in buckets:
        try:
            signed = bucket.sign("GET", "x", 1)[0].partition("?")[0]
        except BurstlaneError as error:
            log.warning("Sealed nodes won't reach %s: %s", bucket.url, error)
        else:
            urls.add(signed.removesuffix(f"{urlsplit(bucket.url).path.rstrip('/')}/x"))
    return sorted(urls)
