"""A member's files are restored, kept in snapshots while it runs, and stored at its end."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import MemberSpec
from burstlane.storage.store import Store, StoreFullError
from burstlane.storage.trees.snapshots import member_prefix
from burstlane.supervisor.files import capture_requests, outputs, size_limit
from burstlane.supervisor.files.cutoff import Check, run_until
from burstlane.supervisor.files.gangs import Timeline
from burstlane.supervisor.files.inventory import Inventory
from burstlane.supervisor.files.linked_files import LinkedFiles
from burstlane.supervisor.files.restoration import FolderRestoration
from burstlane.supervisor.files.snapshots import Snapshots
from burstlane.supervisor.files.store_waiter import StoreWaiter, patience_for_outputs
from burstlane.supervisor.files.watcher import SnapshotWatcher
from burstlane.supervisor.network.reports import Reporter
from burstlane.supervisor.processes import JobProcesses
from burstlane.supervisor.workspace import Workspace, WorkspaceClaim

if TYPE_CHECKING:
    from burstlane.supervisor.files.destination import OutputsBucket

Deadline = Callable[[], float | None]


class JobFiles:
    """Gives the attempt's supervisor one handle on restoring, snapshots and outputs."""

    def __init__(
        self,
        store: Store,
        spec: MemberSpec,
        claim: WorkspaceClaim,
        job: JobProcesses,
        reporter: Reporter,
        store_waiter: StoreWaiter,
        warn: Callable[[str], None],
        read_only: Sequence[str],
    ) -> None:
        """Bring back what earlier attempts made. Call once all else is in the workspace."""
        self._claim, self._store_waiter, self._warn = claim, store_waiter, warn
        workspace = claim.workspace
        inventory = Inventory(workspace, spec["checkpoint_dir"])
        past = store_waiter.wait_to(lambda: FolderRestoration(store, spec, inventory, warn).run())
        if past.snapshot.left:
            named = size_limit.some_of(past.snapshot.left)
            warn(f"{named} did not come back, for being past {size_limit.the_limit()}.")
        # Paths that the first member gave out, or that an earlier job saved, have to lead here.
        first = [Workspace.of(spec, rank=0).root] if spec["rank"] else []
        claim.stand_in_for([*first, *map(Path, past.snapshot.roots[1:])])
        prefix = member_prefix(spec["checkpoints"], spec["rank"])
        snapshots = Snapshots(store, prefix, spec["number"], inventory, past)
        timeline = Timeline(store, prefix, spec["number"], past.body)
        self._linked_files = linked_files = LinkedFiles(
            inventory, read_only, past.snapshot.elsewhere
        )
        if problem := self.missing_elsewhere():
            warn(f"Unless it makes them again, it will fail: it {problem}.")
        self.watcher = SnapshotWatcher(
            spec,
            inventory,
            snapshots,
            timeline,
            linked_files,
            job,
            reporter,
            warn,
            self._check_workspace,
        )
        capture_requests.listen(workspace.socket, self.watcher.on_request)
        self._saver = outputs.OutputSaver(store, spec, inventory, read_only)
        self._has_outputs, self._spec = False, spec
        self._destination: OutputsBucket | None = None
        self._began = time.monotonic()

    def open_destination(self, team_keys: Mapping[str, str]) -> None:
        """Check that the bucket in the workload's `outputs` can be written."""
        from burstlane.supervisor.files.destination import OutputsBucket

        self._destination = OutputsBucket(self._spec, team_keys)
        self._destination.check()

    def send_outputs(self, deadline: Deadline) -> None:
        """Send the outputs that were just stored to the workload's bucket, if it names one."""
        if self._destination:
            run_until(deadline, partial(self._destination.send, self._saver.paths()))

    def save_last_snapshot(self, code: int, deadline: Deadline, *, stopped: bool) -> None:
        try:
            run_until(deadline, lambda check: self.watcher.finish(code, check, stopped=stopped))
        except (BurstlaneError, OSError) as error:
            self._warn(f"The checkpoint could not be kept: {error}")

    def save_outputs(self, deadline: Deadline, *, succeeded: bool) -> outputs.KeptOutputs:
        """Store the outputs. Raise OutOfTimeError if not even their list could be stored."""
        saver, checkpoints = self._saver, self.watcher.checkpoints
        outage_s = patience_for_outputs(time.monotonic() - self._began, succeeded=succeeded)

        def save(check: Check) -> None:
            # An empty list keeps the last snapshot from standing in for the outputs.
            attempt = partial(saver.save, check, self.watcher.lost, even_if_empty=checkpoints)
            # A failed job's last snapshot will do, and is not worth idle GPUs to improve on.
            if succeeded or not checkpoints or saver.has_output_folder():
                return self._store_waiter.wait_to(attempt, outage_s=outage_s)
            return attempt()

        self._check_workspace()
        try:
            run_until(deadline, save)
        except StoreFullError:
            saver.take_back()
            raise
        self._has_outputs = True
        for message in outputs.messages(self._saver.kept):
            self._warn(message)
        return self._saver.kept

    def missing_elsewhere(self) -> str | None:
        """Return why the job is not whole, if files that it linked to did not come back."""
        if not (missing := self._linked_files.missing()):
            return None
        return (
            f"resumed without files that it had written outside its folders and linked into them, "
            f"such as {missing[0][-300:]!r}. Write them in its folder or in $BURSTLANE_OUTPUT_DIR"
        )

    def report_on_outputs(self) -> dict[str, int]:
        """Return the fields of the exit report that say what was stored."""
        kept = self._saver.kept
        fields = {"output_bytes": kept.uploaded_bytes}
        return fields | ({"output_files": kept.files} if self._has_outputs else {})

    def _check_workspace(self) -> None:
        if not self._claim.is_held():
            raise BurstlaneError("its folders are gone, or a later attempt has taken them over")
