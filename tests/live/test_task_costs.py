"""Messages that a worker takes from a real queue become a cost per task."""

from decimal import Decimal

import pytest

from burstlane.client._api import Api
from tests.support.live import until
from tests.support.policy import home
from tests.support.queues import REDIS_PASSWORD

pytestmark = pytest.mark.queue

WORKER = "from burstlane.queues import work\nwork(lambda message: None)"


@pytest.mark.parametrize("producer", ["stream"], indirect=True)
def test_each_message_is_counted_once(producer, live):
    live.env["BURSTLANE_SECRET_QUEUE_PASSWORD"] = REDIS_PASSWORD
    live.up(pools={"home": home(gpu_hour_cost=3600)})
    producer.send(*map(str, range(40)))
    queue = producer.spec | {"poll": 0.5, "cooldown": 1}
    live.submit("drain", "python w.py", {"w.py": WORKER}, kind="worker", gpus=1, queue=queue)
    until(lambda: any(attempt["ended"] for attempt in live.attempts("drain")))
    (line,) = Api(live.client).get("/cost/units", month="all")
    about = (line["name"], line["place"], line["unit"], line["count"])
    assert about == ("drain", "home", "task", 40)
    assert Decimal(line["cost"]) == Decimal(live.json("cost")["total"]) > 0
    assert float(line["unit_cost"]) == pytest.approx(float(line["cost"]) / 40, abs=1e-6)
