"""This module fits our tags within Google's rules.

A label holds 63 characters of lower case, digits, `_` and `-`, which would lose a team called
`R.D` or a checkpoint's path. So the labels serve filters, cost reports and the reaper, and the
exact tags are kept as JSON in the resource's description.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from burstlane.clouds.tags import LEASE_END

_MAX_EXACT = 256


def label(text: str) -> str:
    return re.sub(r"[^a-z0-9_-]", "_", text.lower())[:63]


def labels_of(tags: Mapping[str, str]) -> dict[str, str]:
    return {label(key): label(value) for key, value in tags.items()}


def description_of(tags: Mapping[str, str], operators: Collection[str]) -> str:
    """Return the tags that a label would change, as text. A description holds only 2,048
    characters.
    """
    ours = {
        key: value for key, value in tags.items() if key not in operators and label(value) != value
    }
    return json.dumps({key: value[:_MAX_EXACT] for key, value in ours.items()})


def tags_of(resource: Any) -> dict[str, str]:
    """Return the tags of an instance or a disk, which may be anybody's."""
    tags = dict(resource.labels)
    try:
        exact = json.loads(resource.description)
    except ValueError:
        return tags
    changed = exact.items() if isinstance(exact, dict) else ()
    return tags | {key: str(value) for key, value in changed if key in tags and key != LEASE_END}
