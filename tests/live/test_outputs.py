"""What a job made can be fetched, through a real server."""

import os
import sys

import pytest

from burstlane.client import InputError
from burstlane.client._outputs import INCOMPLETE, RECORD
from burstlane.clouds.sandbox.account import SandboxAccount
from tests.support.live import until

OUT = "$BURSTLANE_OUTPUT_DIR"


@pytest.fixture
def live(shared_server):
    return shared_server


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {
        str(path.relative_to(folder)): path.read_text() for path in found if path.name != RECORD
    }


def fetched(live, name):
    live.client.outputs(name, live.folder / "got" / name)
    return contents(live.folder / "got" / name)


def test_what_it_made_or_changed_in_its_folder_is_kept_less_caches_and_environments(live):
    run = f"""
echo weights > model.pt; echo more >> notes.txt; echo final > out/model.bin; mkdir empty
echo declared > {OUT}/report; echo other > report; echo same | tee same > {OUT}/same
mkdir -p tools/bin __pycache__ .cache/hub scratch; touch tools/pyvenv.cfg tools/bin/python
touch __pycache__/a.pyc .cache/hub/blob scratch/CACHEDIR.TAG scratch/blob
"""
    sent = {"notes.txt": "some\n", "train.py": "", ".gitignore": "*.pt\n"}
    live.submit("plain", run, sent, checkpoint_dir="out")
    assert live.wait("plain")["warnings"] == []
    assert fetched(live, "plain") == {
        "model.pt": "weights\n",
        "notes.txt": "some\nmore\n",
        "out/model.bin": "final\n",
        "report": "declared\n",
        "work/report": "other\n",
        "same": "same\n",
    }
    assert (live.folder / "got/plain/empty").is_dir()


def test_the_outputs_key_narrows_that_and_a_misspelling_loses_nothing(live):
    run = f"mkdir -p a/b; touch model.pt junk a/b/1.csv a/b/2.txt {OUT}/report"
    live.submit("narrow", run, outputs=["model.pt", "**/*.csv", "absent"])
    live.submit("misspelt", run, outputs="modle.pt")
    assert "matches absent" in live.wait("narrow")["warnings"][0]
    assert sorted(fetched(live, "narrow")) == ["a/b/1.csv", "model.pt", "report"]
    assert "modle.pt" in live.wait("misspelt")["warnings"][0]
    assert "model.pt" in fetched(live, "misspelt")
    with pytest.raises(InputError, match="inside the workload's folder"):
        live.submit("outside", "true", outputs=["../secrets"])


def test_linked_folders_are_kept_and_links_into_datasets_and_inputs_stay_links(live):
    live.submit("stage", f"echo made > {OUT}/made")
    run = f"""
mkdir -p .cache/model; echo w > .cache/model/weights; ln -s $PWD/.cache/model {OUT}/model
ln -s .cache/model/weights one; ln -s .. .cache/model/up; ln -s nowhere {OUT}/dangling
ln -s $BURSTLANE_DATASET_CLAIMS {OUT}/data; ln -s $BURSTLANE_DATASET_CLAIMS/rows.csv rows
ln -s $BURSTLANE_INPUT_STAGE {OUT}/input; ln -s /usr system
"""
    live.submit("links", run, datasets=["claims"], after=["stage"])
    live.wait("links")
    assert fetched(live, "links") == {"model/weights": "w\n", "one": "w\n"}
    folder = live.folder / "got/links"
    assert all((folder / name).is_symlink() for name in ("data", "rows", "input", "dangling"))
    assert (folder / "rows").readlink() == live.folder / "claims/rows.csv"


def test_a_scratch_folder_that_it_made_and_linked_is_kept_and_an_older_one_is_named(live):
    (older := live.folder / "older").mkdir()
    (older / "somebody-elses").write_text("private")
    run = f"""
mkdir {live.folder}/scratch; ln -s {live.folder}/scratch results; echo w > results/model
ln -s {older} shared; touch shared/mine; ln -s {older}/somebody-elses results/theirs
"""
    live.submit("scratch", run)
    [warning] = live.wait("scratch")["warnings"]
    assert "only as links" in warning and "'shared'" in warning
    assert fetched(live, "scratch") == {"results/model": "w\n"}


def test_any_legal_name_is_kept_and_handed_to_the_next_stage(live):
    names = ["a\nb", "caf\udce9", " ", "-rf", "100%?#", "..x", "\\", "/".join(["d" * 250] * 6)]
    script = f"""
import pathlib
for path in map(pathlib.Path, {names!r}):
    path.parent.mkdir(parents=True, exist_ok=True); path.write_text("x"); path.chmod(0)
"""
    live.submit("names", f"{sys.executable} make.py", {"make.py": script})
    live.submit("reader", "cp -r $BURSTLANE_INPUT_NAMES/. .", after=["names"])
    live.wait("reader")
    assert fetched(live, "names") == fetched(live, "reader") == dict.fromkeys(names, "x")
    assert len(live.command("outputs", "names").stdout.splitlines()) == len(names)


def test_each_rank_of_a_gang_keeps_its_files_even_when_a_peer_fails(live):
    gate = live.folder / "rank-1-has-written"
    run = f"""
echo rank $RANK > {OUT}/result; echo both > {OUT}/config; touch part-$RANK
if [ $RANK = 1 ]; then touch {gate}; sleep 600; fi
until [ -e {gate} ]; do sleep 0.05; done; exit 3
"""
    live.submit("gang", run, nodes=2)
    live.wait("gang", "failed")
    files = fetched(live, "gang")
    assert "failed" in files.pop(INCOMPLETE)
    results = {"result": "rank 0\n", "rank-1/result": "rank 1\n"}
    assert files == results | {"config": "both\n", "part-0": "", "part-1": ""}


def test_two_runs_never_mix_and_a_failed_tasks_files_are_marked(live):
    run = "for name in {}; do echo run {} > $name; done; exit $((BURSTLANE_SHARD == {}))"
    first = live.submit("etl", run.format("a b", 1, 5), shards=2)
    live.wait(first)
    assert live.command("outputs", "etl").stderr == ""
    (live.folder / "outputs/etl/mine").write_text("notes")
    live.wait(live.submit("etl", run.format("a", 2, 1), shards=2), "failed")

    said = live.command("outputs", "etl").stderr
    assert "Task 1 of etl failed" in said and f"etl.{first}" in said
    files = contents(live.folder / "outputs/etl")
    assert "failed" in files.pop(f"1/{INCOMPLETE}")
    assert files == {"0/a": "run 2\n", "1/a": "run 2\n", "mine": "notes"}
    earlier = contents(live.folder / f"outputs/etl.{first}")
    assert earlier == dict.fromkeys(("0/a", "0/b", "1/a", "1/b"), "run 1\n")


def test_cancel_says_that_an_older_job_of_the_name_still_runs(live):
    older = live.submit("twice", "sleep 600")
    live.wait(live.submit("twice", "true"))
    assert f"burstlane cancel {older}" in live.command("cancel", "twice", expect=1).stderr
    assert live.command("cancel", older).stderr == ""


def test_outputs_from_before_a_reclaim_come_back_and_can_be_fetched_meanwhile(live):
    run = f"""
for item in $(seq 40); do
    [ -e {OUT}/item-$item ] || echo $BURSTLANE_ATTEMPT > {OUT}/item-$item
    if [ $item.$BURSTLANE_ATTEMPT = 18.1 ]; then sleep 600; fi
done
"""
    live.submit("batch", run, gpus="H100", checkpoint="auto")
    until(lambda: len(fetched(live, "batch")) == 18 + 1, every=0.3)
    assert "still running" in (live.folder / "got/batch" / INCOMPLETE).read_text()
    live.reclaim("batch")
    assert live.wait("batch")["warnings"] == []
    assert fetched(live, "batch") == {f"item-{n}": f"{1 + (n > 18)}\n" for n in range(1, 41)}


def test_a_job_is_told_when_it_passes_the_limit_and_fails_if_it_has_declared_nothing(live):
    gate = live.folder / "told"
    run = f"echo 1 > small; truncate -s 2T huge.bin; until [ -e {gate} ]; do sleep 0.1; done"
    live.submit("undeclared", run)
    live.submit("declared", f"{run}; touch {OUT}/result")
    until(lambda: "has passed the limit" in str(live.client.workload("undeclared")["warnings"]))
    gate.touch()
    assert "huge.bin" in live.wait("undeclared", "failed")["message"]
    assert "huge.bin" in live.wait("declared")["warnings"][-1]
    files = fetched(live, "declared")
    assert "huge.bin" in files.pop(INCOMPLETE) and files == {"small": "1\n", "result": ""}


def test_a_timeout_keeps_what_was_made(live):
    live.submit("slow", "echo 1 > partial; sleep 600", timeout="2s")
    live.wait("slow", "failed")
    assert fetched(live, "slow")["partial"] == "1\n"


def test_the_folders_of_a_node_that_is_lost_do_not_stay_on_this_machine(live):
    run = '[ $BURSTLANE_ATTEMPT = 2 ] || { echo "$PWD"; exec sleep 600; }'
    live.submit("lost", run, gpus="H100")
    work = until(lambda: live.log("lost")).strip()
    machine = SandboxAccount(live.home).machine(live.attempts("lost")[0]["node"])
    machine.power_off("released")
    until(lambda: not os.path.lexists(work))
    live.wait("lost")
