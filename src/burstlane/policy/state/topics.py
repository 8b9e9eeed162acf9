"""The topics under which small facts are stored, beside the records of work and nodes.

Each quoted name is in users' databases and never changes. Any Python name here may.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Topic(Generic[Value]):
    """A stored mapping from text keys to JSON values of one type. Tuples come back as lists."""

    stored_name: str
    # Past this many keys, the one that was set longest ago is forgotten.
    max_keys: int | None = None


_MAX_LEARNT_NAMES = 10_000
_MAX_STANDING_ALERTS = 50_000

# The last number given out, by what is being numbered.
COUNTERS: Topic[int] = Topic("counters")
# When each standing alert was raised, by its key.
ALERTED: Topic[float] = Topic("alerted", _MAX_STANDING_ALERTS)
# What has been found since a restore; see policy.recovery.
RECOVERY: Topic[Any] = Topic("recovery")

# Burst spend by "team/month".
SPENT: Topic[int] = Topic("spent")
# Burst spend by every other scope; see policy.payers.
DRAWN: Topic[int] = Topic("drawn")
# Burst spend by "team/day", for forecasts.
SPENT_BY_DAY: Topic[int] = Topic("spent_by_day")
# What it costs to bring a task's checkpoint home, by task.
FARES: Topic[int] = Topic("fares")
# The budgets as they were last written to the audit log.
BUDGET_TERMS: Topic[dict[str, Any]] = Topic("budget_terms")

# A team's recent use, when that was worked out, and the GPUs that it has held since; by team.
SHARES: Topic[tuple[float, float, int]] = Topic("shares")
# The task for which an owned pool keeps room idle, by pool.
KEPT_FOR: Topic[str] = Topic("kept_for")
# How long a job usually takes, by "team/name".
DURATIONS: Topic[float] = Topic("durations", _MAX_LEARNT_NAMES)
# Under "now": how many GPUs are in use, and since when.
GPUS_IN_USE: Topic[tuple[int, float]] = Topic("gpus_in_use")
# Seconds spent, by the number of GPUs in use.
TIME_AT_GPUS: Topic[float] = Topic("time_at_gpus")
# A `Utilisation` by attempt; see policy.usage.
UTILISATION: Topic[Any] = Topic("utilisation", _MAX_LEARNT_NAMES)

# When work last started on a dataset's copy, by "pool/dataset".
COPIES: Topic[float] = Topic("copies")
# Each bucket's `Place` as a list, by the bucket's key.
STORE_PLACES: Topic[list[Any]] = Topic("store_places")
# Why a check failed, by "pool/check".
FAILED_CHECKS: Topic[str] = Topic("failed_checks")
# Until when batch work is held back, and when some was last stopped; by link.
LINK_HOLDS: Topic[tuple[float, float]] = Topic("link_holds")

# Until when nothing is rented, why, and in whose words; by offer key, "pool/market" or pool.
SET_ASIDE: Topic[tuple[float, str, str]] = Topic("set_aside")
# How many nodes in a row have failed to join, by pool.
JOIN_FAILURES: Topic[int] = Topic("join_failures")
# How long a node takes to boot, by pool.
BOOT_TIMES: Topic[float] = Topic("boot_times")
# Each pool's `SpotMarket` as JSON.
SPOT_HISTORY: Topic[dict[str, Any]] = Topic("spot_history")
# The standing alert about a pool's spot market, by pool.
SPOT_ALERTS: Topic[str] = Topic("spot_alerts")

# Each shared pool's nodes; see policy.shared_pools.
SURVEYS: Topic[list[Any]] = Topic("surveys")
# Why a shared pool does not answer, by pool.
OUTAGES: Topic[str] = Topic("outages")
# Each `Ticket` as JSON, by task.
SAVED_TICKETS: Topic[dict[str, Any]] = Topic("saved_tickets")
# The workload that stands for a cluster's own job, by "pool/job".
ADOPTIONS: Topic[str] = Topic("adoptions")
# Since when a team's own jobs have held how many GPUs and millicpus, by "pool/team".
USAGE: Topic[tuple[float, int, int]] = Topic("usage")
# The clusters' own jobs whose wait has been recorded.
OBSERVED: Topic[bool] = Topic("observed", _MAX_LEARNT_NAMES)

# What gateways are told of each service, by lineage; see policy.gateway_table.
GATEWAY_ROUTES: Topic[dict[str, Any]] = Topic("gateway_routes")
# The gateways' batches of usage that are booked.
USAGE_KEYS: Topic[bool] = Topic("usage_keys", _MAX_LEARNT_NAMES)
