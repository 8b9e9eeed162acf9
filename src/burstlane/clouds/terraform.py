"""This module writes the shape of the Terraform for Google Cloud and Azure: one module, called
once for each pool.
"""

import json
from collections.abc import Mapping
from importlib.resources import files

POOL_OUTPUTS = """\
output "pool_keys" {
  description = "Add these to each pool in burstlane.yaml"
  value       = { for pool in local.pools : pool.name => pool.keys }
}

output "buckets" {
  value = { for pool in local.pools : pool.name => pool.bucket }
}
"""

_HEAD = """\
# Written by `burstlane export terraform`.

terraform {{
  required_version = ">= 1.5"
  required_providers {{
    {provider} = {{ source = "hashicorp/{provider}", version = "{version}" }}
  }}
}}

variable "controller" {{
  description = "{controller}"
  type        = string
}}

variable "home_ranges" {{
  description = "Over your own VPN or {link}, the home addresses that may reach the nodes"
  type        = list(string)
  default     = []
}}
"""


def root_head(provider: str, version: str, *, controller: str, link: str) -> str:
    """Return the start of the root module.

    The cloud gives its own words: `controller` says who the server is, and `link` names a private
    line.
    """
    return _HEAD.format(provider=provider, version=version, controller=controller, link=link)


def pool_module(cloud: str, roles: Mapping[str, list[str]]) -> dict[str, str]:
    """Return the files that ship with the cloud's package, and one with the permissions of its
    roles.
    """
    shipped = files(f"burstlane.clouds.{cloud}").joinpath("files").iterdir()
    found = {f"pool/{file.name}": file.read_text() for file in shipped if file.is_file()}
    lists = "".join(
        f"  {name} = [\n" + "".join(f"    {literal(item)},\n" for item in sorted(items)) + "  ]\n"
        for name, items in roles.items()
    )
    return found | {"pool/permissions.tf": f"locals {{\n{lists}}}\n"}


def block(head: str, arguments: Mapping[str, str]) -> str:
    """Return a block. `arguments` are Terraform code, so text has to go through `literal` first."""
    # As `terraform fmt` aligns them, if those of several lines come last.
    width = max(len(name) for name, value in arguments.items() if "\n" not in value)
    widths = {name: 0 if "\n" in value else width for name, value in arguments.items()}
    lines = "".join(f"  {name:<{widths[name]}} = {value}\n" for name, value in arguments.items())
    return f"{head} {{\n{lines}}}\n"


# Values written as Terraform's language, so that the operator's text stays text.


def literal(value: object, indent: int = 0) -> str:
    """Write text, a number, a list or a map as Terraform. `indent` is that of its first line."""
    if isinstance(value, str):
        text = value.replace("${", "$${").replace("%{", "%%{")
        escaped = (
            letter if letter.isprintable() and letter not in '"\\' else _escape(letter)
            for letter in text
        )
        return f'"{"".join(escaped)}"'
    if isinstance(value, Mapping):
        keys = [literal(str(key)) for key in value]
        width, margin = max(map(len, keys), default=0), " " * indent
        lines = [
            f"{margin}  {key:<{width}} = {literal(item, indent + 2)}\n"
            for key, item in zip(keys, value.values(), strict=True)
        ]
        return f"{{\n{''.join(lines)}{margin}}}" if lines else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(literal(item, indent) for item in value)}]"
    return json.dumps(value)


def _escape(character: str) -> str:
    return f"\\{character}" if character in '"\\' else f"\\U{ord(character):08x}"
