"""This module reads what an autoscaler has said about a claim, from the events about its pod."""

from collections.abc import Iterable

from burstlane.engines.kubernetes.api import Json
from burstlane.managed.holdings import time_of_event
from burstlane.model.providers.cluster_presets import AutoscalerEvents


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
