"""This module has one member's folders and snapshots, with no job and no supervisor."""

import time

from burstlane.storage.trees.snapshots import member_prefix
from burstlane.supervisor.files.gangs import Timeline
from burstlane.supervisor.files.inventory import Inventory
from burstlane.supervisor.files.restoration import FolderRestoration
from burstlane.supervisor.files.snapshots import Snapshots
from burstlane.supervisor.workspace import Workspace


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


class Member:
    """This is an attempt's member, just after it has been given back what was saved."""

    def __init__(self, store, root, attempt, rank=0, nodes=1, code=None, checkpoint_dir=None):
        self.root, self.warnings = root / f"{attempt}.{rank}", []
        self.folder = self.root / "checkpoint"
        (self.root / "work").mkdir(parents=True)
        write(self.root / "work", code or {})
        spec = {"checkpoints": "task", "number": attempt, "rank": rank, "code": str(code)}
        spec["env"] = {"BURSTLANE_NODES": nodes}
        self.inventory = Inventory(Workspace(self.root), checkpoint_dir)
        past = FolderRestoration(store, spec, self.inventory, self.warnings.append).run()
        self.snapshots = Snapshots(
            store, member_prefix("task", rank), attempt, self.inventory, past
        )

        self.timeline = Timeline(store, member_prefix("task", rank), attempt, past.body)

    def note(self, *, has_unsaved):
        self.timeline.note(time.time(), has_unsaved=has_unsaved)
        self.timeline.publish()

    def begin(self):
        listing = self.inventory.list_folders()
        return self.snapshots.begin(listing.made, listing.deleted, [], None, lambda: None)

    def save(self, files=None, *, for_library=False, saved_at=0):
        write(self.root, files or {})
        pending = self.begin()
        pending.read(pending.unread)
        if any(name.startswith("checkpoint/") for name in files or ()):
            saved_at = time.time()
        times = self.timeline.describe(time.time(), saved_at)
        self.snapshots.commit(pending, times, for_library=for_library)
        self.timeline.committed(times)
        self.snapshots.tidy()

    def files(self):
        found = (path for path in self.root.rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_text() for path in found}
