"""GPUs that the config has given to another node while an attempt still runs on them.

All local pools are on one machine, so a device's number means the same GPU in each of them.
"""

from collections.abc import Iterable

from burstlane.model.fleet import Fleet
from burstlane.model.plan import Slot
from burstlane.policy.state.records import Attempt


def moved_devices(fleet: Fleet, attempts: Iterable[Attempt]) -> dict[str, list[Slot]]:
    """Return, by attempt, the devices that it uses on local nodes other than its own."""
    pools = fleet.config.pools
    local_pools = {name for name in fleet.owned if name in pools and pools[name].is_local}
    devices_of = {node.id: node.devices for name in local_pools for node in fleet.owned[name]}
    moved: dict[str, list[Slot]] = {}
    for attempt in attempts:
        for slot in attempt.slots if attempt.pool in local_pools else ():
            for device in set(slot.devices).difference(devices_of.get(slot.node, ())):
                moved.setdefault(attempt.id, []).extend(
                    Slot(node, (device,), 0, 0, 0)
                    for node, devices in devices_of.items()
                    if device in devices
                )
    return moved


def is_in_use(moved: Slot, attempts: Iterable[Attempt]) -> bool:
    """Return whether one of the attempts holds that device on that very node."""
    return any(
        slot.node == moved.node and moved.devices[0] in slot.devices
        for attempt in attempts
        for slot in attempt.slots
    )
