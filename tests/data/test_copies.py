"""These tests cover copies of datasets, and the server acting in a folder on a job's word."""

import pytest

from burstlane.control.stores.pool_stores import Stores
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.config.stores import BucketLocation
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.fleet import Fleet
from burstlane.model.units import HOUR
from burstlane.operations.data.dataset_copies import copies_to_delete
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.store import StorageError
from burstlane.storage.trees.datasets import read_listing, upload
from tests.support.policy import burst, home


@pytest.fixture
def source(tmp_path):
    (tmp_path / "claims").mkdir()
    for name in "ab":
        (tmp_path / "claims" / name).write_text(name * 10)
    return tmp_path / "claims"


def test_only_what_has_changed_or_gone_missing_is_sent_again(source, tmp_path):
    store = FolderStore(tmp_path / "store")
    assert [upload(store, "claims", source) for _ in range(2)] == [20, 0]

    (source / "a").write_text("new")
    assert upload(store, "claims", source) == 3
    store.delete(read_listing(store, "claims")["claims/b"]["chunks"][0])
    assert upload(store, "claims", source) == 10


def test_a_copy_that_reads_back_wrong_is_not_listed_and_is_mended_next_time(source, tmp_path):
    class Faulty(FolderStore):
        def put(self, key, data):
            super().put(key, data[:-1])

    with pytest.raises(StorageError, match="damaged"):
        upload(Faulty(tmp_path / "store"), "claims", source)

    store = FolderStore(tmp_path / "store")
    assert store.list() == [] and upload(store, "claims", source) == 20


def sharing_a_bucket(place, *names):
    pools = {"home": home()} | {name: burst(country="GB", store="s3://ours") for name in names}
    datasets = {"claims": {"tier": "uk-only", "keep_copies": "1h"}}
    config = Config.model_validate({"pools": pools, "datasets": datasets})
    return Fleet(config, places={"s3://ours": place})


@pytest.mark.parametrize(
    ("place", "due"),
    [
        (BucketLocation("eu-west-1", "IE"), {"london/claims": "it is outside tier uk-only"}),
        (BucketLocation("eu-west-2", "GB"), {}),
        (BucketLocation(problem="no answer"), {}),
    ],
)
def test_a_copy_goes_at_once_if_its_tier_holds_the_pool_but_not_the_bucket(place, due):
    assert copies_to_delete(sharing_a_bucket(place, "london"), {"london/claims": 0}, 1) == due


def test_a_copy_stays_while_a_pool_that_was_added_later_still_uses_it():
    fleet = sharing_a_bucket(BucketLocation("eu-west-2", "GB"), "leeds", "london")
    copies = {"london/claims": 0, "leeds/claims": HOUR}

    assert copies_to_delete(fleet, copies, 1.5 * HOUR) == {}
    assert copies_to_delete(fleet, copies, 2 * HOUR).keys() == copies.keys()


def test_a_link_out_of_the_dataset_is_not_followed_to_the_cloud(source, tmp_path):
    (source / "payroll").symlink_to(tmp_path)
    with pytest.raises(InputError, match="leads out"):
        upload(store := FolderStore(tmp_path / "store"), "claims", source)
    assert store.list() == []


def test_the_server_follows_no_link_that_a_job_left_in_its_folder(source, tmp_path):
    store = Stores(Config(), AppFolder(str(tmp_path / "home"))).for_attempt("home", ())
    store.put("checkpoints/a.0/own", b"1")
    (tmp_path / "home/store/checkpoints/a.0/out").symlink_to(source)

    for write in (store.put, store.create):
        with pytest.raises(BurstlaneError):
            write("checkpoints/a.0/out/c", b"")
    with pytest.raises(BurstlaneError):
        store.get("checkpoints/a.0/out/a")
    store.delete("checkpoints/a.0/out/a")

    assert store.list("checkpoints/a.0/out") == [] and not store.exists("checkpoints/a.0/out/a")
    assert [entry.key for entry in store.list("checkpoints/a.0")] == ["checkpoints/a.0/own"]
    assert sorted(path.name for path in source.iterdir()) == ["a", "b"]
