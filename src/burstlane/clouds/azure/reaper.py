"""This module checks that a pool's reaper runs.

On Azure it ends a lease while the server is away.
"""

from burstlane.clouds.azure.api import AzureApi
from burstlane.clouds.azure.errors import AzureForbiddenError, AzureRejectedError
from burstlane.clouds.resource_names import reaper_name

WHY_NEEDED = (
    "Azure bills a node that has powered off in full until it is deleted, "
    "so without the reaper no lease would hold, and nothing is rented."
)
HOW_TO_ADD = "Run `burstlane connect azure`, or apply what `burstlane export terraform` writes."


def why_no_reaper(api: AzureApi, pool: str) -> str | None:
    """Return None if it is there and switched on."""
    app = reaper_name(pool)
    path = f"{api.id_of('Microsoft.Logic/workflows', app)}?api-version=2019-05-01"
    try:
        state = api.send("GET", path)["properties"].get("state")
    except (AzureRejectedError, AzureForbiddenError):
        return f"The logic app {app} can't be found."
    return None if state == "Enabled" else f"The logic app {app} is switched off."
