"""This module prints the report of `doctor`, in a form that is fit to paste into a bug report."""

import re
import textwrap
from dataclasses import dataclass, replace

from burstlane.cli.commands.admin.doctor.redaction import redact
from burstlane.cli.output import plain
from burstlane.model.api.doctor import CheckView, SetupView

_MARKS = {"ok": "ok  ", "skipped": "skip", "warning": "WARN", "failure": "FAIL"}
_WIDTH = 100
_BOOT_LOG_LINES = 60
_LONGEST_LINE = 300
_SERIAL_LOG = "the cloud's serial log ends with:"
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass(frozen=True)
class DoctorReport:
    """The report holds the findings, the setup that they were made on, and any boot logs."""

    findings: list[CheckView]
    closed: list[str]  # the pools that take no restricted data
    setup: SetupView
    boot_logs: dict[str, str]  # of the nodes that failed to start

    @property
    def passed(self) -> bool:
        return all(found["level"] != "failure" for found in self.findings)

    def redacted(self) -> "DoctorReport":
        """Return a copy without secrets, account ids or public addresses."""
        private = self.setup["private"]
        findings = [found.copy() for found in self.findings]
        for found in findings:
            found["detail"] = redact(found["detail"], private)
            found["fix"] = redact(found["fix"], private)
        logs = {node: redact(log, private) for node, log in self.boot_logs.items()}
        return replace(self, findings=findings, boot_logs=logs)

    def as_json(self) -> dict[str, object]:
        return {
            "ok": self.passed,
            "versions": self.setup["versions"],
            "pools": self.setup["pools"],
            "findings": self.findings,
            "boot_logs": self.boot_logs,
            "closed_to_restricted_data": self.closed,
        }

    def print(self) -> None:
        """Print the setup, the findings by who has to act, the boot logs and the totals."""
        versions = self.setup["versions"].items()
        print(_wrapped(", ".join(f"{name} {version}" for name, version in versions)))
        for pool, keys in self.setup["pools"].items():
            settings = " ".join(f"{key}={value}" for key, value in keys.items())
            print(_wrapped(f"Pool {pool}: {settings}"))
        self._print_findings()
        for node, log in self.boot_logs.items():
            print(f"\nThe end of the boot log of {plain(node)}")
            for line in _ends_of(log):
                print(f"  {plain(line)[:_LONGEST_LINE]}")
        counts = {
            level: sum(found["level"] == level for found in self.findings) for level in _MARKS
        }
        print(
            "\n{ok} passed, {failure} failed, {warning} warned, {skipped} skipped.".format(**counts)
        )
        if self.closed:
            print(f"Closed to restricted data until their checks pass: {', '.join(self.closed)}.")
        if any(re.search(r"<[a-z._]+>", found["fix"]) for found in self.findings):
            print("Ids are hidden. `burstlane doctor --no-jobs --show-ids` gives each fix in full.")

    def _print_findings(self) -> None:
        names = [" ".join(filter(None, (found["pool"], found["check"]))) for found in self.findings]
        width, group = max(map(len, names)), None
        for name, found in zip(names, self.findings, strict=True):
            if found["group"] != group:
                group = found["group"]
                print(f"\nFor the {group} team")
            head = f"  {_MARKS[found['level']]}  {name:<{width}} {found['seconds']:>6.1f}s  "
            print(plain(head + found["detail"]))
            if found["fix"]:
                print(plain(f"{'':<{len(head)}}Fix: {found['fix']}"))


def _wrapped(text: str) -> str:
    return textwrap.fill(plain(text), _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _ends_of(log: str) -> list[str]:
    """Return the last lines of the node's own log, and of the serial log that follows it."""
    own, heading, serial = _COLOURS.sub("", log).partition(_SERIAL_LOG)
    parts = (own + heading, serial.strip())
    return [line for part in parts for line in part.splitlines()[-_BOOT_LOG_LINES:]]
