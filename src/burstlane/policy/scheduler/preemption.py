"""Frees capacity by having other work checkpoint and go back to the queue.

Only two things may preempt: a service's baseline, and a team that wants its lent quota back. Only
jobs that checkpoint are preempted.

Nothing is remembered between decisions. While the victims are stopping, each decision finds them
again, stops no more, and keeps their nodes from later work.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from burstlane.model.plan import Slot, Stop
from burstlane.policy.eligibility.capacity import NodeCapacity
from burstlane.policy.eligibility.pools import OwnedFit
from burstlane.policy.eligibility.scheduling_class import Resources
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.selection import Selection
from burstlane.policy.scheduler.snapshot import Hold, Snapshot
from burstlane.policy.state.records import Attempt

# Who may preempt whom.


def preempt_for(snapshot: Snapshot, request: Request, selection: Selection) -> None:
    """Preempt other work for a task that found no capacity at home, if the task is entitled to.

    If capacity is then on its way, the selection is changed to wait for it.
    """
    if selection.choice and (selection.choice.home or selection.trigger == "deadline"):
        return
    scheduling_class, home = request.scheduling_class, None
    full_homes = [
        candidate
        for candidate in selection.candidates
        if candidate.home and candidate.has_effect("preemption-helps")
    ]

    # 1. A service's baseline may preempt jobs of its own priority or lower.
    if full_homes and scheduling_class.baseline and scheduling_class.traits.serves:
        priority = request.workload.job.spec.priority
        lower = (
            attempt
            for attempt in snapshot.state.attempts.values()
            if _priority(snapshot, attempt) <= priority and _is_preemptible(snapshot, attempt)
        )
        home = _free_a_home(snapshot, request, lower)

    # 2. A team within its own quota may preempt borrowers: at home, or else under a pool's cap.
    team = snapshot.config.teams.get(request.team)
    is_lender = not snapshot.borrowing and team and team.gpu_quota
    if not home and is_lender and snapshot.borrowed_gpus() and (debts := _debts(snapshot)):
        if any(candidate.gpus_each for candidate in full_homes):
            home = _free_a_home(snapshot, request, _borrowers(snapshot, debts), debts)
        if not home and selection.trigger and not selection.choice:
            for candidate in selection.candidates:
                is_capped = candidate.obstacle is obstacles.CAP
                if is_capped and _free_a_cap(snapshot, request, candidate, debts):
                    candidate.obstacle, selection.preempting = obstacles.PREEMPTING, True
                    break

    if home:
        selection.choice, selection.reason, selection.preempting = None, None, True
        for candidate in selection.candidates:
            if candidate.home == home:
                candidate.obstacle = obstacles.PREEMPTING


def note_wanted_quota(snapshot: Snapshot, request: Request, selection: Selection) -> None:
    """Keep a team's quota from being lent while its own work waits for capacity to use it."""
    for candidate in selection.candidates:
        if candidate.has_effect("claims-quota"):
            gpus = candidate.gpus_each * request.nodes * request.backlog
            snapshot.wanted_gpus[request.team] += gpus
            return


def recall_loans(snapshot: Snapshot) -> None:
    """Preempt borrowers if more is borrowed than is idle, as the lenders have started work."""
    if (owed := -snapshot.idle_quota(counting_wanted=False)) <= 0:
        return
    debts = _debts(snapshot)
    on_the_way_back = snapshot.borrowed_gpus() - debts.total()
    owed = min(owed - on_the_way_back, debts.total())
    for attempt in _least_needed_first(snapshot, _borrowers(snapshot, debts)):
        team = _team(snapshot, attempt)
        if owed > 0 and debts[team] > 0 and not _is_leaving(snapshot, attempt):
            _preempt(snapshot, attempt)
            owed -= min(attempt.gpus, debts[team])
            debts[team] -= attempt.gpus


def _debts(snapshot: Snapshot) -> Counter[str]:
    """Return, by team, the GPUs beyond its quota that are not on their way back already."""
    debts = Counter[str]()
    for name, team in snapshot.config.teams.items():
        if team.borrow and (beyond := snapshot.team_gpus(name) - (team.gpu_quota or 0)) > 0:
            debts[name] = beyond
    for attempt in snapshot.leaving if debts else ():
        if _team(snapshot, attempt) in debts:
            debts[_team(snapshot, attempt)] -= attempt.gpus
    return Counter({team: max(gpus, 0) for team, gpus in debts.items()})


def _borrowers(snapshot: Snapshot, debts: Counter[str]) -> Iterator[Attempt]:
    """Yield every preemptible GPU attempt of a team in debt, as any of them may repay it."""
    for team in +debts:
        for attempt in snapshot.attempts_of(team):
            if attempt.gpus and _is_preemptible(snapshot, attempt):
                yield attempt


# Choosing victims at home.


class _NodeVictims(NamedTuple):
    """The attempts that have to stop for one member of a task to fit on an owned node."""

    harm: tuple[float, int, float]
    """The least harmful sorts first: by the highest priority, the GPUs stopped, and their age."""
    node: str
    victims: list[Attempt]
    is_free: bool
    """Whether the member fits there already, without waiting for anything to stop."""


def _free_a_home(
    snapshot: Snapshot,
    request: Request,
    preemptible: Iterable[Attempt],
    allowance: Counter[str] | None = None,
) -> OwnedFit | None:
    """Preempt the least that lets the task run at home, and return that home, or None.

    `allowance` is the GPUs that each team may lose, if there is a limit.
    """
    best: tuple[OwnedFit, list[_NodeVictims]] | None = None
    staying = (attempt for attempt in preemptible if not _is_leaving(snapshot, attempt))
    movable = [*snapshot.leaving, *staying]
    for home in request.eligibility.homes:
        if home.pool in snapshot.state.fleet.away:
            continue
        options = _victims_by_node(snapshot, home, movable)
        chosen = _least_harmful(snapshot, options, request.nodes, allowance)
        if chosen and (best is None or chosen[-1].harm < best[1][-1].harm):
            best = home, chosen
    if best is None or all(option.is_free for option in best[1]):
        return None  # With capacity to spare, something else is in its way.
    home, chosen = best
    for option in chosen:
        snapshot.claims.setdefault(option.node, []).append(home.resources)
        for attempt in option.victims:
            _preempt(snapshot, attempt)
    return home


def _least_harmful(
    snapshot: Snapshot, options: list[_NodeVictims], nodes: int, allowance: Counter[str] | None
) -> list[_NodeVictims]:
    """Return the `nodes` least harmful options that stay within the allowance, or none at all."""
    chosen, stopped = [], set[str]()
    for option in sorted(options):
        # A gang is a victim on each of its nodes, but counts only once.
        victims = [attempt for attempt in option.victims if attempt.id not in stopped]
        if allowance is not None:
            left = _allowance_after(snapshot, allowance, victims)
            if left is None:
                continue
            allowance = left
        stopped.update(attempt.id for attempt in victims)
        chosen.append(option)
        if len(chosen) == nodes:
            return chosen
    return []


def _allowance_after(
    snapshot: Snapshot, allowance: Counter[str], victims: list[Attempt]
) -> Counter[str] | None:
    """Return what each team could still lose, or None if a victim's team owes nothing more."""
    left = allowance.copy()
    for attempt in sorted(victims, key=lambda victim: victim.gpus):
        team = _team(snapshot, attempt)
        if left[team] <= 0:
            return None
        left[team] -= attempt.gpus
    return left


def _victims_by_node(
    snapshot: Snapshot, home: OwnedFit, movable: list[Attempt]
) -> list[_NodeVictims]:
    """Return an option for each node of the home that stopping `movable` attempts could free."""
    occupants: defaultdict[str, list[tuple[Attempt, Slot]]] = defaultdict(list)
    for attempt in movable:
        if attempt.pool == home.pool:
            for slot in attempt.slots:
                occupants[slot.node].append((attempt, slot))
    if not occupants:
        return []
    options = (
        _victims_on(snapshot, node, free, home.resources, occupants[node])
        for node, free in snapshot.home_capacity(home).free.items()
        if node in occupants or free.holds(home.resources)
    )
    return [option for option in options if option]


def _victims_on(
    snapshot: Snapshot,
    node: str,
    free: NodeCapacity,
    resources: Resources,
    occupants: list[tuple[Attempt, Slot]],
) -> _NodeVictims | None:
    """Return the occupants that have to stop for `resources` to fit, or None if all are too few."""
    # Earlier tasks of this decision may be waiting for the same node.
    needed = [sum(column) for column in zip(resources, *snapshot.claims.get(node, ()), strict=True)]
    slots = {attempt.id: slot for attempt, slot in occupants}

    def fits_without(gone: Iterable[Attempt]) -> bool:
        parts: list[NodeCapacity | Slot] = [free, *(slots[attempt.id] for attempt in gone)]
        amounts = [(len(part.devices), part.millicpus, part.memory, part.disk) for part in parts]
        totals = map(sum, zip(*amounts, strict=True))
        return all(has >= needs for has, needs in zip(totals, needed, strict=True))

    leaving = [attempt for attempt, _ in occupants if _is_leaving(snapshot, attempt)]
    staying = (attempt for attempt, _ in occupants if not _is_leaving(snapshot, attempt))
    victims = _least_needed_first(snapshot, staying)
    if not fits_without([*leaving, *victims]):
        return None
    for spared in reversed(victims.copy()):  # Spare the most needed, wherever the rest will do.
        others = [victim for victim in victims if victim is not spared]
        if fits_without([*leaving, *others]):
            victims = others
    harm = (
        max((_priority(snapshot, victim) for victim in victims), default=float("-inf")),
        sum(victim.gpus for victim in victims),
        -min((victim.started_at or 0 for victim in victims), default=0),
    )
    return _NodeVictims(harm, node, victims, node not in snapshot.claims and fits_without(()))


# Choosing victims under a pool's cap.


def _free_a_cap(
    snapshot: Snapshot, request: Request, candidate: Candidate, debts: Counter[str]
) -> bool:
    """Empty rented nodes that run only borrowed work, and return whether that frees enough cap.

    Nothing is stopped unless it does. Once the nodes are idle they are released, being in the way.
    """
    pool = candidate.pool
    if not candidate.fit or not candidate.gpus_each or pool in snapshot.cap_holds:
        return False
    if snapshot.funds.shortfall(request.payer, candidate.rates, candidate.fixed_cost):
        return False
    movable = chain(snapshot.leaving, _borrowers(snapshot, debts))
    if not any(attempt.pool == pool for attempt in movable):
        return False

    cap = snapshot.config.burst_pool(pool).max_gpus
    taken = snapshot.rented(pool)[0] + snapshot.rooms.under_cap(pool)[0]
    lacking = taken + candidate.fit.offer.shape.gpus * request.nodes - cap
    owed, victims = debts.copy(), list[Attempt]()
    for gpus, attempts in sorted(_preemptible_nodes(snapshot, pool), key=lambda node: len(node[1])):
        if lacking <= 0:
            break
        added = [attempt for attempt in attempts if attempt not in victims]
        if all(owed[_team(snapshot, attempt)] > 0 for attempt in added):
            for attempt in added:
                owed[_team(snapshot, attempt)] -= attempt.gpus
            victims += added
            lacking -= gpus
    if lacking > 0:
        return False

    for attempt in victims:
        _preempt(snapshot, attempt)
    snapshot.cap_holds[pool] = Hold(request.task.id, lambda: (0, 0))  # Nothing may backfill.
    return True


def _preemptible_nodes(snapshot: Snapshot, pool: str) -> Iterator[tuple[int, list[Attempt]]]:
    """Yield the GPUs of each node that can be emptied, and who would have to go, newest first."""
    state = snapshot.state
    for node in sorted(state.nodes.values(), key=lambda node: (-node.rented_at, node.id)):
        attempts = state.nodes.attempts_on[node.id].values()
        staying = [attempt for attempt in attempts if not _is_leaving(snapshot, attempt)]
        can_be_emptied = all(_is_preemptible(snapshot, attempt) for attempt in staying)
        if node.offer.pool == pool and can_be_emptied:
            yield node.offer.shape.gpus, staying


# Single attempts.


def _preempt(snapshot: Snapshot, attempt: Attempt) -> None:
    if attempt.id not in snapshot.preempted:
        snapshot.preempted.add(attempt.id)
        snapshot.leaving.append(attempt)
        grace_s = snapshot.state.workloads[attempt.workload].job.spec.grace
        snapshot.plan.actions.append(Stop(attempt.id, "displaced", grace_s))


def _is_leaving(snapshot: Snapshot, attempt: Attempt) -> bool:
    return attempt.stop_reason is not None or attempt.id in snapshot.preempted


def _is_preemptible(snapshot: Snapshot, attempt: Attempt) -> bool:
    """Return whether it is a running job that loses nothing by being stopped."""
    is_running = attempt.phase in ("starting", "running") and not attempt.exits
    return is_running and snapshot.state.workloads.scheduling_classes[attempt.workload].resumable


def _least_needed_first(snapshot: Snapshot, attempts: Iterable[Attempt]) -> list[Attempt]:
    """Sort the attempts by the lowest priority first, and then by the latest start."""
    return sorted(
        attempts,
        key=lambda attempt: (_priority(snapshot, attempt), -(attempt.started_at or 0), attempt.id),
    )


def _priority(snapshot: Snapshot, attempt: Attempt) -> int:
    return snapshot.state.workloads[attempt.workload].job.spec.priority


def _team(snapshot: Snapshot, attempt: Attempt) -> str:
    return snapshot.state.workloads.scheduling_classes[attempt.workload].team
