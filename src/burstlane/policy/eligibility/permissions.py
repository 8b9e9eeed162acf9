"""Says which teams may read a dataset, and whose work may run as the server's own user."""

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from burstlane.model.config.config import Config
from burstlane.policy.eligibility.residency import with_those_inside
from burstlane.policy.eligibility.scheduling_class import SchedulingClass


def may_read(config: Config, team: str, dataset: str) -> bool:
    """Return whether the team may read the dataset.

    A view that names no teams of its own is open only to those that may read its originals.
    """
    waiting, seen = [dataset], {dataset}
    while waiting:
        name = waiting.pop()
        named = config.datasets[name].teams if name in config.datasets else None
        if named is None:
            originals = {
                original for original, other in config.datasets.items() if other.view == name
            } - seen
            waiting += originals
            seen |= originals
        elif team not in named:
            return False
    return True


def closed_to(config: Config, team: str, datasets: Iterable[str]) -> str | None:
    """Return the first of the datasets that the team may not read, if any."""
    return next((name for name in datasets if not may_read(config, team, name)), None)


def access_refusal(
    config: Config, scheduling_class: SchedulingClass, pool: str, given: tuple[str, ...]
) -> str | None:
    """Return why the work may not run in the pool, where it would be `given` these datasets."""
    read = (
        *(scheduling_class.datasets or ()),
        *given,
        *scheduling_class.datasets_seen,
        *scheduling_class.inherited_datasets,
    )
    reached = (*with_those_inside(config, read), *datasets_under(config, scheduling_class.paths))
    if closed := closed_to(config, scheduling_class.team, reached):
        return f"dataset {closed} is not open to team {scheduling_class.team}"
    home = config.engine_pool(pool)
    runner = config.pools[home]
    if (
        not scheduling_class.trusted
        and config.runs_on_server(pool)
        and not runner.isolates_attempts
    ):
        fix = f"set `isolation` on pool {home}" if runner.owned else "use another pool"
        return f"it would run as the server's own user, which only an admin may; {fix}"
    return None


def datasets_under(config: Config, paths: tuple[str, ...]) -> Iterator[str]:
    """Yield the datasets that a workload's `paths` would expose, in whole or in part."""
    for path in map(PurePosixPath, paths):
        for name, dataset in config.datasets.items():
            copies = map(PurePosixPath, dataset.copies.values())
            if any(path.is_relative_to(copy) or copy.is_relative_to(path) for copy in copies):
                yield name
