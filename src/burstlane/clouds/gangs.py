"""All of a gang or none, on clouds that make one machine at a time."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from burstlane.clouds.cloud import CloudError, CredentialsError, Launch, LaunchRefusedError, Machine
from burstlane.model.wire.nodes import BootSpec


def launch_gang(
    launch: Launch,
    existing: Iterable[Machine],
    create: Callable[[BootSpec], Machine],
    terminate: Callable[[str], None],
) -> list[Machine]:
    """Carry on from `existing`, which is what an earlier try is seen to have made.

    `create` has to be idempotent by itself too, since a listing lags. It raises
    LaunchRefusedError if that one machine certainly does not exist.
    """
    names = [boot["node"] for boot in launch.boots]
    made = {it.node: it for it in existing if it.node in names}
    try:
        for boot in launch.boots:
            if boot["node"] in made:
                continue
            if any(it.ended_at is not None for it in made.values()):
                # It was reclaimed, or an earlier try was cut off while undoing the gang.
                raise LaunchRefusedError("no-capacity", "a node ended before its gang was whole")
            if time.time() >= boot["lease_end"] - boot["drain_s"]:
                raise LaunchRefusedError("expired", "the lease ran out before the launch")
            made[boot["node"]] = create(boot)
    except LaunchRefusedError as refusal:
        undone = [*refusal.undone, *undo(made.values(), terminate)]
        raise LaunchRefusedError(refusal.cause, str(refusal), undone) from None
    return [made[name] for name in names]


def undo(made: Iterable[Machine], terminate: Callable[[str], None]) -> list[Machine]:
    """If this fails the launch's outcome is unknown, and it is sent again."""
    undone = []
    for machine in made:
        if machine.ended_at is None:
            try:
                terminate(machine.id)
            except CredentialsError as error:
                # The controller would take that to mean that nothing was made.
                raise CloudError(str(error)) from None
            machine = replace(machine, ended_at=time.time(), end_reason="released")
        undone.append(machine)
    return undone
