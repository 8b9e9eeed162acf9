"""An interruption is a reboot: real commands, stopped or killed, and what their successors find."""

import hashlib
import io
import json
import os
import signal
import sys
import tarfile
import textwrap

import pytest

from burstlane.model.keys import code_key
from burstlane.storage.logs import read_log
from burstlane.storage.trees.outputs import last_saved, list_outputs
from burstlane.storage.trees.snapshots import member_histories
from burstlane.storage.trees.tree import read_file
from burstlane.supervisor import processes
from burstlane.supervisor.attempt.results import read_results
from tests.support.live import until

pytestmark = pytest.mark.slow

PRELUDE = """
import os, signal, sys, time
from pathlib import Path
def put(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name + ".tmp").write_text(text)
    os.rename(name + ".tmp", name)
def pause():
    print("READY", flush=True)
    time.sleep(600)
def wait_for_gate():
    while not os.path.exists(os.environ["GATE"]): time.sleep(0.02)
"""
LIST = "import json, os; print(json.dumps({os.path.join(d, f)[2:]: open(os.path.join(d, f)).read()"
LIST += " for d, _, files in os.walk('.') for f in files if not f.endswith('.py')}))"


class Job:
    """A task whose script is `job.py`, and whose whole working folder is its checkpoint."""

    def __init__(self, member, store, folder):
        self._member, self._store, self._folder = member, store, folder
        self.number, self.changes = 0, {"checkpoint_dir": "."}

    def start(self, script, run="exec {python} job.py", files=None):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for name, text in {
                "job.py": PRELUDE + textwrap.dedent(script),
                **(files or {}),
            }.items():
                about = tarfile.TarInfo(name)
                about.size = len(text)
                archive.addfile(about, io.BytesIO(text.encode()))
        code = code_key(hashlib.sha256(packed.getvalue()).hexdigest())
        self._store.put(code, packed.getvalue())
        self.number += 1
        env = {"BURSTLANE_TEAM": "vision", "GATE": str(self._folder / "gate")}
        env |= {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        run = run.replace("{python}", f"{sys.executable} -S")
        self.supervisor = self._member(run, self.number, code=code, env=env, **self.changes)

    def log(self):
        return read_log(self._store, f"logs/{self.number}", 0).decode()

    def wait_until_ready(self):
        until(lambda: "READY" in self.log())

    def open_gate(self):
        (self._folder / "gate").touch()

    def saved(self):
        listing = last_saved(self._store, "saved", None, None).get(0, {})
        return {
            name: b"".join(read_file(self._store, stored)).decode(errors="replace")
            for name, stored in listing.items()
            if not stored.get("folder")
        }

    def exit(self):
        def last_report():
            results = read_results(self._store, "w").get(f"w.0.{self.number}")
            return results and results[0]["reports"][-1]

        return until(lambda: (last := last_report()) and last["kind"] == "exit" and last)

    def stop(self):
        self.supervisor.send_signal(signal.SIGTERM)
        return self.exit()

    def lose_node(self):
        self.supervisor.kill()
        self.supervisor.wait()
        processes.kill_all(self._folder)

    def next_attempt_finds(self):
        self.start(LIST)
        self.exit()
        return json.loads(self.log())


@pytest.fixture
def job(member, store, tmp_path):
    return Job(member, store, tmp_path)


def test_every_attempt_has_the_same_real_paths_and_one_without_checkpoints_starts_clean(
    job, tmp_path
):
    script = """
        names = ["OUTPUT_DIR", "CHECKPOINT_DIR", "DATASET_ROWS", "SETUP_DIR"]
        print(os.getcwd(), *[os.environ["BURSTLANE_" + name] for name in names], os.listdir("."))
        print(os.listdir(os.environ["BURSTLANE_OUTPUT_DIR"]), flush=True)
        os.system("find $BURSTLANE_DATASET_ROWS -type f")
        put("made", "x"); put(os.environ["BURSTLANE_OUTPUT_DIR"] + "/made", "x")
        pause()
    """
    logs = []
    for node in ("here", "there"):
        (copy := tmp_path / node / f"rows-{node}").mkdir(parents=True)
        (copy / "part-0").touch()
        dataset = {"variable": "BURSTLANE_DATASET_ROWS", "name": "rows", "source": str(copy)}
        job.changes = {"datasets": [dataset | {"cache": None, "last_name": "rows-here"}]}
        job.changes |= {"cache": str(tmp_path / node / "cache"), "setup": "true"}
        job.start(script)
        job.wait_until_ready()
        logs.append(job.log().replace("rows-here/ ", "rows-here "))
        job.stop()
    assert logs[0] == logs[1] and "['job.py']\n[]\n" in logs[1] and "/part-0" in logs[1]
    until(lambda: not os.path.lexists(logs[0].split()[0]))


@pytest.mark.parametrize(("mode", "end"), [("a", "stop"), ("w", "stop"), ("w", "lose_node")])
def test_an_open_list_of_results_comes_back_with_its_cursor(job, mode, end):
    job.start(f"""
        signal.signal(15, lambda *_: sys.exit(143))
        with open("predictions.pt", "{mode}") as results:
            for item in range(6):
                results.write(f"{{item}}\\n"); results.flush()
                time.sleep(0.02); put("cursor", str(item + 1))
            pause()
    """)
    job.wait_until_ready()
    if end == "lose_node":
        until(lambda: job.saved().get("cursor") == "6")
    getattr(job, end)()
    assert job.next_attempt_finds() == {"predictions.pt": "0\n1\n2\n3\n4\n5\n", "cursor": "6"}


def test_deleted_files_stay_deleted_and_json_lines_void_no_save(job):
    job.start("""
        for item in range(5): put(f"todo/{item}", "x")
        wait_for_gate()
        for item in range(4): os.remove(f"todo/{item}")
        def save(*_):
            put("model.bin", "state"); put("metrics.json", '{"a":1}\\n{"a":2}\\n'); os._exit(0)
        signal.signal(15, save)
        pause()
    """)
    until(lambda: len(job.saved()) == 5)
    job.open_gate()
    job.wait_until_ready()
    until(lambda: [*job.saved()] == ["todo/4"])
    job.stop()
    assert sorted(job.next_attempt_finds()) == ["metrics.json", "model.bin", "todo/4"]


HALF_WRITTEN = {
    "emptied": 'file = open("step-1/model.log", "wb")',
    "overwritten": 'file = open("step-1/model.log", "w"); file.write("ha\\n"); file.flush()',
    "beside it": 'put("config", "2"); file = open("model.log", "wb", 0); file.write(b"ha")',
    "just begun": 'os.mkdir("step-2")',
    "between files": 'put("step-2/config", "2")',
}


@pytest.mark.parametrize("how", HALF_WRITTEN)
def test_a_half_written_checkpoint_never_replaces_the_last_whole_one(job, how):
    job.start(f"""
        put("step-1/config", "1"); put("step-1/model.log", "whole")
        wait_for_gate()
        {HALF_WRITTEN[how]}
        time.sleep(1.5)
        pause()
    """)
    until(lambda: len(job.saved()) == 2)
    job.open_gate()
    job.wait_until_ready()
    job.stop()
    assert job.next_attempt_finds() == {"step-1/config": "1", "step-1/model.log": "whole"}


def test_a_save_that_is_under_way_at_the_notice_is_let_end(job):
    job.changes["grace_s"] = 120
    job.start("""
        with open("model", "w") as file:
            print("READY", flush=True)
            for _ in range(20): file.write("x"); file.flush(); time.sleep(0.05)
        pause()
    """)
    job.wait_until_ready()
    job.stop()
    assert job.next_attempt_finds() == {"model": "x" * 20}


def test_saves_in_place_that_never_pause_for_long_still_commit_whole(job, store):
    job.start("""
        for step in range(10**6):
            with open("last", "wb") as file:
                for _ in range(5): file.write(b"%09d" % step * 25_000); file.flush()
            time.sleep(0.1)
    """)
    until(
        lambda: any(
            history[0].sequence >= 4 for history in member_histories(store, "saved").values()
        )
    )
    job.lose_node()
    saved = job.saved()["last"]
    assert saved == saved[:9] * 125_000
    assert sum(entry.size for entry in store.list("saved")) < 5 * len(saved)


def test_a_job_that_always_has_its_next_save_open_still_has_whole_ones_kept(job):
    job.start("""
        file = open("next-0", "wb", 0)
        for step in range(10**6):
            file.write(b"\\0half"); time.sleep(0.1); file.write(b" and whole")
            following = open(f"next-{step + 1}", "wb", 0)
            file.close(); os.rename(file.name, "last"); file = following
    """)
    assert until(job.saved, every=0.3) == {"last": "\0half and whole"}


def test_the_library_is_answered_only_once_the_files_are_stored(job):
    job.changes = {}  # It has not even said that it checkpoints.
    job.start("""
        import socket
        results = open("results.bin", "wb", 0); results.write(b"\\0\\1")
        put(os.environ["BURSTLANE_OUTPUT_DIR"] + "/item-0", "done")
        time.sleep(0.02)
        with socket.socket(socket.AF_UNIX) as supervisor:
            supervisor.connect(os.environ["BURSTLANE_FILES_SOCKET"])
            supervisor.sendall(b"keep\\n")
            assert supervisor.makefile().readline() == "ok\\n"
        os.kill(os.getppid(), signal.SIGKILL)
    """)
    job.supervisor.wait()
    assert job.saved() == {"item-0": "done", "results.bin": "\0\1"}


def test_the_library_is_answered_after_the_signal_has_ended_the_shell_above_it(job):
    script = """
        import socket
        def save(*_):
            time.sleep(0.2); put("item", "done")
            with socket.socket(socket.AF_UNIX) as supervisor:
                supervisor.connect(os.environ["BURSTLANE_FILES_SOCKET"])
                supervisor.sendall(b"keep\\n")
                sys.exit(print(supervisor.makefile().readline()))
        signal.signal(15, save)
        pause()
    """
    job.start(script, "{python} job.py; true")
    job.wait_until_ready()
    job.stop()
    assert "ok" in job.log()


def test_a_memory_map_is_kept_as_it_was_last_written_though_its_times_stand_still(job):
    job.changes = {"checkpoint_dir": "saves"}
    job.start("""
        import mmap
        with open("table", "w+b", 0) as file:
            file.write(b"00")
            table = mmap.mmap(file.fileno(), 0)
            table[0:1] = b"1"; time.sleep(0.05); put("saves/cursor", "1")
            wait_for_gate()
            table[1:2] = b"2"; put("saves/cursor", "2")
            pause()
    """)
    until(lambda: job.saved() == {"table": "10", "saves/cursor": "1"})
    job.open_gate()
    until(lambda: job.saved().get("saves/cursor") == "2")
    assert job.saved()["table"] == "12"


LAUNCH = """
import signal, subprocess, sys
if sys.argv[1:]: signal.signal(15, lambda *_: (child.terminate(), sys.exit(1)))
child = subprocess.Popen([sys.executable, "job.py"], stdout=subprocess.PIPE, text=True)
for line in child.stdout: print("read", line, end="")
open("next-step", "w")
"""
READERS = {
    "tee": "{python} job.py | tee /dev/null",
    "launcher": "{python} launch.py",
    "launcher that leaves": "{python} launch.py leaves",
    "loop": '{python} job.py | while read line; do echo "$(date +%T) $line"; done',
    "program": "{python} job.py | {python} -c 'for line in open(0): print(line, end=\"\")' | cat",
    "terminal": "{python} -c 'import pty, sys; pty.spawn([sys.executable, \"job.py\"])'",
}


@pytest.mark.parametrize("reader", READERS)
def test_whatever_reads_a_programs_output_lives_as_long_as_the_program(job, reader):
    script = """
        def save(*_):
            time.sleep(0.5); print("saving"); time.sleep(0.2); put("step", "17"); sys.exit(143)
        signal.signal(15, save)
        pause()
    """
    job.start(script, READERS[reader], {"launch.py": LAUNCH})
    job.wait_until_ready()
    job.stop()
    assert "saving" in job.log()
    assert job.saved() == {"step": "17"}


def test_a_program_does_not_take_the_end_of_its_stopped_input_for_the_end_of_its_work(job):
    feed = "{python} -c 'import signal, sys, time; signal.signal(15, lambda *_: sys.exit()); "
    feed += "print(); time.sleep(600)'"
    script = """
        signal.signal(15, lambda *_: (put("state", "interrupted"), os._exit(143)))
        for line in sys.stdin: print("READY", flush=True)
        put("state", "finished"); os._exit(0)
    """
    job.start(script, f"{feed} | {{python}} job.py")
    job.wait_until_ready()
    job.stop()
    assert job.saved() == {"state": "interrupted"}


@pytest.mark.parametrize("made_again", [False, True])
def test_a_job_does_not_succeed_without_linked_files_that_stayed_on_its_last_node(
    job, tmp_path, made_again
):
    item = tmp_path / "of-the-node/item-0"
    job.start(f"""
        time.sleep(0.02); put("{item}", "x"); put("cursor", "1")
        os.symlink("{item.parent}", os.environ["BURSTLANE_OUTPUT_DIR"] + "/items")
        pause()
    """)
    job.wait_until_ready()
    job.stop()
    item.unlink()
    job.start(f'put("{item}", "x")' if made_again else "")
    error = job.exit()["error"]
    assert error is None if made_again else str(item) in error


def test_a_clusters_bare_signal_keeps_the_outputs(job, store):
    job.changes = {}
    job.start('put("model.pt", "17"); pause()')
    job.wait_until_ready()
    assert job.stop()["output_files"] == 1
    assert [*list_outputs(store, "outputs/1")] == ["model.pt"]


def test_a_job_that_saves_all_the_time_is_stopped_between_two_saves(job):
    job.start("""
        for step in range(10**9):
            with open("cursor.json", "w") as cursor:
                time.sleep(0.003)
                cursor.write('{"step": %d}' % step)
            print(step, "READY", flush=True)
            time.sleep(0.002)
    """)
    job.wait_until_ready()
    job.stop()
    last_printed = int(job.log().rpartition(" READY")[0].split()[-1])
    assert json.loads(job.next_attempt_finds()["cursor.json"])["step"] >= last_printed
