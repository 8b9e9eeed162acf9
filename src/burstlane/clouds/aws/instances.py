"""This module reads an EC2 instance as a machine."""

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime

from burstlane.clouds.aws.region import Item
from burstlane.clouds.cloud import Machine
from burstlane.clouds.tags import machine_of
from burstlane.model.events import NodeEnd

# Billing ends as soon as it leaves `running`.
_ENDED = ("shutting-down", "terminated")
_STOPPED = ("stopping", "stopped")
_REASONS: dict[str, NodeEnd] = {
    "Server.SpotInstanceTermination": "reclaimed",
    "Server.SpotInstanceShutdown": "reclaimed",
    "Client.UserInitiatedShutdown": "released",
    "Client.InstanceInitiatedShutdown": "lease",
}
_WHEN = re.compile(r"\((\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)")


def tags_of(listed: Iterable[Item] | None) -> dict[str, str]:
    return {tag["Key"]: tag.get("Value", "") for tag in listed or ()}


def machine_from(instance: Item, tags: dict[str, str], seen_at: float) -> Machine:
    """Describe an instance. AWS does not date every end, so `seen_at` is when this state was first
    seen.
    """
    state, started_at = instance["State"]["Name"], instance["LaunchTime"].timestamp()
    machine = machine_of(instance["InstanceId"], tags, started_at, stopped=state in _STOPPED)
    if state not in _ENDED:
        return machine
    if when := _WHEN.search(instance.get("StateTransitionReason", "")):
        ended_at = datetime.fromisoformat(when[1]).replace(tzinfo=UTC).timestamp()
    else:
        ended_at = min(seen_at, machine.lease_end or seen_at)
    reason = _REASONS.get(instance.get("StateReason", {}).get("Code", ""), "lost")
    return replace(machine, ended_at=max(ended_at, started_at), end_reason=reason)
