"""These tests run `retry` and `resume_from` through a real server with real processes."""

import json
import shutil
import textwrap

import pytest

from burstlane.client import InputError
from tests.support.live import until

# It adds its word to both kinds of checkpoint, and then does as `$THEN` says.
COUNT = """
import os, pathlib, sys, time
from burstlane.checkpoint import Checkpointer

word = pathlib.Path("word").read_text() + os.environ.get("trial", "")
note = pathlib.Path(os.environ["BURSTLANE_CHECKPOINT_DIR"], "note")
note.write_text(" ".join([*(note.read_text().split() if note.exists() else []), word]))
with Checkpointer() as checkpoints:
    found = checkpoints.restore()
    words = [*(found.state if found else []), word]
    checkpoints.save(len(words), words)
assert note.read_text().split() == words, (note.read_text(), words)
pathlib.Path(os.environ["BURSTLANE_OUTPUT_DIR"], "words").write_text(" ".join(words))
print("words:", *words, flush=True)
exec(os.environ.get("THEN", ""))
"""


def counting(live, name, word, then="", **keys):
    files = {"count.py": COUNT, "word": word}
    keys = {"checkpoint": "auto", "cpus": 1, "env": {"THEN": then}} | keys
    return live.write(name, files, run="python count.py", **keys)


def output(live, name, path="words"):
    job = live.client.workload(name)["id"]
    live.client.outputs(job, folder := live.folder / "downloads" / job)
    return (folder / path).read_text()


def test_a_chain_of_retries_goes_on_with_the_folder_and_file_as_they_are_now(shared_server):
    live = shared_server
    file = counting(live, "chain", "a", "sys.exit(3)")
    first = live.wait(live.client.submit(file)["id"], "failed")["id"]
    (file.parent / "word").write_text("b")

    second = live.command("retry", "chain").stdout.strip()
    assert live.wait(second, "failed")["retry_of"] == first
    counting(live, "chain", "c")
    third = live.client.retry("chain")

    assert live.wait(third["id"])["resumed_from"] == second
    assert output(live, "chain") == "a b c"
    assert [attempt["number"] for attempt in live.attempts("chain")] == [3]
    assert "has changed in" in third["warnings"][0] and third["warnings"][0].endswith(": env.")
    [row] = [row for row in live.client.audit(workload=second) if row["action"] == "retry"]
    assert (row["actor"], row["details"]["checkpoints_of"]) == ("root", first)

    # The earlier job's own checkpoints are as it left them, and --fresh takes none.
    assert output(live, live.wait(live.client.retry(first)["id"])["id"]) == "a c"
    live.wait(live.client.retry("chain", fresh=True)["id"])
    assert output(live, "chain") == "c"


def test_after_a_reclaim_its_own_newer_checkpoint_wins(shared_server):
    live = shared_server
    live.wait(live.client.submit(counting(live, "base", "a"))["id"])
    file = counting(live, "tuned", "b", "len(words) < 3 and time.sleep(600)", gpus="H100:1")

    live.command("submit", file, "--resume-from", "base")
    live.wait_for_log("tuned", "words: a b")
    live.reclaim("tuned")

    live.wait("tuned")
    assert output(live, "tuned") == "a b b"
    assert [attempt["state"] for attempt in live.attempts("tuned")] == ["reclaimed", "succeeded"]
    # Afresh is from where its `resume_from` began, not from nothing.
    counting(live, "tuned", "c")
    live.wait(live.client.retry("tuned", fresh=True)["id"])
    assert output(live, "tuned") == "a c"


def test_a_retry_straight_after_a_cancel_waits_for_the_last_checkpoint(shared_server):
    live = shared_server
    run = 'cat saved/n; trap "sleep 1; echo last > saved/n; exit" TERM; echo up; sleep 600 & wait'
    run = f"mkdir -p saved; touch saved/n; {run}"
    live.submit("stopped", run, checkpoint_dir="saved", cpus=1)
    live.wait_for_log("stopped", "up")
    with pytest.raises(InputError, match=r"still running\. Wait for it to end, or cancel"):
        live.client.retry("stopped")

    first = live.client.cancel("stopped")["id"]
    second = live.client.retry("stopped")["id"]

    live.wait_for_log(second, "up")
    assert live.log(second).split() == ["last", "up"]
    with pytest.raises(InputError, match=f"being retried already, as {second}"):
        live.client.retry(first)
    live.client.cancel(second)


def test_only_failed_tasks_run_again_and_later_stages_see_them_all(shared_server):
    live = shared_server
    # Task N fails until its Nth run.
    run = textwrap.dedent("""
        echo ran >> $BURSTLANE_CHECKPOINT_DIR/runs
        runs=$(wc -l < $BURSTLANE_CHECKPOINT_DIR/runs)
        echo "$lr:$runs" > $BURSTLANE_OUTPUT_DIR/result
        test $runs -gt $BURSTLANE_TASK
    """)
    search = {"name": "search", "run": run, "sweep": {"lr": [1, 2, 3]}, "checkpoint": "auto"}
    report = {"name": "report", "run": "cat $BURSTLANE_INPUT_SEARCH/*/result", "after": "search"}
    file = live.write("search")
    file.write_text(f"{json.dumps(search)}\n---\n{json.dumps(report)}")
    live.wait(live.client.submit(file)["id"], "failed")
    with pytest.raises(InputError, match=r"'search' ended as failed.*Retry that one first"):
        live.client.retry("report")

    live.wait(live.client.retry("search", failed=True)["id"], "failed")
    assert sorted(attempt["task"] for attempt in live.attempts("search")) == [1, 2]
    live.command("retry", "search", "--failed")
    live.wait(live.client.retry("report")["id"])

    done = live.client.workload("search")
    assert (done["state"], done["tasks_succeeded"], len(done["attempts"])) == ("succeeded", 3, 1)
    assert live.log("report").split() == ["1:1", "2:2", "3:3"]
    results = [output(live, "search", f"{task}/result").strip() for task in range(3)]
    assert results == ["1:1", "2:2", "3:3"]
    with pytest.raises(InputError, match="No task of search failed"):
        live.client.retry("search", failed=True)

    # Each task's checkpoint is found in whichever job of the chain ran it last.
    live.wait(live.client.retry("search")["id"])
    assert [output(live, "search", f"{task}/result").strip() for task in range(3)] == [
        "1:2",
        "2:3",
        "3:4",
    ]
    file.write_text(json.dumps(search | {"sweep": {"lr": [3, 2, 1]}}))
    with pytest.raises(InputError, match="sweep: this has changed since search ran"):
        live.client.retry("search")


def test_each_trial_of_a_sweep_starts_from_a_stage_of_the_same_file(shared_server):
    live = shared_server
    file = counting(live, "warm-up", "a")
    warm_up = json.loads(file.read_text())
    trials = warm_up | {"name": "trials", "sweep": {"trial": [1, 2]}, "resume_from": "warm-up"}
    file.write_text(f"{json.dumps(warm_up)}\n---\n{json.dumps(trials)}")
    with pytest.raises(InputError, match=r"resume_from: warm-up is in this file.*`after`"):
        live.client.submit(file)

    file.write_text(f"{json.dumps(warm_up)}\n---\n{json.dumps(trials | {'after': 'warm-up'})}")
    live.wait(live.client.submit(file)["id"])

    assert [output(live, "trials", f"{task}/words") for task in (0, 1)] == ["a a1", "a a2"]


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_it_goes_on_with_another_number_of_nodes(shared_server, before, after):
    live, name = shared_server, f"gang-of-{before}"
    save = "mkdir -p saved; echo $BURSTLANE_NODES > saved/rank-$NODE_RANK"
    live.wait(live.submit(name, save, nodes=before, checkpoint_dir="saved", cpus=1))

    keys = {"nodes": after, "checkpoint_dir": "saved", "resume_from": name, "cpus": 1}
    live.wait(live.submit(f"{name}-resized", "echo $(cat saved/*)", **keys))

    assert live.log(f"{name}-resized").splitlines() == [" ".join([str(before)] * before)] * after


def test_it_is_bound_by_the_tiers_of_the_job_that_it_goes_on_from(shared_server):
    live = shared_server
    live.wait(live.client.submit(counting(live, "secret", "a", datasets=["claims"]))["id"])
    abroad = counting(live, "abroad", "b", gpus="H100:1", datasets=[], resume_from="secret")
    with pytest.raises(InputError, match="london: residency: outside tier on-prem"):
        live.client.submit(abroad)

    # Nor does dropping the dataset from its own file free what the checkpoints hold.
    counting(live, "secret", "b", gpus="H100:1", datasets=[])
    with pytest.raises(InputError, match="london: residency: outside tier on-prem"):
        live.client.retry("secret")
    live.wait(live.client.retry("secret", fresh=True)["id"])
    assert (live.attempts("secret")[0]["pool"], output(live, "secret")) == ("london", "b")


def test_what_cannot_be_resumed_from_is_refused(shared_server):
    live = shared_server
    live.wait(live.submit("plain", "true"))
    live.wait(live.submit("silent", "true", checkpoint="auto"))
    for keys, problem in [
        ({"resume_from": "plian"}, "resume_from: There is no workload 'plian'"),
        ({"resume_from": "plain"}, "plain does not checkpoint"),
        ({"resume_from": "silent", "shards": 2}, "silent has another `shards`"),
        ({"resume_from": "silent", "checkpoint_dir": "out"}, "another `checkpoint_dir`"),
        ({"resume_from": "silent", "checkpoint": "none"}, "a job that resumes has checkpoints"),
        ({"resume_from": "silent", "kind": "service"}, "this key is for a job"),
    ]:
        with pytest.raises(InputError, match=problem):
            live.submit("refused", "true", **keys)

    empty = live.wait(live.submit("empty", "echo from nothing", resume_from="silent"), "failed")
    assert "silent has left no checkpoint" in empty["message"] and not empty["attempts"]


def test_a_job_with_no_file_keeps_its_keys_and_one_with_no_folder_its_code(shared_server):
    live = shared_server
    (folder := live.folder / "inline").mkdir()
    (folder / "word").write_text("first")
    live.wait(live.client.submit({"name": "inline", "run": "cat word"}, folder=folder)["id"])

    (folder / "word").write_text("second")
    live.wait(live.client.retry("inline")["id"])
    folder.rename(live.folder / "moved")
    accepted = live.client.retry("inline", idempotency_key="once")

    until(lambda: live.log(accepted["id"]) == "second")
    assert "runs the code that was sent before" in accepted["warnings"][0]


def test_a_stage_whose_input_has_vanished_from_the_store_does_not_run(shared_server):
    live = shared_server
    made = live.wait(live.submit("made", "echo rows > $BURSTLANE_OUTPUT_DIR/rows"))["id"]
    live.wait(live.submit("made-nothing", "true"))
    shutil.rmtree(live.home / f"store/outputs/{made}.0.1")

    starved = live.wait(live.submit("starved", "echo ran", after="made"), "failed")

    assert "the outputs of made are no longer in the store" in starved["message"]
    assert "ran" not in live.log("starved").split()
    live.wait(live.submit("ordered", "true", after="made-nothing"))


@pytest.mark.parametrize("checkpoint", ["auto", "none"])
def test_a_job_finds_its_own_files_again_only_if_it_checkpoints(shared_server, checkpoint):
    live, name = shared_server, f"notes-{checkpoint}"
    run = "pwd; cat notes; echo made >> notes; exit 1"
    first = live.submit(name, run, {"notes": "sent\n"}, checkpoint=checkpoint)
    live.wait(first, "failed")
    live.write(name, {"notes": "edited\n"}, run=run, checkpoint=checkpoint)

    second = live.wait(live.client.retry(name)["id"], "failed")

    lines, warnings = live.log(name).splitlines(), " ".join(second["warnings"])
    if checkpoint == "auto":
        assert "The job had changed 'notes'" in warnings
        assert {live.log(first).splitlines()[0], "sent", "made"} <= set(lines)
    else:
        assert (warnings, "edited" in lines, "made" in lines) == ("", True, False)
