"""Which of a gang's snapshots belong together."""

import json

import pytest

from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.manifests import Manifest
from burstlane.storage.trees.snapshots import member_prefix
from burstlane.supervisor.files.gangs import in_step


def history(*times):
    """Return a member's manifests, newest first, for saves at these times."""
    bodies = [
        {"at": at, "saves": number, "saved_at": at, "before_until": at - 1}
        for number, at in enumerate(times, 1)
    ]
    return [Manifest(body["saves"], 1, body) for body in reversed(bodies)]


@pytest.mark.parametrize(
    ("slow_saves", "began_at", "kept"),
    [((100,), 199, 1), ((100,), 203, 1), ((100, 203), 300, 2), ((203,), 300, 2)],
)
def test_a_save_is_kept_only_if_the_lost_member_stored_its_part(
    slow_saves, began_at, kept, tmp_path
):
    store = FolderStore(tmp_path)
    marker = json.dumps({"since": began_at}).encode()
    store.put(f"{member_prefix('checkpoints/job.0', 1)}/unsaved/1.json", marker)
    chosen = in_step(store, "checkpoints/job.0", {0: history(100, 200), 1: history(*slow_saves)})
    assert (len(chosen[0]), len(chosen[1])) == (kept, len(slow_saves))
