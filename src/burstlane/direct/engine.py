"""The engine of a direct pool hands each member to the one-machine engine on its node."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from burstlane.direct.link import agent_socket
from burstlane.direct.messages import (
    LookRequest,
    NodeUnreachableError,
    StartRequest,
    StopRequest,
    ask,
)
from burstlane.engines.engine import Order, Run
from burstlane.model.config.config import Config
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Offer
from burstlane.model.survey import MemberState, Survey
from burstlane.model.wire.nodes import StopReason
from burstlane.supervisor.host import member_name

# Supervisors report by themselves. A poll is for those that died, or that nobody heard.
_POLL_EVERY_S = 3
# A stray member is cleared away at the second poll, and one that ran on at the third.
_POLLS_TO_TIDY = 3
_NODES_AT_ONCE = 32

log = logging.getLogger(__name__)


class DirectEngine:
    """Starts, stops and polls members through their nodes' agents.

    Silence is no news: a member runs until its node says otherwise, or the node is gone.
    """

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        settings = config.pools[pool]
        self._mounts = [*(settings.mounts or ()), *filter(None, [settings.cache])]
        self._threads = ThreadPoolExecutor(_NODES_AT_ONCE)
        self._watched: Collection[Run] = ()
        # By node and member, the last reports of those that have ended.
        self._ended: dict[str, dict[str, list[dict[str, Any]]]] = {}
        self._polls: dict[str, Future[None]] = {}
        self._polls_left: dict[str, int] = {}
        self._polled_at = -math.inf

    def survey(self, runs: Collection[Run]) -> Survey:
        """Return what the last polls found, so that a silent node holds up no other."""
        self._watched = runs
        return Survey((), {run.key: tuple(self._states(run)) for run in runs})

    def start(self, order: Order) -> None:
        """Start the members in order of rank. The first says where the gang meets."""
        meeting = None
        for rank, (node, spec) in enumerate(zip(order.run.nodes, order.members, strict=True)):
            request = StartRequest(
                verb="start",
                member=member_name(order.run.key, rank),
                spec=spec,
                secrets=dict(order.secrets),
                meeting=meeting,
                mounts=self._mounts,
            )
            answer = ask(agent_socket(node), request)
            meeting = meeting or answer

    def withdraw(self, run: Run) -> bool:
        """Return False: there is no queue, so whatever was started may have begun."""
        return False

    def stop(self, run: Run, reason: StopReason, grace_s: float) -> None:
        """Tell every node that can be reached to stop its member, even if another can't be."""
        asked = []
        for rank, node in enumerate(run.nodes):
            name = member_name(run.key, rank)
            request = StopRequest(verb="stop", member=name, reason=reason, grace_s=grace_s)
            asked.append(self._threads.submit(ask, agent_socket(node), request))
        for answer in asked:
            answer.result()

    def join(self, node: str, offer: Offer) -> str:
        """Return no script, as a direct node joins nothing."""
        return ""

    def remove(self, node: str) -> None:
        """Do nothing, as all that the node had goes with its machine."""

    def tidy(self, runs: Collection[Run]) -> None:
        """Begin a poll of each node, which also tells it which members are still wanted."""
        if time.monotonic() - self._polled_at < _POLL_EVERY_S:
            return
        self._polled_at = time.monotonic()
        live, watched = _members_by_node(runs), _members_by_node(self._watched)
        self._polls_left |= dict.fromkeys(live, _POLLS_TO_TIDY)
        for node in list(self._polls_left):
            if node in self._polls and not self._polls[node].done():
                continue
            if self._polls_left[node] == 0:
                for by_node in (self._polls_left, self._polls, self._ended):
                    by_node.pop(node, None)
                continue
            self._polls_left[node] -= 1
            request = LookRequest(verb="look", watched=watched[node], live=live[node])
            self._polls[node] = self._threads.submit(self._poll, node, request)

    def release_held(self) -> Sequence[str]:
        return ()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _states(self, run: Run) -> list[MemberState]:
        states = []
        for rank, node in enumerate(run.nodes):
            reports = self._ended.get(node, {}).get(member_name(run.key, rank))
            if reports is None:
                states.append(MemberState("running", node))
            else:
                states.append(MemberState("ended", node, reports=tuple(reports)))
        return states

    def _poll(self, node: str, request: LookRequest) -> None:
        try:
            answer = ask(agent_socket(node), request)
            self._ended[node] = {name: list(reports) for name, reports in answer.items()}
        except NodeUnreachableError:
            pass  # The link says so in the log, once.
        except BurstlaneError as error:
            log.warning("Node %s could not be looked at: %s", node, error)


def _members_by_node(runs: Collection[Run]) -> defaultdict[str, list[str]]:
    members = defaultdict(list)
    for run in runs:
        for rank, node in enumerate(run.nodes):
            members[node].append(member_name(run.key, rank))
    return members
