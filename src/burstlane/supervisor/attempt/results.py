"""Each member's result is kept in the store, where it outlives the engine and the database."""

import json
from collections import defaultdict
from typing import Any, TypedDict

from burstlane.model import keys
from burstlane.model.wire.nodes import MemberSpec
from burstlane.storage.store import Store

RESULTS = "results"


class Result(TypedDict):
    """Says where one member ran and how it ended."""

    pool: str
    market: Any
    node: str
    members: int
    gpus: int
    # Its start, its last checkpoint and its exit, as they were reported.
    reports: list[dict[str, Any]]


def result_key(attempt: str, rank: int) -> str:
    return f"{RESULTS}/{attempt.partition('.')[0]}/{keys.log_stream(attempt, rank)}"


def save_result(store: Store, spec: MemberSpec, reports: list[dict[str, Any]]) -> None:
    """Store a member's result, with its latest report of each kind but warnings."""
    env = spec["env"]
    last = {report["kind"]: report for report in reports if report["kind"] != "warning"}
    result = Result(
        pool=env.get("BURSTLANE_POOL", ""),
        market=env.get("BURSTLANE_MARKET", "owned"),
        node=spec["node"],
        members=int(env.get("BURSTLANE_NODES", 1)),
        gpus=len([device for device in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if device]),
        reports=sorted(last.values(), key=lambda report: report["number"]),
    )
    store.put(result_key(spec["attempt"], spec["rank"]), json.dumps(result).encode())


def read_results(store: Store, workload: str) -> dict[str, dict[int, Result]]:
    """Return a workload's results, by attempt and then by rank."""
    found: defaultdict[str, dict[int, Result]] = defaultdict(dict)
    for entry in store.list(f"{RESULTS}/{workload}"):
        attempt, _, rank = entry.key.rpartition("/")[2].rpartition(".")
        found[f"{workload}.{attempt}"][int(rank)] = json.loads(store.get(entry.key))
    return dict(found)
