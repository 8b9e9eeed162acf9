"""These tests bring schedules' times forward, on a real installation in this process."""

import json
import time
from contextlib import closing

import pytest

from burstlane.db import queries, tokens
from burstlane.db.books import alerts
from burstlane.model.app_folder import AppFolder
from burstlane.model.events import CancelRequested
from burstlane.model.roles import ROOT, NotSignedInError
from burstlane.model.workload.routine import JobSchedule, ScheduleSet
from burstlane.policy.state import topics
from burstlane.server.addresses import ListenFlags, listen
from burstlane.server.auth.identities import issue
from burstlane.server.installation import Installation
from burstlane.server.routes.submit import SubmitRequest, _accept
from burstlane.server.schedule_keeper import ScheduleKeeper
from tests.support.policy import burst, home

DAY = 86400


@pytest.fixture
def installation(tmp_path, own_home):
    """Work that needs a GPU stays in the queue, since the budget pays for none."""
    config = {"pools": {"home": home(gpus=0), "london": burst()}, "budget": 0.001}
    (tmp_path / "burstlane.yaml").write_text(json.dumps(config))
    listener, address = listen(ListenFlags(port=0))
    with closing(listener):
        made = Installation(AppFolder(str(own_home)), address, tmp_path / "burstlane.yaml", print)
        made.start()
        yield made
        made.stop()


def test_a_schedule_catches_up_once_never_overlaps_and_ends_with_its_token(installation):
    def due(at):
        ScheduleKeeper(installation).submit_due(at)
        with installation.reading() as connection:
            runs = queries.list_workloads(connection, True, 100, None)
            return runs, queries.facts_on(connection, topics.SCHEDULES)["default/nightly"]

    with installation.database.writing() as connection:
        grant = {"roles": {"*": "admin"}}
        secret, token = issue(connection, "token", "ci", grant, by="root", lifetime_s=DAY)
    owner, now = installation.identities.identify(secret, ("token",)), time.time()
    text = 'name: nightly\nrun: "true"\ngpus: 1\ncron: "@yearly"'
    body = SubmitRequest(text=text, overrides={"env": {"FULL": "1"}})
    assert _accept(installation, owner, body, set(), None)["ids"] == []
    assert due(now + 1)[0] == []

    [run], schedule = due(now := now + 3 * 366 * DAY)
    assert (run.job.schedule, run.job.actor, run.job.spec.env) == (
        "nightly",
        owner.actor,
        {"FULL": "1"},
    )
    assert len(due(now + 1)[0]) == 1
    [_], schedule = due(now := now + 366 * DAY)
    assert f"{run.job.id}, had not ended" in schedule.note
    installation.loop.inbox.append([CancelRequested(time.time(), run.job.id)])
    runs, schedule = due(now := now + 366 * DAY)
    assert (len(runs), schedule.note, schedule.last_run) == (2, None, (runs[1].job.id,))

    with installation.database.writing() as connection:
        tokens.revoke(connection, token.digest, time.time())
    runs, schedule = due(now + 366 * DAY)
    assert len(runs) == 2 and schedule.is_stopped and "was revoked" in schedule.note
    with installation.reading() as connection:
        [told] = [alert for alert in alerts.newest(connection, None, 10) if alert["kind"] == "cron"]
    assert "nightly has stopped" in told["message"]


def test_a_schedule_that_breaks_holds_up_no_other(installation):
    now, sound = time.time(), SubmitRequest(text='run: "true"\ngpus: 1').model_dump_json()
    for name, request in (("a", "{}"), ("b", sound), ("c", "{}")):
        schedule = JobSchedule(
            name, "default", "0 0 1 1 *", request, (), ROOT, None, None, now, now
        )
        installation.loop.inbox.append([ScheduleSet(now, schedule)])
    ScheduleKeeper(installation).submit_due(now + 366 * DAY)
    with installation.reading() as connection:
        runs = queries.list_workloads(connection, True, 100, None)
    assert [run.job.schedule for run in runs] == ["b"]


def test_a_persons_schedule_follows_their_newest_sign_in_for_a_week_after_it(installation):
    with installation.database.writing() as connection:
        for role in ("admin", "viewer"):
            grant = {"roles": {"default": role}}
            issue(connection, "login", "cli", grant, by="ana@example.org", lifetime_s=DAY)
    owner_of, now = installation.identities.owner_of, time.time()
    assert owner_of("ana@example.org", None, now + 7 * DAY).roles == {"default": "viewer"}
    with pytest.raises(NotSignedInError, match="no sign-in"):
        owner_of("ana@example.org", None, now + 9 * DAY)
