"""What a snapshot holds, what it costs the store, and what comes back from it."""

import json
import os
import pickle
import time
import zipfile

import pytest

from burstlane.storage.manifests import ManifestLog, SupersededError
from burstlane.storage.trees.outputs import last_saved
from burstlane.storage.trees.tree import DamagedError
from burstlane.storage.trees.uploads import digest_of
from burstlane.supervisor.files.completeness import is_whole
from burstlane.supervisor.files.snapshots import ChangedError
from tests.support.snapshots import Member, write


@pytest.fixture
def attempt(store, tmp_path):
    return lambda number, **about: Member(store, tmp_path, number, **about)


def stored_bytes(store):
    return sum(entry.size for entry in store.list("task"))


def test_files_links_empty_folders_deletions_modes_and_times_come_back(attempt):
    code = {"train.py": "code", "todo/a": "", "todo/b": "", "was-a-file": ""}
    first = attempt(1, code=code)
    work = first.root / "work"
    (work / "todo/a").unlink()
    (work / "was-a-file").unlink()
    write(work, {"was-a-file/inside": "x", "run.sh": "#!/bin/sh", "odd\udcff\n": "odd"})
    (work / "run.sh").chmod(0o755)
    (work / "empty").mkdir()
    (work / "latest").symlink_to("was-a-file")
    os.utime(work / "was-a-file", (5, 5))
    first.save({"outputs/result": "1", "checkpoint/model": "2"})

    attempt(2, code=code).save()
    third = attempt(3, code=code)
    work = third.root / "work"
    assert third.files() == first.files() and "work/todo/a" not in third.files()
    assert str((work / "latest").readlink()) == "was-a-file" and (work / "empty").is_dir()
    assert os.access(work / "run.sh", os.X_OK) and (work / "was-a-file").stat().st_mtime == 5
    assert (work / "train.py").stat().st_mtime <= (work / "run.sh").stat().st_mtime


def test_what_was_made_is_laid_over_newer_code(attempt):
    attempt(1, code={"train.py": "buggy"}, checkpoint_dir=".").save({"work/model": "17"})
    second = attempt(2, code={"train.py": "mended"}, checkpoint_dir=".")
    assert second.files() == {"work/train.py": "mended", "work/model": "17"}


def test_tries_that_the_job_overtakes_commit_nothing_and_take_bounded_room(attempt, store):
    first = attempt(1)
    first.save({"checkpoint/model": "whole"})
    for _ in range(10):
        (first.folder / "model").write_bytes(os.urandom(2**20))
        pending = first.begin()
        with (first.folder / "model").open("ab") as file:
            file.write(b"more")
        with pytest.raises(ChangedError):
            pending.read(pending.unread)
        pending.uploads.wait()
        first.snapshots.discard(pending)
    assert stored_bytes(store) < 1.1 * 2**20
    assert attempt(2).files() == {"checkpoint/model": "whole"}


def test_a_small_file_that_stays_does_not_keep_its_whole_pack_in_the_store(attempt, store):
    first = attempt(1)
    for step in range(20):
        first.save({f"outputs/{step}": "x", "checkpoint/model": os.urandom(50_000).hex()})
    assert stored_bytes(store) < 5 * 100_000
    assert attempt(2).files() == first.files()


def test_only_what_has_changed_is_sent_again_even_by_the_next_attempt(attempt, store):
    attempt(1).save({"checkpoint/large": "x" * 2**21, "checkpoint/step": "1"})
    second = attempt(2)
    write(second.folder, {"step": "2"})
    assert [*second.begin().unread] == ["checkpoint/step"]


def test_only_the_newest_attempt_can_commit(attempt):
    old, new = attempt(1), attempt(2)
    new.save({"checkpoint/model": "new"})
    with pytest.raises(SupersededError):
        old.save({"checkpoint/model": "old"})
    assert attempt(3).files() == {"checkpoint/model": "new"}


@pytest.mark.parametrize("for_library", [False, True])
def test_damage_falls_back_loudly_but_never_to_before_the_librarys_checkpoint(
    attempt, store, for_library
):
    first = attempt(1)
    for text in ("one", "two", "three"):
        first.save({"checkpoint/model": text}, for_library=for_library)
    chunks = {path.read_bytes(): path for path in store.root.glob("**/chunks/*")}
    assert chunks.keys() & {b"one", b"two", b"three"} == {b"two", b"three"}
    chunks[b"three"].write_text("thr33")
    if for_library:
        with pytest.raises(DamagedError):
            attempt(2)
    else:
        second = attempt(2)
        assert second.files() == {"checkpoint/model": "two"} and "damaged" in second.warnings[0]


def test_a_member_gets_its_own_folders_and_everybodys_checkpoint_files(attempt):
    for rank in (0, 1):
        files = {f"checkpoint/shard-{rank}": "1", "outputs/result": f"of {rank}"}
        attempt(1, rank=rank, nodes=2).save(files)
    second = [attempt(2, rank=rank, nodes=2) for rank in (0, 1)]
    second[1].save({"checkpoint/shard-1": "2"})
    second[0].save()
    for rank in (0, 1):
        shards = {"checkpoint/shard-0": "1", "checkpoint/shard-1": "2"}
        assert attempt(3, rank=rank, nodes=2).files() == shards | {"outputs/result": f"of {rank}"}


@pytest.mark.parametrize("whole_saves", [0, 1, 3])
def test_a_gang_goes_back_to_before_a_save_of_which_one_members_shard_was_lost(
    attempt, whole_saves
):
    def save(step, ranks):
        for member in gang:
            member.note(has_unsaved=False)
            member.note(has_unsaved=True)
        for rank in ranks:
            write(gang[rank].folder, {f"shard-{rank}": str(step)})
        finished = time.time()
        for rank in ranks:
            gang[rank].save(saved_at=finished)

    gang = [attempt(1, rank=rank, nodes=3) for rank in range(3)]
    for step in range(1, whole_saves + 1):
        save(step, (0, 1, 2))
    save(whole_saves + 1, (0, 2))
    for line in "abc":
        gang[0].save({"work/log": line})

    shards = {f"checkpoint/shard-{rank}": str(whole_saves) for rank in range(3) if whole_saves}
    for number in (2, 3):
        gang = [attempt(number, rank=rank, nodes=3) for rank in range(3)]
        assert [member.files() for member in gang] == [shards] * 3
        gang[1].save()


def test_a_member_that_has_nothing_unsaved_holds_no_checkpoint_back(attempt):
    leader, other = (attempt(1, rank=rank, nodes=2) for rank in (0, 1))
    other.note(has_unsaved=True)
    other.save({"outputs/item": "x"})
    for step in "12":
        leader.save({"checkpoint/step": step})
    assert attempt(2, rank=1, nodes=2).files() == {"checkpoint/step": "2", "outputs/item": "x"}


def test_a_smaller_gang_takes_over_the_missing_members_files_once(attempt):
    for rank in (0, 1):
        attempt(1, rank=rank, nodes=2).save({f"outputs/{rank}": "x", "outputs/log": f"of {rank}"})
    alone = attempt(2)
    own = {"outputs/0": "x", "outputs/log": "of 0", "outputs/rank-1/log": "of 1"}
    assert alone.files() == own | {"outputs/1": "x"}
    (alone.root / "outputs/1").unlink()
    alone.save()
    assert attempt(3).files() == own
    assert attempt(4, rank=1, nodes=2).files() == {}


def test_a_snapshot_in_the_first_format_is_restored_and_can_be_fetched(attempt, store):
    key = f"task/snapshots/0/chunks/{digest_of(b'17')}"
    store.put(key, b"17")
    stored = {"size": 2, "mode": 0o644, "modified_ns": 5, "chunks": [key], "link": None}
    ManifestLog(store, "task/snapshots/0").commit(1, {"format": 1, "files": {"step": stored}})
    assert last_saved(store, "task", None, "out") == {0: {"out/step": stored}}
    second = attempt(2, checkpoint_dir="out")
    for number in range(3):
        second.save({"work/other": str(number)})
    assert attempt(3, checkpoint_dir="out").files() == {"work/out/step": "17", "work/other": "2"}


@pytest.mark.parametrize("kind", ["zip", "json", "pickle", "safetensors"])
def test_common_formats_are_known_to_be_cut_short_whatever_their_name(tmp_path, kind):
    file, header = tmp_path / "train.log", b'{"w": {"data_offsets": [0, 40]}}'
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("weights", "x" * 100)
    whole = {
        "json": json.dumps({"steps": list(range(30))}).encode(),
        "pickle": pickle.dumps(list(range(30)), protocol=4),
        "safetensors": len(header).to_bytes(8, "little") + header + bytes(40),
    }.get(kind, file.read_bytes())
    file.write_bytes(whole)
    assert is_whole(str(file)) is not False
    file.write_bytes(whole[:-30])
    assert is_whole(str(file)) is False


@pytest.mark.parametrize("text", ['{"a":1}\n{"a":2}\n', "{'a': 1}", "", "plain"])
def test_a_name_does_not_make_a_file_look_cut_short(tmp_path, text):
    for name in ("metrics.json", "model.pt", "model.safetensors"):
        (tmp_path / name).write_text(text)
        assert is_whole(str(tmp_path / name)) is None
