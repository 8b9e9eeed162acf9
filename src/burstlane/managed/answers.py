"""This module reads what an autoscaler has said about a claim, from the events about its pod."""

import re
from collections.abc import Iterable

from burstlane.engines.kubernetes.api import Json
from burstlane.managed.holdings import time_of_event
from burstlane.model.providers.cluster_presets import AutoscalerEvents

# Karpenter also nominates a node that it has already, and then gives its name.
_NAMED_NODE = re.compile(r"\bnode/([^\s,]+)")


def by_words(events: Iterable[Json]) -> dict[str, Json]:
    """Return the events by their reason and message."""
    return {f"{event.get('reason')}: {event.get('message')}": event for event in events}


def last_answer(said: dict[str, Json], known: AutoscalerEvents) -> str:
    """Return the autoscaler's latest words among these events, or "" if it has said none."""
    answers = [words for words in said if words.startswith(known.accepts + known.refuses)]
    return max(answers, key=lambda words: time_of_event(said[words]), default="")


def has_agreed(said: dict[str, Json], known: AutoscalerEvents) -> bool:
    """Return whether the autoscaler's latest words are that it will bring a node."""
    return last_answer(said, known).startswith(known.accepts)


def may_have_brought(said: dict[str, Json], known: AutoscalerEvents, node: str) -> bool:
    """Return whether the autoscaler has agreed to bring a node that could be this one."""
    named = (_NAMED_NODE.search(words) for words in said if words.startswith(known.accepts))
    return has_agreed(said, known) and any(not found or found[1] == node for found in named)
