"""The engine of a direct pool: it hands each member to the one-machine engine on its node."""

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

# Supervisors report by themselves. A look is for those that died, or that nobody heard.
_LOOK_EVERY_S = 3
# A stray member is cleared away at its second sighting, and one that ran on at its third.
_LOOKS_TO_TIDY = 3
_NODES_AT_ONCE = 32

log = logging.getLogger(__name__)


class DirectEngine:
    """Silence is no news: a member runs until its node says otherwise, or the node is gone."""

    def __init__(self, pool: str, config: Config, home: Path, installation: str) -> None:
        settings = config.pools[pool]
        self._mounts = [*(settings.mounts or ()), *filter(None, [settings.cache])]
        self._threads = ThreadPoolExecutor(_NODES_AT_ONCE)
        self._watched: Collection[Run] = ()
        # By node and member, the last reports of those that have ended.
        self._ended: dict[str, dict[str, list[dict[str, Any]]]] = {}
        self._looks: dict[str, Future[None]] = {}
        self._looks_left: dict[str, int] = {}
        self._looked_at = -math.inf

    def survey(self, runs: Collection[Run]) -> Survey:
        """It shows what the last looks found, so that a silent node holds up no other."""
        self._watched = runs
        return Survey((), {run.key: tuple(self._states(run)) for run in runs})

    def start(self, order: Order) -> None:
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
        """It has no queue, so whatever it was given may have begun."""
        return False

    def stop(self, run: Run, reason: StopReason, grace_s: float) -> None:
        """Every node that can be reached is told, even if another can't."""
        asked = []
        for rank, node in enumerate(run.nodes):
            name = member_name(run.key, rank)
            request = StopRequest(verb="stop", member=name, reason=reason, grace_s=grace_s)
            asked.append(self._threads.submit(ask, agent_socket(node), request))
        for answer in asked:
            answer.result()

    def join(self, node: str, offer: Offer) -> str:
        """A direct node joins nothing."""
        return ""

    def remove(self, node: str) -> None:
        """All that the node had goes with its machine."""

    def tidy(self, runs: Collection[Run]) -> None:
        """Set off a look at each node, which also tells it which members are still wanted."""
        if time.monotonic() - self._looked_at < _LOOK_EVERY_S:
            return
        self._looked_at = time.monotonic()
        live, watched = _members_by_node(runs), _members_by_node(self._watched)
        self._looks_left |= dict.fromkeys(live, _LOOKS_TO_TIDY)
        for node in list(self._looks_left):
            if node in self._looks and not self._looks[node].done():
                continue
            if self._looks_left[node] == 0:
                for by_node in (self._looks_left, self._looks, self._ended):
                    by_node.pop(node, None)
                continue
            self._looks_left[node] -= 1
            request = LookRequest(verb="look", watched=watched[node], live=live[node])
            self._looks[node] = self._threads.submit(self._look, node, request)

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

    def _look(self, node: str, request: LookRequest) -> None:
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
