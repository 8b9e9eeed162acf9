"""A dataset's copy equals its source, whether the node reads that itself or from a bucket."""

import os
import shutil
import stat
from pathlib import Path

import pytest

from burstlane.model.errors import InputError
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.trees.datasets import upload
from burstlane.supervisor.preparation.inputs import stage_dataset
from tests.support.live import until


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/part").mkdir(parents=True)
    (tmp_path / "source/part/a").write_text("one")
    return tmp_path / "source"


@pytest.fixture(params=["mounted", "stored"])
def stage(request, tmp_path, source, monkeypatch):
    """Returns a function that stages the source, and returns the copy's path."""
    dataset = {"name": "d", "source": str(source), "cache": str(tmp_path / "cache")}

    class Bucket(FolderStore):
        def ask(self, verb, name):
            upload(self, name, source)
            return {"ready": True}

    if request.param == "stored":
        dataset["stored"] = True
        monkeypatch.setenv("BURSTLANE_STORE_ACCESS", "{}")
        monkeypatch.setattr(
            "burstlane.storage.backends.signed.SignedStore", lambda _: Bucket(tmp_path / "b")
        )
    return lambda: Path(stage_dataset(dataset))


def content(folder):
    def entry(path):
        if path.is_symlink():
            return os.readlink(path)  # noqa: PTH115
        return stat.S_IMODE(path.stat().st_mode), path.is_file() and path.read_bytes()

    return {str(path.relative_to(folder)): entry(path) for path in folder.rglob("*")}


def rewrite_unseen(file, text):
    """Changes a file but neither its size nor its time, as `rsync -t` and `cp -p` can."""
    before = file.stat()
    file.write_text(text)

    def is_later():
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        return file.stat().st_ctime_ns > before.st_ctime_ns

    until(is_later)


def swap_folder_for_file(folder):
    shutil.rmtree(folder / "part")
    (folder / "part").write_text("a file")


def swap_file_for_folder(folder):
    (folder / "part/a").unlink()
    (folder / "part/a/b").mkdir(parents=True)


def point_elsewhere(folder):
    (folder / "link").unlink()
    (folder / "link").symlink_to("part/b")


CHANGES = {
    "an empty class": lambda folder: (folder / "cats").mkdir(),
    "a class is removed": lambda folder: shutil.rmtree(folder / "part"),
    "a mode": lambda folder: (folder / "part/a").chmod(0o555),
    "same size and time": lambda folder: rewrite_unseen(folder / "part/a", "two"),
    "folder to file": swap_folder_for_file,
    "file to folder": swap_file_for_folder,
    "a link": point_elsewhere,
}


@pytest.mark.parametrize("side", ["source", "copy"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_copy_equals_the_source_after_either_has_changed(stage, source, change, side):
    (source / "link").symlink_to("part/a")
    copy = stage()
    assert copy != source and content(copy) == content(source)
    CHANGES[change](source if side == "source" else copy)
    assert content(stage()) == content(source)


def test_what_has_not_changed_is_not_copied_again(stage, source):
    before = (stage() / "part/a").stat()
    (source / "part/b").write_text("new")
    assert (stage() / "part/a").stat().st_ctime_ns == before.st_ctime_ns


def test_a_dataset_may_be_empty_or_a_link_to_one_file(stage, source, tmp_path):
    shutil.rmtree(source / "part")
    assert list(stage().iterdir()) == []
    source.rmdir()
    (tmp_path / "rows.csv").write_text("rows")
    source.symlink_to("rows.csv")
    assert stage().read_text() == "rows"


def test_a_link_out_of_the_dataset_is_named_and_not_followed(tmp_path, stage, source):
    (tmp_path / "stricter").write_text("")
    (source / "link").symlink_to("../stricter")
    with pytest.raises(InputError, match="source/link is a link"):
        stage()


def test_an_installations_home_is_never_copied_as_data(stage, source):
    (source / "part/burstlane.db").touch()
    with pytest.raises(InputError, match="part is burstlane's own home"):
        stage()
