"""This module makes one virtual machine exactly once: its address, its interface, and then itself.

Azure has no idempotency token. A name is unique in its resource group, and the machine is put
only if there is none, since a second put would be an update.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from azure.core import MatchConditions

from burstlane.clouds.azure.api import AzureApi
from burstlane.clouds.azure.errors import AzureForbiddenError, AzureRejectedError, refusal
from burstlane.clouds.azure.machines import Blueprint, describe, is_down, statuses
from burstlane.clouds.azure.reaper import HOW_TO_ADD, WHY_NEEDED, why_no_reaper
from burstlane.clouds.azure.reservations import require_capacity
from burstlane.clouds.cloud import CloudError, LaunchRefusedError, Machine
from burstlane.clouds.gangs import NeverRequestedError, before_any_request
from burstlane.model.providers.azure import AzurePool

_FAILED = "ProvisioningState/failed/"
# How long a machine that Azure says it has made may be missing before it counts as evicted.
_INVISIBLE_S = 60


class Creation:
    """What is remembered only saves calls: after a restart it is all found out again."""

    def __init__(
        self, api: AzureApi, pool: AzurePool, plan: Blueprint, max_usd: float, fast: bool
    ) -> None:
        self._api, self._plan, self._max_usd = api, plan, max_usd
        self._pool = pool
        self._parts = [(api.network.network_interfaces, plan.interface(accelerated=fast))]
        if pool.public_address:
            self._parts.insert(0, (api.network.public_ip_addresses, plan.address()))
        self._parts_made = 0
        self._operation: str | None = None
        self._put_at: float | None = None
        self._refusal: LaunchRefusedError | None = None

    def advance(self, may_create: bool) -> Machine | None:
        if self._refusal:
            raise self._refusal
        try:
            return self._advance(may_create)
        except NeverRequestedError:
            self._remove_parts()
            raise
        except LaunchRefusedError as refused:
            self._refusal = refused
            raise

    def _advance(self, may_create: bool) -> Machine | None:
        """Request the machine if it is unknown, and otherwise see how its creation is going."""
        machines, name = self._api.compute.virtual_machines, self._plan.name
        if self._put_at is None:
            with before_any_request():
                found = self._api.find(machines.get, name, expand="instanceView")
            if found:
                return self._judge(found)
            if not may_create:
                raise NeverRequestedError
            self._put()
            return None
        try:
            if not self._api.is_done(self._operation):
                return None
        except (AzureRejectedError, AzureForbiddenError) as error:
            if isinstance(error, AzureRejectedError) and error.status == 409:
                raise self._failed(error) from None
            self._operation = None  # The operation can't be read, but the machine can.
        if found := self._api.find(machines.get, name, expand="instanceView"):
            return self._judge(found)
        if time.monotonic() < self._put_at + _INVISIBLE_S:
            return None
        raise LaunchRefusedError("no-capacity", "a node ended during its launch")

    def _put(self) -> None:
        """Request the machine, unless one of its parts is slow to come."""
        name = self._plan.name
        try:
            self._require_lease()
            require_capacity(self._api, self._pool, self._plan.offer, name)
            for operations, body in self._parts[self._parts_made :]:
                if not self._settles(operations.begin_create_or_update, body):
                    return
                self._parts_made += 1
            self._operation = self._api.begin(
                self._api.compute.virtual_machines.begin_create_or_update,
                name,
                self._plan.machine(self._max_usd),
                match_condition=MatchConditions.IfMissing,
            )
        except AzureForbiddenError as error:
            self._remove_parts()
            raise LaunchRefusedError("credentials", str(error)) from None
        except LaunchRefusedError:
            self._remove_parts()
            raise
        except AzureRejectedError as error:
            if error.status != 412:  # That says that an earlier try has made it.
                self._remove_parts()
                raise refusal(error, self._plan.offer) from None
            self._operation = None
        self._put_at = time.monotonic()

    def _judge(self, found: Any) -> Machine | None:
        state = found["properties"].get("provisioningState")
        if state == "Creating":
            return None
        if state != "Failed":
            return describe(found, down=is_down(found))
        failures = (status for status in statuses(found).items() if status[0].startswith(_FAILED))
        code, message = next(failures, ("Failed", "it gave no reason"))
        raise self._failed(AzureRejectedError(409, code.removeprefix(_FAILED), message))

    def _failed(self, error: AzureRejectedError) -> LaunchRefusedError:
        """Clean up after a failure, and return its refusal. A failed machine stays until it is
        deleted.
        """
        delete_machine(self._api, self._plan.name)
        return refusal(error, self._plan.offer)

    def _require_lease(self) -> None:
        """Refuse a node that nothing would delete. With no identity, only the reaper can end its
        lease.
        """
        if not self._pool.identity and (why := why_no_reaper(self._api, self._plan.offer.pool)):
            raise LaunchRefusedError("error", f"{why} {WHY_NEEDED} {HOW_TO_ADD}")

    def _remove_parts(self) -> None:
        """Delete the machine's parts. An interface may stay reserved for three minutes, for the
        sweep.
        """
        with suppress(CloudError):
            for operations, _ in reversed(self._parts):
                if not self._settles(operations.begin_delete):
                    return

    def _settles(self, method: Callable[..., Any], *body: Any) -> bool:
        """Return whether an address or an interface is ready, which takes a second or so."""
        return self._api.settles(self._api.begin(method, self._plan.name, *body))


def delete_machine(api: AzureApi, name: str) -> None:
    """Start deleting a machine. Its disk, interface and address go with it."""
    try:
        api.begin(api.compute.virtual_machines.begin_delete, name, force_deletion=True)
    except AzureRejectedError as error:
        if error.status != 404:
            raise
