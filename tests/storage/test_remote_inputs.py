"""These tests fetch inputs as a node does: from a hub on loopback, and from a real S3 server."""

import os
import shutil
from dataclasses import asdict

import pytest

from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.workload.remote import RemotePlace, parse_remote_url, remote_url_or_none
from burstlane.storage.locations import open_store
from burstlane.storage.remote import downloading
from burstlane.storage.remote.downloading import open_source
from burstlane.storage.store import StorageError
from burstlane.supervisor.preparation.remote_inputs import fetch_input
from tests.support.hub import running_hub
from tests.support.s3 import s3_environment, s3_location, s3_port  # noqa: F401

MODEL = {
    "config.json": b"{}",
    "empty": b"",
    "model.safetensors": os.urandom(5000),
    "onnx/model 1.onnx": os.urandom(3000),
    "onnx/notes.txt": b"notes",
}


@pytest.fixture
def hub():
    with running_hub() as hub:
        yield hub


def fetch(place, cache, keys=None, team="vision", said=None):
    """List the input as the server does, and then fetch it as a node does."""
    commit = open_source(place, keys or {}, None, patient=False).listing().commit
    wanted = {"place": asdict(place), "commit": commit}
    return fetch_input(wanted, team, keys or {}, cache, ([] if said is None else said).append)


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("s3://lab/a/b/", ("s3", "lab", "a/b", None)),
        ("az://box", ("az", "box", "", None)),
        ("hf://org/model@v1.0/onnx", ("hf", "org/model", "onnx", "v1.0")),
        ("hf://models/org/model", ("hf", "org/model", "", None)),
        ("hf://datasets/org/set@refs/pr/3/a", ("hf", "datasets/org/set", "a", "refs/pr/3")),
    ],
)
def test_urls_are_split(text, parts):
    assert parse_remote_url(text) == parts


@pytest.mark.parametrize(
    "text",
    [
        *("s3://", "s3://key:password@lab/a", "s3://lab/a/../b", "s3://lab//a", "s3://lab/*.csv"),
        *(
            "hf://gpt2",
            "hf://datasets/squad",
            "https://host/file",
            "/data",
            "s3://lab/" + "a" * 800,
        ),
    ],
)
def test_other_urls_are_refused_without_being_repeated(text):
    with pytest.raises(InputError) as refusal:
        parse_remote_url(text)
    assert "password" not in str(refusal.value)


@pytest.mark.parametrize(
    ("declared", "asked", "overlaps"),
    [
        ("s3://lab/claims", "s3://lab/claims/2026", True),
        ("s3://lab/claims", "s3://lab", True),
        ("s3a://lab/claims/*.parquet", "s3://lab/claims/a.parquet", True),
        ("hf://datasets/Org/Set@v1", "hf://datasets/org/set@v2/train", True),
        ("s3://lab/claims", "s3://lab/claims-public", False),
        ("s3://lab/claims", "gs://lab/claims", False),
    ],
)
def test_a_url_overlaps_a_dataset_above_or_below_it(declared, asked, overlaps):
    assert remote_url_or_none(declared).overlaps(parse_remote_url(asked)) == overlaps


def test_a_model_arrives_whole_in_pieces_through_broken_downloads(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(downloading, "PIECE_BYTES", 2000)
    hub.push("org/model", MODEL, token="hf_secret")
    hub.broken_downloads = 2
    folder = fetch(RemotePlace("hf://org/model", hub.url), tmp_path, {"HF_TOKEN": "hf_secret"})
    assert files_in(folder) == MODEL and hub.broken_downloads == 0
    assert {login for _, path, login in hub.requests if path.startswith("/large/")} == {None}


def test_a_folder_or_one_file_of_a_dataset_is_fetched(hub, tmp_path):
    hub.push("datasets/org/set", MODEL)
    folder = fetch(RemotePlace("hf://datasets/org/set/onnx", hub.url), tmp_path)
    assert sorted(files_in(folder)) == ["model 1.onnx", "notes.txt"]
    file = fetch(RemotePlace("hf://datasets/org/set/onnx/notes.txt", hub.url), tmp_path)
    assert (file.name, file.read_bytes()) == ("notes.txt", b"notes")


def test_a_cached_commit_needs_no_hub_and_a_new_one_only_its_changes(hub, tmp_path):
    place, said = RemotePlace("hf://org/model", hub.url), []
    commit = hub.push("org/model", MODEL)
    first = fetch(place, tmp_path)
    hub.push("org/model", MODEL | {"config.json": b"{ }"})
    hub.requests.clear()
    assert fetch_input({"place": asdict(place), "commit": commit}, "vision", {}, tmp_path) == first
    assert hub.requests == []
    second = fetch(place, tmp_path, said=said)
    assert files_in(first) == MODEL and files_in(second)["config.json"] == b"{ }"
    assert said == ["Fetching 3 B of hf://org/model."]
    assert fetch(place, tmp_path, team="speech") not in (first, second)


def test_a_copy_that_a_job_has_changed_is_not_given_to_the_next(hub, tmp_path):
    hub.push("org/model", MODEL)
    place = RemotePlace("hf://org/model", hub.url)
    first = fetch(place, tmp_path)
    (first / "config.json").chmod(0o644)
    (first / "config.json").write_text("spoilt")
    assert files_in(fetch(place, tmp_path)) == MODEL


def test_a_damaged_file_is_refused_and_its_remains_go_with_the_next_download(hub, tmp_path):
    hub.push("org/model", MODEL)
    hub.large_files = {oid: data[::-1] for oid, data in hub.large_files.items()}
    with pytest.raises(StorageError, match="arrived damaged"):
        fetch(RemotePlace("hf://org/model", hub.url), tmp_path)
    hub.push("org/other", {"config.json": b"{}"})
    fetch(RemotePlace("hf://org/other", hub.url), tmp_path)
    assert not list(tmp_path.rglob("model.safetensors"))


def test_an_input_that_does_not_fit_the_disk_says_so_first(hub, tmp_path, monkeypatch):
    hub.push("org/model", MODEL)
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(BurstlaneError, match=r"needs 8.*kB, .* has 100 B free"):
        fetch(RemotePlace("hf://org/model", hub.url), tmp_path)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("hf://org/gated", "secret set HF_TOKEN"),
        ("hf://org/modle", "Check its spelling"),
        ("hf://org/gated@v9", "Check its spelling"),
        ("hf://org/gated/onnx/missing", "has no files"),
    ],
)
def test_what_the_hub_withholds_is_refused_with_the_fix(hub, url, words, monkeypatch):
    hub.push("org/gated", MODEL, token="hf_secret")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")  # The server's own must not be used.
    with pytest.raises(InputError, match=words):
        open_source(RemotePlace(url, hub.url), {}, None, patient=False).listing()


@pytest.mark.torch
def test_the_hubs_own_client_gets_the_same_from_the_hub_on_loopback(hub, tmp_path):
    from huggingface_hub import snapshot_download

    hub.push("org/model", MODEL)
    folder = snapshot_download("org/model", endpoint=hub.url, cache_dir=tmp_path, token=False)
    assert files_in(tmp_path / folder) == MODEL


@pytest.mark.torch
def test_a_file_comes_from_hugging_face_itself(tmp_path):
    url = "hf://sentence-transformers/all-MiniLM-L6-v2/config.json"
    assert (
        '"hidden_size": 384'
        in fetch(RemotePlace(url, "https://huggingface.co"), tmp_path).read_text()
    )


@pytest.mark.cloud
def test_a_bucket_is_read_with_the_teams_keys_alone(s3_location, s3_port, tmp_path):  # noqa: F811
    store, env, said = open_store(s3_location), s3_environment(s3_port), []
    for name, data in MODEL.items():
        store.put(f"corpus/{name}", data)
    store.put("corpus-private/rows", b"not asked for")
    place = RemotePlace(f"{s3_location}/corpus", env["AWS_ENDPOINT_URL"])
    # The right keys are in this process's environment, as the server's would be.
    with pytest.raises(StorageError, match="Unless it is public"):
        fetch(place, tmp_path)
    with pytest.raises(StorageError, match="the team's secrets") as refusal:
        fetch(place, tmp_path, env | {"AWS_SECRET_ACCESS_KEY": "wrong-secret"})
    assert "wrong-secret" not in str(refusal.value)

    first = fetch(place, tmp_path, env)
    assert files_in(first) == MODEL and fetch(place, tmp_path, env) == first
    store.put("corpus/config.json", b"[]")
    store.delete("corpus/empty")
    changed = files_in(fetch(place, tmp_path, env, said=said))
    assert changed["config.json"] == b"[]" and "empty" not in changed
    assert said == [f"Fetching 2 B of {place.url}."]
    one = fetch(RemotePlace(f"{place.url}/onnx/notes.txt", place.endpoint), tmp_path, env)
    assert one.read_bytes() == b"notes"
    with pytest.raises(InputError, match="has no files"):
        fetch(RemotePlace(f"{place.url}/misspelt", place.endpoint), tmp_path, env)


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_other_clouds_buckets_are_asked_at_the_configs_address_without_the_servers_login(
    hub, scheme, monkeypatch
):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "c2VydmVy")
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "the-servers")
    place = RemotePlace(f"{scheme}://box/rows", hub.url, "account")
    with pytest.raises(StorageError, match="Unless it is public"):
        open_source(place, {}, None, patient=False).listing()
    assert hub.requests and {login for _, _, login in hub.requests} == {None}
    if scheme == "az":
        with pytest.raises(StorageError):
            open_source(
                place, {"AZURE_STORAGE_SAS_KEY": "?sig=team"}, None, patient=False
            ).listing()
        assert "sig=team" in hub.requests[-1][1] and hub.requests[-1][2] is None
