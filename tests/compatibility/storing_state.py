"""Writes a database with a fact on every topic into `stored/state/`, for later versions to open.

    python -m tests.compatibility.storing_state NAME

The real controller writes it, on a virtual clock with pretend engines and clouds. It is caught
with rented nodes, a ticket, standing alerts and a closed month. Run it when a topic is added.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from sqlalchemy import select

from burstlane.books import statements
from burstlane.books.reader import Books
from burstlane.db import queries, tables
from burstlane.db.backup import write_backup
from burstlane.db.books import alerts
from burstlane.db.location import locate
from burstlane.model import events
from burstlane.model.config.stores import BucketLocation
from burstlane.model.events import (
    MemberMeasured,
    PathChecked,
    ReplicaReady,
    RequestsServed,
    ServedLine,
    SpendFound,
    StoresLocated,
)
from burstlane.model.native import ObservedSum, WouldBurst
from burstlane.model.workload.routine import JobSchedule, ScheduleSet
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.state import topics
from burstlane.policy.transitions.native_jobs import name_key
from tests.support.clusters import ClusterSimulation, cluster
from tests.support.policy import HOUR, burst, home, offer
from tests.support.serving import gateway_report

STORED_STATES = Path(__file__).with_name("stored") / "state"
CLOSED_MONTH = "2026-01"
CONFIG = {
    "pools": {
        "home": cluster(gpu_hour_cost=1),
        "annex": cluster(),
        "lab": home(gpus="H100:3", gpu_hour_cost=2),
        "london": burst(offer(gpus="L4:1"), joins="lab", boot_time=20, egress_per_gb=0.09),
        "oslo": burst(offer(gpus="T4:1"), joins="lab", country="NO"),
        "paris": burst(offer(gpus="A10:1", spot_capacity=0), joins="lab", country="FR"),
    },
    "teams": {"vision": {"budget": 500}, "speech": {}, "legacy": {"mode": "observe"}},
    "datasets": {"claims": {"tier": "open", "size": "1GB", "copies": {"lab": "/data/claims"}}},
    "links": {"nfs": {"bandwidth": "10GB/s", "serving": "40%"}},
}


def what_users_see(world):
    """The closed month's statement, and the alerts."""
    with world.database.reading() as connection:
        books = Books(connection, world.controller.state.fleet, world.clock.now())
        statement = statements.statement_view(statements.statement_of(books, CLOSED_MONTH), "USD")
        return json.loads(json.dumps([statement, alerts.newest(connection, None, 100)]))


def _spend_and_close_a_month(world):
    world.submit("january", takes=60, team="vision", gpus="L4:1", datasets=["claims"])
    world.run(1000, tick=20)
    world.clock.elapsed += 32 * 24 * HOUR
    world.run()
    with world.database.writing() as connection:
        books = Books(connection, world.controller.state.fleet, world.clock.now())
        closing = statements.prepare_closing(books, CLOSED_MONTH, statements.Invoice())
        statements.close(connection, closing, world.clock.now(), "root")


def _use_the_clouds(world):
    world.submit("spot", 99 * HOUR, "vision", gpus="L4:1", checkpoint="auto", datasets=["claims"])
    for _ in range(12):  # Far more reclaims than the pool's assumed rate.
        world.run(200, tick=20)
        _checkpoint(world, "spot")
        for machine in world.cloud.live():
            world.cloud.terminate(machine.id, "reclaimed")
    world.submit("steady", 99 * HOUR, "vision", gpus="L4:1", checkpoint="auto", market="on-demand")
    world.clouds["oslo"].never_joins = True
    world.submit("stuck", team="speech", gpus="T4:1")
    world.run(2000, tick=20)
    attempt = _checkpoint(world, "steady")
    world.tell(MemberMeasured, attempt, 0, 60, 0.0, 0.0)
    world.tell(SpendFound, "london", "vm-stray", "vision", 1_000_000, world.clock.now() - 60)
    world.tell(StoresLocated, {"s3://bucket": BucketLocation("eu-west-2", "GB")})
    world.tell(PathChecked, "egress", ("oslo",), "a node reached the internet", "root")


def _checkpoint(world, workload):
    attempt = world.attempts(workload)[-1].id
    world.inbox.append([events.Checkpointed(world.clock.now(), attempt, size=10**9)])
    world.run()
    return attempt


def _fill_the_clusters(world):
    for engine in world.clusters.values():
        engine.submit("theirs", takes=99 * HOUR, team="legacy")
    world.cluster.submit("waiting", takes=HOUR, team="legacy")
    world.cluster.submit("marked", 1, HOUR, team="speech", keys={}, held=True)
    world.run(10)
    world.submit("queued", team="vision", gpus="A100:1")
    world.run(120, tick=20)
    world.clusters["annex"].down = True
    world.run(120, tick=20)


def _serve_and_queue_at_the_lab(world):
    keys = {"kind": "service", "run": "inf", "gpus": "H100:1", "slo": {"p95": "2s"}}
    job = events.Submission(
        "chat", "chat", "speech", WorkloadSpec.model_validate(keys), world.clock.now()
    )
    world.tell(events.Submitted, job)
    world.submit("running", HOUR, "speech", gpus="H100:1", duration="1h")
    world.run(10)
    world.submit("wide", HOUR, "speech", gpus="H100:2", duration="1h")
    world.submit("narrow", 9 * HOUR, "speech", gpus="H100:1", duration="9h")
    world.tell(ReplicaReady, world.attempts("chat")[0].id, "http://127.0.0.1:1")
    world.tell(RequestsServed, "batch-1", (ServedLine("chat", "lab", 10, 1000),))
    for _ in range(8):
        world.run(5)
        route = world.controller.state.facts[topics.GATEWAY_ROUTES].values["chat"]["route"]
        world.controller.replica_monitor.hear(gateway_report(route, 5, demand=4, request_s=3))
    world.run(5)


def _remember_the_rest(world):
    """Set by hand the facts that only a real bucket, hub or Slurm would bring about."""
    facts, now = world.controller.state.facts, world.clock.now()
    facts[topics.INPUT_COPIES].set("london/london-1 vision 4f0c", now)
    facts[topics.SENT_OUTPUTS].set("s3://bucket/train", (["open"], ["claims"]))
    facts[topics.KEPT_HOME].set(name_key("home", "ada", "train"), (now, "it failed when rented"))
    facts[topics.WOULD_BURST].set("home/7", WouldBurst("legacy", 1_000_000, 120.0, now + 120))
    facts[topics.OBSERVED_SUMS].set("legacy/2026-02", ObservedSum(jobs=1, cost=500_000))
    request = json.dumps({"workloads": [{"run": "true", "cron": "0 2 * * *"}]})
    nightly = JobSchedule(
        "nightly", "vision", "0 2 * * *", request, (), "root", None, None, now, now
    )
    world.tell(ScheduleSet, nightly)


def _write(folder):
    world = ClusterSimulation(folder, **CONFIG)
    world.run()
    _spend_and_close_a_month(world)
    _use_the_clouds(world)
    _fill_the_clusters(world)
    _serve_and_queue_at_the_lab(world)
    _remember_the_rest(world)
    world.submit("sold-out", team="vision", gpus="A10:1", market="spot")
    world.run(5)
    world.tell(events.CancelRequested, "stuck")  # It is left unread.
    with world.database.reading() as connection:
        facts = {topic: {} for topic in topics.BY_STORED_NAME}
        for row in connection.execute(select(tables.facts)):
            facts[row.topic][row.key] = json.loads(row.value)
        nodes = [node.id for node in queries.live_nodes(connection)]
    if empty := [topic for topic, values in facts.items() if not values]:
        raise SystemExit(f"Nothing was stored under {empty}. Add to the story.")
    expected = {"elapsed": world.clock.elapsed, "facts": facts, "nodes": nodes}
    expected |= {"seen": what_users_see(world), "booked": world.booked()}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1))
    write_backup(locate(world.home), folder / "backup.jsonl.gz")
    world.database.close()


def _anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    if (archive := STORED_STATES / f"{sys.argv[1]}.tar.xz").exists():
        raise SystemExit(f"{archive.name} is there already, and has to stay. Choose another name.")
    with tempfile.TemporaryDirectory() as scratch:
        _write(Path(scratch))
        STORED_STATES.mkdir(exist_ok=True)
        with tarfile.open(archive, "x:xz") as tar:
            tar.add(scratch, ".", filter=_anonymous)
