"""A workload's folder is packed with the files that git and the ignore files allow."""

import io
import subprocess
import tarfile

import pytest

from burstlane.model.errors import BurstlaneError, InputError
from burstlane.storage.software import code
from burstlane.storage.trees.tree import scan


def sent(tmp_path, files, folder=".", **options):
    for name, text in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(text)
    code.unpack(code.pack(tmp_path / "in" / folder, **options), tmp_path / "out")
    return {name for name in scan(tmp_path / "out") if not name.endswith("ignore")}


def test_what_git_would_ignore_stays_behind(tmp_path):
    files = {
        ".git/HEAD": "",
        ".gitignore": "*.ckpt\r\n.env\r\n",
        "job/.gitignore": "\ufeff/data/\n!keep.ckpt",
        "job/.burstlaneignore": "notes.txt",
        "job/env/pyvenv.cfg": "",
        **dict.fromkeys(["job/.env", "job/a.ckpt", "job/data/x", "job/notes.txt"], ""),
        **dict.fromkeys(["job/train.py", "job/keep.ckpt", "job/src/data/y"], ""),
    }
    assert sent(tmp_path, files, "job") == {"train.py", "keep.ckpt", "src/data/y"}


def test_what_git_tracks_is_sent_unless_burstlaneignore_lists_it(tmp_path):
    tracked = ["job/pkg/data/__init__.py", "job/small.ckpt", "job/large.ckpt", "job/lib/data/é.py"]
    files = dict.fromkeys([*tracked, "job/pkg/data/cache.bin", "job/data/rows", "job/new.py"], "")
    files |= {".gitignore": "data/\n*.ckpt\n", "job/.burstlaneignore": "large.ckpt\n"}
    for name in files:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).touch()
    # `lib` is a repository of its own, as a submodule is.
    for root, names in {"in/job/lib": ["data/é.py"], "in": tracked[:3]}.items():
        for words in (["init", "-q"], ["add", "-f", *names]):
            subprocess.run(["git", *words], cwd=tmp_path / root, check=True)
    wanted = {"pkg/data/__init__.py", "small.ckpt", "lib/data/é.py", "new.py"}
    assert sent(tmp_path, files, "job") == wanted


def test_another_installations_home_stays_behind(tmp_path):
    files = {"train.py": "", "state/burstlane.db": "", "state/store/outputs/a": ""}
    assert sent(tmp_path, files) == {"train.py"}


def test_a_dataset_inside_the_folder_does_not_travel_as_code(tmp_path):
    files = {"train.py": "", "claims/a.csv": ""}
    assert sent(tmp_path, files, private={tmp_path / "in/claims"}) == {"train.py"}


def test_a_folder_over_the_limit_names_its_largest_file(tmp_path):
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(100_000_001)
    with pytest.raises(InputError, match=r"100 MB.*weights\.bin.*\.gitignore"):
        code.pack(tmp_path)


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("../escaped"), io.BytesIO())
    with pytest.raises(BurstlaneError):
        code.unpack(packed.getvalue(), tmp_path / "out")
    assert not (tmp_path / "escaped").exists()
