"""Making room at home, by having other work checkpoint and go back to the queue.

Nothing is remembered between decisions. While the room is being cleared, each finds the attempts
that are leaving, stops no more, and keeps their nodes from later work.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from burstlane.model.plan import Slot, Stop
from burstlane.policy.eligibility.capacity import NodeCapacity
from burstlane.policy.eligibility.pools import OwnedFit
from burstlane.policy.eligibility.scheduling_class import Resources
from burstlane.policy.scheduler.candidates import Candidate, Request
from burstlane.policy.scheduler.selection import Selection
from burstlane.policy.scheduler.snapshot import Hold, Snapshot, can_be_recalled
from burstlane.policy.state.records import Attempt

_Tenant = tuple[Attempt, Slot]


class _Clearance(NamedTuple):
    """Sorts the least harmful first: by the highest priority, the GPUs stopped, and their age."""

    harm: tuple[float, int, float]
    node: str
    victims: list[Attempt]
    is_free: bool


def make_room(
    draft: Snapshot,
    ask: Request,
    stoppable: Iterable[Attempt],
    allowance: Counter[str] | None = None,
) -> OwnedFit | None:
    """The home in which room is coming, if any. `allowance` is the GPUs that each team may lose."""
    best: tuple[OwnedFit, list[_Clearance]] | None = None
    movable = [*draft.leaving, *(it for it in stoppable if not is_leaving(draft, it))]
    for home in ask.route.homes:
        if home.pool in draft.state.fleet.away:
            continue
        chosen = _choose(draft, _clearances(draft, home, movable), ask.demand.nodes, allowance)
        if chosen and (best is None or chosen[-1].harm < best[1][-1].harm):
            best = home, chosen
    if best is None or all(it.is_free for it in best[1]):
        return None  # With room to spare, something else is in its way.
    home, chosen = best
    for it in chosen:
        draft.claims.setdefault(it.node, []).append(home.resources)
        for attempt in it.victims:
            displace(draft, attempt)
    return home


def displace(draft: Snapshot, attempt: Attempt) -> None:
    if attempt.id not in draft.displaced:
        draft.displaced.add(attempt.id)
        draft.leaving.append(attempt)
        grace_s = draft.state.workloads[attempt.workload].job.spec.grace
        draft.plan.actions.append(Stop(attempt.id, "displaced", grace_s))


def is_leaving(draft: Snapshot, attempt: Attempt) -> bool:
    return attempt.stop_reason is not None or attempt.id in draft.displaced


def can_resume(draft: Snapshot, attempt: Attempt) -> bool:
    """Whether it is a running job that loses nothing by being stopped."""
    demand = draft.state.demands[attempt.workload]
    runs = attempt.phase in ("starting", "running") and not attempt.exits
    return runs and can_be_recalled(demand)


def least_needed_first(draft: Snapshot, attempts: Iterable[Attempt]) -> list[Attempt]:
    return sorted(attempts, key=lambda it: (_priority(draft, it), -(it.started_at or 0), it.id))


def _choose(
    draft: Snapshot, clearances: list[_Clearance], nodes: int, allowance: Counter[str] | None
) -> list[_Clearance]:
    chosen, stopped, left = [], set[str](), Counter(allowance or ())
    for it in sorted(clearances):
        after, victims = left.copy(), [each for each in it.victims if each.id not in stopped]
        for attempt in sorted(victims, key=lambda each: each.gpus) if allowance is not None else ():
            team = draft.state.demands[attempt.workload].team
            if after[team] <= 0:
                break
            after[team] -= attempt.gpus
        else:
            left = after
            stopped.update(attempt.id for attempt in victims)
            chosen.append(it)
            if len(chosen) == nodes:
                return chosen
    return []


def _clearances(draft: Snapshot, home: OwnedFit, movable: list[Attempt]) -> list[_Clearance]:
    tenants: defaultdict[str, list[_Tenant]] = defaultdict(list)
    for attempt in movable:
        if attempt.pool == home.pool:
            for slot in attempt.slots:
                tenants[slot.node].append((attempt, slot))
    if not tenants:
        return []
    found = (
        _clear(draft, node, room, home.resources, tenants[node])
        for node, room in draft.home_rooms(home).free.items()
        if node in tenants or room.holds(home.resources)
    )
    return [it for it in found if it]


def _clear(
    draft: Snapshot, node: str, room: NodeCapacity, take: Resources, tenants: list[_Tenant]
) -> _Clearance | None:
    needed = [sum(column) for column in zip(take, *draft.claims.get(node, ()), strict=True)]
    slots = {attempt.id: slot for attempt, slot in tenants}

    def is_enough(gone: Iterable[Attempt]) -> bool:
        freed = [(len(slots[it.id].devices), *slots[it.id][2:]) for it in gone]
        free = map(sum, zip((len(room.devices), *room[1:]), *freed, strict=True))
        return all(has >= needs for has, needs in zip(free, needed, strict=True))

    leaving = [attempt for attempt, _ in tenants if is_leaving(draft, attempt)]
    staying = (attempt for attempt, _ in tenants if not is_leaving(draft, attempt))
    victims = least_needed_first(draft, staying)
    if not is_enough([*leaving, *victims]):
        return None
    for attempt in reversed(victims.copy()):  # Spare the most needed, wherever the rest will do.
        others = [it for it in victims if it is not attempt]
        if is_enough([*leaving, *others]):
            victims = others
    harm = (
        max((_priority(draft, it) for it in victims), default=float("-inf")),
        sum(it.gpus for it in victims),
        -min((it.started_at or 0 for it in victims), default=0),
    )
    return _Clearance(harm, node, victims, node not in draft.claims and is_enough(()))


def _priority(draft: Snapshot, attempt: Attempt) -> int:
    return draft.state.workloads[attempt.workload].job.spec.priority


# Who may displace whom: a service's baseline, and a team that wants its lent quota back.

_NO_ROOM = ("full", "held", "queued")


def clear_the_way(draft: Snapshot, ask: Request, weighing: Selection) -> None:
    """For a task with no room at home. If some is being made, the weighing now says so."""
    homes = [it for it in weighing.candidates if it.home and it.obstacle in _NO_ROOM]
    if weighing.choice and (weighing.choice.home or weighing.urge == "deadline"):
        return
    state, priority, home = draft.state, ask.workload.job.spec.priority, None
    if homes and ask.demand.baseline and ask.demand.kind == "service":
        lower = (
            it
            for it in state.attempts.values()
            if state.workloads[it.workload].job.spec.priority <= priority and can_resume(draft, it)
        )
        home = make_room(draft, ask, lower)
    team = draft.config.teams.get(ask.demand.team)
    lends = not draft.borrowing and team and team.gpu_quota
    if not home and lends and draft.borrowed_gpus() and (excess := _borrowed(draft)):
        if any(it.gpus_each for it in homes):
            home = make_room(draft, ask, _loans(draft, excess), excess)
        if not home and weighing.urge and not weighing.choice:
            for it in weighing.candidates:
                if it.obstacle == "cap" and _free_the_cap(draft, ask, it, excess):
                    it.obstacle, weighing.clearing = "clearing", True
                    break
    if home:
        weighing.choice, weighing.reason, weighing.clearing = None, None, True
        for it in weighing.candidates:
            it.obstacle = "clearing" if it.home == home else it.obstacle


def note_wants(draft: Snapshot, ask: Request, weighing: Selection) -> None:
    """Quota is not idle while its own team waits for room to use it."""
    for it in weighing.candidates:
        if it.obstacle in (*_NO_ROOM, "clearing", "cap"):
            draft.wanted[ask.demand.team] += it.gpus_each * ask.demand.nodes * ask.backlog
            return


def recall_loans(draft: Snapshot) -> None:
    """The lenders have started work of their own, so more is borrowed than is idle."""
    if (owed := -draft.idle_quota(counting_wants=False)) <= 0:
        return
    excess = _borrowed(draft)
    owed = min(owed - (draft.borrowed_gpus() - excess.total()), excess.total())
    for attempt in least_needed_first(draft, _loans(draft, excess)):
        team = _team(draft, attempt)
        if owed > 0 and excess[team] > 0 and not is_leaving(draft, attempt):
            displace(draft, attempt)
            owed -= min(attempt.gpus, excess[team])
            excess[team] -= attempt.gpus


def _borrowed(draft: Snapshot) -> Counter[str]:
    """By team, the GPUs beyond its quota that are not on their way back already."""
    excess = Counter[str]()
    for name, team in draft.config.teams.items():
        if team.borrow and (beyond := draft.team_gpus(name) - (team.gpu_quota or 0)) > 0:
            excess[name] = beyond
    for attempt in draft.leaving if excess else ():
        if _team(draft, attempt) in excess:
            excess[_team(draft, attempt)] -= attempt.gpus
    return Counter({team: max(gpus, 0) for team, gpus in excess.items()})


def _loans(draft: Snapshot, excess: Counter[str]) -> Iterator[Attempt]:
    """Any of a borrower's attempts that checkpoint may be the one to give way."""
    for team in +excess:
        yield from (it for it in draft.attempts_of(team) if it.gpus and can_resume(draft, it))


def _free_the_cap(draft: Snapshot, ask: Request, it: Candidate, excess: Counter[str]) -> bool:
    """Empties nodes that run only borrowed work. They are then returned, being in the way."""
    cap = draft.config.pools[it.pool].max_gpus or 0
    if not it.fit or not it.gpus_each or it.pool in draft.cap_holds:
        return False
    if draft.funds.shortfall(ask.payer, it.rates, it.lump):
        return False
    lacking = draft.rented(it.pool)[0] + it.fit.offer.shape.gpus * ask.demand.nodes - cap
    left, victims = excess.copy(), list[Attempt]()
    if not any(each.pool == it.pool for each in chain(draft.leaving, _loans(draft, excess))):
        return False
    for gpus, attempts in sorted(_clearable(draft, it.pool), key=lambda each: len(each[1])):
        if lacking <= 0:
            break
        fresh = [each for each in attempts if each not in victims]
        if all(left[_team(draft, each)] > 0 for each in fresh):
            left.subtract(Counter(_team(draft, each) for each in fresh for _ in range(each.gpus)))
            victims += fresh
            lacking -= gpus
    if lacking > 0:
        return False
    for attempt in victims:
        displace(draft, attempt)
    draft.cap_holds[it.pool] = Hold(ask.task.id, lambda: (0, 0))
    return True


def _clearable(draft: Snapshot, pool: str) -> Iterator[tuple[int, list[Attempt]]]:
    """Each node's GPUs and who would have to leave it, the newest node first."""
    state = draft.state
    for node in sorted(state.nodes.values(), key=lambda it: (-it.rented_at, it.id)):
        staying = [it for it in state.attempts_on[node.id].values() if not is_leaving(draft, it)]
        if node.offer.pool == pool and all(can_resume(draft, it) for it in staying):
            yield node.offer.shape.gpus, staying


def _team(draft: Snapshot, attempt: Attempt) -> str:
    return draft.state.demands[attempt.workload].team
