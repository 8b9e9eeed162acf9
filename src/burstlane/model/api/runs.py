"""These are the API's replies about what a run was, how its trials did, and what recurs."""

import json
from collections.abc import Sequence
from typing import Any

from typing_extensions import TypedDict

from burstlane.model.units import format_size


class TrialView(TypedDict):
    """This is one row of a job's table of trials. Each task has one."""

    task: int
    values: dict[str, str]
    shard: int | None  # None unless the job has `shards`
    state: str  # queued, starting, running, stopping, succeeded, failed or cancelled
    attempts: int
    seconds: float  # for which its attempts have run
    cost: str
    # The numbers in its metrics.json. Those in nested objects have names like `eval.loss`.
    metrics: dict[str, float]
    # Why its metrics.json could not be read, if it has one.
    problem: str | None


class TrialsView(TypedDict):
    """This is one page of a job's table of trials, in the order of the tasks."""

    id: str
    name: str
    currency: str
    tasks: int  # in the whole job
    trials: list[TrialView]


class InputView(TypedDict):
    """This shows an input as it was when the workload was accepted."""

    name: str
    url: str
    size: int
    version: str  # a hub's commit, or a digest of a bucket's listing


class GitView(TypedDict):
    """This names the commit that the sent folder was at."""

    commit: str
    branch: str | None
    dirty: bool  # whether the folder differed from that commit


class RunRecordView(TypedDict):
    """This is what a workload was run with. It never changes."""

    id: str
    name: str
    team: str
    submitted: str | None
    submitted_by: str | None
    schedule: str | None  # the name of the schedule that submitted it
    command: str
    env: dict[str, str]
    secrets: list[str]  # only their names
    sweep: dict[str, list[str]]
    trials: list[dict[str, str]]
    image: str | None
    requirements: list[str]
    git: GitView | None
    code: str | None  # the SHA-256 of the folder's archive
    inputs: list[InputView]
    outputs_url: str | None  # where its outputs are sent
    overrides: dict[str, Any]  # the keys that options set
    spec: dict[str, Any]  # every key that is not at its default


class ScheduleView(TypedDict):
    """This shows a schedule. One that has stopped has no `next`."""

    name: str
    team: str
    cron: str
    time_zone: str
    owner: str
    next: str | None
    last_run: list[str]  # ids
    note: str | None


class QuoteView(TypedDict):
    """This is what all of a job's tasks are expected to cost, if it were submitted now."""

    cost: str
    # The part of `cost` that is added to a bill. The rest is what owned GPUs are charged at.
    billed: str
    tasks: int
    rented_tasks: int
    # What it would add to the bill if every task were rented, where that is possible.
    if_all_rented: str | None
    task_seconds: float
    is_duration_known: bool


def record_lines(record: RunRecordView) -> dict[str, list[str]]:
    """Put a run's record into lines under labels. A label with nothing to show is left out."""
    git, by = record["git"], record["submitted_by"] or "nobody known"
    by += f", by the schedule {record['schedule']}" if record["schedule"] else ""
    commit = None
    if git:
        commit = git["commit"] + (f" on {git['branch']}" if git["branch"] else "")
        commit += ", with changes" if git["dirty"] else ""
    lines: dict[str, Sequence[str | None]] = {
        "Workload": [f"{record['name']} ({record['id']}) of team {record['team']}"],
        "Submitted": [f"{record['submitted']} by {by}"],
        "Command": record["command"].splitlines(),
        "Variables": [f"{name}={value}" for name, value in record["env"].items()],
        "Secrets": record["secrets"],
        "Sweep": [f"{name}: {', '.join(values)}" for name, values in record["sweep"].items()],
        "Trials": [" ".join(map("=".join, values.items())) for values in record["trials"]],
        "Image": [record["image"]],
        "Requirements": record["requirements"],
        "Commit": [commit],
        "Code": [record["code"] and f"sha256:{record['code']}"],
        "Inputs": [
            f"{found['name']}: {found['url']} at {found['version']} ({format_size(found['size'])})"
            for found in record["inputs"]
        ],
        "Outputs to": [record["outputs_url"]],
        "Options": [f"{key}={json.dumps(value)}" for key, value in record["overrides"].items()],
    }
    return {label: list(filter(None, texts)) for label, texts in lines.items() if any(texts)}
