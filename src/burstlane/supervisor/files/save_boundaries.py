"""These tests say whether the checkpoint folder is between saves, as its closed files show."""

import re
import stat
from collections import defaultdict
from collections.abc import Collection

from burstlane.supervisor.files import completeness
from burstlane.supervisor.files.inventory import FolderListing, Inventory, size_of

# A checkpoint is often several files, so a pause in the writing is waited for. A job may save more
# often than that, so ever shorter pauses will do. Large checkpoints get longer for both.
_QUIET_S = 0.5
_PATIENCE_S = 4
_LARGE_BYTES = 50e6
_MAX_SCALE = 6
# When the job has to stop, patience runs out this many times as fast.
HURRY = 4
# Only what was written this shortly before the newest file can be part of the same save.
_SAME_SAVE_S = 5
_MAX_INSPECTED = 200
_NUMBER = re.compile(r"\d+")


def has_paused(listing: FolderListing, changed: Collection[str], waited_s: float) -> bool:
    """Say whether the `changed` files have lain untouched for long enough."""
    statuses = [listing.made[name] for name in changed if name in listing.made]
    scale = min(max(sum(map(size_of, statuses)) / _LARGE_BYTES, 1), _MAX_SCALE)
    quiet_s = listing.at - max((status.st_ctime for status in statuses), default=0)
    return quiet_s >= _QUIET_S * scale * (1 - waited_s / (_PATIENCE_S * scale))


def cut_short(listing: FolderListing, changed: Collection[str], inventory: Inventory) -> list[str]:
    """Return the files of the last save that stop before the end that their format marks."""
    times = {
        name: listing.made[name].st_ctime
        for name in changed
        if name in listing.made and stat.S_ISREG(listing.made[name].st_mode)
    }
    newest = sorted(times, key=times.__getitem__, reverse=True)[:_MAX_INSPECTED]
    last_save = [name for name in newest if times[name] > times[newest[0]] - _SAME_SAVE_S]
    return [name for name in last_save if completeness.is_whole(inventory.path(name)) is False]


def half_filled(
    listing: FolderListing, changed: Collection[str], checkpoint_folder: str
) -> list[str]:
    """Return the folder written to last, if it has only some of the files of all those beside it.

    That is how a trainer's newest checkpoint looks between two of its files.
    """
    present = [name for name in changed if name in listing.made]
    if not present:
        return []
    newest = max(present, key=lambda name: (listing.made[name].st_ctime_ns, len(name)))
    folder = newest if stat.S_ISDIR(listing.made[newest].st_mode) else newest.rpartition("/")[0]
    if folder == checkpoint_folder:
        return []
    start = f"{folder.rpartition('/')[0]}/"
    contents: defaultdict[str, set[str]] = defaultdict(set)
    for name in listing.made:
        above, _, last = name.rpartition("/")
        if above.startswith(start) and "/" not in above[len(start) :]:
            contents[above].add(last)
    own = contents.pop(folder, set())
    # An empty one has only its number to show that it is the next of a series.
    series = _NUMBER.sub("0", folder)
    alike = [
        names
        for other, names in contents.items()
        if names & own or (not own and _NUMBER.sub("0", other) == series)
    ]
    return [folder] if alike and all(own < names for names in alike) else []
