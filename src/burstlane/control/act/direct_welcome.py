"""This module builds what a direct node is told when it enrols."""

import logging
from urllib.parse import urlsplit

from sqlalchemy import Connection

from burstlane.bridge.reach import reach_of_direct_node
from burstlane.control.stores.pool_stores import Stores
from burstlane.db import enrolments, queries
from burstlane.direct import layout
from burstlane.direct.keys import Keys
from burstlane.model.config.pools import CloudPool
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import DirectOrders, Welcome
from burstlane.policy.state.records import Node
from burstlane.storage.backends.bucket import BucketStore

log = logging.getLogger(__name__)


def for_direct_node(
    welcome: Welcome, connection: Connection, stores: Stores, keys: Keys, node: Node
) -> Welcome:
    """Return the welcome of a joined node, with what differs for a direct one."""
    config, enrolment = stores.config, enrolments.find(connection, node.id)
    job = queries.find_workload(connection, node.tags["job_id"]).job
    orders = DirectOrders(
        host_key=keys.host_key(node.id).private,
        gpus=node.offer.shape.gpus,
        containers=job.spec.image is not None,
        seal=bool(enrolment and enrolment.seal_wanted),
        buckets=_bucket_urls(stores),
    )
    contact = layout.through_the_link(welcome["boot"]["contact"])
    return welcome | {
        "boot": welcome["boot"] | {"contact": contact, "attempts_dir": str(layout.MEMBERS)},
        "setup": config.pool_as(node.offer.pool, CloudPool).node_setup or "",
        "reach": reach_of_direct_node(config),
        "direct": orders,
    }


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
