"""This module writes Azure's guard rails as Terraform. It imports no SDK."""

import json

from burstlane.clouds.allowlists import tier_regions
from burstlane.clouds.azure.reaper_steps import REAPER_ACTIONS, reaper_steps
from burstlane.clouds.resource_names import pool_slug
from burstlane.clouds.terraform import POOL_OUTPUTS, block, literal, pool_module, root_head
from burstlane.model.config.config import Config
from burstlane.model.providers.azure import AzurePool

_ROLES = {
    # In the pool's resource group.
    "change": """Compute/virtualMachines/read Compute/virtualMachines/write
        Compute/virtualMachines/delete Compute/disks/read Compute/disks/write Compute/disks/delete
        Network/networkInterfaces/read Network/networkInterfaces/write
        Network/networkInterfaces/delete Network/networkInterfaces/join/action
        Network/publicIPAddresses/read Network/publicIPAddresses/delete Resources/tags/write
        Logic/workflows/read Storage/storageAccounts/read""",
    # There too, and on each thing outside it that the pool names.
    "use": """Network/virtualNetworks/subnets/read Network/virtualNetworks/subnets/join/action
        ManagedIdentity/userAssignedIdentities/read
        ManagedIdentity/userAssignedIdentities/assign/action Compute/diskEncryptionSets/read
        Compute/images/read Compute/galleries/images/read Compute/galleries/images/versions/read
        Compute/capacityReservationGroups/deploy/action Compute/proximityPlacementGroups/write
        Compute/capacityReservationGroups/capacityReservations/read""",
    # What a pool of direct nodes adds to each of those.
    "direct_change": "Compute/virtualMachines/retrieveBootDiagnosticsData/action",
    "direct_use": """Network/networkSecurityGroups/read
        Network/networkSecurityGroups/securityRules/write
        Network/networkSecurityGroups/securityRules/delete""",
    # In the subscription.
    "read": """Compute/skus/read Compute/locations/usages/read Compute/locations/operations/read
        Compute/locations/publishers/artifacttypes/offers/skus/versions/read
        Network/locations/operations/read""",
}

_HEAD = root_head(
    "azurerm",
    "~> 4.9",
    controller="The object id of the principal that the burstlane server logs in as",
    link="ExpressRoute",
)

_SUBSCRIPTION = """\
variable "subscription" {
  description = "For the pools that name no subscription"
  type        = string
}
"""

_PROVIDER = """\
provider "azurerm" {{
  alias               = "pool-{slug}"
  subscription_id     = {subscription}
  storage_use_azuread = true
  features {{}}
}}
"""


def modules(config: Config) -> dict[str, str]:
    """Return the Terraform files for the config's Azure pools, by name."""
    pools = config.pools_of(AzurePool)
    parts = [_HEAD]
    if not all(pool.azure.subscription for pool in pools.values()):
        parts.append(_SUBSCRIPTION)
    for index, (name, pool) in enumerate(pools.items()):
        named = pool.azure.subscription
        subscription = literal(named) if named else "var.subscription"
        parts.append(_PROVIDER.format(slug=pool_slug(name), subscription=subscription))
        parts.append(_call(config, name, pool, index))
    listed = f"[{', '.join(f'module.pool-{pool_slug(name)}' for name in pools)}]"
    roles = {
        name: [f"Microsoft.{action}" for action in words.split()] for name, words in _ROLES.items()
    }
    roles["delete"] = REAPER_ACTIONS
    reaper = json.dumps(reaper_steps("${group_id}"), indent=2) + "\n"
    main = "\n".join([*parts, block("locals", {"pools": listed}), POOL_OUTPUTS])
    return {"main.tf": main, "pool/reaper.json": reaper} | pool_module("azure", roles)


def _call(config: Config, name: str, pool: AzurePool, index: int) -> str:
    """Return the call of the shared module for one pool."""
    slug, tiers = pool_slug(name), tier_regions(config, "azure")
    reserved = [group for groups in pool.reservations.values() for group in groups]
    named = [pool.network, *pool.subnets, pool.identity, pool.disk_key, pool.image, pool.cpu_image]
    named += [pool.azure.placement_group, *reserved]
    values = {
        "source": "./pool",
        "name": name,
        "slug": slug,
        "region": pool.region,
        "resource_group": pool.azure.resource_group,
        "range": None if pool.network or pool.subnets else f"10.{192 + index % 32}.0.0/20",
        "public_address": pool.public_address,
        "direct": pool.direct,
        "subnet": _own_subnet(pool),
        "used": sorted(
            {
                reference
                for reference in named
                if reference and reference.lower().startswith("/subscriptions/")
            }
        ),
    }
    arguments = {key: literal(value) for key, value in values.items()}
    arguments |= {"controller": "var.controller", "home_ranges": "var.home_ranges"}
    arguments["providers"] = f"{{ azurerm = azurerm.pool-{slug} }}"
    inside = {
        tier: regions for tier, regions in tiers.items() if not config.tiers_broken([tier], name)
    }
    return block(f'module "pool-{slug}"', arguments | {"tiers": literal(inside, 2)})


def _own_subnet(pool: AzurePool) -> str | None:
    """Return the subnet's id where the pool gives one. A bare name lies in the pool's group."""
    subnet = pool.subnets[0] if pool.subnets else "nodes"
    if subnet.startswith("/"):
        return subnet
    return f"{pool.network}/subnets/{subnet}" if (pool.network or "").startswith("/") else None
