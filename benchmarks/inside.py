"""`exec`, a forwarded port beside `ssh -L`, and what the history of 1,000 tasks' use takes up.

The baseline needs OpenSSH's server, which is run on loopback with keys of its own.
"""

import argparse
import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
from sqlalchemy import func, select

from benchmarks.scale.measuring import World, verdict
from burstlane.books.use import current_use, use_over_time
from burstlane.db import queries, tables
from burstlane.db.books import use
from burstlane.db.books.use_series import MAX_POINTS
from burstlane.model import events
from burstlane.model.measurement import Measurement
from burstlane.supervisor.network.calls import open_tunnel
from burstlane.system.frames import Frame, FrameKind
from tests.support.live import Live
from tests.support.programs import free_port, serving

BURSTLANE = str(Path(sys.executable).with_name("burstlane"))
ROUNDS, SENT_BYTES, TASKS = 5, 500 * 10**6, 1000
SOURCE = f"""
import socket, sys
listener, block = socket.create_server(("127.0.0.1", int(sys.argv[1]))), bytes(10**6)
print("listening")
while True:
    with listener.accept()[0] as connection:
        if connection.recv(1):
            for _ in range({SENT_BYTES // 10**6}):
                connection.sendall(block)
"""


def seconds(words, env=None):
    began = time.perf_counter()
    subprocess.run(words, env=env, check=True, stdin=subprocess.DEVNULL)
    return time.perf_counter() - began


def megabytes_per_s(port):
    began, received, buffer = time.perf_counter(), 0, bytearray(2**20)
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b".")
        while size := connection.recv_into(buffer):
            received += size
    assert received == SENT_BYTES
    return received / 1e6 / (time.perf_counter() - began)


@contextmanager
def openssh(sshd, folder):
    """Yield the words that log in to a real sshd on loopback."""
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name], check=True)
    port = free_port()
    settings = [f"ListenAddress=127.0.0.1:{port}", f"HostKey={folder}/host", "StrictModes=no"]
    settings += [f"AuthorizedKeysFile={folder}/user.pub", "PidFile=none"]
    settings += ["PasswordAuthentication=no", "KbdInteractiveAuthentication=no"]
    with serving([sshd, "-Def", os.devnull, *(f"-o{line}" for line in settings)], port):
        trust = ["-oStrictHostKeyChecking=no", f"-oUserKnownHostsFile={os.devnull}"]
        yield ["ssh", "-qF", "none", *trust, "-i", folder / "user", "-p", str(port), "127.0.0.1"]


def tunnels(sshd, folder, tls):
    """Time both tools in turns, against one job on the local engine."""
    print(f"The server speaks {'TLS' if tls else 'plain HTTP'}:")
    with closing(Live(folder)) as live, openssh(sshd, folder) as ssh:
        live.command("up", *["--tls-auto"] * tls)
        port, ours, theirs = free_port(), free_port(), free_port()
        live.submit("source", f"python source.py {port}", {"source.py": SOURCE})
        live.wait_for_log("source", "listening")
        ways = ([BURSTLANE, "exec", "source", "--", "true"], [*ssh, "true"])
        rounds = [[seconds(words, live.env) for words in ways] for _ in range(3 * ROUNDS)]
        exec_s, ssh_s = map(statistics.median, zip(*rounds, strict=True))
        verdict(f"exec -- true (ssh true: {ssh_s:.2f} s)", exec_s, 0.5, " s")
        forward = ["env", f"BURSTLANE_HOME={live.home}", BURSTLANE, "forward", "source"]
        with (
            serving([*forward, f"{port}:{ours}"], ours),
            serving([*ssh, "-NL", f"{theirs}:127.0.0.1:{port}"], theirs),
        ):
            rounds = [[*map(megabytes_per_s, (ours, theirs))] for _ in range(ROUNDS)]
        rate, ssh_rate = map(statistics.median, zip(*rounds, strict=True))
        word = "met" if rate >= ssh_rate / 2 else "MISSED"
        print(f"  forward: {rate:.0f} MB/s, at least half of ssh -L's {ssh_rate:.0f} MB/s: {word}")
        spares(live)


def spares(live):
    """Hold a spare tunnel for each of 1,000 attempts, as their supervisors would."""
    from burstlane.control.credentials import scoped_token
    from burstlane.db.database import Database

    attempt = live.attempts("source")[0]["id"].partition(".")[0]
    server, held = psutil.Process(live.client.server()["pid"]), []
    with closing(Database(live.home / "burstlane.db")) as database:
        secret = database.secret
    authority = live.home / "tls/ca.crt"
    contact = {"url": live.client.server()["url"], "address_file": None}
    contact |= {"ca": authority.read_text()} if authority.exists() else {}
    before = server.memory_info().rss
    for task in range(1, TASKS + 1):
        name = f"{attempt}.{task}.1"
        token = scoped_token(secret, f"attempt/{name}")
        held.append(open_tunnel(contact | {"token": token}, f"/v1/attempts/{name}/0/tunnels"))
        held[-1].sendall(Frame(FrameKind.READY).packed())
    print(
        f"  {TASKS:,} spare tunnels: {(server.memory_info().rss - before) / 1e6:.0f} MB of memory"
    )
    for connection in held:
        connection.close()


def history(folder):
    """Give each task the longest history there is, and then one more round through the loop."""
    print(f"The history of {TASKS:,} running tasks, each at its longest:")
    pool = {"engine": "local", "gpus": "A100:8", "cpus": 96, "nodes": TASKS // 8}
    world, draw = World(folder, pools={"home": pool}), random.Random(0)
    world.submit("sweep", 10**7, shards=TASKS)
    world.settle()
    attempts, began = list(world.controller.state.attempts), world.clock.now()
    assert len(attempts) == TASKS

    def figures():
        sizes = draw.randrange(10**10, 8 * 10**10), 85 * 10**9
        return (*sizes, draw.uniform(1, 12), draw.randrange(10**10, 10**11))

    # The others are given copies of the first one's row, which is quicker than 200,000 readings.
    with world.database.writing() as connection:
        for step in range(1, MAX_POINTS):
            about = (began - 30 * (MAX_POINTS - step), 30, "default", "home", 1, draw.random())
            use.store(connection, [Measurement(*about, attempts[0], 0, *figures())], "UTC")
        row = connection.execute(select(tables.member_use)).one()._asdict()
        copies = [row | {"attempt": attempt} for attempt in attempts[1:]]
        connection.execute(tables.member_use.insert(), copies)

    def one_round():
        world.run(30, tick=30)
        for attempt in attempts:
            gpu_memory, total, cpus, memory = figures()
            amounts = {"cpus": cpus, "memory_bytes": memory, "gpu_memory": gpu_memory}
            reading = events.MemberMeasured(
                world.clock.now(), attempt, 0, 30, 0.9, gpu_memory_total=total, **amounts
            )
            world.inbox.append([reading])
        cpu_s = time.process_time()
        world.settle()
        return time.process_time() - cpu_s

    print(f"  a reading from each: {one_round():.2f} s of the loop's CPU, every 30 s")
    with world.database.reading() as connection:
        stored = connection.scalar(select(func.sum(func.length(tables.member_use.c.series))))
        pages = "SELECT sum(pgsize) FROM dbstat WHERE name LIKE '%member_use%'"
        verdict(
            f"disk (series: {stored / 1e6:.1f} MB)",
            connection.exec_driver_sql(pages).scalar() / 1e6,
            15,
            " MB",
        )
        job, now = queries.find_workload(connection, "sweep").job, world.clock.now()
        for name, read in (
            ("top", lambda: current_use(connection, now)),
            ("top NAME", lambda: use_over_time(connection, job, now)),
        ):
            cpu_s = time.process_time()
            read()
            cpu_s = time.process_time() - cpu_s
            tracemalloc.start()
            read()
            verdict(
                f"{name}, in {cpu_s:.2f} s of CPU",
                tracemalloc.get_traced_memory()[1] / 1e6,
                25,
                " MB",
            )
            tracemalloc.stop()
    tracemalloc.start()
    one_round()
    kept, peak = tracemalloc.get_traced_memory()
    verdict(f"memory in a round (kept after it: {kept / 1e6:.1f} MB)", peak / 1e6, 25, " MB")
    world.database.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sshd", default=shutil.which("sshd") or "/usr/sbin/sshd")
    parser.add_argument("--only", choices=("tunnels", "history"))
    args = parser.parse_args()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} before.")
    for tls in (False, True) if args.only != "history" else ():
        with tempfile.TemporaryDirectory() as folder:
            tunnels(args.sshd, Path(folder), tls)
    if args.only != "tunnels":
        with tempfile.TemporaryDirectory() as folder:
            history(folder)


if __name__ == "__main__":
    main()
