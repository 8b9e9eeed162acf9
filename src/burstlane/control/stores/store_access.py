"""This module tells an attempt how to reach the store: by itself, or through signed URLs."""

import json
from collections.abc import Callable

from sqlalchemy import Connection

from burstlane.control.runs import Placement
from burstlane.db import queries
from burstlane.db.database import Database
from burstlane.model.config.config import Config
from burstlane.model.events import Submission
from burstlane.model.wire.nodes import STORE_ACCESS, Contact, StoreAccess


def pools_used(connection: Connection, config: Config, job: Submission) -> list[str]:
    """Return the pools whose own stores may hold its files, or files that it is given."""
    if not any(pool.store for pool in config.pools.values()):
        return []
    attempts = queries.attempts_of(connection, [job.id, *job.after])
    used = {
        attempt.pool
        for of_workload in attempts.values()
        for attempt in of_workload
        if attempt.started_at is not None
    }
    stages = (queries.find_workload(connection, earlier).job for earlier in job.after)
    used.update(pool for each in (job, *stages) for pool in each.continues.pools)
    return [name for name, pool in config.pools.items() if pool.store and name in used]


def store_variables(
    database: Database,
    config: Config,
    job: Submission,
    placement: Placement,
    root: str,
    contact_for: Callable[[str], Contact],
) -> dict[str, str]:
    """Return the variables with which an attempt opens the store.

    It goes through the server if its pool is given signed URLs, or if a pool's bucket holds its
    files.
    """
    signed = config.signs_for(placement.pool)
    given = dict(config.server.store_env) if config.server and not signed else {}
    if not signed:
        if not any(pool.store for pool in config.pools.values()):
            return given
        with database.reading() as connection:
            if not pools_used(connection, config, job):
                return given
    scope = f"files/{placement.pool}/{placement.attempt}/{placement.run.key}"
    access = StoreAccess(root=root, scope=scope, contact=contact_for(scope), direct=not signed)
    return given | {STORE_ACCESS: json.dumps(access)}
