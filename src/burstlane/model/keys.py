"""These functions say where things lie in a store.

Ids have the forms `workload`, `workload.task` and `workload.task.attempt`.
"""

from typing import Any


def code_key(digest: str) -> str:
    return f"code/{digest}.tar.gz"


def checkpoints_key(task: str) -> str:
    return f"checkpoints/{task}"


def checkpoint_copy_key(workload: str) -> str:
    """Return the key of the note that a job has been given the checkpoints it starts from."""
    return f"resumed/{workload}.json"


def outputs_key(attempt: str) -> str:
    return f"outputs/{attempt}"


def run_key(run: str) -> str:
    """Return the key under which a run on a cluster has its gate, and its members meet."""
    return f"runs/{run}"


def logs_key(workload: str) -> str:
    return f"logs/{workload}"


def log_stream(attempt: str, rank: int) -> str:
    """Return the name of one member's log, below `logs_key`."""
    return f"{attempt.partition('.')[2]}.{rank}"


def task_index(task_or_attempt: str) -> int:
    return int(task_or_attempt.split(".")[1])


def workspace_name(installation: str, task: str) -> str:
    """Return the part of a task's absolute paths that no other task of any installation has."""
    import hashlib

    return hashlib.sha256(f"{installation}\0{task}".encode()).hexdigest()[:16]


def submission_digest(body: dict[str, Any]) -> str:
    """Return the digest that a submitter's credential vouches for.

    It ties the credential to this submission, so that it can't be lent to other work.
    """
    import hashlib
    import json

    parts = [body.get(key) or None for key in ("text", "code", "environments", "idempotency_key")]
    parts += [body["overrides"]] if body.get("overrides") else []
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
