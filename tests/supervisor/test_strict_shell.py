"""A script stops at its first failure and names the line. What is no failure goes on as before."""

import os
import subprocess
import sys

import pytest

from burstlane.supervisor.preparation.strict_shell import failed_line, strict
from tests.support.jobs import PRELUDE


@pytest.fixture
def run(tmp_path):
    """Returns the exit code, the output and the failed line.

    `crash` exits with 3. `chatter` prints lines, and takes a broken pipe for an error of its own.
    """
    chatter = "import sys\nfor _ in range(int([*sys.argv, 10**9][1])): print('y')"
    (tmp_path / "chatter").write_text(f"#!{sys.executable} -S\n{chatter}")
    (tmp_path / "chatter").chmod(0o755)
    (tmp_path / "crash").write_text("#!/bin/sh\nexit 3\n")
    (tmp_path / "crash").chmod(0o755)

    def run(script, shell="bash"):
        done = subprocess.run(
            [shell, "-c", strict(script, PRELUDE, tmp_path / "failure")],
            cwd=tmp_path,
            env={"PATH": f"{tmp_path}:{os.defpath}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stdout, failed_line(script, tmp_path / "failure")

    return run


@pytest.mark.parametrize(
    ("script", "line"),
    [
        ("crash\necho after", 1),
        ("crash; echo after", 1),
        ("crash 2>&1 | tee log", 1),
        ("true\n\n# a note\ncrash | cat | cat\necho after", 4),
        ("crash && echo no\necho after", 1),
        ("cd . &&\n  crash 2>&1 | cat && echo no  # why\necho after", 2),
        ("true\nvalue=$(crash | cat)\necho after", 2),
        ("value=$(crash; echo no)\necho after", 1),
        ("(crash; echo no)\necho after", 1),
        ("for i in 1 2; do\n  crash\ndone\necho after", 2),
        ("train() { crash; echo no; }\ntrain | cat\necho after", 2),
        ("train() { crash; echo no; }\ntrain\necho after", 2),
        ("yes | head -0\ncrash\necho after", 2),
        ("yes | head -0\ncrash | cat\necho after", 2),
        ("crash | yes | head -0\necho after", 1),
        ("yes | crash\necho after", 1),
        ("yes | head -2 | while read -r y; do crash; echo no; done", 1),
        ("set +e\ncrash\nset -e\ncrash | cat\necho after", 4),
        ("crash &\nwait $!\necho after", 2),
        ("cat <<END >/dev/null\na | b && c\nEND\ncrash\necho after", 4),
        ("trap 'true' INT TERM\ncrash | cat\necho after", 2),
        ("trap 'true' EXIT\ncrash\necho after", 2),
        ("trap 'true' ERR\ncrash | cat\necho after", 2),
        ("(cd . && crash) && echo no\necho after", 1),
        ("crash {1,2} && { echo no; echo no; }\necho after", 1),
        ("train() { crash && echo no; echo no; }\ntrain", 2),
        ("case a in a|head) crash && echo no;; esac\necho after", 1),
        ("for gpu in 0 1; do crash $gpu & done\nwait\necho after", 2),
        ("(crash) & (true) & wait", 1),
        ("true & crash 2>&1 | tee log &\nwhile jobs -r | grep -q .; do :; done\nwait", 3),
        ("(seq 50; crash) | head -0\necho after", 1),
        ("export X=$(crash)", 1),
        ("export X=`crash`", 1),
        ('true\nexport A=1 B X="$(crash | cat)/bin" C=$(echo c)  # why\necho after', 2),
        ("export A=$(echo a\n) \\\n B=b\ndeclare -rx X=$(echo $(echo a); crash)\necho after", 4),
        ("export X=$(crash) && echo no\necho after", 1),
        ("true && export X=$(crash) Y=$(true) && echo no", 1),
        ("false || readonly X=$(crash)\necho after", 1),
        ("train() { local x=$(crash); echo no; }\ntrain", 2),
        ("if true; then export X=$(crash); fi\necho after", 1),
    ],
)
def test_a_failure_stops_the_script_and_names_its_line(run, script, line):
    assert run(script) == (3, "", f"line {line}: {script.splitlines()[line - 1].strip()}")


@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("yes | head -1", "y\n"),
        ("yes | head -1\nyes | head -1\necho after", "y\ny\nafter\n"),
        ("yes | cat | head -1 && echo after", "y\nafter\n"),
        ("yes | head -1 || echo failed", "y\n"),
        ("if yes | grep -q y; then echo found; else echo absent; fi", "found\n"),
        ("if yes | grep -q y\nthen echo found\nfi", "found\n"),
        ("first=$(yes | head -1)\necho $first", "y\n"),
        ('echo "$(yes | head -1)"; true', "y\n"),
        ("first() { yes | head -1; }\nfirst\nfirst", "y\ny\n"),
        ("first() { yes | head -1; }\nvalue=$(first)\necho $value", "y\n"),
        ("(yes | head -1)\necho after", "y\nafter\n"),
        ("for i in 1 2; do yes | head -1; done", "y\ny\n"),
        ("while :; do echo y; done | head -1", "y\n"),
        ("yes | head -1 | while read -r y; do echo $y; done", "y\n"),
        ("trap 'echo bye' EXIT\nyes | head -1", "y\nbye\n"),
        ("set +e\ncrash\necho $?\ncrash | cat", "3\n"),
        ("set +e\ncrash | cat\necho ${PIPESTATUS[0]}", "3\n"),
        ("set -o pipefail; set +e\ncrash | cat\necho $?", "3\n"),
        ("set +e\ncrash && echo no\necho after", "after\n"),
        ("set -euo pipefail\nyes | head -1\necho after", "y\nafter\n"),
        ("crash || true\n! crash\nif crash; then echo no; fi\necho after", "after\n"),
        ("crash | cat || echo caught $?", "caught 3\n"),
        ("[ -f absent ] && echo no\n[[ a = b && c ]] && echo no\necho after", "after\n"),
        ("echo a | grep -q b && echo no\necho after", "after\n"),
        ("for i in 1 2; do crash && break; echo again; done", "again\nagain\n"),
        ("true && for i in 1; do echo $i; done", "1\n"),
        ("true && if true; then echo yes; fi", "yes\n"),
        ("case a in a|b) true && echo a;; esac", "a\n"),
        ("true && true &\nwait", ""),
        ("true | for i in 1; do echo $i; done", "1\n"),
        ('echo \'a | b && c\'; echo "$(echo "d | e && f")"', "a | b && c\nd | e && f\n"),
        ("true && cat <<'END'\na | b && c\nEND\necho after", "a | b && c\nafter\n"),
        ("true\ncat <<END\nnever ended", "never ended\n"),
        ("echo $((1 << 2 | 1)) && echo ${none:-a|b}\ntrue", "5\na|b\n"),
        ("mkdir made\ncd $_ && basename $PWD", "made\n"),
        ("true && \\\n  echo joined\n", "joined\n"),
        ("trap 'echo $?' EXIT TERM\ntrap - INT\ntrap '' HUP", "0\n"),
        ("set -- a b\necho $# $1", "2 a\n"),
        ("chatter 100000 | head -1\necho after", "y\nafter\n"),
        ("chatter | head -1 | cat", "y\n"),
        ('first="$(chatter | head -1)" && echo "$first"', "y\n"),
        ("if ! chatter | grep -q y; then echo absent; fi", ""),
        ("if ! echo a | cat | grep -q y; then echo absent; fi", "absent\n"),
        ("[ ! -f absent ] | cat && echo after\ntrue", "after\n"),
        ("trap 'echo failed' ERR\nyes | head -1\necho after", "y\nafter\n"),
        ("set +e\ntrap 'echo failed $? $LINENO' ERR\ncrash\necho after", "failed 3 3\nafter\n"),
        ("{ [ -f absent ]; } && echo no\necho after", "after\n"),
        ("for i in 1; do crash && { echo no; break; }; done\necho after", "after\n"),
        ("set +e\ncrash &\nwait", ""),
        ("true & (true & wait)\nwait", ""),
        ("for i in 1; do echo $i; done | cat &\nwait\necho a |\n cat | cat &\nwait", "1\na\n"),
        ("sleep 60 & kill $!\nwait\necho after", "after\n"),
        ("cat <<A <<B\na\nA\nc && d\nB", "c && d\n"),
        ("HOME=/h; export X=$(echo 'a  *') Y= Z=~; printenv X Y Z", "a  *\n\n/h\n"),
        ("X=old; export X=$(echo new) Y=$X && printenv X Y", "new\nold\n"),
        ("x=a; f() { local x=$(echo $x$1); echo $x; }\nf b\necho $x", "ab\na\n"),
        ("f() { local code=$? x=$(true); echo $code; }\ncrash || f", "3\n"),
        ("export X=$(yes | head -1)\nexport X+=$(chatter | head -1) && printenv X", "yy\n"),
        ("export X=$(crash || echo spare)\nexport Y=$(crash) || true\necho $X", "spare\n"),
        ("set +e\nexport X=$(echo a; crash) && export Y=$(crash)\necho $? $X", "0 a\n"),
        ("true || export X=$(echo a) && echo ${X-unset}", "unset\n"),
        ("declare -a all=($(echo a b))\nexport N=$((2*$(echo 3)))\necho ${all[1]} $N", "b 6\n"),
        ('export X="$(echo $(echo a) "b; c")"\nprintenv X', "a b; c\n"),
        ("export X=$(cat <<END\na; b\nEND\n)\nprintenv X", "a; b\n"),
        ("echo 'export X=$(a)'; cat <<'END'\nexport X=$(a)\nEND", "export X=$(a)\n" * 2),
    ],
)
def test_what_is_no_failure_goes_on(run, script, output):
    assert run(script) == (0, output, None)


def test_a_program_that_itself_dies_of_sigpipe_has_failed(run):
    assert run("yes | head -0\nsh -c 'kill -PIPE $$'\necho after")[:2] == (141, "")


def test_a_stop_reaches_the_scripts_trap_though_it_ends_the_running_command(run):
    script = "trap 'echo saved; exit 0' TERM\nwhile true; do sh -c 'kill $PPID $$'; done"
    assert run(script)[:2] == (0, "saved\n")


@pytest.mark.parametrize(
    "script",
    [
        "trap 'kill $job; wait $job; echo saved; exit 0' TERM\nsleep 60 & job=$!\n{stop}\nwait",
        "trap 'kill $job' TERM\nsleep 60 & job=$!\n{stop}\nwait $job\nwait $job\necho saved",
    ],
)
def test_a_script_that_passes_a_stop_on_and_waits_still_saves(run, script):
    stop = "(until grep -q 'S (sleeping)' /proc/$$/status; do :; done; kill $$) &"
    assert run(script.format(stop=stop))[:2] == (0, "saved\n")


def test_an_explicit_exit_keeps_its_code(run):
    assert run("trap 'echo $?' EXIT TERM\nexit 7") == (7, "7\n", None)


def test_one_command_is_left_for_the_shell_to_become(tmp_path):
    for script in ("python -c 'a; b | c'\n", "cd sub && python train.py >log 2>&1"):
        assert strict(script, PRELUDE, tmp_path) == script


def test_a_machine_with_no_bash_at_all_still_stops(run):
    assert run("crash && echo no\necho after", shell="sh")[:2] == (3, "")
    assert run("export X=$(crash) && echo no\necho after", shell="sh")[:2] == (3, "")
    assert run("echo a | cat && echo b\ntrue", shell="sh")[:2] == (0, "a\nb\n")
