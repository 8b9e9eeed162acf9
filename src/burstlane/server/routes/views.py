"""These functions turn records into the shapes that the API shows."""

from collections import Counter
from dataclasses import replace

from burstlane.books.costs import unbooked_cost
from burstlane.model.api.runs import QuoteView
from burstlane.model.api.workloads import (
    AttemptView,
    DecisionView,
    NodeView,
    OptionView,
    ReplicasView,
    WorkloadView,
    timestamp,
)
from burstlane.model.fleet import Fleet
from burstlane.model.keys import task_index
from burstlane.model.money import decimal_string
from burstlane.model.reasons import Decision
from burstlane.policy.money.metering import offer_now
from burstlane.policy.scheduler.quotes import JobQuote
from burstlane.policy.state.records import Attempt, Node, Workload
from burstlane.policy.views.start_phases import start_advice, start_phases
from burstlane.policy.views.waiting import count_waiting

# A service may run for years.
_ENDED_REPLICAS_SHOWN = 500
_STARTS_SHOWN = 20


def workload_view(
    workload: Workload, attempts: list[Attempt], now: float, gateway_url: str | None = None
) -> WorkloadView:
    """Describe a workload. Its cost includes what its live attempts have run up by `now`."""
    job, waits = workload.job, workload.state in ("queued", "starting")
    scaling, serves = workload.scaling, job.spec.kind == "service" and workload.ended_at is None
    if scaling:
        hidden = {
            attempt.id
            for attempt in [attempt for attempt in attempts if attempt.outcome][
                :-_ENDED_REPLICAS_SHOWN
            ]
        }
        attempts = [attempt for attempt in attempts if attempt.id not in hidden]
    return WorkloadView(
        id=job.id,
        sequence=workload.sequence,
        name=job.name,
        kind=job.spec.kind,
        team=job.team,
        type=job.spec.type,
        state=workload.state,
        stopping=workload.cancelling and workload.ended_at is None,
        cost=decimal_string(
            workload.cost + sum(unbooked_cost(attempt, now) for attempt in attempts)
        ),
        url=f"{gateway_url}/{job.name}" if gateway_url and serves else None,
        replicas=_replicas_view(workload, attempts),
        submitted=timestamp(job.submitted_at),
        ended=timestamp(workload.ended_at),
        tasks=scaling.tasks_made if scaling else job.spec.task_count,
        tasks_succeeded=workload.ended_tasks.get("succeeded", 0),
        tasks_failed=workload.ended_tasks.get("failed", 0),
        tasks_waiting=count_waiting(workload, attempts),
        exit_code=workload.exit_code,
        message=workload.decision.summary if waits and workload.decision else workload.message,
        warnings=list(_warnings(workload)),
        attempts=[_attempt_view(attempt) for attempt in attempts],
        retry_of=job.continues.retry_of,
        resumed_from=job.continues.checkpoints_of,
    )


def _warnings(workload: Workload) -> tuple[str, ...]:
    return (*workload.warnings, *(workload.scaling.alerts.values() if workload.scaling else ()))


def _replicas_view(workload: Workload, attempts: list[Attempt]) -> ReplicasView | None:
    """Count a service's or a worker's replicas. A job has none."""
    if not (scaling := workload.scaling):
        return None
    ours = sum(
        attempt.ready_at is not None and not (attempt.outcome or attempt.stop_reason)
        for attempt in attempts
    )
    spec, own = workload.job.spec, sum(bool(replica.healthy) for replica in scaling.own or ())
    return ReplicasView(
        wanted=0 if scaling.ending else scaling.wanted,
        ready=ours + (0 if scaling.ending else own),
        min=spec.least_replicas,
        max=spec.most_replicas,
        reason=scaling.reason,
        start_advice=start_advice(attempts),
    )


def why_view(workload: Workload, currency: str) -> DecisionView:
    """Describe the last decision. For replicas it first says why there are that many."""
    job, scaling = workload.job, workload.scaling
    never = "No replica has been needed yet." if scaling else "It was never placed."
    decision = workload.decision or Decision(job.submitted_at, never, ())
    if scaling and scaling.reason:
        placed = f"Its latest replica: {decision.summary}" if workload.decision else never
        count = scaling.reason if workload.ended_at is None else "It has ended."
        decision = replace(decision, summary=f"{count} {placed}")
    return decision_view(job.name, decision, _warnings(workload), currency)


def _attempt_view(attempt: Attempt) -> AttemptView:
    """Describe an attempt. Its exit code is the first of its members' that is not zero."""
    codes = [result.code for result in attempt.exits.values() if result.code is not None]
    view = AttemptView(
        id=attempt.id,
        task=task_index(attempt.task),
        number=attempt.number,
        pool=attempt.pool,
        node=attempt.slots[0].node,
        nodes=[slot.node for slot in attempt.slots],
        pods=list(attempt.pods),
        market=attempt.market,
        gpus=attempt.gpus,
        devices=list(attempt.slots[0].devices),
        state=attempt.outcome or attempt.phase,
        started=timestamp(attempt.started_at),
        ended=timestamp(attempt.ended_at),
        exit_code=next(filter(None, codes), 0) if codes else None,
        step=attempt.step,
        checkpointed=timestamp(attempt.checkpointed_at),
        reason=attempt.reason,
    )
    if phases := start_phases(attempt):
        view["start_phases"] = phases
    return view


def add_starts(view: DecisionView, attempts: list[Attempt]) -> None:
    """Add how the latest replicas' starts were spent."""
    started = [attempt for attempt in attempts if attempt.start_phases]
    view["starts"] = [_attempt_view(attempt) for attempt in started[-_STARTS_SHOWN:]]
    view["start_advice"] = start_advice(started)


def decision_view(
    name: str, decision: Decision, warnings: tuple[str, ...], currency: str
) -> DecisionView:
    """Describe a decision with the verdict on each option."""
    options = [
        OptionView(
            pool=option.pool,
            market=option.market,
            verdict=option.verdict,
            reason=option.reason,
            detail=option.detail,
            expected_cost=None
            if option.expected_cost is None
            else decimal_string(option.expected_cost),
            type=option.type,
            zone=option.zone,
        )
        for option in decision.options
    ]
    return DecisionView(
        name=name,
        at=timestamp(decision.at),
        summary=decision.summary,
        lane=decision.lane,
        tiers=list(decision.tiers),
        currency=currency,
        warnings=list(warnings),
        options=options,
    )


def quote_view(quote: JobQuote, tasks: int) -> QuoteView:
    all_rented = quote.if_all_rented
    return QuoteView(
        cost=decimal_string(quote.billed + quote.charged),
        billed=decimal_string(quote.billed),
        tasks=tasks,
        rented_tasks=quote.rented_tasks,
        if_all_rented=None if all_rented is None else decimal_string(all_rented),
        task_seconds=quote.task_seconds,
        is_duration_known=quote.is_duration_known,
    )


def node_views(fleet: Fleet | None, rented: list[Node], attempts: list[Attempt]) -> list[NodeView]:
    """Describe the fleet's owned nodes, if the fleet is given, and then the rented ones."""
    in_use = Counter(
        (attempt.pool, slot.node)
        for attempt in attempts
        for slot in attempt.slots
        for _ in slot.devices
    )
    away = fleet.away if fleet else {}
    owned = [
        NodeView(
            id=node.id,
            pool=pool,
            market="owned",
            state="unreachable" if pool in away else "ready" if node.up else "down",
            type=None,
            zone=None,
            team=None,
            gpus=node.shape.gpus,
            gpus_in_use=in_use[pool, node.id] + node.others.gpus,
            gpu_model=node.shape.gpu_model,
            price=None,
            disk_price=None,
            lease_end=None,
            tags={},
        )
        for pool, nodes in (fleet.owned.items() if fleet else ())
        for node in nodes
    ]
    return owned + [
        NodeView(
            id=node.id,
            pool=node.offer.pool,
            market=node.offer.market,
            state="draining" if node.closed and node.phase == "ready" else node.phase,
            type=node.offer.type,
            zone=node.offer.zone,
            team=node.team,
            gpus=node.offer.shape.gpus,
            gpus_in_use=in_use[node.offer.pool, node.id],
            gpu_model=node.offer.shape.gpu_model,
            price=decimal_string(offer_now(node).price),
            disk_price=decimal_string(node.offer.disk_price),
            lease_end=timestamp(node.lease_end),
            tags=node.tags,
        )
        for node in rented
    ]
