"""These tests run the sweep against clouds whose listings lag, flicker and forget."""

from dataclasses import replace

from burstlane.clouds.cloud import CloudError, Leftover, Machine
from burstlane.control.observe.sweep import INVISIBLE_S, ExpectedNode, Sweep
from burstlane.model.events import NodeGone, OrphanRemoved, SpendFound
from tests.support.policy import HOUR, START
from tests.support.simulated import FakeClock

NODE = ExpectedNode("n1", True, None, START + HOUR)
MACHINE = Machine("i-1", "n1", {"team": "vision"}, 3_600_000, START, lease_end=START + HOUR)


class Listing:
    """This cloud lists whatever the test says, and records the calls that it gets."""

    poll_s = 5

    def __init__(self, *machines):
        self.listed, self.parts, self.calls, self.stuck = list(machines), [], [], set()
        self.clock = FakeClock()
        self.sweep = Sweep("london", self.clock)

    def machines(self):
        self.calls.append("list")
        return self.listed

    def terminate(self, machine):
        if machine in self.stuck:
            raise CloudError("It is protected.")
        self.calls.append(machine)

    def leftovers(self):
        return self.parts

    def remove(self, leftover):
        self.calls.append(leftover.id)

    def run(self, seconds, *expected, tick=5):
        found = []
        for _ in range(seconds // tick):
            found += self.sweep.run(self, expected)
            self.clock.elapsed += tick
        return found

    def deleted(self):
        return [call for call in self.calls if call != "list"]


def test_a_cloud_is_listed_no_more_often_than_it_likes():
    cloud = Listing()
    cloud.run(20, tick=1)
    assert cloud.calls == ["list"] * 4


def test_one_listing_without_a_machine_does_not_lose_it_and_two_date_its_end():
    cloud = Listing(MACHINE)
    found = cloud.run(10, NODE)
    cloud.listed = []
    found += cloud.run(5, NODE)
    cloud.listed = [MACHINE]
    assert found + cloud.run(10, NODE) == []
    cloud.listed = []
    assert cloud.run(10, NODE) == [NodeGone(START + 25, "n1", "lost")]


def test_a_machine_that_never_shows_is_waited_for_and_not_charged_for_the_wait():
    cloud = Listing()
    assert cloud.run(INVISIBLE_S, NODE) == []
    assert cloud.run(5, NODE) == [NodeGone(START, "n1", "lost")]


def test_a_stopped_machine_and_one_whose_deletion_did_not_take_are_deleted():
    cloud = Listing(replace(MACHINE, stopped=True))
    cloud.run(5, NODE)
    assert cloud.deleted() == ["i-1"]
    cloud = Listing(MACHINE)
    cloud.run(30, NODE._replace(releasing=True))
    assert cloud.deleted() == []
    cloud.run(5, NODE._replace(releasing=True))
    assert cloud.deleted() == ["i-1"]


def test_a_twin_is_an_orphan_and_is_booked_once_while_it_lingers():
    twin = replace(MACHINE, id="i-2", started_at=START + 1)
    cloud = Listing(twin, MACHINE)
    assert cloud.run(30, NODE) == [OrphanRemoved(START + 10, "london", "i-2", "vision", 9000)]
    assert set(cloud.deleted()) == {"i-2"}


def test_a_machine_that_came_late_is_left_to_its_cloud_and_booked_once_at_its_end():
    cloud = Listing(late := replace(MACHINE, came_late=True))
    assert cloud.run(30) == []
    cloud.listed = [replace(late, ended_at=START + 28)]
    assert cloud.run(30) == [SpendFound(START + 28, "london", "i-1", "vision", late.price, START)]
    assert cloud.deleted() == []


def test_an_orphan_that_cannot_be_deleted_hides_no_other_news():
    cloud = Listing(replace(MACHINE, id="i-9", node="n9"), MACHINE)
    cloud.stuck = {"i-9"}
    assert cloud.run(20, NODE) == []
    cloud.listed[1] = replace(MACHINE, ended_at=START + 18, end_reason="reclaimed")
    assert cloud.run(5, NODE) == [NodeGone(START + 18, "n1", "reclaimed")]


def test_the_parts_of_a_node_that_is_being_launched_are_left_alone():
    cloud = Listing()
    cloud.parts = [Leftover("nic-1", "interface", "n1"), Leftover("nic-0", "interface", "n0")]
    cloud.run(5, NODE._replace(launched=False))
    assert cloud.deleted() == ["nic-0"]
