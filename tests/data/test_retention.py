"""These tests cover what `retention` deletes, what it never does, and what users are then told."""

import os
import shutil
import sqlite3
from contextlib import closing, suppress

import pytest
from sqlalchemy import select

from burstlane.books import costs, statements
from burstlane.books.reader import Books
from burstlane.control.stores.pool_stores import Stores
from burstlane.db import queries, tables
from burstlane.db.books import audit_log
from burstlane.db.database import DeposedError
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError, NotFoundError
from burstlane.model.units import HOUR
from burstlane.model.yaml.documents import only_tree, validate
from burstlane.operations.data import retention as expiring
from burstlane.policy.state import topics
from burstlane.storage.store import StorageError
from tests.support.live import until
from tests.support.policy import burst, home
from tests.support.s3 import s3_location, s3_port  # noqa: F401
from tests.support.simulated import Simulation

DAY = 24 * HOUR
PARTS = {"logs", "checkpoints", "outputs"}


class Aging(Simulation):
    """Every job bursts, and nothing but its files is pretended."""

    def __init__(self, folder, retention, **london):
        pools = {"home": home(gpus=0), "london": burst(idle_timeout=1, **london)}
        super().__init__(folder, pools=pools, retention=retention)
        self.stores = Stores(self.config, self.home)
        self.expirer = expiring.Expirer(
            self.database, lambda function: function(self.controller), self.clock
        )

    def finish(self, name, store=None, **spec):
        self.submit(name, takes=60, **spec)
        self.run(120, tick=30)
        assert self.workload(name).state == "succeeded"
        for key in (f"logs/{name}/0.1.0/0", f"checkpoints/{name}.0/a", f"outputs/{name}.0.1/a/b"):
            (store or self.stores.base).put(key, b"data")

    def age(self, seconds=0):
        self.clock.elapsed += seconds
        self.expirer.run_round(self.stores)

    def kept(self, name, store=None):
        found = (entry.key.split("/") for entry in (store or self.stores.base).list())
        return {part for part, whose, *_ in found if whose.partition(".")[0] == name} & PARTS

    def listed(self):
        with self.database.reading() as connection:
            return [
                workload.job.name for workload in queries.list_workloads(connection, True, 99, None)
            ]

    def expiries(self):
        with self.database.reading() as connection:
            return [row["message"] for row in audit_log.page(connection, 0, 99, action="expire")]


def test_by_default_nothing_is_deleted(tmp_path):
    world = Aging(tmp_path, {})
    world.finish("old")
    world.age(3650 * DAY)
    assert world.kept("old") == PARTS and world.listed() == ["old"] and not world.expiries()


def test_each_part_goes_in_its_time_and_the_books_stay(tmp_path, location, monkeypatch):
    if isinstance(location, str):
        monkeypatch.setenv("BURSTLANE_DATABASE_URL", location)
    world = Aging(tmp_path, {"checkpoints": "1d", "logs": "2d", "workloads": "3d"})
    world.finish("old", env={"PASSWORD": "hunter2"})
    world.clock.elapsed += 2 * DAY
    world.finish("older")  # One id begins with the other.
    world.stores.base.put("code/shared.tar.gz", b"code")
    now = world.clock.now()

    def the_books():
        with world.database.reading() as connection:
            books = Books(connection, world.controller.state.fleet, now, None)
            rows = connection.execute(select(tables.ledger)).all()
            by_workload = costs.breakdown(books, None, ["workload"], 10)
            return rows, by_workload, statements.statement_of(books, "2026-01")

    before, audit = the_books(), world.audit()
    world.age()
    assert world.kept("old") == {"outputs"} and world.kept("older") == PARTS
    assert world.attempts("old")

    world.age(DAY)
    assert world.kept("old") == set() and world.kept("older") == {"logs", "outputs"}
    assert not list(world.stores.base.root.glob("*/old.*")) and not world.attempts("old")
    assert world.listed() == ["older"] and "hunter2" not in repr(world.workload("old"))
    assert world.stores.base.exists("code/shared.tar.gz")
    assert the_books() == before and len(before[1]) > 1

    world.age()
    assert world.audit()[: len(audit)] == audit
    assert sorted(world.audit()[len(audit) :]) == [
        "old expired",
        "the checkpoints of older expired",
        "the logs and checkpoints of old expired",
    ]


@pytest.mark.parametrize("read_yet", [True, False])
def test_outputs_stay_until_the_work_that_reads_them_has_ended(tmp_path, read_yet):
    world = Aging(tmp_path, {"workloads": "1d"})
    world.finish("first")
    world.clock.elapsed += 2 * DAY
    world.submit("second", takes=60, after=["first"])
    if read_yet:
        world.run()

    world.age()
    assert world.kept("first") == {"outputs"} and world.attempts("first")

    world.run(120, tick=30)
    world.age()
    assert world.kept("first") == set() and world.listed() == ["second"]


def test_a_job_that_is_accepted_as_its_input_expires_fails_and_says_why(tmp_path):
    world = Aging(tmp_path, {"outputs": "1d"})
    world.finish("first")
    world.age(DAY)
    world.submit("second", after=["first"])
    world.run(60, tick=30)

    assert world.workload("second").state == "failed"
    assert "The outputs of first expired on 2026-01-02" in world.workload("second").message


@pytest.mark.parametrize("failure", [StorageError("away"), KeyboardInterrupt()])
def test_a_deletion_that_was_cut_short_is_finished_later(tmp_path, monkeypatch, failure):
    def only_the_logs(store, key, delete=expiring._delete_folder):
        if not key.startswith("logs/"):
            raise failure
        delete(store, key)

    world = Aging(tmp_path, {"workloads": "1d"})
    world.finish("old")
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(expiring, "_delete_folder", only_the_logs)
        world.age(DAY)
    assert world.kept("old") >= {"checkpoints", "outputs"} and world.listed() == []

    world.restart()
    world.age()
    assert world.kept("old") == set() and world.expiries() == ["old expired"]


def test_only_a_leader_that_acts_deletes(tmp_path):
    world = Aging(tmp_path, {"workloads": "1d"})
    world.finish("old")
    world.controller.state.facts[topics.RECOVERY].set("paused", {"taken_at": 1})
    world.age(DAY)

    world.restart()
    world.database.take_lead()
    with pytest.raises(DeposedError):
        world.age()
    world.controller.stand_by()
    world.age()
    assert world.kept("old") == PARTS and not world.expiries()


def test_a_clock_that_is_set_forward_ages_nothing(tmp_path):
    world = Aging(tmp_path, {"workloads": "30d"})
    world.finish("recent")
    world.clock.jump = 365 * DAY
    world.age()
    assert world.kept("recent") == PARTS


def test_a_link_that_a_job_left_is_not_followed(tmp_path):
    (precious := tmp_path / "precious").mkdir()
    (precious / "file").touch()
    world = Aging(tmp_path, {"workloads": "1d"})
    world.finish("old")
    root = world.stores.base.root
    (root / "outputs/old.0.1/link").symlink_to(precious)
    shutil.rmtree(root / "logs/old")
    (root / "logs/old").symlink_to(precious)

    world.age(DAY)
    assert not list(root.glob("*/old*/*")) and (precious / "file").exists()


def test_a_live_service_loses_only_the_logs_of_replicas_that_ended_long_ago(tmp_path):
    world = Aging(tmp_path, {"logs": "1d"})
    world.submit("chat", takes=9 * DAY, kind="service", replicas={"min": 1, "max": 1})
    world.run(60, tick=30)
    world.cloud.terminate(world.attempts("chat")[0].slots[0].node, "lost")
    world.run(300, tick=30)
    ended, running = (
        f"logs/chat/{attempt.id.partition('.')[2]}.0/0" for attempt in world.attempts("chat")
    )
    for key in (ended, running):
        world.stores.base.put(key, b"data")

    world.age(DAY / 2)
    assert world.stores.base.exists(ended)
    world.age(DAY)
    world.age()
    assert [entry.key for entry in world.stores.base.list("logs")] == [running]
    assert world.expiries() == ["1 of the logs of chat's ended replicas expired"]


@pytest.mark.cloud
def test_a_pools_own_bucket_is_cleared_too(tmp_path, s3_location):  # noqa: F811
    store = {"url": s3_location, "endpoint": os.environ["AWS_ENDPOINT_URL"], "country": "GB"}
    world = Aging(tmp_path, {"workloads": "1d"}, store=store)
    bucket = world.stores.of_pool("london")
    world.finish("old", bucket)
    world.clock.elapsed += DAY
    world.finish("older", bucket)

    world.age()
    assert world.kept("old", bucket) == set() and world.kept("older", bucket) == PARTS


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("{logs: 30}", "retention.logs: this is 30s, and the least is 1d"),
        ("{logs: 9d, workloads: 2d}", "retention.logs: a workload's logs go with it"),
    ],
)
def test_a_period_that_cannot_be_meant_is_refused(section, words):
    with pytest.raises(InputError, match=words):
        validate(Config, only_tree(f"retention: {section}", "burstlane.yaml"), None)


def test_those_who_ask_for_what_has_expired_are_told_so(live):
    pools = {"home": home(gpu_hour_cost=3600)}
    live.up(pools=pools)
    live.wait(live.submit("old", "echo hello | tee $BURSTLANE_OUTPUT_DIR/a", gpus=1))
    cost, head = live.client.cost("all")["by_team"], live.command("audit", "head").stdout.strip()
    with closing(sqlite3.connect(live.home / "burstlane.db")) as database, database:
        database.execute("UPDATE workloads SET ended_at = ended_at - ?", [2 * DAY])

    live.up(pools=pools, retention=dict.fromkeys(PARTS, "1d"))
    until(lambda: not list(live.home.glob("store/outputs/*")))
    for part, ask in [
        ("logs", lambda: live.log("old")),
        ("outputs", lambda: live.client.outputs("old", live.folder / "outputs")),
        ("outputs", lambda: live.submit("later", "true", after=["old"])),
    ]:
        with pytest.raises(InputError, match=f"The {part} of old expired on .* `retention`"):
            ask()
    assert "checkpoints of old expired" in live.command("checkpoints", "ls", "old", expect=2).stderr

    live.up(pools=pools, retention={"workloads": "1d"})
    until(lambda: not live.client.workloads(ended_too=True))
    for ask in (live.client.workload, live.client.why, live.client.cancel):
        with pytest.raises(NotFoundError, match=r"^old expired on"):
            ask("old")
    assert live.client.cost("all")["by_team"] == cost
    assert [row["action"] for row in live.client.audit(workload="old")][-2:] == ["expire"] * 2
    live.command("audit", "verify", "--head", head)
