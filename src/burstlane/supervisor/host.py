"""The one-machine engine starts, watches and clears away the members on one node.

The local engine uses it for this machine and for sandbox nodes, and a direct node for itself.
"""

import shutil
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from burstlane.model.wire.nodes import MemberSpec, StopReason
from burstlane.supervisor import processes, workspace
from burstlane.supervisor.folders import MemberFolder, NodeFolder
from burstlane.supervisor.network.ports import free_port
from burstlane.system.detached import Launch
from burstlane.system.json_files import read_json, write_json

_STRAY_GRACE_S = 30


def member_name(run_key: str, rank: int) -> str:
    """Return the name of a member's folder on its node."""
    return f"{run_key}.{rank}"


class Host:
    """Runs the supervisors of one node's members, each in a folder under `path`.

    With `other_user`, they run as another user than this process, which is root.
    """

    def __init__(self, path: Path, *, other_user: bool = False) -> None:
        self.path, self._other_user = path, other_user
        self._strays: set[str] = set()

    def member(self, name: str) -> MemberFolder:
        return MemberFolder(self.path / name)

    @property
    def is_empty(self) -> bool:
        return not any(NodeFolder(self.path).members())

    def meeting(self, first_member: str, address: str) -> dict[str, str]:
        """Return the variables that say where a gang meets. A repeated start gets the same."""
        spec = read_json(self.member(first_member).path / "spec.json")
        port = spec["env"]["MASTER_PORT"] if spec else str(free_port(address))
        meeting = {"MASTER_ADDR": address, "MASTER_PORT": port}
        return meeting | {f"PET_{name}": value for name, value in meeting.items()}

    def start(
        self, name: str, spec: MemberSpec, meeting: Mapping[str, str], launch: Launch
    ) -> None:
        """Start the member's supervisor, unless that has been done."""
        folder = self._make_folder(name)
        write_json(
            folder.path / "spec.json",
            spec | {"env": spec["env"] | dict(meeting)},
            replace=False,
            mode=0o644 if self._other_user else 0o600,
        )
        try:
            folder.launch_once(launch)
        except OSError as error:
            # It is then found lost, which is counted, rather than tried again for ever.
            (folder.path / "errors").write_text(f"the supervisor could not start: {error}")

    def stop(self, name: str, reason: StopReason, grace_s: float) -> None:
        self._make_folder(name).request_stop(reason, grace_s)

    def last_reports(self, name: str) -> list[dict[str, Any]] | None:
        """Return the reports of a member that has ended, or None while it runs.

        If its supervisor died first, its command is killed, so that the task never runs twice.
        """
        folder = self.member(name)
        if folder.alive:
            return None
        reports = folder.reports()
        if reports and reports[-1]["kind"] == "exit":
            return reports
        if self._other_user:  # The job could have written any process's number there.
            (folder.path / "sessions").unlink(missing_ok=True)
        processes.kill_all(folder.path)
        (folder.path / "sessions").unlink(missing_ok=True)
        request = folder.stop_request()
        last = {"number": len(reports) + 1, "at": time.time(), "kind": "exit"}
        cause = {"stopped": request[0] if request else "lost", "error": folder.last_error()}
        return [*reports, last | cause]

    def tidy(self, live: Collection[str]) -> None:
        """Stop and remove the members that are not `live`, and were not at the last call either."""
        present = {folder.path.name for folder in NodeFolder(self.path).members()}
        suspects, self._strays = self._strays, present.difference(live)
        for name in suspects & self._strays:
            if self.last_reports(name) is None:
                self.stop(name, "cancelled", _STRAY_GRACE_S)
            else:
                shutil.rmtree(self.member(name).path, ignore_errors=True)
                workspace.sweep()

    def _make_folder(self, name: str) -> MemberFolder:
        folder = self.member(name)
        folder.path.mkdir(parents=True, exist_ok=True)
        if self._other_user:
            # As in /tmp, the job can't replace root's files, and root follows none of its links.
            folder.path.chmod(0o1777)
        return folder
