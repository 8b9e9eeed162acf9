"""This module makes names that Google Cloud and Azure both accept.

There a machine's name is what makes it unique.
"""

import hashlib
import re

# The exported roles let a node or the reaper delete only machines whose names begin so.
PREFIX = "bl-"


def machine_name(installation: str, node: str) -> str:
    return f"{PREFIX}{_slug(node)[:40]}-{_mark(f'{installation}/{node}', 10)}"


def pool_slug(pool: str) -> str:
    """Return the pool's name in at most 16 characters, for the names of what the Terraform
    makes.
    """
    slug = _slug(pool)
    return slug if slug == pool and len(slug) <= 16 else f"{slug[:11]}-{_mark(pool, 4)}"


def reaper_name(pool: str, mark: str | None = None) -> str:
    """Return the name of a pool's reaper. One that `connect` made may be named by its mark."""
    return f"burstlane-reaper-{mark or pool_slug(pool)}"


def ssh_rule_prefix(pool: str) -> str:
    """Return how the names of every installation's rules for this pool's port 22 begin."""
    return f"{PREFIX}ssh-{pool_slug(pool)}-"


def ssh_rule_name(installation: str, pool: str) -> str:
    """Return the name of one installation's rule. On Google Cloud it is the nodes' tag too."""
    return ssh_rule_prefix(pool) + _mark(f"{installation}/{pool}", 10)


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


def _mark(text: str, length: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]
