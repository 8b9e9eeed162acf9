"""These tests run commands as people type them: with no file, completed, watched and piped."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from burstlane.cli.main import main
from tests.support.live import Live
from tests.support.parts import missing
from tests.support.policy import home


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    live = Live(tmp_path_factory.mktemp("terminal"))
    yield live.up(pools={"home": home(gpus="A100:2")})
    live.close()


def started(server, *words):
    command = [sys.executable, "-m", "burstlane", *words]
    # A test run that a script put in the background ignores SIGINT, and children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=server.folder, env=server.env, text=True, **pipes)


def completed(server, line):
    script = """eval "$(burstlane completion bash)"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
    _burstlane; echo "${COMPREPLY[@]}" """
    command = ["bash", "-c", script, "-", *line.split(" ")]
    return subprocess.run(command, env=server.env, capture_output=True, text=True).stdout.split()


def test_a_command_needs_no_file_and_its_words_stay_as_they_are(server):
    (server.folder / "train.py").write_text(
        "import os, sys; print(sys.argv[1:], os.environ['A'], os.environ['CUDA_VISIBLE_DEVICES'])"
        "; sys.exit(7)"
    )
    words = ["a b; $HOME", "--json", "--", "--gpus"]
    options = ["--gpus", "2", "--env", "A=b=c"]
    done = server.command("run", *options, "--", "python", "-u", "train.py", *words, expect=7)
    assert done.stdout == f"{words} b=c 0,1\n"
    assert "train failed" in done.stderr and "\x1b" not in done.stderr


def test_an_upload_shows_progress_on_a_terminal_only(server, tmp_path):
    def submit(stderr):
        (tmp_path / "weights").write_bytes(os.urandom(1_000_000))
        command = [sys.executable, "-m", "burstlane", "run", "--", "test -s weights"]
        return subprocess.run(command, cwd=tmp_path, env=server.env, stderr=stderr, check=True)

    screen, terminal = pty.openpty()
    submit(terminal)
    assert b"Uploading 1 MB: 52%" in os.read(screen, 10_000)
    assert b"Uploading" not in submit(subprocess.PIPE).stderr


def test_ctrl_c_leaves_the_job_running_where_watch_and_completion_find_it(server):
    with started(server, "run", "--name", "nap", "--", "echo up && sleep 600") as running:
        assert running.stdout.readline() == "up\n"
        running.send_signal(signal.SIGINT)
        assert "It keeps running. To stop it: burstlane cancel " in running.stderr.read()
    assert completed(server, "burstlane logs n") == ["nap"]
    with started(server, "ps", "--watch", "--json") as watching:
        assert [workload["state"] for workload in json.loads(watching.stdout.readline())] == [
            "running"
        ]
        server.client.cancel("nap")
        while json.loads(watching.stdout.readline()):
            pass
        watching.send_signal(signal.SIGINT)
    assert (running.returncode, watching.returncode) == (130, 130)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["sch"], ["schedules", "schema"]),
        (["run", "--dr"], ["--dry-run"]),
        (["schema", ""], ["config", "workload"]),
        (["sandbox", "b"], ["bill"]),
        (["init", "--engine", "k"], ["kubernetes"]),
        (["submit", ""], []),
        (["logs", ""], []),
    ],
)
def test_completion(capsys, words, expected):
    assert main(["completion", "zsh", "--", *words]) == 0
    assert capsys.readouterr().out.split() == expected


# Each completes the lines that it is given, and prints the words that were offered.
SHELLS = {
    "fish": r"""burstlane completion fish | source
    for line in $argv; complete -C $line | cut -f1; end""",
    "zsh": r"""zmodload zsh/zpty; zpty typing zsh -fi
    zpty -w typing 'eval "$(burstlane completion zsh)"; last() { print "<$@[-1]>" }; bindkey -e'
    for line; do
        zpty -w typing $line$'\t\C-alast '
        zpty -r typing seen '*<[a-z]*>*'; print ${${seen##*<}%>*}
    done""",
}


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_other_shells_offer_our_words_and_files_only_where_we_have_none(shell, tmp_path):
    (tmp_path / "scheme.yaml").touch()
    env = os.environ | {"HOME": str(tmp_path), "TERM": "xterm"}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    (tmp_path / "typed").write_text(SHELLS[shell])
    command = [
        shutil.which(shell) or missing(shell),
        "typed",
        "burstlane schem",
        "burstlane run sch",
    ]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, timeout=120)
    assert done.stdout.split() == [b"schema", b"scheme.yaml"], done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run"], "either a workload file, or a command"),
        (["run", "job.yaml", "--set", "gpus"], "Write --set KEY=VALUE"),
        (["submit", "--env", "TOKEN", "--", "x"], "--secret NAME"),
    ],
)
def test_mistakes_start_no_server(capsys, own_home, words, message):
    assert main(words) == 2
    assert message in capsys.readouterr().err and not any(own_home.iterdir())
