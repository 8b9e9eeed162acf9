"""Direct nodes on real virtual machines, each figure beside a bare machine's with plain `ssh`.

    scripts/install-test-tools.sh && scripts/install-vm-lab.sh --all
    .venv/bin/python -m benchmarks.direct_nodes [--rounds N] [--no-bucket]

Needs root. Home is 20 ms from the machines and from the bucket, there and back. Both machines boot
the same image. They take turns, and each round has new bytes, so that nothing is cached.
"""

import argparse
import os
import statistics
import tarfile
import time
from collections import defaultdict
from collections.abc import Callable

import yaml
from uv import find_uv_bin

from tests.support.live import until
from tests.support.vm.gate import Gate, gate_in
from tests.support.vm.home import Laptop, laptop_beside
from tests.support.vm.lab import INDEX_URL, running_lab
from tests.support.vm.machine import Hardware
from tests.support.vm.network import HOME_ADDRESS, INTERNET, Opening

ROUND_TRIP_MS = 20
# Each transfer is of these incompressible files: as many, of so many bytes.
LARGE_FILES, SMALL_FILES = (4, 20_000_000), (500, 20_000)
PAYLOAD_MB = sum(count * size for count, size in (LARGE_FILES, SMALL_FILES)) / 1e6
# The most that each subject may take, as a multiple of its baseline's time.
TARGETS = {"launch": 1.3, "second job": 3.0} | dict.fromkeys(
    ("code", "dataset", "checkpoint save", "checkpoint restore"), 1 / 0.7
)
_BARE_ADDRESS, _UV_PORT = "192.0.2.200", 8000
_FIRST_LINE = "python3 -c 'import numpy'"
_BOOT_WITHIN_S = 900

# It installs what a node does: nftables, uv, and the job's NumPy.
_BARE_BOOT = """#!/bin/sh -e
mkdir -p /root/.ssh /work && cd /work && echo '{public_key}' >/root/.ssh/authorized_keys
apt-get -qq update && apt-get -qqy --no-install-recommends install nftables
curl --silent {uv_url} | tar -xz
./uv venv --quiet --python python3 venv && . venv/bin/activate
./uv pip install --quiet --index-url {index_url} numpy
{first_line}
{tell} || true
"""


def seconds_for(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def writing_payload(folder: str) -> str:
    """Return the shell command that fills a new folder with the files to transfer."""
    steps = [f"rm -rf {folder}", f"mkdir -p {folder}"]
    for name, (count, size) in (("large", LARGE_FILES), ("small", SMALL_FILES)):
        steps.append(f"head -c {count * size} /dev/urandom | split -b {size} - {folder}/{name}-")
    return " && ".join(steps)


class Contest:
    """Each subject's method returns the baseline's seconds, and then burstlane's."""

    def __init__(self, laptop: Laptop, gate: Gate, *, with_bucket: bool) -> None:
        self._laptop, self._lab, self._gate = laptop, laptop.lab, gate
        self._jobs = 0
        laptop.connect_aws(idle_timeout="2h")
        file = laptop.folder / "burstlane.yaml"
        config = yaml.safe_load(file.read_text())
        if not with_bucket:
            del config["pools"]["aws-eu-west-2"]["store"]
        copies = {"home": str(laptop.folder / "dataset")}
        config["datasets"] = {"corpus": {"tier": "open", "size": "100MB", "copies": copies}}
        laptop.run("mkdir", "dataset", "empty")
        laptop.up(**config)
        laptop.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
        options = "-F none -i key -o StrictHostKeyChecking=accept-new -o UserKnownHostsFile=hosts"
        self._ssh = f"ssh {options} root@{_BARE_ADDRESS}"

    def launch(self) -> tuple[float, float]:
        user_data = _BARE_BOOT.format(
            public_key=(self._laptop.folder / "key.pub").read_text().strip(),
            uv_url=self._serve_uv(),
            index_url=INDEX_URL,
            first_line=_FIRST_LINE,
            tell=self._gate.tell("bare"),
        )
        began = time.monotonic()
        self._lab.start(
            "bare",
            user_data,
            Hardware(nvme_disks=1),
            lambda *_: (404, ""),
            private="10.99.0.9",
            public=_BARE_ADDRESS,
            openings=[Opening(HOME_ADDRESS, "tcp", (22, 22))],
        )
        bare_s = self._heard("bare") - began
        began = time.monotonic()
        self._run(
            f"{_FIRST_LINE}; {self._gate.tell('ours')}",
            *("--requirements", "numpy", "--env", f"PIP_INDEX_URL={INDEX_URL}"),
        )
        return bare_s, self._heard("ours") - began

    def second_job(self) -> tuple[float, float]:
        return self._shell(f"{self._ssh} python3 -c pass"), self._run("python3 -c pass")

    def code(self) -> tuple[float, float]:
        self._shell(writing_payload("code"))
        return self._copy_out("code"), self._run("test -e small-aa", folder="code")

    def dataset(self) -> tuple[float, float]:
        self._shell(writing_payload("dataset"))
        reading = "test -e $BURSTLANE_DATASET_CORPUS/small-aa"
        return self._copy_out("dataset"), self._run(reading, "--dataset", "corpus")

    def checkpoint_save(self) -> tuple[float, float]:
        """From when the files are complete until the job has ended, with all of them stored."""
        self._shell(f"{self._ssh} '{writing_payload('/work/saved')}'")
        bare_s = self._shell(f"{self._ssh} tar -c -C /work saved | tar -x")
        word = f"saved-{self._jobs}"
        saving = f"{writing_payload('$TMPDIR/new')}; {self._gate.tell(word)}; mv $TMPDIR/new ckpt/"
        self._run(
            f"TMPDIR=$(mktemp -d -p /var/tmp); {saving}",
            *("--checkpoint-dir", "ckpt", "--market", "on-demand"),
        )
        self._saved_by = f"job-{self._jobs}"
        return bare_s, time.monotonic() - self._heard(word)

    def checkpoint_restore(self) -> tuple[float, float]:
        """Until the command has started with what `checkpoint_save` stored last."""
        bare_s, word = self._copy_out("saved"), f"restored-{self._jobs}"
        keys = {"resume_from": self._saved_by, "checkpoint_dir": "ckpt", "market": "on-demand"}
        run = f"test -e ckpt/new/small-aa; {self._gate.tell(word)}"
        file = self._laptop.write("restore", run=run, gpus=1, **keys)
        began = time.monotonic()
        self._laptop.command("run", file)
        return bare_s, self._heard(word) - began

    def _run(self, command: str, *options: str, folder: str = "empty") -> float:
        self._jobs += 1
        words = ["run", "--name", f"job-{self._jobs}", "--gpus", "1", *options]
        words += ["--", "sh", "-ec", command]
        place = self._laptop.folder / folder
        return seconds_for(lambda: self._laptop.command(*words, folder=place))

    def _shell(self, command: str) -> float:
        return seconds_for(lambda: self._laptop.run("sh", "-ec", command))

    def _copy_out(self, folder: str) -> float:
        self._shell(f"{self._ssh} rm -rf /work/{folder}")
        return self._shell(f"tar -c {folder} | {self._ssh} tar -x -C /work")

    def _heard(self, word: str) -> float:
        heard_at: float = until(lambda: self._gate.heard_at.get(word), _BOOT_WITHIN_S, every=1)
        return heard_at

    def _serve_uv(self) -> str:
        folder = self._lab.folder / "downloads"
        folder.mkdir()
        with tarfile.open(folder / "uv.tgz", "w:gz", compresslevel=1) as archive:
            archive.add(os.path.realpath(find_uv_bin()), "uv")
        self._lab.serve("busybox", "httpd", "-f", "-p", f"127.0.0.1:{_UV_PORT}", "-h", folder)
        return f"http://{INTERNET}:{_UV_PORT}/uv.tgz"


def measure(rounds: int, *, with_bucket: bool) -> dict[str, list[tuple[float, float]]]:
    times = defaultdict(list)
    with (
        running_lab(ROUND_TRIP_MS) as lab,
        laptop_beside(lab, "aws") as laptop,
        gate_in(lab) as gate,
    ):
        contest = Contest(laptop, gate, with_bucket=with_bucket)
        for subject in ["launch", *list(TARGETS)[1:] * rounds]:
            bare_s, our_s = getattr(contest, subject.replace(" ", "_"))()
            print(f"{subject}: {bare_s:.2f} s bare, {our_s:.2f} s with burstlane", flush=True)
            times[subject].append((bare_s, our_s))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of all but the launch")
    parser.add_argument("--no-bucket", action="store_true", help="send all through the SSH link")
    args, load = parser.parse_args(), os.getloadavg()[0]
    times = measure(args.rounds, with_bucket=not args.no_bucket)
    print(f"{os.cpu_count()} cores, load {load:.1f} before. Transfers are of {PAYLOAD_MB:.0f} MB.")
    print(f"{'Median seconds':20}{'baseline':>10}{'burstlane':>10}{'time':>8}{'speed':>8}")
    for subject, pairs in times.items():
        bare_s, our_s = (statistics.median(column) for column in zip(*pairs, strict=True))
        verdict = "met" if our_s / bare_s <= TARGETS[subject] else "NOT met"
        ratios = f"{our_s / bare_s:7.2f}x{bare_s / our_s:7.2f}x"
        print(f"{subject:20}{bare_s:10.2f}{our_s:10.2f}{ratios}  target {verdict}")


if __name__ == "__main__":
    main()
