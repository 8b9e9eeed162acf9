"""Leases: how long, when they are renewed, and what happens when they run out."""

from burstlane.model.calendar import month_of
from burstlane.model.money import charge
from burstlane.model.plan import Renewal, Stop
from burstlane.model.units import HOUR, format_duration
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.eligibility.payers import EVERYONE, BudgetScope, Limit, lease_alert_key
from burstlane.policy.money.funds import TimedRate, nodes_in
from burstlane.policy.scheduler.candidates import Candidate, Request
from burstlane.policy.scheduler.prepaid import end_of
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.cluster_state import payer_of_node
from burstlane.policy.state.records import Node

# Long, so that a service outlives a night's outage of the server.
SERVICE_LEASE_S = 12 * HOUR
# Work that can't checkpoint gets a lease this many times its estimate, to outlast an outage.
_UNPROTECTED_FACTOR = 1.5
# After the grace period: saving the checkpoint, the last logs, and deleting the node.
_WIND_DOWN_S = 10
# The most of a lease that draining takes. Work with nothing to save is better left to finish.
_DRAIN_SHARE, _UNPROTECTED_DRAIN_SHARE = 0.25, 0.04
# A budget is ample for a lease whose unearmarked part takes no more than this share of it.
_AMPLE_SHARE = 0.1
# A renewal that gains less than this share of what it asked for counts as refused.
_TOKEN_SHARE = 0.1
_MIN_RETRY_S = 0.25


def first_lease(draft: Snapshot, ask: Request, it: Candidate, price: int) -> tuple[float, float]:
    """The end and the drain time of a new gang's lease. `price` is the whole gang's."""
    now, spec, payer = draft.now, ask.workload.job.spec, ask.payer
    needs_s = it.expected_end - now
    # Longer each time that one has run out, or the node was lost, with nothing saved.
    lease_s = _lease_s(draft, it.pool, serves=payer.serves)
    lease_s = max(lease_s, min(lease_s * 2**ask.task.barren_losses, HOUR))
    # A node hears of a renewal only once it is up.
    lease_s = max(lease_s, min(needs_s, 2 * it.fit.offer.boot_s if it.fit else 0))
    if not ask.demand.checkpoints and ask.work.known and spec.kind == "job":
        lease_s = max(lease_s, needs_s * _UNPROTECTED_FACTOR)
    if price and lease_s > needs_s and it.rates:
        tightest = draft.funds.tightest(payer, it.rates)
        spare = max(tightest.left - tightest.needs, 0) if tightest else 0
        if charge(price, lease_s - needs_s) > spare * _AMPLE_SHARE:
            # Slack must not crowd out other work: take only from what could not pay for any.
            slack = spare % max(charge(price, needs_s) + it.lump, 1) / 2
            slack = max(slack, spare * _AMPLE_SHARE) if payer.serves else slack
            # Unless so little was not enough: the same lease again would be paid for in vain.
            slack = spare / 2 if ask.task.outran_a_lease else slack
            lease_s = min(lease_s, needs_s + slack / price * HOUR)
        # The slack may reach into a month that has less.
        until, _ = draft.funds.longest(payer, TimedRate(price, now, now + lease_s))
        lease_s = max(until - now, needs_s) if until < now + lease_s else lease_s
    if it.fit and it.fit.offer.prepaid:
        lease_s = min(lease_s, end_of(draft.state.fleet, it.fit.offer) - now)
    return now + lease_s, _drain_s(spec, lease_s)


def review_busy_nodes(draft: Snapshot) -> None:
    """Runs before anything is placed, since renewals outrank launches."""
    state = draft.state
    due = []
    for at, name in state.reviews:
        if at > draft.now:
            draft.wake(at)
            break
        due.append(state.nodes[name])
    if due and state.budgets:
        due.sort(key=lambda node: not _serves(draft, node))
    for node in due:
        name = node.id
        if draft.now < node.drain_at:
            if state.attempts_on[name]:
                renew(draft, node)
            continue
        # Too late: the node may have begun to drain by itself.
        told = {action.attempt for action in draft.plan.actions if isinstance(action, Stop)}
        grace_s = max(node.lease_end - draft.now, 0) / 2
        for attempt in state.attempts_on[name].values():
            if attempt.phase in ("starting", "running") and attempt.id not in told:
                own_s = state.workloads[attempt.workload].job.spec.grace
                draft.plan.actions.append(Stop(attempt.id, "lease", min(own_s, grace_s)))
        draft.release(name, "lease")


def renew(draft: Snapshot, node: Node) -> None:
    state, now, price = draft.state, draft.now, node.offer.most_per_hour
    specs = [state.workloads[it.workload].job.spec for it in state.attempts_on[node.id].values()]
    wanted = now + _lease_s(draft, node.offer.pool, serves=_serves(draft, node))
    for spec, attempt in zip(specs, state.attempts_on[node.id].values(), strict=True):
        if spec.checkpoint == "none" and attempt.estimated and spec.kind == "job":
            wanted = max(wanted, now + (attempt.expected_end - now) * _UNPROTECTED_FACTOR)
    wanted = min(wanted, end_of(state.fleet, node.offer))
    lease_end, payer = max(wanted, node.lease_end), payer_of_node(node)
    if state.limits(payer):
        lease_end = _affordable(draft, node, TimedRate(price, node.lease_end, lease_end))
    draft.cover(payer, node.id, price, lease_end)
    drain_s = max(node.drain_s, *(_drain_s(spec, lease_end - now) for spec in specs))
    drain_s = min(drain_s, lease_end - node.drain_at)  # Never earlier than it was last told.
    # At half-time, or if that is too late, halfway to the drain.
    half_time = (now + lease_end) / 2
    if half_time > lease_end - 2 * drain_s:
        half_time = (now + lease_end - drain_s) / 2
    renew_at = max(half_time, now + _MIN_RETRY_S)
    draft.plan.renewals.append(Renewal(node.id, lease_end, drain_s, renew_at))
    draft.wake(min(renew_at, lease_end - drain_s))


def _affordable(draft: Snapshot, node: Node, wanted: TimedRate) -> float:
    state, serves = draft.state, _serves(draft, node)

    def sharers(scope: BudgetScope) -> int:
        """The last of a budget is shared, so that one node does not starve the others."""
        if (scope, serves) not in draft.sharers:
            nodes = [it for it in nodes_in(state, scope) if not serves or _serves(draft, it)]
            draft.sharers[scope, serves] = len(nodes)
        return draft.sharers[scope, serves]

    covered = draft.covered_until(node.id)
    until, limit = draft.funds.longest(payer_of_node(node), wanted, covered, sharers)
    if limit and until - wanted.start < (wanted.end - wanted.start) * _TOKEN_SHARE:
        _alert(draft, node, limit, until)
    return until


def _alert(draft: Snapshot, node: Node, limit: Limit, lease_end: float) -> None:
    """Unless its work should be done before the node drains."""
    state, attempts = draft.state, draft.state.attempts_on[node.id].values()
    if all(it.estimated and draft.now < it.expected_end < node.drain_at for it in attempts):
        return
    workload = state.workloads[next(iter(attempts)).workload]
    job, capped = workload.job, limit.scope.workload is not None
    message = (
        f"The lease of node {node.id} ({job.name}) can't be renewed: {limit.describe()} has "
        f"nothing left for it. It runs out in {format_duration(lease_end - draft.now)}, and work "
        "that has not finished then goes back to the home queue."
    )
    key = lease_alert_key(limit.scope, month_of(draft.now, draft.config.time_zone)[0])
    team = None if limit.scope.team == EVERYONE else node.team
    about = {"team": team, "workload": job.id, "pool": node.offer.pool}
    draft.alert(key, "max-cost" if capped else "lease", message, **about)
    if capped:
        draft.warn(workload, "It has reached its max_cost, so it can only go on at home.")


def _serves(draft: Snapshot, node: Node) -> bool:
    state = draft.state
    return any(
        state.demands[it.workload].kind == "service" for it in state.attempts_on[node.id].values()
    )


def _lease_s(draft: Snapshot, pool: str, *, serves: bool) -> float:
    return max(draft.config.pools[pool].lease, SERVICE_LEASE_S if serves else 0)


def _drain_s(spec: WorkloadSpec, lease_s: float) -> float:
    if spec.kind == "service":
        return min(spec.grace + spec.drain + _WIND_DOWN_S, lease_s * _DRAIN_SHARE)
    share = _UNPROTECTED_DRAIN_SHARE if spec.checkpoint == "none" else _DRAIN_SHARE
    return min(spec.grace + _WIND_DOWN_S, lease_s * share)
