"""Saving and fetching many small outputs, and saving a large folder again after a small change.

python benchmarks/outputs.py [--files 100000] [--gigabytes 10]
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from burstlane.client import Client

BURSTLANE = str(Path(sys.executable).with_name("burstlane"))
FILE_BYTES, FILES_PER_FOLDER = 1000, 1000
PARTS = 100

# It makes its files, notes the time and ends, so all that follows is burstlane's.
SMALL_FILES = f"""
import os, sys
def make(folder, count):
    for number in range(count):
        below = f"{{folder}}/{{number // {FILES_PER_FOLDER}}}"
        if number % {FILES_PER_FOLDER} == 0:
            os.makedirs(below)
        with open(f"{{below}}/item-{{number}}.txt", "wb") as file:
            file.write(os.urandom({FILE_BYTES}))
make(sys.argv[1], int(sys.argv[2]))
os.sync()
open(sys.argv[3], "w").close()
"""

# It asks for each save as the checkpoint library does, and prints how long the answer took. The
# files are made elsewhere and moved in, so that nothing is saved ahead of the request.
LARGE_FOLDER = f"""
import os, socket, sys, time
size = int(sys.argv[1]) // {PARTS}
def write(path):
    block = bytearray(os.urandom(min(size, 2**22)))
    with open(path, "wb") as file:
        while file.tell() < size:
            block[:16] = os.urandom(16)
            file.write(block[: size - file.tell()])
        os.fsync(file.fileno())
def save(source, target):
    began = time.perf_counter()
    os.rename(source, target)
    with socket.socket(socket.AF_UNIX) as supervisor:
        supervisor.connect(os.environ["BURSTLANE_FILES_SOCKET"])
        supervisor.sendall(b"keep\\n")
        assert supervisor.makefile().readline() == "ok\\n"
    print(time.perf_counter() - began)
os.mkdir("../made")
for part in range({PARTS}):
    write(f"../made/part-{{part}}")
save("../made", "model")
write("../part")
save("../part", "model/part-0")
"""


def run(*words):
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)


def python(script, *arguments):
    return shlex.join([sys.executable, "-c", script, *map(str, arguments)])


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def small_files(client, folder, count):
    """Return the seconds to save them, to fetch them, and to pass them through `tar`."""
    mark, source, copy, got = (folder / name for name in ("mark", "source", "copy", "got"))
    job = client.submit({"run": python(SMALL_FILES, "../outputs", count, mark)})["id"]
    while not (workload := client.workload(job))["ended"]:
        time.sleep(0.02)
    save_s = time.time() - mark.stat().st_mtime
    assert workload["state"] == "succeeded", workload

    # Meanwhile the job's own folder is removed, which neither side is to be charged for.
    run("sh", "-c", python(SMALL_FILES, source, count, mark))
    fetch_s = timed(lambda: run(BURSTLANE, "outputs", job, got))
    assert sum(1 for _ in got.glob("*/item-*")) == count
    copy.mkdir()
    os.sync()
    tar_s = timed(lambda: run("sh", "-c", f"tar -C {source} -cf - . | tar -C {copy} -xf -"))
    for made in (source, copy, got):
        shutil.rmtree(made)
    return save_s, fetch_s, tar_s


def large_folder(client, size):
    """Return the seconds of the first save, and of the one after 1% has changed."""
    job = client.submit({"run": python(LARGE_FOLDER, size), "outputs": []})["id"]
    workload = client.wait(job)
    log = b"".join(chunk.data for chunk in client.logs(job)).decode()
    assert workload["state"] == "succeeded", log
    return [float(line) for line in log.split()]


def report(what, ratio, target, detail):
    verdict = "met" if ratio <= target else "MISSED"
    print(f"{what:<34} {ratio:>6.3g}x  <= {target:g}x {verdict:<7} {detail}", flush=True)


def measure(folder, files, gigabytes):
    client = Client()
    if files:
        tenth_s = sum(small_files(client, folder, files // 10)[:2])
        save_s, fetch_s, tar_s = small_files(client, folder, files)
        detail = f"save {save_s:.2f} s, fetch {fetch_s:.2f} s; tar through a pipe {tar_s:.2f} s"
        report(f"{files:,} outputs against tar", (save_s + fetch_s) / tar_s, 3, detail)
        detail = f"{files // 10:,} files: {tenth_s:.2f} s"
        report("ten times the files", (save_s + fetch_s) / tenth_s, 12, detail)
    if gigabytes:
        first_s, again_s = large_folder(client, int(gigabytes * 1e9))
        detail = f"first save {first_s:.2f} s, then {again_s:.2f} s"
        report(f"{gigabytes:g} GB with 1% changed", again_s / first_s, 0.1, detail)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--gigabytes", type=float, default=10)
    args = parser.parse_args()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["BURSTLANE_HOME"] = str(folder / "home")
        os.environ.pop("BURSTLANE_URL", None)
        (folder / "burstlane.yaml").write_text("pools: {home: {engine: local}}")
        run(BURSTLANE, "up", "-c", folder / "burstlane.yaml")
        try:
            measure(folder, args.files, args.gigabytes)
        finally:
            run(BURSTLANE, "down", "--cancel")


if __name__ == "__main__":
    main()
