"""Takes a rented node through its phases: launching, booting, ready, releasing and gone."""

from burstlane.model.calendar import month_of
from burstlane.model.events import (
    LaunchRefused,
    NodeDraining,
    NodeFailed,
    NodeGone,
    NodeJoined,
    NodeLaunched,
    NodeNeverJoined,
    OrphanRemoved,
)
from burstlane.model.keys import checkpoints_key
from burstlane.model.money import decimal_string, format_money
from burstlane.model.plan import Renewal, Rent
from burstlane.model.units import HOUR, format_duration
from burstlane.model.wire.nodes import StopReason
from burstlane.policy.eligibility.payers import payer_of
from burstlane.policy.eligibility.residency import datasets_given, tiers_of
from burstlane.policy.money import metering, node_statistics
from burstlane.policy.state import topics
from burstlane.policy.state.journal import LedgerEntry
from burstlane.policy.state.pool_use import note_use
from burstlane.policy.state.records import CLOSED_AS_LOST, CLOSED_BY_LEASE, CLOSED_BY_RECLAIM, Node
from burstlane.policy.state.state import State
from burstlane.policy.transitions.attempts import launch_if_ready
from burstlane.policy.transitions.workloads import request_stop, warn

# A lease is a time of day. If our clock is ahead, the node takes it for longer than was reserved.
_MAX_CLOCK_ERROR_S = 60


def rent(state: State, action: Rent, at: float) -> None:
    """Record the nodes that a plan rents. The cloud is called only once this is committed."""
    job = state.workloads[state.tasks[action.task].workload].job
    tags = {
        "environment": "burst",
        "workload_type": job.spec.type,
        "team": job.team,
        "job": job.name,
        "job_id": job.id,
        "checkpoint": checkpoints_key(action.task),
    }
    if state.audited and (tiers := _tiers(state, action)):
        # The cloud's own policy reads this tag, and checks the region again.
        tags["tier"] = "+".join(tiers)
    state.facts.count("nodes", len(action.nodes))
    note_use(state, action.offer.pool)
    _, serves, capped = payer_of(job)
    for name in action.nodes:
        node = Node(
            id=name,
            offer=action.offer,
            team=job.team,
            gang=action.nodes,
            tags=tags,
            rented_at=at,
            lease_end=action.lease_end,
            drain_s=action.drain_s,
            renew_at=(at + action.lease_end) / 2,
            booked_until=at,
            idle_since=at,
            serves=serves,
            capped=capped,
        )
        state.nodes.add(node)
        metering.book_node(state, node, at, "allocate")
        offer = action.offer
        _audit(state, node, at, "rent", f"requested: {offer.type}, {offer.market}, for {job.name}")


def renew(state: State, renewal: Renewal, at: float) -> None:
    """Book the node's cost so far, and give it its new lease."""
    node = state.nodes[renewal.node]
    metering.book_rental(state, node, max(min(at, node.lease_end), node.booked_until))
    editor = state.nodes.edit(node)
    editor.lease_end, editor.drain_s = renewal.lease_end, renewal.drain_s
    editor.renew_at = renewal.renew_at
    node_statistics.still_held(state, node, at)
    state.nodes.schedule_review(node)


def launched(state: State, event: NodeLaunched) -> None:
    """Record the machine that the cloud has started. Its cost is counted from now."""
    node = state.nodes.get(event.node)
    if node and node.phase == "launching":
        state.nodes.set_phase(node, "booting")
        editor = state.nodes.edit(node)
        editor.machine, editor.booked_until = event.machine, event.at
        node_statistics.granted(state, node, event.at)
        if (ahead_s := node.rented_at - event.at) > _MAX_CLOCK_ERROR_S:
            _distrust_clock(state, node, ahead_s)
        _advance(state, node, max(event.at, node.idle_since))


def joined(state: State, event: NodeJoined) -> None:
    node = state.nodes.get(event.node)
    if node and not node.joined:
        editor = state.nodes.edit(node)
        editor.joined, editor.idle_since = True, event.at
        state.facts[topics.JOIN_FAILURES].forget(node.offer.pool)
        node_statistics.booted(state, node, event.at)
        _advance(state, node, event.at)


def refused(state: State, event: LaunchRefused) -> None:
    """End the nodes that the cloud would not launch, and avoid their offer for a while."""
    names = (*event.nodes, *event.lingering)
    for name in names:
        node, lingers = state.nodes.get(name), name in event.lingering
        if node is None or node.phase not in (("booting", "ready") if lingers else ("launching",)):
            continue
        offer = node.offer
        if event.cause != "expired" and name == names[0]:
            _mark_unavailable(state, node, event)
        if event.cause == "no-capacity" and name == names[0]:
            node_statistics.sold_out(state, offer, event.at)
            _try_elsewhere(state, node, event.at)
        close(state, node, event.cause, event.at)
        why = f"({event.cause}): {event.detail}"
        if lingers:
            _audit(state, node, event.at, "drain", f"is given back unused {why}")
        else:
            _finish(state, node, event.at, f"not launched {why}")


def never_joined(state: State, event: NodeNeverJoined) -> None:
    node = state.nodes.get(event.node)
    if node is None or node.joined or node.closed:
        return
    _count_join_failure(state, node, event.at, event.detail)
    close(state, node, "never joined", event.at)


def failed(state: State, event: NodeFailed) -> None:
    if node := state.nodes.get(event.node):
        close(state, node, CLOSED_AS_LOST, event.at, "lost")


def draining(state: State, event: NodeDraining) -> None:
    if node := state.nodes.get(event.node):
        close(state, node, event.reason, event.at, event.reason)


def gone(state: State, event: NodeGone) -> None:
    """End a node whose machine no longer exists, and book the rest of its cost."""
    node = state.nodes.get(event.node)
    if node is None or node.phase == "launching":
        return
    if not node.joined and not node.closed and _is_the_pools_fault(state, node, event):
        _count_join_failure(state, node, event.at)
    # Attempts that ran here are left to their engine, which may yet find that they finished.
    for attempt in state.nodes.attempts_on[node.id].values():
        state.attempts.edit(attempt).node_gone_at = min(event.at, attempt.node_gone_at or event.at)
    close(state, node, event.reason, event.at)
    node_statistics.ended(state, node, event.at, reclaimed=False)
    metering.book_rental(state, node, _billed_until(state, node, event), event.at)
    _finish(state, node, event.at, f"returned ({node.closed}), cost {_money(state, node.cost)}")


def orphan_removed(state: State, event: OrphanRemoved) -> None:
    """Book the cost of a machine that had our tags and no record."""
    month = month_of(event.at, state.fleet.config.time_zone)[0]
    about = (event.team, event.pool, "unknown", event.cost)
    entry = LedgerEntry(event.at, month, "rental", *about, node=event.machine, part="unknown")
    metering.book(state, entry)
    message = f"{event.machine} had our tags and no record; it cost {_money(state, event.cost)}"
    state.log.audit(
        event.at, "sweep", message, team=event.team, pool=event.pool, node=event.machine
    )


def close(state: State, node: Node, why: str, at: float, stop: StopReason | None = None) -> None:
    """Keep new work off the node. Running attempts are stopped only if `stop` gives a reason."""
    if stop and not node.closed:
        _audit(state, node, at, "drain", f"drains: {why}")
    if why == CLOSED_BY_RECLAIM:
        node_statistics.ended(state, node, at, reclaimed=True)
    state.nodes.close(node, why)
    for attempt in list(state.nodes.attempts_on[node.id].values()):
        if why == CLOSED_BY_LEASE:
            state.tasks.edit(state.tasks[attempt.task]).outran_a_lease = True
        if stop or attempt.phase == "waiting":
            request_stop(state, attempt, stop or "lost", at)
    _advance(state, node, at)


def release_if_empty(state: State, node: Node) -> None:
    """Begin to return a closed node once it has no attempts."""
    # A launch whose outcome is unknown has to be seen through before it can be undone.
    if node.closed and node.phase in ("booting", "ready") and not state.nodes.attempts_on[node.id]:
        state.nodes.set_phase(node, "releasing")
        state.nodes.schedule_review(node)


def release_at_once(state: State, node: Node) -> None:
    """Begin to return the node now, and let its attempts die with it.

    A node that is still launching has none, and is returned once its launch is known.
    """
    if node.phase in ("booting", "ready"):
        state.nodes.set_phase(node, "releasing")
        state.nodes.schedule_review(node)


def _billed_until(state: State, node: Node, event: NodeGone) -> float:
    """Return until when the cloud bills for the node, given its shortest billed time."""
    least_s = state.fleet.config.burst_pool(node.offer.pool).provider.least_billed_s
    if not least_s or CLOSED_BY_RECLAIM in (event.reason, node.closed):
        return event.at
    return max(event.at, (node.meter.began if node.meter else node.booked_until) + least_s)


def _tiers(state: State, action: Rent) -> tuple[str, ...]:
    config, scheduling_class = state.fleet.config, state.scheduling_class(state.tasks[action.task])
    return tiers_of(
        config, scheduling_class, datasets_given(config, scheduling_class, action.offer.pool)
    )


def _advance(state: State, node: Node, at: float) -> None:
    """Move the node on to ready or to releasing if it can, and launch what waited for it."""
    if node.phase == "booting" and node.joined:
        state.nodes.set_phase(node, "ready")
        metering.node_ready(state, node, at)
        for attempt in list(state.nodes.attempts_on[node.id].values()):
            launch_if_ready(state, attempt, at)
    release_if_empty(state, node)
    state.nodes.schedule_review(node)


def _mark_unavailable(state: State, node: Node, event: LaunchRefused) -> None:
    """Keep the scheduler off the offers that this refusal covers, until they have cooled off."""
    offer, pool = node.offer, state.fleet.config.burst_pool(node.offer.pool)
    until, real = event.at + pool.cool_off, pool.is_real_cloud
    scopes = [offer.key if event.cause == "no-capacity" else offer.pool]
    if offer.prepaid:
        # The work goes on to nodes that cost money, beside a reservation that may be idle.
        scopes, name = [offer.key], offer.prepaid.name
        message = f"Reservation {name} can't be used, so pool {offer.pool} may rent beside it"
        key = f"reservation/{offer.key}/{event.at // metering.DAY_S:.0f}"
        state.log.alert(key, event.at, "reservation", f"{message}: {event.detail}", pool=offer.pool)
    elif event.cause == "quota":
        # Another zone would not help. Another kind of GPU has a quota of its own.
        like = (offer.market, offer.shape.gpu_model)
        offers = state.fleet.offers.get(offer.pool, ()) if real else ()
        keys = [
            other.key
            for other in offers
            if (other.market, other.shape.gpu_model) == like and not other.prepaid
        ]
        scopes = [offer.key, *keys] if real else [f"{offer.pool}/{offer.market}"]
    # The others' cool-off stood still meanwhile. Where a refusal takes a minute, the first zones
    # would otherwise be due again before on-demand had had its turn.
    for scope, (due, cause, detail) in (
        list(state.facts[topics.UNAVAILABLE_OFFERS].values.items()) if real else ()
    ):
        if node.rented_at < due < until:
            later = min(due + event.at - node.rented_at, until)
            state.facts[topics.UNAVAILABLE_OFFERS].set(scope, (later, cause, detail))
    for scope in scopes:
        state.facts[topics.UNAVAILABLE_OFFERS].set(scope, (until, event.cause, event.detail))


def _distrust_clock(state: State, node: Node, ahead_s: float) -> None:
    """Give the node back and pause its pool, as a fast clock makes leases outlast their budget."""
    pool, at = node.offer.pool, node.rented_at
    detail = (
        f"the server's clock is {format_duration(ahead_s)} ahead of the cloud's, so leases would "
        "outlast their budget. Set the clock by NTP, and run `burstlane up`"
    )
    state.facts[topics.UNAVAILABLE_OFFERS].set(pool, (at + HOUR, "error", detail))
    message = f"Node {node.id} is given back, and pool {pool} rents nothing for an hour: {detail}."
    state.log.alert(f"clock/{pool}/{at // HOUR:.0f}", at, "clock", message, pool=pool)
    close(state, node, "the server's clock is wrong", at)


def _try_elsewhere(state: State, node: Node, at: float) -> None:
    """Have the work that was to move to a refused node look for another zone at once."""
    for attempt in state.nodes.attempts_on[node.id].values():
        if running := state.attempts.predecessor(attempt):
            state.attempts.set_review(running, at)


def _is_the_pools_fault(state: State, node: Node, event: NodeGone) -> bool:
    """Return whether the pool is to blame for a node that ended before it joined.

    A lease that a budget cut short may have left a healthy node no time to join.
    """
    whole_s = state.fleet.config.burst_pool(node.offer.pool).lease
    had_its_time = node.lease_end >= node.rented_at + whole_s
    return event.reason == "lost" or (event.reason == "lease" and had_its_time)


def _count_join_failure(state: State, node: Node, at: float, detail: str = "") -> None:
    """Count a node that never joined against its pool, and warn the work that waited for it."""
    pool = node.offer.pool
    failures = (state.facts[topics.JOIN_FAILURES].get(pool) or 0) + 1
    state.facts[topics.JOIN_FAILURES].set(pool, failures)
    cost = _money(state, round(node.offer.price * (at - node.booked_until) / 3600) + node.cost)
    for attempt in state.nodes.attempts_on[node.id].values():
        message = f"Node {node.id} never joined and was given back. It cost about {cost}."
        message = f"{message} {detail}".rstrip()
        if state.fleet.config.pools[pool].direct:
            message += f" Its log is boot-logs/{node.id}.log, in the server's home."
        warn(state, state.workloads[attempt.workload], message, at)


def _finish(state: State, node: Node, at: float, what: str) -> None:
    """Mark the node as gone, and remove it from the state."""
    state.nodes.set_phase(node, "gone")
    state.nodes.edit(node).ended_at = at
    metering.book_node(state, node, at, "release")
    _audit(state, node, at, "return", what)
    state.nodes.remove(node)


def _money(state: State, micros: int) -> str:
    return format_money(decimal_string(micros), state.fleet.config.currency)


def _audit(state: State, node: Node, at: float, action: str, what: str) -> None:
    about = {"team": node.team, "workload": node.tags["job_id"], "pool": node.offer.pool}
    state.log.audit(at, action, f"node {node.id} {what}", node=node.id, **about)
