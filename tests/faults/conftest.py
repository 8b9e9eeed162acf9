"""These are the fixtures that the tests of faults share."""

import pytest

from tests.support.live import Live
from tests.support.policy import home


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    live = Live(tmp_path_factory.mktemp("server"))
    try:
        live.up(pools={"home": home(gpus=0)})
        live.url, live.token = live.client.server()["url"], (live.home / "token").read_text()
        yield live
    finally:
        live.close()
