"""Downloaded files are recognised again, with the tiers that bind them."""

import json
import os
import shutil

import pytest

from burstlane.storage.downloads import RECORD, Downloads, Provenance
from tests.support.live import until

BOUND = Provenance(workload="private", tiers=["on-prem"], datasets=["claims"])


@pytest.fixture
def downloads(tmp_path):
    return Downloads(tmp_path / "home")


@pytest.fixture
def download(tmp_path, downloads):
    (file := tmp_path / "rows.csv").write_text("Ada,SECRET\n")
    downloads.record([file], BOUND)
    return file


def found(downloads, *files):
    return {file.name for file, provenance in downloads.among(files) if provenance == BOUND}


def test_copies_renames_and_edits_are_known_and_other_files_are_not(tmp_path, downloads, download):
    copy = shutil.copyfile(download, tmp_path / "copy")
    renamed = download.rename(tmp_path / "renamed")
    download.write_text("saved by an editor")
    (other := tmp_path / "other").write_text("Bob,PUBLIC\n")
    assert found(downloads, copy, renamed, download, other) == {"copy", "renamed", "rows.csv"}


def test_another_user_knows_it_by_its_attribute(tmp_path, download):
    if not os.listxattr(download):
        pytest.skip("this file system has no extended attributes")
    assert found(Downloads(tmp_path / "another home"), download) == {"rows.csv"}


def test_a_folder_of_outputs_is_known_on_another_machine(tmp_path, downloads):
    (tmp_path / "part").mkdir()
    for name in ("part/rows", "notes"):
        (tmp_path / name).write_text("text")
    (tmp_path / RECORD).write_text(json.dumps({"names": ["part/rows"], "provenance": BOUND}))
    assert found(downloads, tmp_path / "part/rows", tmp_path / "notes") == {"rows"}


def test_a_source_file_that_the_job_only_copied_stays_free(tmp_path, downloads):
    (source := tmp_path / "config.yaml").write_text("rate: 3")
    output = tmp_path / "output.yaml"
    until(lambda: shutil.copyfile(source, output).stat().st_ctime > source.stat().st_ctime)
    downloads.record([output], BOUND)
    assert found(downloads, source, output) == {"output.yaml"}


def test_an_open_download_in_its_place_is_free(downloads, download):
    download.unlink()
    download.write_text("public")
    downloads.record([download], Provenance(workload="open", tiers=[], datasets=[]))
    assert not found(downloads, download)
