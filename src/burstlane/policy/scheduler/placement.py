"""Turns a selection into the plan's actions, and books what they use in the snapshot."""

from burstlane.model.plan import Rent, Slot, Start
from burstlane.policy.eligibility.pools import OfferFit
from burstlane.policy.scheduler.explain import explain
from burstlane.policy.scheduler.leases import first_lease
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.selection import Selection
from burstlane.policy.scheduler.snapshot import Snapshot


def place(snapshot: Snapshot, request: Request, selection: Selection, explained: bool) -> None:
    """Start the task in the place that was chosen for it, renting nodes if it needs them."""
    choice, task = selection.choice, request.task.id
    assert choice
    # The explanation has to describe the snapshot as it was when the choice was made.
    decision = explain(snapshot, request, selection, acted_on=True) if explained else None
    if choice.fixed_cost:
        snapshot.reserve(request.payer, choice.fixed_cost)
    if request.own_gpus:  # The start takes over the quota that its ticket held.
        snapshot.count_gpus(request.team, snapshot.state.tickets[task].request.slots, sign=-1)

    if request.task.kept_room and choice.fit:
        snapshot.rooms.note_rented(task, choice.fit.offer, request.nodes)
    elif request.task.kept_room:
        snapshot.rooms.give_up(task)

    slots = choice.slots
    if choice.home:
        known_end = choice.expected_end if request.work.known else 0
        snapshot.book_home(request.team, choice.home, (known_end, task, slots))
    elif choice.fit:
        offer, payer = choice.fit.offer, request.payer
        slots = slots or _rent(snapshot, request, choice, choice.fit)
        for slot in slots:
            price = snapshot.most_per_hour(slot.node, offer)
            snapshot.cover(payer, slot.node, price, choice.expected_end)
        snapshot.book_rented(payer, offer, slots)

    snapshot.plan.actions.append(
        Start(
            task=task,
            pool=choice.pool,
            market=choice.market,
            slots=slots,
            expected_end=choice.expected_end,
            stagings=choice.transfer.stagings,
            egress_cost=choice.transfer.egress_cost,
            decision=decision,
        )
    )


def _rent(
    snapshot: Snapshot, request: Request, choice: Candidate, fit: OfferFit
) -> tuple[Slot, ...]:
    """Rent a node for each member of the task's gang, and return the members' slots."""
    lease_end, drain_s = first_lease(snapshot, request, choice, fit.offer)
    covered_until = max(lease_end, choice.expected_end)
    nodes = snapshot.add_nodes(request.payer, fit.offer, request.nodes, covered_until)
    snapshot.plan.actions.append(Rent(nodes, fit.offer, request.task.id, lease_end, drain_s))
    snapshot.wake((snapshot.now + lease_end) / 2)  # The lease is renewed at half-time.
    return tuple(fit.resources.on_empty_node(node) for node in nodes)
