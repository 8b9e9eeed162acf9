"""The control plane's latency, throughput and size, each beside the least that it could be.

python benchmarks/control_plane.py [--skip-install]
"""

import argparse
import compileall
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from burstlane.client import Client

REPOSITORY = Path(__file__).resolve().parents[1]
BURSTLANE = str(Path(sys.executable).with_name("burstlane"))
CONFIG = "pools: {home: {engine: local, gpus: 'A100:1'}}"
REPEATS = 15
SUBMISSIONS = 2000
IDLE_S = 30


def run(*words):
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def median_s(action):
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def submit_to_running(client, folder, submit):
    """Until the job's own command has run, as the time of a file that it makes shows."""
    mark, file, times = folder / "mark", folder / "job" / "job.yaml", []
    file.parent.mkdir(exist_ok=True)
    file.write_text(f"gpus: 1\nrun: ': > {mark}'\n")
    for _ in range(REPEATS):
        began = time.time()
        submit(file)
        assert client.wait("job")["state"] == "succeeded"
        times.append(mark.stat().st_mtime - began)
        time.sleep(0.2)
    return statistics.median(times)


def submissions_per_s(client):
    """One client, one at a time, until a listing shows them all. They queue behind a blocker."""
    client.submit({"name": "blocker", "gpus": 1, "run": "sleep 600"})
    began = time.perf_counter()
    for index in range(SUBMISSIONS):
        last = client.submit({"name": f"job-{index}", "gpus": 1, "run": "true"})
    assert client.workload(last["id"])["state"] == "queued"
    rate = SUBMISSIONS / (time.perf_counter() - began)
    assert len(client.workloads()) == SUBMISSIONS + 1
    return rate


def bare_commits_per_s(folder):
    database = sqlite3.connect(folder / "bare.db", isolation_level=None)
    database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t (x)")
    began = time.perf_counter()
    for _ in range(SUBMISSIONS):
        database.execute("INSERT INTO t VALUES (?)", ["x" * 800])
    return SUBMISSIONS / (time.perf_counter() - began)


def idle(*pids):
    """For each process, its memory in MB and its share of one CPU in percent."""
    processes = [psutil.Process(pid) for pid in pids]
    time.sleep(2)
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(IDLE_S)
    return [
        (process.memory_info().rss / 1e6, (sum(process.cpu_times()[:2]) - used) / IDLE_S * 100)
        for process, used in zip(processes, before, strict=True)
    ]


def install_mb(folder):
    def size():
        return sum(path.lstat().st_blocks * 512 for path in (folder / "venv").rglob("*")) / 1e6

    run(sys.executable, "-m", "venv", folder / "venv")
    empty = size()
    run(folder / "venv/bin/pip", "install", REPOSITORY)
    return size(), empty


def report(what, value, unit, target, baseline):
    met = value >= target if unit == "/s" else value <= target
    verdict = f"{'>=' if unit == '/s' else '<='} {target:g} {'met' if met else 'MISSED'}"
    print(f"{what:<30} {value:>8.3g} {unit:<3} {verdict:<16} {baseline}", flush=True)


def measure(folder):
    client = Client()
    python = f"python -c pass: {median_s(lambda: run(sys.executable, '-c', 'pass')):.3f} s"
    shell = f"sh -c true: {median_s(lambda: run('sh', '-c', 'true')):.3f} s"
    by_command = submit_to_running(client, folder, lambda file: run(BURSTLANE, "submit", file))
    report("submit to running, command", by_command, "s", 0.5, python)
    report(
        "submit to running, client",
        submit_to_running(client, folder, client.submit),
        "s",
        0.5,
        shell,
    )
    report("burstlane --help", median_s(lambda: run(BURSTLANE, "--help")), "s", 0.3, python)
    report("burstlane ps --all", median_s(lambda: run(BURSTLANE, "ps", "--all")), "s", 0.3, python)
    bare = subprocess.Popen(
        [sys.executable, "-c", "import fastapi, sqlalchemy, time; time.sleep(99)"]
    )
    try:
        (memory, cpu), (bare_memory, bare_cpu) = idle(client.server()["pid"], bare.pid)
    finally:
        bare.kill()
    report(
        "idle server, memory", memory, "MB", 150, f"FastAPI and SQLAlchemy: {bare_memory:.0f} MB"
    )
    report("idle server, CPU", cpu, "%", 1, f"a sleeping process: {bare_cpu:.2g} %")
    commits = f"bare SQLite commits: {bare_commits_per_s(folder):.0f} /s"
    report("submissions", submissions_per_s(client), "/s", 200, commits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-install", action="store_true")
    args = parser.parse_args()
    # As an installed package is, even where Python is told not to write bytecode by itself.
    compileall.compile_dir(REPOSITORY / "src", quiet=1)
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["BURSTLANE_HOME"] = str(folder / "home")
        os.environ.pop("BURSTLANE_URL", None)
        (folder / "burstlane.yaml").write_text(CONFIG)
        run(BURSTLANE, "up", "-c", folder / "burstlane.yaml")
        try:
            measure(folder)
        finally:
            run(BURSTLANE, "down", "--cancel")
        if not args.skip_install:
            size, empty = install_mb(folder)
            report("base install", size, "MB", 225, f"an empty environment: {empty:.0f} MB")


if __name__ == "__main__":
    main()
