"""A service's cost is shared among the keys that called it."""

from decimal import Decimal

from burstlane.books.key_costs import key_costs
from burstlane.books.units import unit_costs
from burstlane.model.events import CancelRequested, RequestsServed, ServedLine
from tests.support.policy import burst, home
from tests.support.serving import QUEUE


def after_an_hour(serving, *lines):
    """Return a world in which a service and a worker have each had a $3 node for an hour."""
    world = serving(pools={"home": home(gpus=0), "london": burst(max_gpus=4, boot_time=0)})
    world.hand_in("chat", grace=0)
    world.hand_in("agents", kind="worker", queue=QUEUE, replicas=1, market="on-demand")
    world.run(3600, tick=600)
    world.tell(
        RequestsServed, "batch", tuple(ServedLine("chat", "london", *line) for line in lines)
    )
    world.tell(CancelRequested, "chat")
    world.run(10)
    return world


def shares(world):
    rows = world.read(key_costs, None)
    return {(row["service"], row["key"]): round(Decimal(row["cost"]), 1) for row in rows}


def test_keys_share_the_cost_by_their_time_on_replicas(serving, queue):
    world = after_an_hour(serving, (1, 9, "a:1", 20), (50, 900, "b:2", 5), (0, 0, "", 5))
    half = Decimal("0.5")
    assert shares(world) == {("chat", "a:1"): 2, ("chat", "b:2"): half, ("chat", None): half}


def test_a_service_that_nobody_called_still_has_its_cost(serving, queue):
    assert shares(after_an_hour(serving)) == {("chat", None): 3}


def test_requests_that_all_failed_have_a_cost_and_no_unit_cost(serving, queue):
    world = after_an_hour(serving, (0, 0, "a:1", 20))
    assert shares(world) == {("chat", "a:1"): 3}
    assert "1,000 inferences" not in {line["unit"] for line in world.read(unit_costs, None)}
