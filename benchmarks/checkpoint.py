"""Saves and restores beside torch.save, safetensors and torch.distributed.checkpoint.

    python benchmarks/checkpoint.py [--gib 1 4] [--store disk s3] [--rounds 3] [--folder DIR]

Needs Linux and the `test-all` extra; for S3 also scripts/install-test-tools.sh, and s3fs for the
baselines. Each method runs in a process of its own, on float32 tensors shaped like a 20-layer
transformer's. Times are the best of the rounds, as other load only ever adds to them. A first
save is timed in a new process each round. Durable means synced to disk, or acknowledged by the S3
server, which runs on this machine. Restores fill existing tensors from an empty page cache, and
their result is checked.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(REPOSITORY))

from burstlane.checkpoint import Checkpointer  # noqa: E402
from burstlane.cli.output import print_table  # noqa: E402
from burstlane.storage.locations import open_store  # noqa: E402
from tests.support.s3 import BUCKET, running_s3, s3_environment  # noqa: E402

LAYERS = 20


class Method:
    """`start` is the stall, and returns a function that waits until the save is durable."""

    makes_buffers = False  # If so, its first save is not one of the rounds.

    def __init__(self, location):
        self.location, self.in_s3 = location, location.startswith("s3://")
        if self.in_s3:
            import s3fs

            self.bucket = s3fs.S3FileSystem()

    def tidy(self, step):
        store = open_store(self.location)
        for entry in store.list():
            if not entry.key.startswith(str(step)):
                store.delete(entry.key)

    @contextmanager
    def opened(self, step, mode):
        path = f"{self.location}/{step}"
        with self.bucket.open(path, mode) if self.in_s3 else Path(path).open(mode) as file:
            yield file
            if not self.in_s3:
                file.flush()
                os.fsync(file.fileno())


class Burstlane(Method):
    makes_buffers = True

    def __init__(self, location):
        super().__init__(location)
        self.checkpoints = Checkpointer(location, keep=1)

    def start(self, step, state):
        self.checkpoints.save(step, state)
        return self.checkpoints.wait

    def tidy(self, step):
        self.checkpoints._thread.join()

    def restore(self, step, state):
        Checkpointer(self.location).restore(into=state)


class AsyncSave(Method):
    stager = None

    def start(self, step, state):
        from torch.distributed.checkpoint import FileSystemWriter, async_save
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

        path = f"{self.location}/{step}"
        # For a bucket, `sync_files` would sync the whole machine.
        writer = FsspecWriter(path, sync_files=False) if self.in_s3 else FileSystemWriter(path)
        return async_save(state, storage_writer=writer, async_stager=self.stager).result

    def restore(self, step, state):
        from torch.distributed.checkpoint import load

        load(state, checkpoint_id=f"{self.location}/{step}")


class AsyncSaveReusing(AsyncSave):
    makes_buffers, restore = True, None

    def start(self, step, state):
        import torch
        from torch.distributed.checkpoint.staging import BlockingAsyncStager

        if self.stager is None:  # Left to itself it would pin the buffers, which needs a GPU.
            self.stager = BlockingAsyncStager(cache_staged_state_dict=True)
            self.stager.state_dict_cache = {key: torch.empty_like(t) for key, t in state.items()}
        return super().start(step, state)


class TorchSave(Method):
    def start(self, step, state):
        import torch

        with self.opened(step, "wb") as file:
            torch.save(state, file)
        return lambda: None

    def restore(self, step, state):
        import torch

        with self.opened(step, "rb") as file:
            copy_into(state, torch.load(file))


class Safetensors(Method):
    def start(self, step, state):
        from safetensors.torch import save_file

        with self.local_copy(step) as path:
            save_file(state, path)
            with path.open("rb") as file:
                if self.in_s3:
                    self.bucket.put_file(str(path), f"{self.location}/{step}")
                else:
                    os.fsync(file.fileno())
        return lambda: None

    def restore(self, step, state):
        from safetensors.torch import load_file

        with self.local_copy(step) as path:
            if self.in_s3:
                self.bucket.get_file(f"{self.location}/{step}", str(path))
            copy_into(state, load_file(path))

    @contextmanager
    def local_copy(self, step):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch if self.in_s3 else self.location, str(step))


METHODS = {
    "burstlane": Burstlane,
    "async_save, reused": AsyncSaveReusing,
    "async_save": AsyncSave,
    "torch.save": TorchSave,
    "safetensors": Safetensors,
}


def copy_into(targets, sources):
    for key, target in targets.items():
        target.copy_(sources[key])


def make_state(gib):
    import torch

    width = int((gib * 2**30 / (LAYERS * 12 * 4)) ** 0.5)
    rows = {"qkv": 3 * width, "out": width, "up": 4 * width, "down": 4 * width}
    shapes = {f"{name}.weight": (count, width) for name, count in rows.items()}
    shapes |= {f"{name}.bias": (count,) for name, count in rows.items()}
    torch.manual_seed(0)
    return {
        f"{n}.{name}": torch.rand(shape) for n in range(LAYERS) for name, shape in shapes.items()
    }


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def empty_page_cache(folder):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def stalls_side_by_side(checkpoints, state):
    """These three are close, so they take turns in one process. The rivals get their best case."""
    import torch
    from torch.distributed.checkpoint.staging import BlockingAsyncStager

    buffers = {key: tensor.clone() for key, tensor in state.items()}
    stager = BlockingAsyncStager(cache_staged_state_dict=True)
    stager.state_dict_cache = buffers
    arrays = [[tensor.numpy() for tensor in each.values()] for each in (buffers, state)]
    cores = os.cpu_count()
    with ThreadPoolExecutor(cores) as pool:
        rivals = {
            "burstlane": lambda: checkpoints.save(0, state),
            "staging of async_save, reused": lambda: stager.stage(state),
            "memory copy": lambda: list(pool.map(np.copyto, *arrays)),
        }
        best = dict.fromkeys(rivals, float("inf"))
        for threads in [1, cores] * 6:  # On a busy machine PyTorch copies faster with one.
            torch.set_num_threads(threads)
            for name, rival in rivals.items():
                started = time.perf_counter()
                rival()
                best[name] = min(best[name], time.perf_counter() - started)
                checkpoints._thread.join()
    return best


def measure_first_stall(name, location, gib):
    import torch.distributed.checkpoint  # noqa: F401  (before the clock starts)

    warnings.simplefilter("ignore")
    state, method = make_state(gib), METHODS[name](location)
    started = time.perf_counter()
    wait = method.start(0, state)
    stall_s = time.perf_counter() - started
    wait()
    return stall_s


def measure(name, location, gib, rounds, folder):
    import torch.distributed.checkpoint  # noqa: F401  (before any clock starts)

    warnings.simplefilter("ignore")
    state, method = make_state(gib), METHODS[name](location)
    size, store, steps = (
        sum(t.nbytes for t in state.values()),
        open_store(location),
        iter(range(10, 99)),
    )

    def save(changed_prefix):
        for key, tensor in state.items():
            if key.startswith(changed_prefix):
                tensor += 1
        step, before = next(steps), {entry.key for entry in store.list()}
        started = time.perf_counter()
        wait = method.start(step, state)
        stall_s = time.perf_counter() - started
        wait()
        durable_s = time.perf_counter() - started
        method.tidy(step)
        written = sum(entry.size for entry in store.list() if entry.key not in before)
        empty_page_cache(folder)  # So that no writing is left over for the next round.
        return {"step": step, "stall": stall_s, "durable": durable_s, "bytes": written}

    def restore(step):
        sums = [tensor.sum().item() for tensor in state.values()]
        for tensor in state.values():
            tensor.zero_()
        empty_page_cache(folder)
        started = time.perf_counter()
        method.restore(step, state)
        seconds = time.perf_counter() - started
        assert [tensor.sum().item() for tensor in state.values()] == sums
        return seconds

    Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak.
    resident = memory("VmRSS")
    saves = [save("") for _ in range(method.makes_buffers + rounds)]
    result = {"memory": (memory("VmHWM") - resident) / size}
    result |= {key: min(s[key] for s in saves[-rounds:]) for key in ("stall", "durable", "bytes")}
    if name in ("burstlane", "async_save"):
        saves = [save("0.") for _ in range(rounds)]
        result |= {f"frozen {key}": min(s[key] for s in saves) for key in ("durable", "bytes")}
    if method.restore:
        result["restore"] = min(restore(saves[-1]["step"]) for _ in range(rounds))
    if name == "burstlane":
        result["side by side"] = stalls_side_by_side(method.checkpoints, state)
    return result


def in_new_process(name, kind, gib, rounds, parent):
    """Return a method's measurements, or with no rounds only the stall of its first save."""
    with ExitStack() as stack:
        folder = location = stack.enter_context(tempfile.TemporaryDirectory(dir=parent))
        env = dict(os.environ)
        if kind == "s3":
            env |= s3_environment(stack.enter_context(running_s3(folder)))
            location = f"s3://{BUCKET}/run"
        job = json.dumps([name, location, gib, rounds, folder])
        command = [sys.executable, __file__, "--measure", job]
        return json.loads(subprocess.check_output(command, env=env))


def compare(names, kind, gib, rounds, parent):
    results = {name: in_new_process(name, kind, gib, rounds, parent) for name in names}
    # They take turns, as fresh memory costs less when another process has just given some back.
    first_stalls = {"burstlane": [], "async_save": []}
    for _ in range(rounds):
        for name, stalls in first_stalls.items():
            stalls.append(in_new_process(name, kind, gib, 0, parent))
    for name, stalls in first_stalls.items():
        results[name]["first stall"] = min(stalls)
    return results


def report(results):
    columns = ["first stall", "stall", "durable", "frozen durable", "restore", "memory"]
    print_table(
        ["", *(f"{column} ({'x state' if column == 'memory' else 's'})" for column in columns)],
        (
            [name, *(f"{r[c]:.3f}" if c in r else None for c in columns)]
            for name, r in results.items()
        ),
    )
    ours, theirs = results["burstlane"], results["async_save"]
    close = ours["side by side"]
    print("\nStall, taking turns (s):", "; ".join(f"{key} {s:.3f}" for key, s in close.items()))
    stall, reused, bare = close.values()
    targets = [
        ("first stall / async_save's first", ours["first stall"] / theirs["first stall"], 1.0),
        ("stall / async_save", ours["stall"] / theirs["stall"], 0.4),
        ("stall / async_save, reused", stall / reused, 1.0),
        ("stall / memory copy", stall / bare, 1.3),
        ("durable / async_save", ours["durable"] / theirs["durable"], 0.8),
        ("frozen bytes / async_save", ours["frozen bytes"] / theirs["frozen bytes"], 1 / 15),
        ("frozen durable / async_save", ours["frozen durable"] / theirs["frozen durable"], 0.15),
        ("restore / load", ours["restore"] / theirs["restore"], 1.0),
        ("extra memory / state", ours["memory"], 1.1),
    ]
    print()
    print_table(
        ["ratio", "measured", "target", ""],
        (
            [name, f"{got:.3f}", f"{most:.3g}", "met" if got <= most else "MISSED"]
            for name, got, most in targets
        ),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gib", type=float, nargs="+", default=[1, 4])
    parser.add_argument("--store", choices=["disk", "s3"], nargs="+", default=["disk", "s3"])
    parser.add_argument("--rounds", type=int, choices=range(1, 21), default=3, metavar="N")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="on the disk to measure")
    parser.add_argument("--brief", action="store_true", help="only what the targets need")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        name, location, gib, rounds, _ = job = json.loads(args.measure)
        print(json.dumps(measure(*job) if rounds else measure_first_stall(name, location, gib)))
        return
    if shutil.disk_usage(args.folder).free < (args.rounds * 2 + 2) * max(args.gib) * 2**30:
        parser.error(f"{args.folder} has too little free space. Choose another with --folder.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is stopped.
    names = ["burstlane", "async_save"] if args.brief else METHODS
    for kind in args.store:
        for gib in args.gib:
            print(f"\n{gib:g} GiB to {kind}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
            report(compare(names, kind, gib, args.rounds, args.folder))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
