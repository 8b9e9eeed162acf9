"""This module writes Terraform for the AWS pools of a config: one root, and a module that each
region uses.
"""

import json
import zlib
from collections.abc import Mapping
from importlib.resources import files

from burstlane.clouds.allowlists import pool_regions
from burstlane.clouds.aws.policies import controller_policy, direct_policy, guard_rails
from burstlane.clouds.terraform import literal
from burstlane.model.config.config import Config
from burstlane.model.providers.aws import AwsPool

_COPIED = {
    "main.tf": "files/main.tf",
    "reaper-policy.json": "files/reaper-policy.json",
    "region/network.tf": "files/network.tf",
    "region/bucket.tf": "files/bucket.tf",
    "region/reaper.tf": "files/reaper.tf",
    "region/reaper.py": "reaper.py",
}
_REGION = """
provider "aws" {{
  alias  = "{region}"
  region = "{region}"
}}

module "{region}" {{
  source    = "./region"
  providers = {{ aws = aws.{region} }}

  cidr                = lookup(var.cidrs, "{region}", "{cidr}")
  zones               = {zones}
  direct_pools        = {direct_pools}
  public_subnets      = {public_subnets}
  nat_gateway         = {nat_gateway}
  interface_endpoints = {interface_endpoints}
  home_cidrs          = var.home_cidrs
  reaper_role         = aws_iam_role.reaper.arn
}}
"""


def modules(config: Config) -> dict[str, str]:
    package = files("burstlane.clouds.aws")
    return {
        **{name: package.joinpath(source).read_text() for name, source in _COPIED.items()},
        "regions.tf": _regions(config),
        "controller-policy.json": json.dumps(controller_policy(config), indent=2) + "\n",
        "direct-policy.json": json.dumps(direct_policy(config), indent=2) + "\n",
        "guard-rails.json": json.dumps(guard_rails(config), indent=2) + "\n",
    }


def _regions(config: Config) -> str:
    """Return the file that calls the regional module for each region that has a pool."""
    regions = pool_regions(config, "aws")
    pools = config.pools_of(AwsPool)
    text = (
        "# Written by `burstlane export terraform` from the config's pools.\n\n"
        f'provider "aws" {{\n  region = "{regions[0]}"\n}}\n'
    )
    for region in regions:
        text += _region(
            region, {name: pool for name, pool in pools.items() if pool.region == region}
        )
    listed = ", ".join(f"{literal(region)} = module.{region}" for region in regions)
    places = {
        name: {"region": pool.region, "public": _is_public(pool)} for name, pool in pools.items()
    }
    by_pool = literal(places, 2)
    return f"{text}\nlocals {{\n  regions = {{ {listed} }}\n  pools = {by_pool}\n}}\n"


def _region(region: str, pools: Mapping[str, AwsPool]) -> str:
    """Return one region's module call, without what is billed by the hour unless a pool
    needs it.
    """
    zones = [pool.zones for pool in pools.values()]
    named = sorted({zone for listed in zones for zone in listed}) if all(zones) else []
    is_public = [_is_public(pool) for pool in pools.values()]
    direct = [name for name, pool in pools.items() if pool.direct]
    return _REGION.format(
        region=region,
        cidr=_cidr(region),
        zones=literal(named),
        direct_pools=literal(direct),
        public_subnets=literal(any(is_public)),
        nat_gateway="false" if all(is_public) else "var.nat_gateway",
        # A direct node reaches its bucket through the free gateway, even when it is sealed.
        interface_endpoints="[]" if len(direct) == len(pools) else "var.interface_endpoints",
    )


def _is_public(pool: AwsPool) -> bool:
    return pool.direct and pool.public_address


def _cidr(region: str) -> str:
    """Return the region's address range. It depends on no pool, so adding one renumbers nothing."""
    return f"10.{128 + zlib.crc32(region.encode()) % 112}.0.0/16"
