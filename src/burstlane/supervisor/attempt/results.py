"""How each member of an attempt ended, kept in the store, where it outlives engine and database."""

import json
from collections import defaultdict
from typing import Any, TypedDict

from burstlane.model import keys
from burstlane.model.wire.nodes import MemberSpec
from burstlane.storage.store import Store

RESULTS = "results"


class Result(TypedDict):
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
    env = spec["env"]
    last = {it["kind"]: it for it in reports if it["kind"] != "warning"}
    result = Result(
        pool=env.get("BURSTLANE_POOL", ""),
        market=env.get("BURSTLANE_MARKET", "owned"),
        node=spec["node"],
        members=int(env.get("BURSTLANE_NODES", 1)),
        gpus=len([it for it in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if it]),
        reports=sorted(last.values(), key=lambda it: it["number"]),
    )
    store.put(result_key(spec["attempt"], spec["rank"]), json.dumps(result).encode())


def read_results(store: Store, workload: str) -> dict[str, dict[int, Result]]:
    """By attempt and rank."""
    found: defaultdict[str, dict[int, Result]] = defaultdict(dict)
    for entry in store.list(f"{RESULTS}/{workload}"):
        attempt, _, rank = entry.key.rpartition("/")[2].rpartition(".")
        found[f"{workload}.{attempt}"][int(rank)] = json.loads(store.get(entry.key))
    return dict(found)
