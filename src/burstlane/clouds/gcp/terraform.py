"""This module writes Google Cloud's guard rails as Terraform. It imports no SDK."""

from burstlane.clouds.allowlists import tier_regions
from burstlane.clouds.gcp.reaper_rights import REAPER_ROLES, only_our_machines
from burstlane.clouds.resource_names import pool_slug, ssh_rule_prefix
from burstlane.clouds.terraform import POOL_OUTPUTS, block, literal, pool_module, root_head
from burstlane.model.config.config import Config
from burstlane.model.providers.gcp import GcpPool

_ROLES = {
    # Only on instances and disks in the pool's region whose names are burstlane's.
    "change": """disks.create disks.delete disks.setLabels instances.create instances.delete
        instances.setLabels instances.setMetadata instances.setServiceAccount instances.setTags""",
    "use": """acceleratorTypes.get reservations.get
        disks.list images.get images.getFromFamily images.useReadOnly instances.get
        instances.list machineTypes.list projects.get regions.get resourcePolicies.use
        subnetworks.get subnetworks.use zoneOperations.get zoneOperations.list""",
    # What a pool of direct nodes adds to each of those, and may do to its own rules for port 22.
    "direct_change": "instances.getSerialPortOutput",
    "direct_use": "firewalls.get globalOperations.get networks.updatePolicy",
    "direct_firewall": "firewalls.create firewalls.update",
}

_HEAD = root_head(
    "google",
    ">= 7.33",
    controller="Who the burstlane server is, such as serviceAccount:EMAIL",
    link="interconnect",
)

_POLICY_VARIABLES = """\
variable "restrict_locations" {
  description = "Whether to bind the whole project by a policy. It takes orgpolicy.policyAdmin"
  type        = bool
  default     = false
}

variable "tier" {
  description = "The tier whose regions the policy allows. By default, only those of the pools"
  type        = string
  default     = null
}
"""

_PROJECT = """\
variable "project" {
  description = "For the pools that name no project"
  type        = string
}
"""

_POLICY_PROVIDER = """\
# With a person's login, the policy's API has to be told which project it is called for.
provider "google" {{
  alias                 = "policy"
  user_project_override = true
  billing_project       = {project}
}}
"""

_POLICY = """\
resource "google_org_policy_policy" "locations" {
  provider = google.policy
  for_each = var.restrict_locations ? toset(local.pools[*].project) : toset([])
  name     = "projects/${each.key}/policies/gcp.resourceLocations"
  parent   = "projects/${each.key}"

  spec {
    rules {
      values {
        allowed_values = formatlist("in:%s-locations", local.allowed[each.key])
      }
    }
  }

  lifecycle {
    precondition {
      condition     = length(setsubtract(local.used[each.key], local.allowed[each.key])) == 0
      error_message = "A pool of this project is outside the tier. Give it a project of its own."
    }
  }
}

locals {
  used = { for pool in local.pools : pool.project => pool.region... }
  allowed = {
    for project, regions in local.used :
    project => var.tier == null ? distinct(regions) : local.tier_regions[var.tier]
  }
}
"""


def modules(config: Config) -> dict[str, str]:
    """Return the Terraform files for the config's Google Cloud pools, by name."""
    pools = config.pools_of(GcpPool)
    calls = [_call(name, pool, index) for index, (name, pool) in enumerate(pools.items())]
    listed = f"[{', '.join(f'module.pool-{pool_slug(name)}' for name in pools)}]"
    facts = {"pools": listed, "tier_regions": literal(tier_regions(config, "gcp"), 2)}
    project = [_PROJECT] if not all(pool.gcp.project for pool in pools.values()) else []
    roles = {
        name: [f"compute.{right}" for right in words.split()] for name, words in _ROLES.items()
    }
    roles["use"].append("cloudscheduler.jobs.get")
    condition = only_our_machines("${project}", "${region}")
    variables = [_POLICY_VARIABLES, *project]
    policy = [_POLICY_PROVIDER.format(project=_project(next(iter(pools.values())))), _POLICY]
    main = "\n".join([_HEAD, *variables, *calls, block("locals", facts), *policy, POOL_OUTPUTS])
    return {"main.tf": main, "pool/only-ours.cel": condition} | pool_module(
        "gcp", roles | REAPER_ROLES
    )


def _call(name: str, pool: GcpPool, index: int) -> str:
    """Return the call of the shared module for one pool."""
    values = {
        "source": "./pool",
        "name": name,
        "slug": pool_slug(name),
        "region": pool.region,
        "range": None if pool.network or pool.subnets else f"10.{160 + index % 32}.0.0/20",
        "ssh_rule_prefix": ssh_rule_prefix(name),
        "direct": pool.direct,
        "public_address": pool.public_address,
        "identity": pool.identity,
        "disk_key": pool.disk_key,
    }
    arguments = {key: literal(value) for key, value in values.items()}
    arguments["project"] = _project(pool)
    arguments |= {"controller": "var.controller", "home_ranges": "var.home_ranges"}
    return block(f'module "pool-{pool_slug(name)}"', arguments)


def _project(pool: GcpPool) -> str:
    return literal(pool.gcp.project) if pool.gcp.project else "var.project"
