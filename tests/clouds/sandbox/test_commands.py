"""Machines that the operator's own commands make and destroy."""

import threading

import pytest

from burstlane.clouds.sandbox import commands
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Shape
from tests.support.live import until

SHAPE = Shape(2, "A100", 0, 8000, 2**30, 0)


def test_a_boot_is_told_its_node_and_a_kill_ends_it_once(tmp_path):
    boot = f"echo $BURSTLANE_NODE $BURSTLANE_GPUS $BURSTLANE_MEMORY_MB > {tmp_path}/told"
    boot += '; sh "$BURSTLANE_JOIN_SCRIPT"'
    words = commands.commands_for(boot, f"echo once >> {tmp_path}/kills", "n-1", SHAPE, tmp_path)
    script = f"touch {tmp_path}/joined; sleep 600"
    booting = threading.Thread(target=commands.boot, args=(words, script, tmp_path))
    booting.start()
    until((tmp_path / "joined").exists)
    commands.kill(words, tmp_path)
    commands.kill(words, tmp_path)
    booting.join()
    assert [(tmp_path / file_name).read_text() for file_name in ("told", "kills")] == [
        "n-1 2 1024\n",
        "once\n",
    ]
    assert not (tmp_path / "join.sh").exists()


def test_a_machine_that_was_killed_first_never_boots(tmp_path):
    words = commands.commands_for(f"touch {tmp_path}/booted", "false", "n-1", SHAPE, tmp_path)
    commands.kill(words, tmp_path)
    commands.boot(words, "", tmp_path)
    assert not (tmp_path / "booted").exists()


def test_a_kill_that_fails_is_tried_again(tmp_path):
    words = commands.commands_for("true", f"rm {tmp_path}/machine", "n-1", SHAPE, tmp_path)
    assert commands.boot(words, "", tmp_path) == 0
    with pytest.raises(BurstlaneError, match="`kill_command` failed"):
        commands.kill(words, tmp_path)
    (tmp_path / "machine").touch()
    commands.kill(words, tmp_path)
    assert not (tmp_path / "machine").exists()
