"""This module defines Azure's reaper, a logic app that deletes the machines whose lease is over.

It needs no SDK.
"""

from typing import Any

# A machine's parts go with it.
REAPER_ACTIONS = [
    "Microsoft.Compute/virtualMachines/read",
    "Microsoft.Compute/virtualMachines/delete",
    "Microsoft.Compute/disks/delete",
    "Microsoft.Network/networkInterfaces/delete",
    "Microsoft.Network/publicIPAddresses/delete",
]

_ARM = "https://management.azure.com"
_AS_ITSELF = {"type": "ManagedServiceIdentity", "audience": f"{_ARM}/"}
_IS_OURS = ", ".join(
    f"not(empty(item()?['tags']?['burstlane-{tag}']))" for tag in ("installation", "pool", "node")
)
# With its tag removed or mangled, a machine has no lease.
_LEASE_TAG = "coalesce(item()?['tags']?['burstlane-lease-end'], '0')"
_LEASE_END = f"int(if(isInt({_LEASE_TAG}), {_LEASE_TAG}, '0'))"
_NOW = "div(sub(ticks(utcNow()), ticks('1970-01-01T00:00:00Z')), 10000000)"


def reaper_steps(group_id: str) -> dict[str, Any]:
    """Return the app's actions by name. A stopped machine bills in full, so there is no grace."""
    machines = f"{_ARM}{group_id}/providers/Microsoft.Compute/virtualMachines"
    delete = {
        "type": "Http",
        "runAfter": {},
        "operationOptions": "DisableAsyncPattern",
        "inputs": {
            "method": "DELETE",
            "uri": _ARM + "@{items('each')['id']}?api-version=2024-07-01&forceDeletion=true",
            "authentication": _AS_ITSELF,
        },
    }
    return {
        "list": {
            "type": "Http",
            "runAfter": {},
            "inputs": {
                "method": "GET",
                "uri": f"{machines}?api-version=2024-07-01",
                "authentication": _AS_ITSELF,
            },
            "runtimeConfiguration": {"paginationPolicy": {"minimumItemCount": 5000}},
        },
        "overdue": {
            "type": "Query",
            "runAfter": {"list": ["Succeeded"]},
            "inputs": {
                "from": "@body('list')?['value']",
                "where": f"@and({_IS_OURS}, less({_LEASE_END}, {_NOW}))",
            },
        },
        "each": {
            "type": "Foreach",
            "runAfter": {"overdue": ["Succeeded"]},
            "foreach": "@body('overdue')",
            "actions": {"delete": delete},
        },
    }
