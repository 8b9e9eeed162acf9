"""This test runs a job that prints far more than anybody will read."""

import pytest

from burstlane.model.limits import MAX_LOG_BYTES
from tests.support.memory import peak_bytes

pytestmark = pytest.mark.slow


def test_a_job_that_prints_a_gigabyte_keeps_its_beginning_and_its_end(server, tmp_path):
    status = tmp_path / "status"
    flood = "yes 'a line of chatter, and nothing else' | head -c 1000000000"
    before = peak_bytes(f"/proc/{server.pid}/status")
    server.submit("loud", f"echo first; {flood}; echo last; cat /proc/$PPID/status > {status}; :")
    server.wait("loud")

    first, last, size = None, b"", 0
    for chunk in server.client.logs("loud"):
        first, last, size = first or chunk.data, last[-99_999:] + chunk.data, size + len(chunk.data)
    assert first.startswith(b"first\n") and last.endswith(b"last\n")
    assert b"the log is over its limit; 900 MB left out" in last
    assert MAX_LOG_BYTES < size < MAX_LOG_BYTES + 70_000
    assert "over its limit of 100 MB" in " ".join(server.client.workload("loud")["warnings"])
    # What the store has not taken yet waits in the supervisor.
    assert peak_bytes(status) < MAX_LOG_BYTES + 100e6
    assert peak_bytes(f"/proc/{server.pid}/status") < before + 50e6
