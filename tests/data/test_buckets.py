"""These tests cover where each cloud says a bucket is, and the URLs that are signed for it."""

import json
import urllib.error
import urllib.request
from urllib.parse import parse_qs, urlsplit

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from burstlane.bridge.reach import reach_of
from burstlane.clouds.buckets import locate
from burstlane.control.stores import pool_stores
from burstlane.control.stores.pool_stores import Stores
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config, parse_config
from burstlane.model.config.stores import BucketLocation
from burstlane.model.errors import InputError
from burstlane.model.fleet import Fleet
from burstlane.model.providers.built_in import BUCKET_KINDS
from burstlane.operations.doctor import checks
from burstlane.policy.eligibility.data_paths import data_path_refusal
from burstlane.storage.backends.folder import FolderStore
from tests.support import azure, gcp
from tests.support.cloud_stub import route
from tests.support.live import until
from tests.support.s3 import s3_location, s3_port  # noqa: F401


def stores_with(tmp_path, store, **pool):
    pools = {"home": {"engine": "slurm"}, "far": pool | {"store": store, "max_gpus": 1}}
    return Stores(Config.model_validate({"pools": pools}), AppFolder(str(tmp_path)))


def status(url, method="GET", data=None):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, method=method)) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


@pytest.mark.parametrize(
    ("store", "words"),
    [
        ("/shared/store", "not a bucket's URL"),
        ("s3://bucket/../other", "not a bucket's URL"),
        ("az://container", "az:// store needs this key"),
        ({"url": "s3://bucket", "country": "GB"}, "says itself where"),
    ],
)
def test_a_store_that_can_not_be_checked_is_refused(store, words):
    with pytest.raises(InputError, match=words):
        parse_config(json.dumps({"pools": {"home": {"engine": "local", "store": store}}}), "f")


@pytest.mark.parametrize("url", ["s3://ours/a", "s3://ours/a/"])
def test_m4_the_servers_own_bucket_is_held_to_the_tier_however_it_is_spelt(
    tmp_path, monkeypatch, url
):
    for name in BUCKET_KINDS["s3"].endpoint_variables:
        monkeypatch.delenv(name, raising=False)
    folder = FolderStore(tmp_path)
    folder.url = "s3://ours/a"
    monkeypatch.setattr(pool_stores, "store_of", lambda *_: folder)
    monkeypatch.setattr(pool_stores, "locate", lambda *_: BucketLocation("us-east-1", "US"))
    config = {"server": {"store": url}, "datasets": {"claims": {"tier": "uk-only"}}}
    config["pools"] = {"home": {"engine": "local", "country": "GB"}}
    stores = Stores(Config.model_validate(config), AppFolder(str(tmp_path)))
    places = stores.locate()

    assert "outside tier uk-only" in data_path_refusal(
        Fleet(stores.config, places=places), ["uk-only"], "home"
    )
    found = checks.of_stores(Fleet(stores.config), stores, places)
    assert {finding["check"]: finding["level"] for finding in found} == {
        "store": "ok",
        "bucket-region": "failure",
    }


@pytest.mark.parametrize("broken", ["list", "delete"])
def test_doctor_fails_a_store_that_does_not_list_or_delete(tmp_path, monkeypatch, broken):
    monkeypatch.setattr(FolderStore, broken, lambda *_: [])
    stores = Stores(Config(), AppFolder(str(tmp_path)))

    assert [finding["level"] for finding in checks.of_stores(Fleet(Config()), stores, {})] == [
        "failure"
    ]


@pytest.mark.parametrize("mounted", [False, True])
def test_doctor_warns_of_a_cloud_whose_nodes_have_only_a_folder_at_home(tmp_path, mounted):
    london = {"cloud": "aws", "region": "eu-west-2", "joins": "home", "max_gpus": 1}
    london["mounts"] = [str(tmp_path)] if mounted else ["/data"]
    pools = {"home": {"engine": "slurm"}, "london": london}
    config = Config.model_validate({"server": {"store": str(tmp_path / "store")}, "pools": pools})

    found = checks.of_stores(Fleet(config), Stores(config, AppFolder(str(tmp_path))), {})
    warned = [finding["pool"] for finding in found if "Give the pool a `store`" in finding["fix"]]
    assert warned == ([] if mounted else ["london"])


def test_the_bridge_leads_to_where_the_server_signs_for_its_own_bucket(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://10.0.0.7:9000")
    config = {"server": {"store": "s3://ours"}, "pools": {"home": {"engine": "slurm"}}}

    openings = reach_of(Config.model_validate(config), ())["at_home"]
    assert [(opening["host"], opening["ports"]) for opening in openings] == [
        ("10.0.0.7", (9000, 9000))
    ]


@pytest.mark.cloud
def test_s3_honours_a_url_for_one_object_one_method_and_a_short_time(
    tmp_path,
    s3_location,  # noqa: F811
    s3_port,  # noqa: F811
):
    store = {"url": s3_location, "endpoint": f"http://127.0.0.1:{s3_port}"}
    stores = stores_with(tmp_path, store, cloud="aws", region="us-east-1")
    bucket = stores.of_pool("far")
    bucket.put("mine", b"1")
    bucket.put("theirs", b"2")
    url, _ = bucket.sign("GET", "mine", 60)

    assert status(url) == 200
    assert status(url.replace("/mine", "/theirs")) == status(url, "PUT", b"3") == 403
    brief, _ = bucket.sign("GET", "mine", 1)
    until(lambda: status(brief) == 403)
    # This server names no region, so it is in no country until the operator says which.
    assert [place.country for place in stores.locate().values()] == [None]


@pytest.mark.cloud
@pytest.mark.parametrize(
    ("answer", "country"),
    [
        ({"location": "EUROPE-WEST2"}, "GB"),
        ({"location": "EU"}, None),
        (
            {
                "location": "US",
                "customPlacementConfig": {"dataLocations": ["US-EAST1", "US-WEST1"]},
            },
            "US",
        ),
        ({}, None),
    ],
)
def test_google_is_asked_where_a_bucket_is(tmp_path, monkeypatch, answer, country):
    handle = route("GET", "/storage/v1/b/ours")(lambda self, call: answer)
    monkeypatch.setattr(gcp.Gcp, "_bucket", handle, raising=False)
    with gcp.harness(tmp_path) as account:
        config = account.config(store="gs://ours/prefix")
        assert locate(config, config.pools["london"].store).country == country


@pytest.mark.cloud
@pytest.mark.parametrize(("second", "country"), [(None, "GB"), ("ukwest", "GB"), ("eastus", None)])
def test_azure_is_asked_where_an_account_and_its_replica_are(
    tmp_path, monkeypatch, second, country
):
    answer = {"location": "uksouth", "properties": {"secondaryLocation": second}}
    handle = route("GET", ".*/Microsoft.Storage/storageAccounts/ours")(lambda self, call: answer)
    monkeypatch.setattr(azure.Azure, "_storage", handle, raising=False)
    with azure.harness(tmp_path) as account:
        config = account.config(store={"url": "az://burstlane", "account": "ours"})
        assert locate(config, config.pools["london"].store).country == country
        account.deny(True)
        assert "unknown place" in str(locate(config, config.pools["london"].store))


@pytest.mark.cloud
def test_google_and_azure_urls_name_one_object_and_expire(tmp_path, monkeypatch):
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        *formats, serialization.NoEncryption()
    )
    login = {"private_key": key.decode(), "private_key_id": "1", "client_email": "a@b.invalid"}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(login))
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "a2V5")
    nowhere = {"endpoint": "http://127.0.0.1:9"}  # Signing with a key calls nothing.
    google = stores_with(tmp_path, nowhere | {"url": "gs://ours/a"}, cloud="gcp", region="us-east1")
    blobs = nowhere | {"url": "az://ours/a", "account": "account"}
    microsoft = stores_with(tmp_path, blobs, cloud="azure", region="uksouth")

    url = urlsplit(google.of_pool("far").sign("PUT", "logs/1", 900)[0])
    assert (url.netloc, url.path) == ("127.0.0.1:9", "/ours/a/logs/1")
    assert parse_qs(url.query)["X-Goog-Expires"] == ["900"]
    signed, headers = microsoft.of_pool("far").sign("PUT", "logs/1", 900)
    url = urlsplit(signed)
    query = parse_qs(url.query)
    assert url.path == "/ours/a/logs/1" and headers == {"x-ms-blob-type": "BlockBlob"}
    assert (query["sr"], query["sp"]) == (["b"], ["w"]) and query["se"] > query["st"]
