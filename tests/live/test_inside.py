"""`exec`, `forward` and `top` reach real attempts, at home and on a sandbox node."""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from burstlane.client import BurstlaneError, InputError, NotRunningError
from tests.support.inside import Screen, echoed, look_around, serve_echo
from tests.support.live import Live, until
from tests.support.parts import REPOSITORY
from tests.support.policy import burst, home, offer

SMI = "#!/bin/sh\necho '0, GPU-a, 40, 1000, 4000'\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`dev` runs at home on a GPU that is 40% busy. Work that asks for an H100 has to burst."""
    live = Live(tmp_path_factory.mktemp("inside"))
    (live.folder / "nvidia-smi").write_text(SMI)
    (live.folder / "nvidia-smi").chmod(0o755)
    live.env["PATH"] += f":{live.folder}"
    london = burst(offer(type="h100", gpus="H100:1"), idle_timeout="1s", max_gpus=2)
    live.up(pools={"home": home(gpus="A100:1", cpus=16), "london": london})
    live.port = serve_echo(live, "dev", gpus=1, cpus=2)
    yield live
    live.close()


def burstlane(live, *words, **options):
    command = [sys.executable, "-m", "burstlane", *map(str, words)]
    return subprocess.Popen(command, env=live.env, stdout=subprocess.PIPE, **options)


def test_a_command_a_terminal_and_a_port(server):
    look_around(server, "dev", server.port)
    rows = [row for row in server.client.audit() if row["action"] in ("exec", "forward")]
    assert {row["actor"] for row in rows} == {"root"}
    assert "ran `sh -c" in rows[0]["message"] and rows[0]["details"]["attempt"].endswith(".0.1")
    assert [row["details"]["port"] for row in rows if row["action"] == "forward"] == [server.port]


def test_streams_keep_every_byte_and_words_stay_words(server):
    data = os.urandom(8 * 2**20)
    done = server.client.exec("dev", "tee /dev/stderr | sha256sum", input=data)
    assert (done.stdout.split()[0].decode(), done.stderr) == (
        hashlib.sha256(data).hexdigest(),
        data,
    )
    words = ["$HOME", "a b", "'; true", "", "é"]
    assert (
        server.client.exec("dev", ["printf", "%s\n", *words]).stdout.decode().splitlines() == words
    )
    assert server.client.exec("dev", "exit 4", input=data).returncode == 4
    assert server.client.exec("dev", ["no-such-program"]).returncode == 127
    assert server.client.exec("dev", "kill -9 $$").returncode == 137
    assert server.client.exec("dev", "sleep 600 & echo left").stdout == b"left\n"


def test_a_command_is_hung_up_on_when_its_person_leaves(server):
    script = "trap 'touch hung-up; exit' HUP; echo up; sleep 600 & wait"
    words = ["exec", "dev", "--", "sh", "-c", script]
    with burstlane(server, *words, stdin=subprocess.DEVNULL) as command:
        assert command.stdout.readline() == b"up\n"
        command.kill()
    until(lambda: server.client.exec("dev", "test -e hung-up").returncode == 0)


def test_many_connections_at_once_and_a_port_with_nothing_on_it(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        words = ["forward", "dev", f"{server.port}:0", f"{unused.getsockname()[1]}:0"]
        with burstlane(server, *words, stderr=subprocess.PIPE, text=True) as command:
            try:
                good, bad = (int(command.stdout.readline().rpartition(":")[2]) for _ in range(2))
                payloads = [os.urandom(300_000) for _ in range(12)]
                with ThreadPoolExecutor(12) as pool:
                    assert list(pool.map(echoed, [good] * 12, payloads)) == payloads
                with pytest.raises(OSError):
                    echoed(bad, b"hello")
                assert "Nothing answers on port" in command.stderr.readline()
            finally:
                command.kill()
    with pytest.raises(InputError, match=f"any free one with {server.port}:0"):
        server.client.forward("dev", server.port, server.port)


def test_what_cannot_be_entered_says_why(server):
    server.submit("waits", "true", gpus="A100:1", shards=2)
    for error, words, target in (
        (InputError, "Choose one with --task", {}),
        (InputError, "has tasks 0 to 1", {"task": 2}),
        (InputError, "has nodes 0 to 0", {"task": 0, "node": 1}),
        (NotRunningError, "is not running yet", {"task": 0}),
    ):
        with pytest.raises(error, match=words):
            server.client.exec("waits", "true", **target)
    server.client.cancel("waits")
    server.wait("waits", "cancelled")
    with pytest.raises(InputError, match="has ended"):
        server.client.exec("waits", "true", task=0)
    for command, words in ((["a\0"], "without NUL"), (["x" * 100_001], "over the limit")):
        with pytest.raises(BurstlaneError, match=words):
            server.client.exec("dev", command)


def test_an_editor_gets_sessions_and_forwards_through_real_ssh(server, tmp_path):
    page = (REPOSITORY / "docs/tasks/run/debugging.md").read_text()
    (tmp_path / "config").write_text(re.search(r"```ssh-config\n(.*?)```", page, re.DOTALL)[1])

    def ssh(*words, stdin=b""):
        command = ["ssh", "-F", tmp_path / "config", *words]
        return subprocess.run(
            command, env=server.env, input=stdin, capture_output=True, timeout=120
        )

    # An editor pipes its start-up script into a shell, and then reaches its server by a forward.
    done = ssh("-T", "dev.burstlane", "bash", stdin=b"echo $BURSTLANE_NAME; ls echo.py; exit 3")
    assert (done.returncode, done.stdout) == (3, b"dev\necho.py\n"), done.stderr
    data = os.urandom(3 * 2**20)
    assert ssh("-W", f"localhost:{server.port}", "dev.burstlane", stdin=data).stdout == data
    assert ssh("-tt", "dev.burstlane", "tty").stdout.startswith(b"/dev/pts/")


def test_top_shows_the_use_beside_the_allocation(server):
    until(lambda: server.client.use("dev")["history"])
    (member,) = [member for member in server.client.top() if member["name"] == "dev"]
    assert (member["latest"]["gpu"], member["latest"]["gpu_memory"]) == (0.4, 1000 * 2**20)
    assert member["latest"]["memory"] > 10**6 and member["allocated"]["gpus"] == 1
    shown = server.command("top", "dev").stdout
    assert "40%" in shown and "1.05 GB of 4.19 GB" in shown and "measured GPU-hours (40%)" in shown
    assert server.attempts("dev")[0]["gpu_use"] == 0.4
    assert re.search(r"default .* 40%", server.command("cost").stdout)


def test_a_forward_follows_a_job_to_its_next_node_and_a_shell_holds_up_no_stop(server):
    spec = {"gpus": "H100:1", "checkpoint": "auto", "grace": "10m", "market": "spot"}
    port = serve_echo(server, "away", **spec)
    with server.client.forward("away", port) as forward, Screen(server, "away") as screen:
        screen.type("echo in $BURSTLANE_POOL\n")
        screen.expect("in london")
        assert echoed(forward.port, b"first") == b"first"
        server.reclaim("away")
        assert screen.exit_code() == 255
        until(lambda: server.log("away").count("listening") == 2)
        until(lambda: server.attempts("away")[-1]["state"] == "running")
        assert echoed(forward.port, b"second") == b"second"
    server.client.cancel("away")


def test_the_manuals_session_ends_when_idle_and_not_before(server):
    page = (REPOSITORY / "docs/tasks/run/debugging.md").read_text()
    recipe = re.search(r"```yaml\n(name: dev.*?)```", page, re.DOTALL)[1]
    for slow, quick in (
        ("dev", "idle"),
        ("gpus: 1", "gpus: 0"),
        ("1800", "4"),
        ("sleep 10", "sleep 1"),
    ):
        assert slow in recipe
        recipe = recipe.replace(slow, quick, 1)
    (server.folder / "idle").mkdir()
    (server.folder / "idle/job.yaml").write_text(recipe)
    server.client.submit(server.folder / "idle/job.yaml")
    until(lambda: server.client.workload("idle")["state"] == "running")
    # This goes on for longer than the session may be idle.
    busy = server.client.exec("idle", "for i in $(seq 35); do echo $i | tee notes; sleep 0.2; done")
    assert busy.returncode == 0
    server.wait("idle")
    assert server.client.outputs("idle", server.folder / "kept") == ["notes"]


def test_a_member_comes_back_to_a_server_that_has_restarted(server):
    server.command("down")
    server.up()
    done = json.loads(server.command("exec", "dev", "--json", "--", "ls ec* | cat").stdout)
    assert done == {"exit_code": 0, "stdout": "echo.py\n", "stderr": ""}


def test_logs_mark_attempts_and_have_a_tail_and_times(server):
    began = time.time()
    first = "seq 30000; sleep 1.1; echo; printf cut; exit 3"
    server.submit(
        "twice", f'if [ "$BURSTLANE_ATTEMPT" = 1 ]; then {first}; fi; echo done', retries=1
    )
    server.wait("twice")
    whole = server.command("logs", "twice")
    assert whole.stdout.startswith("1\n2\n") and whole.stdout.endswith("done\n")
    failed, succeeded = whole.stderr.splitlines()
    assert re.fullmatch(r"--- attempt 1 on home, started \S+: failed with code 3 ---", failed)
    assert succeeded.startswith("--- attempt 2 on home")

    def tail(lines, **narrowed):
        chunks = server.client.logs("twice", tail=lines, **narrowed)
        return b"".join(chunk.data for chunk in chunks).decode()

    assert (tail(0), tail(1), tail(10**6)) == ("", "done\n", whole.stdout)
    earlier = tail(10**6, attempt=1).splitlines(keepends=True)
    assert tail(20_000) == "".join(earlier[-19_999:]) + "done\n"
    lines = server.command("logs", "twice", "--tail", 9, "--times").stdout.splitlines()
    moments = {
        line[20:]: time.mktime(time.strptime(line[:19], "%Y-%m-%d %H:%M:%S")) for line in lines
    }
    assert len(lines) == 9 and lines[-1].endswith(" done")
    assert int(began) <= moments["30000"] <= moments["done"] <= time.time()
    assert moments["done"] - int(began) >= 1
    assert "has had 2 attempts" in server.command("logs", "twice", "--attempt", 3, expect=2).stderr
