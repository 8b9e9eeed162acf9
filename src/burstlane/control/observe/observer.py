"""This module asks each engine and cloud for news: often while it has our work, else seldom."""

from collections.abc import Callable
from functools import partial

from burstlane.control.adapters import Adapters, engine_call_queue
from burstlane.control.calls import Call, Calls
from burstlane.control.clock import Clock
from burstlane.control.context import ServerContext
from burstlane.control.credentials import read_secret
from burstlane.control.observe.engines import Surveyor, engine_records
from burstlane.control.observe.prices import Repricer
from burstlane.control.observe.sweep import ExpectedNode, Sweep
from burstlane.control.outboxes.collector import Outboxes
from burstlane.model.config.slurm import SlurmPool
from burstlane.model.events import SurveyFailed
from burstlane.policy.state.pool_use import is_untouched
from burstlane.policy.state.view import StateView

_BUSY_S = 0.5
_QUIET_S = 30
# A cluster is shared: it is asked less often, and it changes even when we have nothing there.
_CLUSTER_BUSY_S, _CLUSTER_QUIET_S = 1, 5
SLOW_S = 30
# This many looks follow the last work, since a stray goes when seen twice, and its node after it.
_LOOKS_TO_TIDY = 4


class Observer:
    """The observer schedules engines' surveys, clouds' sweeps and price updates."""

    def __init__(
        self, calls: Calls, context: ServerContext, clock: Clock, outboxes: Outboxes | None = None
    ) -> None:
        self._outboxes = outboxes
        self._calls, self._context, self._clock = calls, context, clock
        self._surveyors: dict[str, Surveyor] = {}
        self._sweeps: dict[str, Sweep] = {}
        self._repricer = Repricer(calls, clock)
        self._looked_at: dict[str, float] = {}
        self._looks_left: dict[str, int] = {}

    def observe(self, state: StateView, adapters: Adapters) -> float:
        """Send the calls that are due, and return the monotonic time at which the next one is."""
        self._repricer.observe(state, adapters)
        config, due = adapters.fleet.config, []
        for pool in config.pools:
            if pool in adapters.engines:
                busy = bool(state.attempts or state.nodes or state.tickets)
                look = partial(self._look_at_engine, state, adapters, pool)
                due.append(self._look_when_due(state, engine_call_queue(config, pool), busy, look))
            if pool in adapters.clouds and not is_untouched(state, pool):
                sweep = self._sweeps.setdefault(pool, Sweep(pool, self._clock))
                rented = state.nodes.gpus_by_pool[pool] or state.nodes.cpu_nodes_by_pool[pool]
                look = partial(self._look_at_cloud, state, adapters, pool)
                due.append(self._look_when_due(state, pool, bool(rented or sweep.is_waiting), look))
        return min(due, default=self._clock.monotonic() + _QUIET_S)

    def _look_when_due(
        self, state: StateView, call_queue: str, busy: bool, look: Callable[[], Call]
    ) -> float:
        """Send `look` to a call queue if it is due, and return when to come back.

        A cluster's or a cloud's queue has its pool's name.
        """
        now = self._clock.monotonic()
        self._looks_left[call_queue] = (
            _LOOKS_TO_TIDY if busy else self._looks_left.get(call_queue, 0)
        )
        soon = self._looks_left[call_queue] > 0
        pause_s = _BUSY_S if soon else _QUIET_S
        if call_queue in state.rules.shared_pools:
            soon = soon or bool(state.queue.sub_queues) or call_queue in state.fleet.away
            # Where ordinary jobs may burst, one can fall due with no word to us.
            settings = state.fleet.config.pools[call_queue]
            soon = soon or (isinstance(settings, SlurmPool) and bool(settings.slurm.burst))
            pause_s = _CLUSTER_BUSY_S if soon else _CLUSTER_QUIET_S
            if self._calls.is_pending(("look", call_queue)):
                self._notice_silence(state, call_queue, now)
        at = self._looked_at[call_queue] + pause_s if call_queue in self._looked_at else now
        if at <= now and not self._calls.is_pending(("look", call_queue)):
            self._calls.forget(("look", call_queue))
            self._calls.once(("look", call_queue), call_queue, look, retry=False)
            self._looked_at[call_queue] = now
            self._looks_left[call_queue] -= 1
        return at if at > now else now + _BUSY_S

    def _look_at_cloud(self, state: StateView, adapters: Adapters, pool: str) -> Call:
        """Return the call that sweeps a cloud, with a copy of the nodes that it should have."""
        limit_s = adapters.fleet.config.burst_pool(pool).join_timeout
        home = state.fleet.config.engine_pool(pool)
        defects = self._surveyors[home].defects if home in self._surveyors else {}
        unseen = home in state.fleet.away  # Nobody can tell whether its nodes have joined.
        expected = [
            ExpectedNode(
                node.id,
                node.phase != "launching",
                None if node.joined or node.closed or unseen else node.offer.boot_s + limit_s,
                node.lease_end,
                defects.get(node.id, ""),
                node.phase == "releasing",
            )
            for node in state.nodes.values()
            if node.offer.pool == pool
        ]
        return partial(self._sweeps[pool].run, adapters.clouds[pool], expected)

    def _look_at_engine(self, state: StateView, adapters: Adapters, pool: str) -> Call:
        if (surveyor := self._surveyors.get(pool)) is None:
            secret = partial(read_secret, self._context.home)
            surveyor = self._surveyors[pool] = Surveyor(pool, self._clock, secret, self._outboxes)
        store = self._context.store(state.fleet.config)
        return partial(
            surveyor.look, adapters.engines[pool], store, engine_records(state, pool, self._calls)
        )

    def _notice_silence(self, state: StateView, pool: str, now: float) -> None:
        """Report a cluster that has not answered for too long.

        The pool's own thread is the one that hangs, so another queue carries the report.
        """
        heard_at = max(self._looked_at[pool], self._calls.heard_at.get(pool, 0))
        key = ("silence", pool)
        if now - heard_at < SLOW_S:
            self._calls.forget(key)
        elif pool not in state.fleet.away:
            failure = SurveyFailed(self._clock.now(), pool, f"no answer in {SLOW_S}s")
            self._calls.once(key, "", lambda: lambda: [failure])
