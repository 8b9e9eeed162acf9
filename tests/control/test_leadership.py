"""These tests cover elections and fencing on a real PostgreSQL, with a fake clock."""

import threading

import pytest
from sqlalchemy import insert

from burstlane.control.context import ServerContext
from burstlane.control.controller import Controller
from burstlane.control.leadership import BEAT_S, Leadership
from burstlane.db import tables
from burstlane.db.database import Database, DatabaseError, DeposedError
from burstlane.db.inbox import Inbox
from burstlane.db.servers import SILENCE_S, Server
from tests.support.rows import audit_messages
from tests.support.simulated import AtOnce, FakeClock, Simulation

pytestmark = pytest.mark.postgres


class Candidate(Leadership):
    """A candidate is one server's part in the election, with a connection of its own."""

    def __init__(self, url, clock):
        self.database = Database(url)
        server = Server(self.database.postgres.session, "http://127.0.0.1:1", None, "h", 1, "", "")
        super().__init__(self.database, server, clock)


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def two(postgres_url, clock):
    first, second = Candidate(postgres_url, clock), Candidate(postgres_url, clock)
    first.look()
    second.look()
    assert (first.epoch, second.epoch) == (1, None)
    return first, second


def beat(clock, seconds, *alive):
    for _ in range(seconds // BEAT_S):
        clock.elapsed += BEAT_S
        for candidate in alive:
            candidate.look()


def test_the_lead_passes_only_after_a_whole_silence(two, clock):
    first, second = two
    beat(clock, 60, first, second)
    beat(clock, SILENCE_S - BEAT_S, second)
    assert (first.epoch, second.epoch) == (1, None)
    beat(clock, BEAT_S, second)
    beat(clock, 60, first, second)
    assert (first.epoch, second.epoch) == (None, 2)
    assert SILENCE_S + 2 * BEAT_S < 15


def test_time_in_which_the_standby_could_not_look_is_not_silence(two, clock):
    _, second = two
    clock.elapsed, clock.jump = 3600, 86400
    second.look()
    assert second.epoch is None


@pytest.mark.parametrize("going", [Leadership.leave, Leadership.resign])
def test_a_leader_that_goes_is_replaced_at_the_next_look(two, going):
    first, second = two
    going(first)
    second.look()
    first.look()
    assert first.epoch is None and second.epoch


def test_of_servers_that_start_together_on_an_empty_database_one_leads(postgres_url, clock):
    started, together = [], threading.Barrier(4, timeout=60)

    def start():
        candidate = Candidate(postgres_url, clock)
        together.wait()
        candidate.look()
        started.append(candidate)

    threads = [threading.Thread(target=start) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sorted(candidate.epoch or 0 for candidate in started) == [0, 0, 0, 1]
    assert len({candidate.database.installation for candidate in started}) == 1


def test_a_leader_frozen_in_a_transaction_is_rolled_back(two, clock):
    first, second = two
    with pytest.raises(DatabaseError), first.database.leading(1) as connection:
        connection.execute(insert(tables.audit).values(at=0, action="late", message=""))
        beat(clock, SILENCE_S, second)
        assert second.epoch == 2
    with second.database.reading() as connection:
        assert audit_messages(connection) == []


class Frozen(AtOnce):
    """This executor holds its calls until `thaw`."""

    def __init__(self):
        self.held = []

    def submit(self, call):
        self.held.append(call)
        return super().submit(lambda: None)


@pytest.fixture
def world(tmp_path, postgres_url, monkeypatch):
    monkeypatch.setenv("BURSTLANE_DATABASE_URL", postgres_url)
    return Simulation(tmp_path)


def test_a_deposed_leader_commits_nothing_and_makes_no_more_calls(world):
    frozen, context = Frozen(), ServerContext(world.database, world.home, "http://127.0.0.1:1")
    old = Controller(world.adapters, context, Inbox(world.database), world.clock, lambda: frozen)
    world.submit("train")
    old.step()
    world.restart()

    assert frozen.held
    for call in frozen.held:
        with pytest.raises(DeposedError):
            call()
    world.submit("later")
    with pytest.raises(DeposedError):
        old.step()
    assert not world.cloud.vms and len(world.inbox.oldest()) == 1


def test_a_launch_that_lands_after_the_takeover_is_adopted(world):
    launch, old = world.cloud.launch, world.controller

    def deposed_meanwhile(request):
        world.cloud.launch = launch
        world.restart()
        return launch(request)

    world.cloud.launch = deposed_meanwhile
    world.submit("train", takes=600)
    old.step()
    assert len(world.cloud.vms) == 1 and world.inbox.oldest() == []  # Its answer was refused.
    world.run(1200, tick=60)
    assert world.workload("train").state == "succeeded"
    assert len(world.cloud.vms) == 1 and not world.cloud.live()


def test_a_launch_that_lands_after_its_node_was_given_up_is_deleted_and_booked(world):
    launch, late = world.cloud.launch, []

    def stuck(request):
        late.append(request)
        raise TimeoutError

    world.cloud.launch = stuck
    world.submit("train", takes=600)
    world.run()
    world.restart()
    world.cloud.launch = launch
    world.run(1200, tick=60)
    before = world.cloud.bill()
    world.cloud.vms.clear()  # The cloud has forgotten the key.

    launch(late[0])
    world.run(60)
    assert world.cloud.vms and not world.cloud.live()
    assert world.booked() == pytest.approx(before + world.cloud.bill(), abs=5)
