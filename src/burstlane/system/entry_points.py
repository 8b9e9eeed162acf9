"""Finds one entry point, if possible without reading the list of every installed package."""

from importlib.metadata import EntryPoint, distributions, entry_points


def find_entry_point(group: str, name: str) -> EntryPoint | None:
    """Return the entry point, or None. For a group `a.b`, the package `a` is asked first."""
    for package in distributions(name=group.partition(".")[0]):
        for own in package.entry_points.select(group=group, name=name):
            return own
    return next(iter(entry_points(group=group, name=name)), None)
