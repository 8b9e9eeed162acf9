"""Says which tiers bind a workload, and what it may be given in each pool. In doubt, it refuses."""

from collections.abc import Iterable

from burstlane.model.config.config import Config
from burstlane.model.tiers import OPEN
from burstlane.policy.eligibility.scheduling_class import SchedulingClass


def tiers_of(
    config: Config, scheduling_class: SchedulingClass, given: tuple[str, ...] | None = None
) -> tuple[str, ...]:
    """Return every tier that restricts the work. A place has to be inside all of them.

    `given` stands in for the datasets asked for, where some are replaced by their views.
    """
    tiers = {scheduling_class.tier or OPEN, *scheduling_class.inherited_tiers}
    if scheduling_class.datasets is None:
        tiers.update(_default_tiers(config, scheduling_class.team))
    read = (scheduling_class.datasets or ()) if given is None else given
    # Tiers are looked up anew, so that tightening one also binds what was made from its data.
    for name in with_those_inside(
        config, (*read, *scheduling_class.datasets_seen, *scheduling_class.inherited_datasets)
    ):
        dataset = config.datasets.get(name)
        # A dataset that has left the config names no known tier, so no place is inside it.
        tiers.add(dataset.tier if dataset else f"unknown dataset {name}")
    return tuple(sorted(tiers - {OPEN}))


def with_those_inside(config: Config, names: Iterable[str]) -> list[str]:
    """Return the datasets, and all that lie inside them: whoever reads one can read those too."""
    found = list(names)
    for name in found:  # The list grows as it is read.
        if name in config.datasets:
            found += [inner for inner in config.datasets[name].contains if inner not in found]
    return found


def datasets_given(config: Config, scheduling_class: SchedulingClass, pool: str) -> tuple[str, ...]:
    """Return, for each dataset asked for, the name of what the pool gets: it or its view.

    The view is given where the dataset is not at hand or may not be, so only the view has to
    travel.
    """
    given = []
    for name in scheduling_class.datasets or ():
        dataset = config.datasets.get(name)
        if dataset and dataset.view and scheduling_class.accept_views:
            at_hand = pool in dataset.copies or (config.pools[pool].owned and not dataset.copies)
            if not at_hand or config.tiers_broken([dataset.tier], pool):
                name = dataset.view
        given.append(name)
    return tuple(given)


def breaks_a_tier(config: Config, tiers: tuple[str, ...], pool: str) -> bool:
    """Return whether work in `pool` would put data outside a tier, there or on the server."""
    return bool(config.tiers_broken(tiers, pool)) or not all(
        store_is_inside(config, tier, pool) for tier in tiers
    )


def store_is_inside(config: Config, tier: str, pool: str) -> bool:
    """Return whether the server, which keeps the files of work in `pool`, is inside the tier."""
    server, home = config.server, config.home_of(pool)
    if server is None:  # Then there is no cluster, and it is on the local pools' machine.
        local = (name for name, settings in config.pools.items() if settings.is_local)
        return any(not config.tiers_broken([tier], name) for name in local)
    beside = home if config.pools[home].is_local else None
    return config.inside(tier, server.country, server.on_prem, beside)


def _default_tiers(config: Config, team: str) -> set[str]:
    """Return the tiers of a workload that does not say which datasets it reads."""
    chosen = config.teams[team].default_tier if team in config.teams else None
    # Tiers need not nest, so the strictest in use is all of them at once.
    return {chosen} if chosen else {dataset.tier for dataset in config.datasets.values()}
