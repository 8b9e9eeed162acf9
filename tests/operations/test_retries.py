"""These tests cover going on from an earlier job, through crashes, retention and stores that
fail.
"""

import json

import pytest

from burstlane.control.stores.pool_stores import Stores
from burstlane.model import events
from burstlane.model.errors import InputError
from burstlane.operations.data import retention
from burstlane.operations.intake.retries import Inheritor, Retry
from burstlane.operations.intake.submissions import Code, make_jobs, read_stages, stage_to_retry
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.manifests import ManifestLog
from burstlane.storage.store import StorageError
from tests.support.policy import HOUR, burst, home
from tests.support.simulated import Simulation

DAY = 24 * HOUR


class World(Simulation):
    """Jobs are taken in as the API does, and are known by the ids that the test gives them."""

    def __init__(self, folder, **config):
        super().__init__(folder, **{"pools": {"home": home(gpus="A100:2")}} | config)
        self.stores = Stores(self.config, self.home)
        self.store = self.stores.base
        self._expirer = retention.Expirer(
            self.database, lambda ask: ask(self.controller), self.clock
        )

    def hand_in(self, job_id, takes=60, **keys):
        keys = {"name": "job", "run": str(takes), "gpus": 1, "checkpoint": "auto"} | keys
        self._accept(job_id, read_stages(json.dumps(keys), "job.yaml", self.config), None)

    def retry(self, job_id, earlier, **options):
        retry = Retry(self.workload(earlier), **options)
        self._accept(job_id, [stage_to_retry(retry, "", "", self.config)], retry)

    def save(self, task, chunks=1):
        """Commit a folder's snapshot in the first release's format, which names whole keys."""
        prefix = f"checkpoints/{task}/snapshots/0"
        for number in range(chunks):
            self.store.put(f"{prefix}/chunks/{number}", b"weights")
        ManifestLog(self.store, prefix).commit(1, {"chunks": [f"{prefix}/chunks/0"]})

    def saved(self, task):
        history = ManifestLog(self.store, f"checkpoints/{task}/snapshots/0").history()
        return [self.store.get(key) for manifest in history for key in manifest.body["chunks"]]

    def fail(self, task):
        for member in list(self.engine.running):
            if member.attempt.startswith(f"{task}."):
                self.engine.end(member, code=1)
        self.run(100, tick=20)

    def age(self, seconds):
        self.clock.elapsed += seconds
        self._expirer.run_round(self.stores)

    def _accept(self, job_id, stages, retry):
        now = self.clock.now()
        inheritor = Inheritor(self.database.reading, self.config, now, None, retry)
        arguments = (stages, self.adapters.fleet, Code(None), now, lambda: job_id)
        [job] = make_jobs(*arguments, inheritor.stage_before, inheritor=inheritor)
        self.tell(events.Submitted, job)
        self.run()


def failed_job(folder, chunks=1, **config):
    world = World(folder, **config)
    world.hand_in("first")
    world.save("first.0", chunks)
    world.fail("first.0")
    return world


def test_the_copy_survives_a_crash_and_outlives_the_earlier_jobs_own(tmp_path):
    world = failed_job(tmp_path, chunks=100, retention={"checkpoints": "1d"})
    world.retry("second", "first")
    assert 0 < len(world.store.list("checkpoints/second.0")) < 100 and not world.attempts("second")

    world.restart()
    world.age(2 * DAY)  # What it has yet to copy is held for it.
    world.run(100)
    assert [(attempt.number, attempt.outcome) for attempt in world.attempts("second")] == [
        (2, "succeeded")
    ]
    assert len(world.store.list("checkpoints/second.0/snapshots/0/chunks")) == 100

    world.age(0)
    assert (world.store.list("checkpoints/first.0"), world.saved("second.0")) == ([], [b"weights"])


def test_a_copy_for_a_job_that_never_ran_expires_too_and_is_not_gone_on_from(tmp_path):
    world = failed_job(tmp_path, chunks=100, retention={"checkpoints": "1d"})
    world.retry("second", "first")
    world.tell(events.CancelRequested, "second")
    world.run(10)

    world.retry("third", "second")
    world.run(100)
    assert world.workload("third").job.continues.checkpoints_of == "first"
    assert world.saved("third.0") == [b"weights"]
    world.age(2 * DAY)
    assert world.store.list("checkpoints") == []


@pytest.mark.parametrize("written_down", [True, False], ids=["expired", "after-a-restore"])
def test_what_is_past_its_retention_is_refused_with_the_way_round(tmp_path, written_down):
    world = World(tmp_path, retention={"checkpoints": "1d", "outputs": "1d"})
    world.hand_in("first", shards=2)
    world.fail("first.1")
    world.hand_in("prepared")
    world.run(100, tick=20)
    world.clock.elapsed += 2 * DAY
    if written_down:
        world.age(0)

    with pytest.raises(InputError, match=r"checkpoints of job expired on .* add --fresh"):
        world.retry("second", "first")
    with pytest.raises(InputError, match=r"outputs of job expired on .* drop --failed"):
        world.retry("second", "first", only_failed=True, fresh=True)
    with pytest.raises(InputError, match="resume_from: The checkpoints of job expired"):
        world.hand_in("second", resume_from="prepared")
    with pytest.raises(InputError, match="after: The outputs of job expired"):
        world.hand_in("second", after="prepared")
    world.retry("second", "first", fresh=True)
    assert [attempt.number for attempt in world.attempts("second")] == [1, 1]


def test_what_a_retry_of_the_failed_tasks_kept_lasts_as_long_as_its_own(tmp_path):
    world = World(tmp_path, retention={"workloads": "2d"})
    world.hand_in("first", shards=2)
    world.store.put("outputs/first.0.1/result", b"kept")
    world.fail("first.1")
    world.age(1.5 * DAY)
    world.retry("second", "first", only_failed=True)
    world.run(100)
    assert [attempt.id for attempt in world.attempts("second")] == ["second.1.2"]

    world.age(1.5 * DAY)
    assert world.store.get("outputs/first.0.1/result") == b"kept"
    world.age(DAY)
    world.age(0)
    assert world.store.list("outputs") == []


def test_a_store_that_fails_is_tried_again_and_in_the_end_fails_the_job(tmp_path, monkeypatch):
    def refuse(*_):
        raise StorageError("The disk is away.")

    world = failed_job(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "copy", refuse)
        world.retry("second", "first")
        world.run(700, tick=30)
        assert world.workload("second").message.endswith("could not be copied: The disk is away.")
        world.retry("third", "second")
        world.run(60, tick=30)
        assert world.workload("third").state == "queued"
    world.run(150, tick=10)
    assert (world.workload("third").state, world.saved("third.0")) == ("succeeded", [b"weights"])


def test_nothing_is_rented_while_it_waits_for_a_job_that_still_runs(tmp_path):
    world = World(tmp_path, pools={"home": home(), "london": burst()})
    world.hand_in("first", takes=600)
    world.hand_in("second", name="later", resume_from="first")
    world.run(500, tick=100)
    assert world.workload("second").decision.summary == "It waits for job to end."
    assert "starts once job has ended" in world.workload("second").warnings[0]
    assert not world.cloud.vms

    world.save("first.0")
    world.run(300, tick=20)
    assert (world.workload("second").state, world.saved("second.0")) == ("succeeded", [b"weights"])


def test_a_job_that_read_only_a_view_may_be_retried_where_the_view_may_go(tmp_path):
    datasets = {
        "claims": {"tier": "on-prem", "copies": {"home": "/claims"}, "view": "features"},
        "features": {"tier": "open", "copies": {"home": "/features"}},
    }
    world = World(tmp_path, pools={"home": home(gpus=0), "london": burst()}, datasets=datasets)
    world.hand_in("first", datasets=["claims"], accept_views=True)
    world.run(10)
    world.fail("first.0")

    world.retry("second", "first")
    world.run(100)

    assert [attempt.pool for attempt in world.attempts("second")] == ["london"]
    assert world.workload("second").job.inherited_datasets == ("features",)


def test_paths_that_show_a_dataset_bind_the_job_and_the_stages_after_it(tmp_path):
    datasets = {"claims": {"tier": "on-prem", "copies": {"home": "/data/claims"}}}
    pools = {"home": home(gpus="T4:1"), "london": burst()}
    world = World(tmp_path, pools=pools, datasets=datasets)
    world.hand_in("reader", datasets=[], paths=["/data/claims/2026"])
    world.hand_in("other", name="other", datasets=[], paths=["/data/images"])

    world.hand_in("free", name="free", gpus="A100:1", datasets=[], after="other")
    with pytest.raises(InputError, match="london: residency: outside tier on-prem"):
        world.hand_in("bound", name="bound", gpus="A100:1", datasets=[], after="reader")
