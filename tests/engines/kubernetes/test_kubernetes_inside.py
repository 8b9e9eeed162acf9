"""`exec` and `forward` reach real pods, with no right to the API server's own `exec`."""

import pytest

from tests.support.inside import Screen, look_around, serve_echo
from tests.support.kubernetes import EMPTY
from tests.support.live import until

pytestmark = pytest.mark.kubernetes


def test_a_pod_is_entered_whatever_its_image(cluster):
    live, small = cluster.live.up(**cluster.config), {"cpus": 0.1, "memory": "300MB"}
    until(lambda: len(live.client.nodes(owned_too=True)) == 2)
    live.submit("bare", "sh -c 'sleep 600'", image=EMPTY, **small)  # Only busybox has `sleep`.
    look_around(live, "dev", serve_echo(live, "dev", **small))
    with Screen(live, "bare", "--wait") as screen:
        screen.type("echo in $BURSTLANE_NAME; exit 5\n")
        screen.expect("in bare")
        assert screen.exit_code() == 5
    assert until(lambda: live.client.use("dev")["history"])[-1]["memory"] > 0
