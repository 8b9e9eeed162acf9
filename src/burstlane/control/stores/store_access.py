"""How an attempt is to reach the store: by itself, or through URLs that the server signs."""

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
    used = {it.pool for its in attempts.values() for it in its if it.started_at is not None}
    stages = (queries.find_workload(connection, earlier).job for earlier in job.after)
    used.update(pool for each in (job, *stages) for pool in each.continues.pools)
    return [name for name, pool in config.pools.items() if pool.store and name in used]


def store_variables(
    database: Database,
    config: Config,
    job: Submission,
    it: Placement,
    root: str,
    contact_for: Callable[[str], Contact],
) -> dict[str, str]:
    signed = config.signs_for(it.pool)
    given = dict(config.server.store_env) if config.server and not signed else {}
    if not signed:
        if not any(pool.store for pool in config.pools.values()):
            return given
        with database.reading() as connection:
            if not pools_used(connection, config, job):
                return given
    scope = f"files/{it.pool}/{it.attempt}/{it.run.key}"
    access = StoreAccess(root=root, scope=scope, contact=contact_for(scope), direct=not signed)
    return given | {STORE_ACCESS: json.dumps(access)}
