"""Sets the length of a rented node's lease, renews it, and drains the node when it runs out.

A lease is paid for in advance, and a node ends itself when its lease does. So a budget holds even
while the server is down, and a long lease is what lets work outlast an outage.
"""

from burstlane.model.calendar import month_of
from burstlane.model.fleet import Offer
from burstlane.model.money import charge
from burstlane.model.plan import Renewal, Stop
from burstlane.model.units import HOUR, format_duration
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.eligibility.payers import EVERYONE, BudgetScope, Limit, lease_alert_key
from burstlane.policy.eligibility.traits import traits_of
from burstlane.policy.money.funds import TimedRate, nodes_in
from burstlane.policy.scheduler.prepaid import reservation_end
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.scheduler.time_limits import leased_limit_s, least_lease_end
from burstlane.policy.state.nodes import payer_of_node
from burstlane.policy.state.records import Node

# A service's lease is long, so that it outlives a night's outage of the server.
SERVICE_LEASE_S = 12 * HOUR
# Work that can't checkpoint gets a lease this many times its estimate, to outlast an outage.
_NO_CHECKPOINT_FACTOR = 1.5
# After the grace period, this is the time to save the checkpoint and logs and delete the node.
_WIND_DOWN_S = 10
# Draining takes at most this share of a lease. Work with nothing to save is better left to finish.
_DRAIN_SHARE, _NO_CHECKPOINT_DRAIN_SHARE = 0.25, 0.04
# A budget is ample if the part of a lease beyond the work's estimate takes no more than this share.
_AMPLE_SHARE = 0.1
# A renewal that gains less than this share of what it asked for counts as refused.
_TOKEN_SHARE = 0.1
_MIN_RETRY_S = 0.25


def first_lease(
    snapshot: Snapshot, request: Request, candidate: Candidate, offer: Offer
) -> tuple[float, float]:
    """Return when the lease of a new gang ends, and how long before that it starts to drain."""
    now, price = snapshot.now, offer.most_per_hour * request.nodes
    needs_s = candidate.expected_end - now
    lease_s = _usual_lease_s(snapshot, offer.pool, serves=request.payer.serves)
    # It doubles each time that one has run out, or the node was lost, with nothing saved.
    lease_s = max(lease_s, min(lease_s * 2**request.task.losses_without_progress, HOUR))
    # A node hears of a renewal only once it is up.
    lease_s = max(lease_s, min(needs_s, 2 * offer.boot_s))
    if request.scheduling_class.must_finish and request.work.known:
        lease_s = max(lease_s, needs_s * _NO_CHECKPOINT_FACTOR)
    if least_end := least_lease_end(snapshot, request, offer, now):
        # The slack beyond its time limit is what lets later jobs like it reuse the node.
        needs_s = max(needs_s, least_end - now)
        lease_s = max(lease_s, needs_s + leased_limit_s(request) / 2)
    if price and lease_s > needs_s and candidate.rates:
        lease_s = _with_affordable_slack(snapshot, request, candidate, price, lease_s, needs_s)
    if offer.prepaid:
        lease_s = min(lease_s, reservation_end(snapshot.state.fleet, offer) - now)
    return now + lease_s, _drain_s(request.workload.job.spec, lease_s)


def _with_affordable_slack(
    snapshot: Snapshot,
    request: Request,
    candidate: Candidate,
    price: int,
    lease_s: float,
    needs_s: float,
) -> float:
    """Shorten a lease that outlasts the work's estimate, if the budget is tight.

    The slack is the part of the lease beyond the estimate. `price` is the whole gang's.
    """
    now, payer = snapshot.now, request.payer
    tightest = snapshot.funds.tightest(payer, candidate.rates)
    spare = max(tightest.left - tightest.needs, 0) if tightest else 0
    if charge(price, lease_s - needs_s) > spare * _AMPLE_SHARE:
        # Slack must not crowd out other work, so it takes only from what could not pay for any.
        slack = spare % max(charge(price, needs_s) + candidate.fixed_cost, 1) / 2
        if payer.serves:
            slack = max(slack, spare * _AMPLE_SHARE)
        if request.task.outran_a_lease:  # The same short lease again would be paid for in vain.
            slack = spare / 2
        lease_s = min(lease_s, needs_s + slack / price * HOUR)
    # The slack may reach into a month that has less.
    until, _ = snapshot.funds.longest(payer, TimedRate(price, now, now + lease_s))
    return max(until - now, needs_s) if until < now + lease_s else lease_s


def review_leases(snapshot: Snapshot) -> None:
    """Renew the leases that are due, services' first, and drain the nodes whose time is up."""
    state, due = snapshot.state, []
    for review_at, name in state.nodes.reviews:
        if review_at > snapshot.now:
            snapshot.wake(review_at)
            break
        due.append(state.nodes[name])
    if due and state.rules.budgets:
        due.sort(key=lambda node: not _serves(snapshot, node))
    for node in due:
        if snapshot.now >= node.drain_at:
            _drain(snapshot, node)  # It is too late to renew: it may have begun to drain by itself.
        elif state.nodes.attempts_on[node.id]:
            renew(snapshot, node)


def _drain(snapshot: Snapshot, node: Node) -> None:
    """Stop the node's attempts within half of what is left of its lease, and release it."""
    state, stopped = snapshot.state, snapshot.stopped_attempts()
    most_grace_s = max(node.lease_end - snapshot.now, 0) / 2
    for attempt in state.nodes.attempts_on[node.id].values():
        if attempt.phase in ("starting", "running") and attempt.id not in stopped:
            grace_s = state.workloads[attempt.workload].job.spec.grace
            snapshot.plan.actions.append(Stop(attempt.id, "lease", min(grace_s, most_grace_s)))
    snapshot.release(node.id, "lease")


def renew(snapshot: Snapshot, node: Node) -> None:
    """Extend a busy node's lease as far as its work needs and its budgets allow."""
    state, now, price = snapshot.state, snapshot.now, node.offer.most_per_hour
    attempts = state.nodes.attempts_on[node.id].values()

    # 1. Work out the end that its work would like.
    wanted = now + _usual_lease_s(snapshot, node.offer.pool, serves=_serves(snapshot, node))
    for attempt in attempts:
        if attempt.estimated and state.workloads.scheduling_classes[attempt.workload].must_finish:
            wanted = max(wanted, now + (attempt.expected_end - now) * _NO_CHECKPOINT_FACTOR)
    wanted = min(wanted, reservation_end(state.fleet, node.offer))

    # 2. Reserve the money for as much of that as the budgets allow. A lease never gets shorter.
    lease_end, payer = max(wanted, node.lease_end), payer_of_node(node)
    if state.rules.limits(payer):
        lease_end = _affordable_end(snapshot, node, TimedRate(price, node.lease_end, lease_end))
    snapshot.cover(payer, node.id, price, lease_end)

    # 3. Leave time to drain, but never start that earlier than the node was last told.
    specs = [state.workloads[attempt.workload].job.spec for attempt in attempts]
    drain_s = max(node.drain_s, *(_drain_s(spec, lease_end - now) for spec in specs))
    drain_s = min(drain_s, lease_end - node.drain_at)

    # 4. Renew again at half-time, or if that is too late, halfway to the drain.
    renew_at = (now + lease_end) / 2
    if renew_at > lease_end - 2 * drain_s:
        renew_at = (now + lease_end - drain_s) / 2
    renew_at = max(renew_at, now + _MIN_RETRY_S)
    snapshot.plan.renewals.append(Renewal(node.id, lease_end, drain_s, renew_at))
    snapshot.wake(min(renew_at, lease_end - drain_s))


def _affordable_end(snapshot: Snapshot, node: Node, wanted: TimedRate) -> float:
    """Return how far the budgets let the lease be extended, and alert if that is hardly at all."""
    serves = _serves(snapshot, node)

    def nodes_sharing(scope: BudgetScope) -> int:
        """Count the nodes that share the last of a budget, so that one can't starve the others."""
        if (scope, serves) not in snapshot.nodes_sharing:
            others = nodes_in(snapshot.state, scope)
            count = sum(not serves or _serves(snapshot, other) for other in others)
            snapshot.nodes_sharing[scope, serves] = count
        return snapshot.nodes_sharing[scope, serves]

    covered = snapshot.covered_until(node.id)
    until, limit = snapshot.funds.longest(payer_of_node(node), wanted, covered, nodes_sharing)
    if limit and until - wanted.start < (wanted.end - wanted.start) * _TOKEN_SHARE:
        _alert_unrenewed(snapshot, node, limit, until)
    return until


def _alert_unrenewed(snapshot: Snapshot, node: Node, limit: Limit, lease_end: float) -> None:
    """Alert that a lease can't be renewed, unless its work should be done before it drains."""
    state, now = snapshot.state, snapshot.now
    attempts = state.nodes.attempts_on[node.id].values()
    if all(
        attempt.estimated and now < attempt.expected_end < node.drain_at for attempt in attempts
    ):
        return
    workload = state.workloads[next(iter(attempts)).workload]
    job, is_max_cost = workload.job, limit.scope.workload is not None
    message = (
        f"The lease of node {node.id} ({job.name}) can't be renewed: {limit.describe()} has "
        f"nothing left for it. It runs out in {format_duration(lease_end - now)}, and work "
        "that has not finished then goes back to the home queue."
    )
    key = lease_alert_key(limit.scope, month_of(now, snapshot.config.time_zone)[0])
    team = None if limit.scope.team == EVERYONE else node.team
    about = {"team": team, "workload": job.id, "pool": node.offer.pool}
    snapshot.alert(key, "max-cost" if is_max_cost else "lease", message, **about)
    if is_max_cost:
        snapshot.warn(workload, "It has reached its max_cost, so it can only go on at home.")


def _serves(snapshot: Snapshot, node: Node) -> bool:
    """Return whether a replica of a service runs on the node."""
    state = snapshot.state
    attempts = state.nodes.attempts_on[node.id].values()
    return any(
        state.workloads.scheduling_classes[attempt.workload].traits.serves for attempt in attempts
    )


def _usual_lease_s(snapshot: Snapshot, pool: str, *, serves: bool) -> float:
    return max(snapshot.config.burst_pool(pool).lease, SERVICE_LEASE_S if serves else 0)


def _drain_s(spec: WorkloadSpec, lease_s: float) -> float:
    """Return how long before the end of a lease this workload has to be told to stop."""
    if traits_of(spec).serves:
        return min(spec.grace + spec.drain + _WIND_DOWN_S, lease_s * _DRAIN_SHARE)
    share = _NO_CHECKPOINT_DRAIN_SHARE if spec.checkpoint == "none" else _DRAIN_SHARE
    return min(spec.grace + _WIND_DOWN_S, lease_s * share)
