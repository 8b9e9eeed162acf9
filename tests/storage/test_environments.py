"""A packed environment works at another path, or says why it can't."""

import hashlib
import shutil
import subprocess

import pytest

from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.keys import code_key
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.software import environments
from tests.support.environments import make_venv
from tests.support.parts import missing


def moved(prefix, tmp_path):
    """Packs it, removes it, and unpacks it elsewhere."""
    store, target = FolderStore(tmp_path / "store"), tmp_path / "there"

    def upload(data):
        store.put(code_key(digest := hashlib.sha256(data).hexdigest()), data)
        return digest

    digest = environments.pack(prefix, upload)
    shutil.rmtree(prefix)
    target.mkdir()
    environments.unpack(store, digest, target)
    return target


def test_a_virtual_environment_works_at_another_path(tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "_PIECE_BYTES", 500)
    there = moved(make_venv(tmp_path / "venv"), tmp_path)
    assert subprocess.check_output([there / "bin/greet"], text=True).startswith(
        f"hello from {there}"
    )
    assert environments.activation(there) == {"VIRTUAL_ENV": str(there)}


def test_a_node_that_lacks_its_python_says_so(tmp_path):
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "venv/pyvenv.cfg").touch()
    (tmp_path / "venv/bin/python").symlink_to("/home/alice/python3.99")
    with pytest.raises(BurstlaneError, match=r"made with /home/alice/python3\.99, which this node"):
        moved(tmp_path / "venv", tmp_path)


def test_using_an_environment_does_not_count_as_changing_it(tmp_path, monkeypatch):
    venv = make_venv(tmp_path / "venv")
    before = environments.fingerprint(venv)
    subprocess.run([venv / "bin/greet"], env={}, capture_output=True, check=True)
    assert environments.fingerprint(venv) == before
    (venv / "bin/new").touch()
    assert environments.fingerprint(venv) != before

    with pytest.raises(InputError, match="neither a conda environment nor a virtual one"):
        environments.fingerprint(tmp_path)
    monkeypatch.setattr(environments, "MAX_ENVIRONMENT_FILES", 2)
    with pytest.raises(InputError, match="over the limit"):
        environments.fingerprint(venv)


@pytest.mark.slow
def test_a_conda_environment_brings_its_own_python(tmp_path):
    micromamba = shutil.which("micromamba") or missing("micromamba")
    options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    subprocess.run(
        [micromamba, "create", *options, "-p", tmp_path / "env", "python=3.12"], check=True
    )
    there = moved(tmp_path / "env", tmp_path)
    assert str(there) in subprocess.check_output(
        [there / "bin/pip", "--version"], text=True, env={"PATH": f"{there}/bin"}
    )


def test_an_archive_that_was_altered_in_the_store_is_refused(tmp_path):
    store, digest = FolderStore(tmp_path), hashlib.sha256(b"{}").hexdigest()
    store.put(code_key(digest), b'{"pieces": []}')
    with pytest.raises(InputError, match="has been altered"):
        environments.unpack(store, digest, tmp_path / "there")
