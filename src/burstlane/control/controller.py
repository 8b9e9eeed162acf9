"""This module takes one turn of the control loop: observe, decide, commit, act."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace

from sqlalchemy import select, update

from burstlane.control.act.actor import Actor
from burstlane.control.act.cancellations import mark_cancellations
from burstlane.control.act.enrolment import check_nodes_keep_their_kind
from burstlane.control.adapters import Adapters
from burstlane.control.calls import Calls
from burstlane.control.clock import Clock
from burstlane.control.context import ServerContext
from burstlane.control.metrics import LoopMetrics
from burstlane.control.observe.observer import Observer
from burstlane.control.observe.reconciler import Reconciler
from burstlane.control.observe.replicas import ReplicaMonitor
from burstlane.control.outboxes.collector import Outboxes
from burstlane.control.stores.server_store import store_url
from burstlane.db import queries, tables
from burstlane.db.codec import decode_event
from burstlane.db.database import DatabaseError
from burstlane.db.inbox import MAX_BATCH, Inbox, InboxRow
from burstlane.db.rows import load_state, write_journal
from burstlane.model.errors import InputError
from burstlane.model.events import Configured, Submitted
from burstlane.model.fleet import Fleet
from burstlane.model.plan import Plan, Release
from burstlane.policy.scheduler.decide import decide
from burstlane.policy.state import topics
from burstlane.policy.state.journal import Journal
from burstlane.policy.state.pool_use import has_moved
from burstlane.policy.state.records import Attempt
from burstlane.policy.state.shared_pools import as_last_seen
from burstlane.policy.state.state import State
from burstlane.policy.transitions.apply import apply
from burstlane.policy.transitions.recovery import decide_while_paused, is_paused
from burstlane.policy.transitions.scaling import Tick
from burstlane.policy.views.gateway_table import publish_routes

# A turn makes at most this many plans. More than three is rare, and the rest wait for the next.
_MAX_PLANS = 8
_STANDBY_S = 5
_PAUSED_S = 0.5
_STOPPED = ("stopping", "ended")


class Controller:
    """The controller holds the state while this server leads, and is its only writer.

    It is not thread-safe: one thread decides. Others may read `adapters`, which is replaced whole.
    """

    def __init__(
        self,
        adapters: Adapters,
        context: ServerContext,
        inbox: Inbox,
        clock: Clock,
        new_executor: Callable[[], Executor],
        wake: Callable[[], None] = lambda: None,
        *,
        standby: bool = False,
        outboxes: Outboxes | None = None,
    ) -> None:
        self._outboxes = outboxes
        self.adapters = adapters
        self.epoch: int | None = None  # while it leads
        self.replica_monitor: ReplicaMonitor | None = None  # likewise
        self._database, self._inbox, self._clock = context.database, inbox, clock
        self._context, self._new_executor, self._wake = context, new_executor, wake
        self._state: State | None = None
        self.metrics = LoopMetrics(clock.now())
        self._acted_on_all = False
        self._poisoned: set[int] = set()
        if standby:
            self.configure(adapters)
        else:
            self.lead(self._database.take_lead())

    def lead(self, epoch: int) -> None:
        """Carry on from the rows alone, as after a crash: nothing is kept from an earlier epoch."""
        self.epoch, self._state, self._acted_on_all = epoch, None, False
        calls = self._calls = Calls(self._inbox, self._clock, self._new_executor, self._wake, epoch)
        self._reconciler = Reconciler(calls, self._context, self._clock)
        self._actor = Actor(calls, self._context, self._clock)
        self._observer = Observer(calls, self._context, self._clock, self._outboxes)
        self.replica_monitor = ReplicaMonitor(
            self._context, self._clock, self._new_executor, self._wake
        )
        try:
            self.configure(self.adapters)
        except BaseException:
            self.stand_by()
            raise
        self._inbox.read_here = True

    def stand_by(self) -> None:
        """Stop leading, and drop the state and the calls that are under way."""
        if self.epoch is not None:
            # A call that hangs must not hold this server up. Its answer will be refused.
            threading.Thread(target=self._calls.close, daemon=True).start()
        if self.replica_monitor:
            self.replica_monitor.close()
        self.epoch, self._state, self._inbox.read_here, self.replica_monitor = (
            None,
            None,
            False,
            None,
        )

    @property
    def acts(self) -> bool:
        """Return whether it starts, rents and releases anything: it leads, and is not paused."""
        return self.epoch is not None and not is_paused(self.state)

    @property
    def state(self) -> State:
        """Return the state, loading it if need be. A standby gets a fresh copy each time."""
        if self.epoch is None:
            return self._load(self.adapters.fleet)
        if self._state is None:
            self._state = self._load(self.adapters.fleet)
            self._acted_on_all = False
        return self._state

    def step(self) -> float:
        """Take one turn. Return how many seconds may pass before the next, if nothing happens."""
        if self.replica_monitor is None:
            self._follow_surveys()
            return _STANDBY_S
        inbox_rows, state = self._inbox.oldest(), self.state
        try:
            # 1. Apply what has happened: the inbox, and then what was seen of replicas.
            for inbox_row in inbox_rows:
                self._apply_inbox_row(state, inbox_row, self.replica_monitor)
            for observation in self.replica_monitor.look(state):
                # A tick drains what has been cancelled. Nothing scales while it is paused.
                if isinstance(observation, Tick) or not is_paused(state):
                    apply(state, observation)
                    # 2. Decide, until nothing more is to be done.
            now = self._clock.now()
            if paused := is_paused(state):
                apply(state, decide_while_paused(state, now))
            for _ in range(0 if paused else _MAX_PLANS):
                if state.settled_until is not None and now < state.settled_until:
                    break
                apply(state, decide(state, now))
            if state.workloads.long_running or state.facts[topics.GATEWAY_ROUTES].values:
                publish_routes(state)
                # 3. Commit. Nothing outside has been called yet.
            journal = self._commit(state, inbox_rows)
        except BaseException:
            self._state = None  # It is ahead of the database, which is the truth.
            raise
        if state.fleet is not self.adapters.fleet:  # A cluster has reported its nodes.
            self.adapters = replace(self.adapters, fleet=state.fleet)
        self._inbox.mark_handled(inbox_rows)
        # 4. Act on the records that changed or, after a load, on all of them.
        mark_cancellations(self._calls, self._context, state.fleet.config, journal)
        attempts = [attempt for attempt in journal.attempts.values() if attempt]
        if paused:
            return self._wait_for_operator(state, attempts, more=len(inbox_rows) == MAX_BATCH)
        nodes = list(journal.nodes.values())
        if not self._acted_on_all:
            attempts, nodes = [*attempts, *state.attempts.values()], [*nodes, *state.nodes.values()]
        self._acted_on_all = False
        self._actor.act(state, self.adapters, attempts, nodes)
        self._acted_on_all = True
        # 5. Collect answers, ask engines and clouds for news, and work out when to come back.
        retry_at = self._calls.collect()
        observe_at = self._observer.observe(state, self.adapters)
        if len(inbox_rows) == MAX_BATCH or state.settled_until is None:
            return 0
        outside_s = min(observe_at, retry_at or math.inf) - self._clock.monotonic()
        outside_s = min(outside_s, self.replica_monitor.pause_s(state))
        return max(min(outside_s, state.settled_until - self._clock.now()), 0)

    def configure(self, adapters: Adapters) -> None:
        """Switch to a new config's adapters.

        Raises InputError, and changes nothing, if the new config would strand work, nodes or money.
        """
        fleet = adapters.fleet
        state = self._load(fleet) if self._state is None else self._state
        before = state.fleet.config
        in_use = {node.offer.pool for node in state.nodes.values()}
        in_use |= {ticket.request.pool for ticket in state.tickets.values()}
        home = self._context.home
        if state.workloads and store_url(before, home) != store_url(fleet.config, home):
            raise InputError(
                "Live workloads have files in `server.store`. Change it once they end."
            )
        for pool in sorted(in_use | {attempt.pool for attempt in state.attempts.values()}):
            if pool not in fleet.config.pools:
                raise _stranded(pool)
            if fleet.config.engine_pool(pool) != before.engine_pool(pool):
                raise _stranded(pool)
            if has_moved(state, fleet.config, pool):
                raise _stranded(pool)
        _check_nothing_is_dropped(state, fleet)
        database, epoch = self._database, self.epoch
        with database.reading() if epoch is None else database.leading(epoch) as connection:
            booked = select(tables.ledger.c.id).where(tables.ledger.c.amount != 0).limit(1)
            currency = connection.execute(select(tables.installation.c.currency)).scalar()
            if currency != fleet.config.currency and (
                state.nodes or connection.execute(booked).first()
            ):
                raise InputError(
                    f"The books are in {currency}, and the config says {fleet.config.currency}. "
                    f"Set `currency: {currency}`, or use another BURSTLANE_HOME."
                )
            if epoch is not None and currency != fleet.config.currency:
                connection.execute(update(tables.installation), {"currency": fleet.config.currency})
        self.adapters = adapters
        if epoch is not None:
            self._state = state
            apply(state, Configured(self._clock.now(), fleet))

    def release_idle_nodes(self) -> None:
        if not self.acts:
            return
        state = self.state
        apply(
            state, Plan(self._clock.now(), [Release(node, "shutdown") for node in state.nodes.idle])
        )
        state.unsettle()

    def close(self) -> None:
        if self.replica_monitor:
            self.replica_monitor.close()
            self._calls.close()

    def _follow_surveys(self) -> None:
        """Take the clusters' nodes from the stored surveys, since a standby admits work too."""
        fleet = self.adapters.fleet
        if any(pool.shared for pool in fleet.config.pools.values()):
            with self._database.reading() as connection:
                surveys = queries.facts_on(connection, topics.SURVEYS)
                outages = queries.facts_on(connection, topics.OUTAGES)
            self.adapters = replace(self.adapters, fleet=as_last_seen(fleet, surveys, outages))

    def _wait_for_operator(self, state: State, changed: list[Attempt], *, more: bool) -> float:
        """Finish a turn while paused after a restore, and return how long to wait.

        The records are behind the world, so only stops are acted on, and the two are compared.
        """
        self._acted_on_all = False
        stops = [
            attempt for attempt in (*changed, *state.attempts.values()) if attempt.phase in _STOPPED
        ]
        self._actor.act(state, self.adapters, stops, ())
        self._calls.collect()
        self._reconciler.observe(state, self.adapters)
        return 0 if more else _PAUSED_S

    def _load(self, fleet: Fleet) -> State:
        """Load the state from the rows. Raises InputError if the config lacks a pool that is in
        use.
        """
        with self._database.reading() as connection:
            in_use = {node.offer.pool for node in queries.live_nodes(connection)}
            in_use |= {attempt.pool for _, attempt in queries.live_attempts(connection)}
            if missing := in_use - fleet.config.pools.keys():
                raise _stranded(min(missing))
            check_nodes_keep_their_kind(connection, fleet.config)
            return load_state(connection, fleet)

    def _apply_inbox_row(
        self, state: State, inbox_row: InboxRow, replica_monitor: ReplicaMonitor
    ) -> None:
        """Apply one inbox row. One that has raised before is only noted in the audit log."""
        if inbox_row.id in self._poisoned:
            message = f"a {inbox_row.kind} event could not be applied; the server's log says why"
            state.log.audit(self._clock.now(), "error", message, details={"event": inbox_row.data})
            return
        try:
            event = decode_event(inbox_row.kind, inbox_row.data)
            if isinstance(event, Submitted) and event.job.after:
                event = replace(event, ended=self._endings(state, event.job.after))
            apply(state, event)
            replica_monitor.note(state, event)
        except DatabaseError:
            raise
        except Exception:
            # One bad event must not stop everything else for good.
            self._poisoned.add(inbox_row.id)
            raise

    def _endings(self, state: State, workloads: Sequence[str]) -> tuple[tuple[str, str], ...]:
        """Return the state of each of these workloads, with changes that are not yet committed."""
        with self._database.reading() as connection:
            states = queries.workload_states(connection, workloads)
        unwritten = state.recorder.journal.workloads
        states |= {name: unwritten[name].state for name in workloads if name in unwritten}
        return tuple(states.items())

    def _commit(self, state: State, inbox_rows: Sequence[InboxRow]) -> Journal:
        """Write the state's changes and remove the inbox rows behind them, in one transaction."""
        journal = state.take_journal()
        if inbox_rows or journal != Journal():
            assert self.epoch is not None
            with self._database.leading(self.epoch) as connection:
                write_journal(connection, journal, state, self._clock.now())
                self._inbox.remove(connection, inbox_rows)
            self.metrics.committed(state, journal)
        return journal


def _check_nothing_is_dropped(state: State, fleet: Fleet) -> None:
    """Raise InputError if a new config drops a team or an owned node that has live work.

    The team would lose its budget, and the node's GPUs would be booked again under another name.
    """
    if teams := {workload.job.team for workload in state.workloads.values()} - {
        *fleet.config.team_names
    }:
        raise InputError(
            f"Team {min(teams)!r} has unfinished work, so the config has to keep it. "
            "List it under `teams` until that work has ended or been cancelled."
        )
    kept = {node.id for nodes in fleet.owned.values() for node in nodes}
    pools, before = fleet.config.pools, state.fleet.config.pools
    for attempt in state.attempts.values():
        # A cluster picks its own nodes, and is asked for them later.
        booked = attempt.market == "owned" and not pools[attempt.pool].shared
        moved = booked and any(slot.node not in kept for slot in attempt.slots)
        if moved or pools[attempt.pool].engine != before[attempt.pool].engine:
            raise _stranded(attempt.pool)


def _stranded(pool: str) -> InputError:
    return InputError(
        f"Pool {pool!r} has work or nodes, so the config has to keep it as it is. "
        "Take it out of the lanes first, and remove it once it is empty."
    )
