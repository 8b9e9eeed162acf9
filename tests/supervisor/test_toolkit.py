"""What every job finds, whatever its image: burstlane's library, and a strict shell."""

import json
import shutil
import sys
from pathlib import Path

import numpy
import pytest

from burstlane.checkpoint import Checkpointer
from burstlane.engines.kubernetes.runtime import pack
from tests.support.jobs import Node, oldest_python
from tests.support.wheels import make_wheel

pytestmark = pytest.mark.slow

COUNT = """
import importlib.util, sys
import burstlane.queues, burstlane.storage.backends.layered, burstlane.storage.backends.signed
from burstlane.checkpoint import Checkpointer, FinishedItems

with Checkpointer(sys.argv[1] + "/state") as checkpoints:
    found = checkpoints.restore()
    step = found.step + 1 if found else 1
    checkpoints.save(step, {"step": step, "blob": bytearray(b"x" * 5000)})
with FinishedItems(sys.argv[1] + "/items") as finished:
    finished.add(step)
    print(step, len(finished))
print([name for name in ("xxhash", "pydantic", "numpy") if importlib.util.find_spec(name)])
"""


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "node")


def check_library(node, folder, **keys):
    for step in (1, 2):
        ended = node.run(f"python count.py {folder}", {"count.py": COUNT}, **keys)
        assert ended.lines == [f"{step} {step}", "[]"]
    # Its checksums are those of the xxhash package.
    with Checkpointer(folder / "state") as checkpoints:
        assert checkpoints.restore(rng=False).state == {"step": 2, "blob": b"x" * 5000}


def test_the_library_works_in_the_oldest_python_with_nothing_installed(node, tmp_path):
    node.use_python(oldest_python())
    check_library(node, tmp_path)


def test_it_works_in_a_container_which_keeps_its_own_module_path(node, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/own.py").write_text("print('own')")
    wrapper = ["env", f"PATH={node.bin}", f"PYTHONPATH={tmp_path}/theirs"]
    check_library(node, tmp_path, wrapper=wrapper)
    script = "python -c 'import own, burstlane; print(burstlane.__file__)'"
    own, library = node.run(script, wrapper=wrapper).lines
    assert own == "own" and Path(library).is_relative_to(node.folder)


@pytest.mark.parametrize("setting", ["PYTHONPATH=src", 'export A=1 PYTHONPATH="$(pwd)/src";'])
def test_a_script_that_sets_its_own_module_path_keeps_the_library(node, setting):
    script = f"{setting} python -c 'import own, burstlane.queues'"
    assert node.run(script, {"src/own.py": "print('own')"}).lines == ["own"]


def test_arrays_are_saved_with_the_jobs_own_numpy_and_no_xxhash(node, tmp_path):
    [packages] = node.use_python(sys.executable).glob("lib/*/site-packages")
    for part in Path(numpy.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    script = (
        "import numpy; from burstlane.checkpoint import Checkpointer\n"
        f"with Checkpointer('{tmp_path}/c') as c: c.save(1, dict(w=numpy.arange(2e6)))"
    )
    assert node.run("python save.py", {"save.py": script}).lines == []
    with Checkpointer(tmp_path / "c") as checkpoints:
        assert (checkpoints.restore(rng=False).state["w"] == numpy.arange(2e6)).all()


def test_a_burstlane_that_the_job_has_installed_goes_first(node):
    [packages] = node.use_python(sys.executable).glob("lib/*/site-packages")
    (packages / "burstlane").mkdir()
    (packages / "burstlane/__init__.py").touch()
    (packages / "burstlane/__main__.py").write_text("print('its own')")
    assert node.run("python -m burstlane").lines == ["its own"]


@pytest.mark.parametrize("kind", ["redis", "sqs"])
def test_a_worker_is_lent_its_queues_client(node, kind):
    queue = json.dumps({"type": kind, "url": "redis://127.0.0.1:1", "region": "eu-west-2"})
    script = (
        "import os; from burstlane.queues.adapters import QueueAddress, open_queue\n"
        "open_queue(QueueAddress.from_json(os.environ['BURSTLANE_QUEUE']))\n"
    )
    if kind == "sqs":
        script += "import boto3; boto3.client('sqs', 'eu-west-2')"
    else:  # What redis imports on Debian 12's Python, and on Ubuntu 22.04's.
        script += "import async_timeout"
    env = {"BURSTLANE_QUEUE": queue, "AWS_EC2_METADATA_DISABLED": "true"}
    assert node.run("python w.py", {"w.py": script}, env, wrapper=["env"]).lines == []


def test_a_container_with_no_bash_is_strict_too(node, tmp_path):
    shutil.copytree(node.bin, tmp_path / "image", symlinks=True, ignore=lambda *_: ["bash"])
    wrapper = ["env", f"PATH={tmp_path}/image"]
    ended = node.run("echo one\ncat absent 2>/dev/null | tee log\necho three", wrapper=wrapper)
    assert ended == (1, "exited with code 1 at line 2: cat absent 2>/dev/null | tee log", "one\n")


def test_the_packed_supervisor_brings_all_of_it(node, tmp_path):
    pack(packed := tmp_path / "supervisor", shell=False)
    node.supervisor = [packed / "lib/loader", "--library-path", packed / "lib", packed / "python"]
    (node.bin / "bash").unlink()
    check_library(node, tmp_path)
    wheel = make_wheel(tmp_path, "tools", "1.0")
    script = "tools\nPYTHONPATH=src python -c 'import burstlane.checkpoint'\nfalse | cat"
    ended = node.run(script, requirements=["--no-index", str(wheel)])
    assert ended.error == "exited with code 1 at line 3: false | cat" and "tools 1.0" in ended.log
