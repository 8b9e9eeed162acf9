"""This module says what Google Cloud's reaper may do. It imports no SDK."""

from burstlane.clouds.resource_names import PREFIX

REAPER_ROLES = {"delete": ["compute.instances.delete"], "list": ["compute.instances.list"]}


def only_our_machines(project: str, region: str) -> str:
    """Return the IAM condition that holds for burstlane's instances and disks in a region."""
    named = " || ".join(
        f"resource.name.extract('/{kind}/{{name}}').startsWith('{PREFIX}')"
        for kind in ("instances", "disks")
    )
    return f"resource.name.startsWith('projects/{project}/zones/{region}-') && ({named})"
