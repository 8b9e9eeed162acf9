"""Records as the API shows them."""

from collections import Counter
from dataclasses import replace

from burstlane.books.costs import unbooked_cost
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
from burstlane.policy.state.records import Attempt, Node, Workload

# A service may run for years.
_ENDED_REPLICAS_SHOWN = 500


def workload_view(
    workload: Workload, attempts: list[Attempt], now: float, gateway_url: str | None = None
) -> WorkloadView:
    job, waits = workload.job, workload.state in ("queued", "starting")
    scaling, serves = workload.scaling, job.spec.kind == "service" and workload.ended_at is None
    if scaling:
        hidden = {it.id for it in [it for it in attempts if it.outcome][:-_ENDED_REPLICAS_SHOWN]}
        attempts = [it for it in attempts if it.id not in hidden]
    return WorkloadView(
        id=job.id,
        sequence=workload.sequence,
        name=job.name,
        kind=job.spec.kind,
        team=job.team,
        type=job.spec.type,
        state=workload.state,
        cost=decimal_string(workload.cost + sum(unbooked_cost(it, now) for it in attempts)),
        url=f"{gateway_url}/{job.name}" if gateway_url and serves else None,
        replicas=_replicas_view(workload, attempts),
        submitted=timestamp(job.submitted_at),
        ended=timestamp(workload.ended_at),
        tasks=scaling.tasks_made if scaling else job.spec.task_count,
        tasks_succeeded=workload.ended_tasks.get("succeeded", 0),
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
    if not (scaling := workload.scaling):
        return None
    ours = sum(it.ready_at is not None and not (it.outcome or it.stop_reason) for it in attempts)
    spec, own = workload.job.spec, sum(bool(it.healthy) for it in scaling.own or ())
    return ReplicasView(
        wanted=0 if scaling.ending else scaling.wanted,
        ready=ours + (0 if scaling.ending else own),
        min=spec.least_replicas,
        max=spec.most_replicas,
        reason=scaling.reason,
    )


def why_view(workload: Workload, currency: str) -> DecisionView:
    """For a service or a worker: why that many, and then where the latest replica went."""
    job, scaling = workload.job, workload.scaling
    never = "No replica has been needed yet." if scaling else "It was never placed."
    decision = workload.decision or Decision(job.submitted_at, never, ())
    if scaling and scaling.reason:
        placed = f"Its latest replica: {decision.summary}" if workload.decision else never
        decision = replace(decision, summary=f"{scaling.reason} {placed}")
    return decision_view(job.name, decision, _warnings(workload), currency)


def _attempt_view(attempt: Attempt) -> AttemptView:
    codes = [result.code for result in attempt.exits.values() if result.code is not None]
    return AttemptView(
        id=attempt.id,
        task=task_index(attempt.task),
        number=attempt.number,
        pool=attempt.pool,
        node=attempt.slots[0].node,
        nodes=[slot.node for slot in attempt.slots],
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


def decision_view(
    name: str, decision: Decision, warnings: tuple[str, ...], currency: str
) -> DecisionView:
    options = [
        OptionView(
            pool=it.pool,
            market=it.market,
            verdict=it.verdict,
            reason=it.reason,
            detail=it.detail,
            expected_cost=None if it.expected_cost is None else decimal_string(it.expected_cost),
            type=it.type,
            zone=it.zone,
        )
        for it in decision.options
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


def node_views(fleet: Fleet | None, rented: list[Node], attempts: list[Attempt]) -> list[NodeView]:
    """The fleet's owned nodes, if it is given, and then the rented ones."""
    in_use = Counter(
        (it.pool, slot.node) for it in attempts for slot in it.slots for _ in slot.devices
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
            price=decimal_string(node.offer.price),
            lease_end=timestamp(node.lease_end),
            tags=node.tags,
        )
        for node in rented
    ]
