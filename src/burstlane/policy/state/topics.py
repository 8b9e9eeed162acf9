"""The topics under which small facts are stored, beside the records of work and nodes.

Each quoted name is in users' databases and never changes. Any Python name here may. To add a topic,
add one line: the state and the database then know it.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from burstlane.model.native import ObservedSum, WouldBurst
from burstlane.model.workload.routine import JobSchedule
from burstlane.policy.spot.market import SpotMarket
from burstlane.policy.state.records import Ticket

Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Topic(Generic[Value]):
    """A stored mapping from text keys to values of one type, which `db.codec` turns into JSON."""

    stored_name: str
    value_type: type[Value]
    max_keys: int | None = None
    """Past this many keys, the one that was set longest ago is forgotten."""


_MAX_LEARNT_NAMES = 10_000
_MAX_RAISED_ALERTS = 50_000

COUNTERS = Topic("counters", int)
"""The last number that was given out, by what is being numbered."""
ALERTED = Topic("alerted", float, _MAX_RAISED_ALERTS)
"""When each alert that has not been cleared was raised, by its key."""
RECOVERY: Topic[Any] = Topic("recovery", object)
"""What has been found since a restore. `policy.transitions.recovery` lists the keys."""

SPENT = Topic("spent", int)
"""Each team's burst spend, by "team/month"."""
SPENT_BY_SCOPE = Topic("drawn", int)
"""The burst spend of every budget scope other than a whole team, by "scope/month"."""
SPENT_BY_DAY = Topic("spent_by_day", int)
"""Each team's burst spend by "team/day", from which the month's total is forecast."""
CHECKPOINT_EGRESS_RESERVES = Topic("fares", int)
"""The money that is held back to bring a task's checkpoint home, by task."""
BUDGET_TERMS = Topic("budget_terms", dict[str, Any])
"""The budgets as they were last written to the audit log, by their holder."""

SHARES: Topic[tuple[float, float, int]] = Topic("shares", tuple[float, float, int])
"""A team's recent use, when that was worked out, and the GPUs that it has held since, by team."""
KEPT_FOR = Topic("kept_for", str)
"""The task for which an owned pool keeps capacity idle, by pool."""
DURATIONS = Topic("durations", float, _MAX_LEARNT_NAMES)
"""How many seconds a job usually takes, by "team/name"."""
RUN_LENGTHS: Topic[tuple[float, int]] = Topic("run_lengths", tuple[float, int], _MAX_LEARNT_NAMES)
"""The mean seconds and the number of recent runs, by `durations.RunKind.groups`."""
GPUS_IN_USE: Topic[tuple[int, float]] = Topic("gpus_in_use", tuple[int, float])
"""How many GPUs are in use and since when, under the one key "now"."""
TIME_AT_GPUS = Topic("time_at_gpus", float)
"""For how many seconds each number of GPUs has been in use, by that number."""
UTILISATION: Topic[Any] = Topic("utilisation", object, _MAX_LEARNT_NAMES)
"""A `policy.transitions.usage.Utilisation` for each attempt that left its GPUs idle or starved."""

COPIES = Topic("copies", float)
"""When work last started on a dataset's copy, by "pool/dataset"."""
INPUT_COPIES = Topic("input_copies", float, _MAX_LEARNT_NAMES)
"""When an input's download was booked, by "pool/node team version"."""
SENT_OUTPUTS: Topic[tuple[list[str], list[str]]] = Topic(
    "sent_outputs", tuple[list[str], list[str]]
)
"""The tiers and datasets that bind the outputs in a team's own bucket, by their folder's URL."""
STORE_PLACES = Topic("store_places", list[Any])
"""Each bucket's `BucketLocation` as a list, by the bucket's key."""
FAILED_CHECKS = Topic("failed_checks", str)
"""Why a check of a data path failed, by "pool/check"."""
LINK_HOLDS: Topic[tuple[float, float]] = Topic("link_holds", tuple[float, float])
"""Until when batch work is held back, and when some was last stopped, by link."""

UNAVAILABLE_OFFERS: Topic[tuple[float, str, str]] = Topic("set_aside", tuple[float, str, str])
"""Until when nothing is rented, the cause and its details, by offer key, "pool/market" or pool."""
EVERY_OFFER = "*"
"""The key in `UNAVAILABLE_OFFERS` for an emergency stop. No restart or reload clears it."""
JOIN_FAILURES = Topic("join_failures", int)
"""How many nodes in a row have failed to join, by pool."""
BOOT_TIMES = Topic("boot_times", float)
"""How many seconds a node takes to boot, by pool."""
SPOT_HISTORY = Topic("spot_history", SpotMarket)
"""What has been learnt about the spot market, by pool."""
SPOT_ALERTS = Topic("spot_alerts", str)
"""The message of the raised alert about a spot market, by pool."""

SURVEYS = Topic("surveys", list[Any])
"""A shared pool's nodes as `shared_pools.nodes_as_json` gives them, by pool."""
OUTAGES = Topic("outages", str)
"""Why a shared pool does not answer, by pool."""
SAVED_TICKETS = Topic("saved_tickets", Ticket)
"""Each task's place in a cluster's own queue, by task."""
ADOPTIONS = Topic("adoptions", str)
"""The workload that stands for a cluster's own job, by "pool/job"."""
USAGE: Topic[tuple[float, int, int]] = Topic("usage", tuple[float, int, int])
"""Since when a team's own jobs have held how many GPUs and millicpus, by "pool/team"."""
OBSERVED = Topic("observed", bool, _MAX_LEARNT_NAMES)
"""The clusters' own jobs whose wait has been recorded."""
NATIVE_BOOKED_UNTIL = Topic("native_booked_until", float)
"""Up to when the use of a cluster's own jobs has been booked, by pool."""
KEPT_HOME: Topic[tuple[float, str]] = Topic("kept_home", tuple[float, str], _MAX_LEARNT_NAMES)
"""Since when and why jobs stay at home. `policy.transitions.native_jobs` makes the keys."""
WOULD_BURST = Topic("would_burst", WouldBurst, _MAX_LEARNT_NAMES)
"""How an observed job would have burst, by "pool/job"."""
OBSERVED_SUMS = Topic("observed_sums", ObservedSum)
"""What enforcing would have cost and saved, by "team/month"."""

SCHEDULES = Topic("schedules", JobSchedule)
"""The schedules of the jobs that recur, by "team/name"."""

GATEWAY_ROUTES = Topic("gateway_routes", dict[str, Any])
"""What gateways are told of each service, by lineage. `policy.views.gateway_table` makes it."""
USAGE_KEYS = Topic("usage_keys", bool, _MAX_LEARNT_NAMES)
"""The gateways' batches of usage that have been booked."""

BY_STORED_NAME: dict[str, Topic[Any]] = {
    topic.stored_name: topic for topic in list(globals().values()) if isinstance(topic, Topic)
}
