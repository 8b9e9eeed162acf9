"""Making one virtual machine exactly once: its address, its interface, and then itself.

Azure has no idempotency token. A name is unique in its resource group, and the machine is put
only if there is none, since a second put would be an update.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from azure.core import MatchConditions

from burstlane.clouds.azure.api import Api
from burstlane.clouds.azure.errors import ForbiddenError, RejectedError, refusal
from burstlane.clouds.azure.machines import Blueprint, describe, is_down, statuses
from burstlane.clouds.cloud import CloudError, LaunchRefusedError, Machine
from burstlane.clouds.slow_launch import NeverAskedError, before_asking
from burstlane.model.pools import Pool

_FAILED = "ProvisioningState/failed/"
# How long a machine that Azure says it has made may be missing before it counts as evicted.
_INVISIBLE_S = 60


class Creation:
    """What is remembered only saves calls: after a restart it is all found out again."""

    def __init__(self, api: Api, pool: Pool, plan: Blueprint, max_usd: float, fast: bool) -> None:
        self._api, self._plan, self._max_usd = api, plan, max_usd
        reserved = pool.reservations.get(plan.offer.type, ()) if plan.offer.market != "spot" else ()
        self._reservations: list[str | None] = [*reserved, None]
        self._parts = [(api.network.network_interfaces, plan.interface(accelerated=fast))]
        if pool.public_address:
            self._parts.insert(0, (api.network.public_ip_addresses, plan.address()))
        self._parts_made = 0
        self._is_replacing = False  # a machine that its reservation could not hold
        self._operation: str | None = None
        self._put_at: float | None = None
        self._refusal: LaunchRefusedError | None = None

    def advance(self, may_create: bool) -> Machine | None:
        if self._refusal:
            raise self._refusal
        try:
            return self._advance(may_create)
        except NeverAskedError:
            self._remove_parts()
            raise
        except LaunchRefusedError as refused:
            self._refusal = refused
            raise

    def _advance(self, may_create: bool) -> Machine | None:
        machines, name = self._api.compute.virtual_machines, self._plan.name
        if self._put_at is None:
            with before_asking():
                found = self._api.find(machines.get, name, expand="instanceView")
            if found:
                return self._judge(found)
            if not may_create:
                raise NeverAskedError
            self._put()
            return None
        try:
            if not self._api.is_done(self._operation):
                return None
        except (RejectedError, ForbiddenError) as error:
            if isinstance(error, RejectedError) and error.status == 409:
                return self._fail(error)
            self._operation = None  # The operation can't be read, but the machine can.
        if found := self._api.find(machines.get, name, expand="instanceView"):
            return self._judge(found)
        if time.monotonic() < self._put_at + _INVISIBLE_S:
            return None
        raise LaunchRefusedError("no-capacity", "a node ended during its launch")

    def _put(self) -> None:
        """Asks for the machine, unless one of its parts is slow to come."""
        name = self._plan.name
        try:
            for operations, body in self._parts[self._parts_made :]:
                if not self._settles(operations.begin_create_or_update, body):
                    return
                self._parts_made += 1
            self._operation = self._api.begin(
                self._api.compute.virtual_machines.begin_create_or_update,
                name,
                self._plan.machine(self._reservations[0], self._max_usd),
                match_condition=MatchConditions.IfMissing,
            )
        except ForbiddenError as error:
            self._remove_parts()
            raise LaunchRefusedError("credentials", str(error)) from None
        except LaunchRefusedError:
            self._remove_parts()
            raise
        except RejectedError as error:
            if error.status != 412:  # That says that an earlier try has made it.
                if self._parts_made == len(self._parts) and self._drop_reservation():
                    return  # The next look tries another way.
                self._remove_parts()
                raise refusal(error, self._plan.offer) from None
            self._operation = None
        self._put_at = time.monotonic()

    def _judge(self, found: Any) -> Machine | None:
        state = found["properties"].get("provisioningState")
        if state == "Creating" or (state == "Deleting" and self._is_replacing):
            return None
        if state != "Failed":
            return describe(found, down=is_down(found))
        failures = (it for it in statuses(found).items() if it[0].startswith(_FAILED))
        code, message = next(failures, ("Failed", "it gave no reason"))
        return self._fail(RejectedError(409, code.removeprefix(_FAILED), message))

    def _fail(self, error: RejectedError) -> Machine | None:
        """A machine that failed stays, with its parts, until it is deleted."""
        delete_machine(self._api, self._plan.name)
        if not self._drop_reservation():
            raise refusal(error, self._plan.offer)
        self._is_replacing, self._put_at, self._parts_made = True, None, 0
        return None

    def _drop_reservation(self) -> bool:
        """Whether there is another way to try."""
        if self._reservations[0] is None:
            return False
        del self._reservations[0]
        return True

    def _remove_parts(self) -> None:
        """An interface may stay reserved for three minutes. Then the sweep gets it."""
        with suppress(CloudError):
            for operations, _ in reversed(self._parts):
                if not self._settles(operations.begin_delete):
                    return

    def _settles(self, method: Callable[..., Any], *body: Any) -> bool:
        """Addresses and interfaces take a second or so."""
        return self._api.settles(self._api.begin(method, self._plan.name, *body))


def delete_machine(api: Api, name: str) -> None:
    """Its disk, interface and address go with it."""
    try:
        api.begin(api.compute.virtual_machines.begin_delete, name, force_deletion=True)
    except RejectedError as error:
        if error.status != 404:
            raise
