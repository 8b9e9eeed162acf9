"""This module makes the world match the records.

It goes only by each record's phase, so after a crash it simply carries on.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from burstlane.clouds.cloud import Cloud
from burstlane.control.act.checkpoint_copies import CheckpointCopies
from burstlane.control.act.job_copies import JobCopies
from burstlane.control.act.launches import Launcher
from burstlane.control.act.orders import launch_for, open_folders, order_for
from burstlane.control.adapters import Adapters, engine_call_queue
from burstlane.control.calls import Call, Calls
from burstlane.control.clock import Clock
from burstlane.control.context import ServerContext
from burstlane.control.runs import (
    Placement,
    placement_of,
    placement_of_ticket,
    run_of,
    run_of_ticket,
)
from burstlane.engines.engine import Engine, OrderRefusedError
from burstlane.engines.joining import require_joinable
from burstlane.model import events
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.events import Event, LaunchRefused, MemberExited, Submission
from burstlane.policy.state.records import CLOSED_BY_LEASE, Attempt, Node, Ticket
from burstlane.policy.state.view import StateView
from burstlane.policy.transitions.recovery import is_paused
from burstlane.storage import gates


class Actor:
    """The actor turns nodes, attempts and tickets into calls to clouds and engines."""

    def __init__(self, calls: Calls, context: ServerContext, clock: Clock) -> None:
        self._calls, self._context, self._clock = calls, context, clock
        self._tickets: set[str] = set()
        # These are looked up at each try, since a reload closes the engines that it replaces.
        self._engines: dict[str, Engine] = {}
        self._clouds: dict[str, Cloud] = {}
        self._since = clock.now()
        self._copies = JobCopies(calls, context)
        self._checkpoint_copies = CheckpointCopies(calls, context, clock)

    def act(
        self,
        state: StateView,
        adapters: Adapters,
        attempts: Iterable[Attempt],
        nodes: Iterable[Node],
    ) -> None:
        """Send the call that each of these records' phases asks for, unless it is already sent."""
        calls, config = self._calls, adapters.fleet.config
        self._engines, self._clouds = adapters.engines, adapters.clouds
        self._copies.drop_ended(state)
        self._checkpoint_copies.act(state)
        for node in nodes:
            pool = node.offer.pool
            # A launch that outlasts its lease ends by itself, and then sets its offer aside.
            is_unwanted = node.closed not in (None, CLOSED_BY_LEASE)
            if node.phase == "launching" and is_unwanted and config.pools[pool].has_autoscaler:
                # Such a launch may take minutes, and would end with a node that nothing needs.
                calls.forget(("launch", node.gang[0]))
                abandon = partial(self._launch, state, adapters, node, abandoned=True)
                calls.once(("abandon", node.gang[0]), pool, abandon)
            elif node.phase == "launching" and not self._is_abandoned(node):
                calls.once(
                    ("launch", node.gang[0]), pool, partial(self._launch, state, adapters, node)
                )
            elif node.phase == "releasing":
                calls.once(("terminate", node.id), pool, partial(self._terminate, node))
            elif node.phase == "gone":
                calls.forget(("launch", node.id), ("abandon", node.id), ("terminate", node.id))
        for attempt in attempts:
            key = attempt.ticket or attempt.id
            if attempt.phase == "ended":
                calls.forget(("start", key), ("stop", key))
                continue
            pool, job = config.engine_pool(attempt.pool), state.workloads[attempt.workload].job
            if attempt.market != "owned":
                self._copies.keep(config, job)
            if attempt.phase == "stopping":
                calls.forget(("start", key))
                calls.once(
                    ("stop", key),
                    engine_call_queue(config, pool),
                    partial(self._stop, pool, job, attempt),
                )
            elif attempt.phase != "waiting" and not attempt.ticket:
                begun = attempt.running_at is not None
                start = partial(self._start, state, job, placement_of(attempt, job), begun)
                calls.once(("start", key), engine_call_queue(config, pool), start)
        if (state.tickets or self._tickets) and not is_paused(state):
            self._act_on_tickets(state)

    def _act_on_tickets(self, state: StateView) -> None:
        """Put each ticket in its cluster's queue, or take it out if it is being withdrawn."""
        calls, before = self._calls, self._tickets
        self._tickets = {ticket.key for ticket in state.tickets.values()}
        for key in before - self._tickets:
            calls.forget(("start", key), ("withdraw", key))
        for task, ticket in state.tickets.items():
            key, pool = ticket.key, ticket.request.pool
            if ticket.withdrawing:
                calls.forget(("start", key))
                calls.once(("withdraw", key), pool, partial(self._withdraw, state, ticket))
            elif not calls.is_answered(("start", key)):
                job = state.workloads[state.tasks[task].workload].job
                placement = placement_of_ticket(ticket)
                start = partial(self._start, state, job, placement, False)
                calls.once(("start", key), pool, start)

    def _is_abandoned(self, node: Node) -> bool:
        key = ("abandon", node.gang[0])
        return self._calls.is_pending(key) or self._calls.is_answered(key)

    def _launch(
        self, state: StateView, adapters: Adapters, node: Node, *, abandoned: bool = False
    ) -> Call:
        """Return the call that rents the node's gang, or gives that up by asking for no lease."""
        config, cloud = adapters.fleet.config, adapters.clouds[node.offer.pool]
        home = config.engine_pool(node.offer.pool)
        # This is less than the whole gang if only some of it were found after a restore.
        gang = [state.nodes[name] for name in node.gang if name in state.nodes]
        names = tuple(member.id for member in gang)
        try:
            launch = launch_for(self._context, config, gang)
        except InputError as error:
            refusal = LaunchRefused(self._clock.now(), names, "error", str(error))
            return lambda: [refusal]
        for boot in launch.boots if abandoned else ():
            boot["lease_end"] = 0
        repeated = abandoned or node.rented_at < self._since
        launcher = Launcher(self._clock, self._calls.tell, repeated=repeated)

        def send() -> Sequence[Event]:
            try:
                engine = self._engines[home]
                if not repeated:  # Otherwise the machine may be there already.
                    require_joinable(engine, launch.offer)
                for boot in launch.boots:
                    if not boot.get("script"):  # With one, the node asks for this when it enrols.
                        boot["join"] = boot["join"] or engine.join(boot["node"], launch.offer)
            except (OrderRefusedError, InputError) as error:
                return [LaunchRefused(self._clock.now(), names, "error", str(error))]
            # A reload may have mended the pool's credentials.
            return launcher.send(self._clouds.get(node.offer.pool, cloud), launch)

        return send

    def _start(self, state: StateView, job: Submission, placement: Placement, begun: bool) -> Call:
        """Return the call that hands a run to its engine, unless the run has begun before."""
        fleet, context = state.fleet, self._context
        home = fleet.config.engine_pool(placement.pool)

        def start() -> Sequence[Event]:
            # A cluster forgets the jobs that have ended, and would run this one again.
            shared = fleet.config.pools[home].shared
            if begun or (
                shared and gates.is_settled(context.store(fleet.config), placement.run.key)
            ):
                return []
            try:
                secrets = context.vault.for_job(fleet.config, job, placement.pool)
                open_folders(context, fleet.config, job, placement)
                self._engines[home].start(order_for(context, fleet, job, placement, secrets))
            except (OrderRefusedError, InputError) as error:
                ranks, now = range(placement.run.size), self._clock.now()
                return [
                    MemberExited(now, placement.attempt, rank, error=str(error)) for rank in ranks
                ]
            return []

        return start

    def _withdraw(self, state: StateView, ticket: Ticket) -> Call:
        """Return the call that withdraws a ticket, or reports that it has started after all."""
        pool, run = ticket.request.pool, run_of_ticket(ticket)
        task, attempt, config = ticket.request.task, ticket.attempt, state.fleet.config

        def withdraw() -> Sequence[Event]:
            engine = self._engines[pool]
            if run.adopted:
                withdrawn = engine.withdraw(run)
            elif withdrawn := gates.settle(self._context.store(config), run.key, "withdrawn"):
                # It can't run now, so an engine that is down holds nothing up. `tidy` follows.
                with suppress(BurstlaneError, OSError):
                    engine.withdraw(run)
            if withdrawn:
                return [events.TicketWithdrawn(self._clock.now(), task, run.key)]
            return [events.AttemptPlaced(self._clock.now(), attempt)]

        return withdraw

    def _stop(self, pool: str, job: Submission, attempt: Attempt) -> Call:
        run, reason, grace_s = run_of(attempt, job), attempt.stop_reason, attempt.grace_s

        def stop() -> Sequence[Event]:
            self._engines[pool].stop(run, reason or "cancelled", grace_s)
            return []

        return stop

    def _terminate(self, node: Node) -> Call:
        pool, machine = node.offer.pool, node.machine or node.id

        def terminate() -> Sequence[Event]:
            self._clouds[pool].terminate(machine)
            return []  # The node is gone only when the cloud's listing says so.

        return terminate
