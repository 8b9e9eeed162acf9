"""Books money in the ledger as nodes and attempts go through their lives.

A state that is not audited books only the burst spend, and only in totals. No decision depends on
the itemised rows, and making them would slow a replay down.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from burstlane.model.calendar import month_of, months_between
from burstlane.model.config.config import Config
from burstlane.model.events import NodePriced, Submission
from burstlane.model.fleet import Offer
from burstlane.model.money import to_micros
from burstlane.model.plan import Slot
from burstlane.model.units import format_size
from burstlane.policy.eligibility.data_paths import sends_home
from burstlane.policy.eligibility.payers import EVER, EVERYONE, Payer, payer_of
from burstlane.policy.eligibility.traits import traits_of
from burstlane.policy.money.estimates import checkpoint_egress, cost_of_sending_home, lies_in
from burstlane.policy.money.ledger_rows import corrections, entries, new_meter
from burstlane.policy.state import topics
from burstlane.policy.state.journal import LedgerEntry, LedgerKind, Part
from burstlane.policy.state.meters import Meter, Span
from burstlane.policy.state.nodes import payer_of_node
from burstlane.policy.state.records import Attempt, Node
from burstlane.policy.state.state import State

# These entries draw on a budget. A state that is not audited books no others.
BURST_KINDS = ("rental", "storage", "transfer")
DAY_S = 24 * 3600
# A node's record keeps about this many of the attempts that have left it, for late news.
_MAX_PAST_SPANS = 32
_FINISHED = ("succeeded", "cancelled")


def home_price(config: Config, pool: str, gpus: int, millicpus: int) -> int:
    """Return the chargeback rate per hour for these resources in an owned pool."""
    rates = config.owned_pool(pool)
    if gpus:
        return to_micros(rates.gpu_hour_cost) * gpus
    return to_micros(rates.cpu_hour_cost) * millicpus // 1000


def gang_price_at_home(config: Config, job: Submission, pool: str, slots: Sequence[Slot]) -> int:
    """Return the chargeback rate per hour for an attempt with these slots in an owned pool.

    An adopted object pays only for its pods' GPUs, since the cluster gives the rest to others.
    """
    if job.total_gpus:
        return home_price(config, pool, job.total_gpus, 0)
    return home_price(config, pool, len(slots[0].devices), slots[0].millicpus) * len(slots)


def share_of_price(offer: Offer, slot: Slot) -> int:
    """Return the slot's part of a rented node's price, by GPUs, or by CPUs if it has none."""
    if offer.shape.gpus:
        return offer.price * len(slot.devices) // offer.shape.gpus
    return offer.price * slot.millicpus // offer.shape.millicpus


def book(state: State, entry: LedgerEntry, payer: Payer | None = None) -> None:
    """Add a row to the ledger, and add any burst spend to the totals that budgets are held to."""
    state.recorder.journal.ledger.append(entry)
    if entry.kind not in BURST_KINDS:
        return
    team, month, amount = entry.team, entry.month, entry.amount
    state.facts[topics.SPENT].add(f"{team}/{month}", amount)
    if not (state.audited or state.rules.budgets or (payer and payer.capped)):
        return
    state.facts[topics.SPENT_BY_SCOPE].add(f"{EVERYONE}/{month}", amount)
    if not (payer and payer.serves):
        state.facts[topics.SPENT_BY_SCOPE].add(f"{team}:jobs/{month}", amount)
        state.facts[topics.SPENT_BY_SCOPE].add(f"{EVERYONE}:jobs/{month}", amount)
    if payer and payer.capped:
        state.facts[topics.SPENT_BY_SCOPE].add(f"#{payer.capped[0]}/{EVER}", amount)
    if state.audited:
        state.facts[topics.SPENT_BY_DAY].add(
            f"{team}/{int((entry.start or entry.at) // DAY_S)}", amount
        )
        state.next_budget_check_at = 0


# Rented nodes


def book_node(state: State, node: Node, at: float, kind: LedgerKind) -> None:
    """Add the row that marks the moment at which a node was rented or returned."""
    if not state.audited:
        return
    offer, month = node.offer, month_of(at, _zone(state))[0]
    entry = LedgerEntry(at, month, kind, node.team, offer.pool, offer.market, node=node.id)
    book(state, replace(entry, gpus=offer.shape.gpus, instance=offer.type, zone=offer.zone))
    state.next_budget_check_at = 0
    if kind == "release" and node.meter:
        # Only their engine can say whether the work that ran here was lost.
        for attempt in state.nodes.attempts_on[node.id].values():
            if span := node.meter.span_of(attempt.id):
                span.end = max(min(at, node.booked_until), span.start)
                state.attempts.edit(attempt).meters += (replace(node.meter, spans=[span]),)
        _meter(state, node).spans = []


def book_rental(state: State, node: Node, until: float, at: float | None = None) -> None:
    """Book the node's cost up to `until`.

    The amount is negative if the node turns out to have ended before the last booking.
    """
    meter, since, at = _meter(state, node), node.booked_until, until if at is None else at
    if not state.audited:
        rows = _totals(state, meter, since, until)
    elif until >= since:
        rows = entries(meter, since, until, at, _zone(state))
        settled = min(since, meter.priced_until) if node.offer.ceiling else since
        past = [span for span in meter.spans if span.end is not None and span.end <= until]
        gone = [span for span in past if (span.end or 0) < settled] + past[:-_MAX_PAST_SPANS]
        meter.spans = [span for span in meter.spans if span not in gone]
    else:
        rows = corrections(entries(meter, until, since, at, _zone(state)), [])
    _book_for_node(state, node, rows)
    state.nodes.edit(node).booked_until = until


def node_ready(state: State, node: Node, at: float) -> None:
    """Record when the node's boot ended, so that its later time is booked as work or as idle."""
    if state.audited:
        with _revising_node(state, node, at, at) as meter:
            meter.ready_at = at


def node_priced(state: State, event: NodePriced) -> None:
    """Take in the prices that a node has really had, and correct the time already booked."""
    node = state.nodes.get(event.node)
    if node is None or node.phase == "launching" or not event.prices:
        return
    meter, known = _meter(state, node), sorted(event.prices)
    # A machine's last prices are dated by its cloud's clock, so news may seem older than it is.
    if event.at < meter.priced_until and known[-1][0] <= meter.prices[-1][0]:
        return
    first = replace(meter, prices=tuple(known)).price_at(meter.began)
    prices = ((meter.began, first), *(change for change in known if change[0] > meter.began))
    if differing := set(prices) ^ set(meter.prices):
        with _revising_node(state, node, min(differing)[0], event.at):
            meter.prices = prices
        for attempt in state.nodes.attempts_on[node.id].values():
            nodes = [(state.nodes.get(slot.node), slot) for slot in attempt.slots]
            state.attempts.edit(attempt).price = sum(
                share_of_price(offer_now(host), slot) for host, slot in nodes if host
            )
    meter.priced_until = max(meter.priced_until, event.at)


def offer_now(node: Node) -> Offer:
    """Return the node's offer at the price that was last heard of."""
    return replace(node.offer, price=node.meter.prices[-1][1]) if node.meter else node.offer


def _meter(state: State, node: Node) -> Meter:
    """Journal the node and return its meter, which is started if it has none."""
    editor = state.nodes.edit(node)
    if editor.meter is None:
        offer = node.offer
        listed = state.fleet.offers.get(offer.pool, ()) if state.audited else ()
        steady = (
            other.price for other in listed if other.type == offer.type and other.is_list_on_demand
        )
        editor.meter = new_meter(node, min(steady, default=0) if offer.market == "spot" else 0)
    return editor.meter


def _totals(state: State, meter: Meter, since: float, until: float) -> list[LedgerEntry]:
    """Return the same money as `entries` books, in one row a month, for a replay."""
    rows, sign, about = [], 1 if since <= until else -1, (meter.team, meter.pool, meter.market)
    for month, start, end in months_between(min(since, until), max(since, until), _zone(state)):
        amount = sign * (meter.cost(start, end) + meter.cost_at(meter.disk_price, start, end))
        seconds = sign * (end - start)
        rows.append(
            LedgerEntry(until, month, "rental", *about, amount, seconds=seconds, gpus=meter.gpus)
        )
    return rows


def _book_for_node(state: State, node: Node, rows: list[LedgerEntry]) -> None:
    payer = payer_of_node(node)
    for row in rows:
        state.nodes.edit(node).cost += row.amount
        book(state, row, payer)


@contextmanager
def _revising(
    state: State, meter: Meter, since: float, until: float, at: float
) -> Iterator[list[LedgerEntry]]:
    """Surround a change to a meter that reaches back into booked time.

    Afterwards, the yielded list holds the corrections.
    """
    before = entries(meter, since, until, at, _zone(state))
    rows: list[LedgerEntry] = []
    yield rows
    rows += corrections(before, entries(meter, since, until, at, _zone(state)))


@contextmanager
def _revising_node(state: State, node: Node, since: float, at: float) -> Iterator[Meter]:
    """Surround a change to a node's meter from `since` on, and book the corrections."""
    meter = _meter(state, node)
    with _revising(state, meter, max(since, meter.began), node.booked_until, at) as rows:
        yield meter
    _book_for_node(state, node, rows)


# Attempts


def book_attempt(
    state: State, attempt: Attempt, at: float, kind: LedgerKind, **values: Any
) -> None:
    """Book a row about the attempt. `values` holds further fields of `LedgerEntry`."""
    if not state.audited and kind not in BURST_KINDS:
        return
    workload = state.workloads[attempt.workload]
    job = workload.job
    entry = LedgerEntry(
        at,
        month_of(at, _zone(state))[0],
        kind,
        job.team,
        attempt.pool,
        attempt.market,
        gpus=attempt.gpus,
        workload=job.id,
        attempt=attempt.id,
        start=at,
        type=job.spec.type,
        **values,
    )
    if entry.amount:
        state.workloads.edit(workload).cost += entry.amount
    book(state, entry, payer_of(job))


def book_transfer(
    state: State, attempt: Attempt, at: float, part: Part, size: int, cost: int
) -> None:
    """Book a transfer for the attempt, and say in the audit log what was copied from where."""
    book_attempt(state, attempt, at, "transfer", amount=cost, part=part, size=size)
    if state.audited and part != "dataset":  # A dataset's row is written where its copy is noted.
        job, last_pool = state.workloads[attempt.workload].job, state.tasks[attempt.task].last_pool
        home = state.fleet.config.home_of(attempt.pool)
        holder = last_pool and lies_in(state.fleet.config, last_pool)
        source, to = (attempt.pool, home) if part == "outputs" else (holder, attempt.pool)
        message = f"{job.name} copies its {part} ({format_size(size)}) from {source} to {to}"
        details = {"attempt": attempt.id, "what": part, "source": source, "size": size}
        state.log.audit(
            at, "transfer", message, team=job.team, workload=job.id, pool=to, details=details
        )


def attempt_launched(state: State, attempt: Attempt, at: float) -> None:
    """Book the fetching of the attempt's checkpoint, and start metering the attempt."""
    if state.workloads[attempt.workload].checkpoint_size:
        _book_checkpoint(state, attempt, at)
    if state.audited:
        book_attempt(state, attempt, at, "allocate")
        _start_meters(state, attempt, at)


def _start_meters(state: State, attempt: Attempt, at: float) -> None:
    """Start the attempt's own meter at home, or its span on each rented node, if not yet done."""
    job = state.workloads[attempt.workload].job
    about = (attempt.id, job.id, job.spec.type)
    if attempt.market == "owned" and not attempt.meters:
        size = (job.total_gpus or attempt.gpus, sum(slot.millicpus for slot in attempt.slots))
        meter = Meter(job.team, attempt.pool, "owned", *size, ((at, attempt.price),))
        meter.spans.append(Span(*about, *size, at))
        editor = state.attempts.edit(attempt)
        editor.meters, editor.booked_until = (meter,), at
    for slot in () if attempt.market == "owned" else attempt.slots:
        if (node := state.nodes.get(slot.node)) and not _meter(state, node).span_of(attempt.id):
            with _revising_node(state, node, at, at) as meter:
                meter.ready_at = at if meter.ready_at is None else min(meter.ready_at, at)
                meter.spans.append(Span(*about, len(slot.devices), slot.millicpus, at))


def reserve_checkpoint_egress(state: State, attempt: Attempt) -> None:
    """Hold back the money to bring the task's checkpoint home, in case the budget stops it."""
    config, task = state.fleet.config, state.tasks[attempt.task]
    workload = state.workloads[attempt.workload]
    reserve = checkpoint_egress(config, workload, task, config.home_of(attempt.pool))
    if sends_home(config, attempt.pool):
        # It pays for the save that shows the budget to be spent, and for the last one after that.
        reserve = 2 * cost_of_sending_home(config, workload.checkpoint_size or 0, attempt.pool)
    if not reserve:
        state.facts[topics.CHECKPOINT_EGRESS_RESERVES].forget(task.id)
    elif reserve != state.facts[topics.CHECKPOINT_EGRESS_RESERVES].get(task.id):
        state.facts[topics.CHECKPOINT_EGRESS_RESERVES].set(task.id, reserve)


def book_use(state: State, attempt: Attempt, start: float, end: float) -> None:
    """Book what an attempt has cost, once it has ended and has its outcome."""
    if state.facts[topics.CHECKPOINT_EGRESS_RESERVES].values and (
        attempt.outcome in _FINISHED or sends_home(state.fleet.config, attempt.pool)
    ):
        state.facts[topics.CHECKPOINT_EGRESS_RESERVES].forget(attempt.task)
    if not state.audited:
        return
    _start_meters(state, attempt, start)  # One that was found after a restore has none.
    workload, lost_from = state.workloads[attempt.workload], _lost_from(state, attempt, start)
    since, cost_before = end if lost_from is None else min(lost_from, end), workload.cost
    for meter in attempt.meters:
        span = meter.spans[0]
        until = attempt.booked_until if span.end is None else span.end
        with _revising(state, meter, since, until, end) as rows:
            state.workloads.edit(workload).cost += _close(meter, span, end, lost_from)
        for row in rows:
            book(state, row, payer_of(workload.job))
    if attempt.market == "owned" and attempt.meters:
        book_owned(state, attempt, end, end)
    for slot in () if attempt.market == "owned" else attempt.slots:
        node = state.nodes.get(slot.node)
        if node and node.meter and (stay := node.meter.span_of(attempt.id)):
            with _revising_node(state, node, since, end) as meter:
                state.workloads.edit(workload).cost += _close(meter, stay, end, lost_from)
            if sum(other.end is not None for other in meter.spans) > 2 * _MAX_PAST_SPANS:
                book_rental(state, node, max(min(end, node.lease_end), node.booked_until), end)
    state.attempts.edit(attempt).node_cost = workload.cost - cost_before
    state.attempts.edit(attempt).meters = ()
    book_attempt(state, attempt, end, "release")


def _close(meter: Meter, span: Span, end: float, lost_from: float | None) -> int:
    """End the span, and return its whole cost."""
    span.end, span.lost_from = end if span.end is None else min(end, span.end), lost_from
    return meter.cost_of(span, span.start, span.end)


def _lost_from(state: State, attempt: Attempt, start: float) -> float | None:
    """Return from when a later attempt has to do this one's work again, or None if none has to."""
    spec, task = state.workloads[attempt.workload].job.spec, state.tasks[attempt.task]
    gives_up = attempt.outcome in ("failed", "timeout") and task.failures >= spec.retries
    if not traits_of(spec).runs_to_completion or attempt.outcome in _FINISHED or gives_up:
        return None
    return max(attempt.checkpointed_at or start, start)


def book_owned(state: State, attempt: Attempt, until: float, at: float) -> None:
    """Book the chargeback of an attempt on owned nodes up to `until`."""
    for row in entries(attempt.meters[0], attempt.booked_until, until, at, _zone(state)):
        book(state, row)
    state.attempts.edit(attempt).booked_until = until


def _book_checkpoint(state: State, attempt: Attempt, at: float) -> None:
    """Book the fetching of the task's checkpoint from the pool where it was last written."""
    workload, task = state.workloads[attempt.workload], state.tasks[attempt.task]
    source, size = task.last_pool, workload.checkpoint_size or 0
    if source and lies_in(state.fleet.config, source) != attempt.pool:
        cost = checkpoint_egress(state.fleet.config, workload, task, attempt.pool)
        book_transfer(state, attempt, at, "checkpoint", size, cost)
        state.tasks.edit(task).last_pool = attempt.pool
    elif not sends_home(state.fleet.config, attempt.pool):
        return
    reserve_checkpoint_egress(state, attempt)


def _zone(state: State) -> str:
    return state.fleet.config.time_zone
