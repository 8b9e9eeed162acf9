"""Each login that the manual names opens a pool's bucket and signs for it.

The SDKs are real. Google's token services are answered in this process, and the rest on loopback.
"""

import base64
import json
import os
import sys
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import obstore
import pytest
import requests
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from obstore.store import GCSStore

from burstlane.clouds.aws import bucket_login
from burstlane.clouds.gcp import bucket_login as google
from burstlane.control.outboxes.permits import sign_permit
from burstlane.control.stores.pool_stores import Stores
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.storage.store import StorageError
from tests.support.buckets import listening

pytestmark = pytest.mark.cloud

ACCOUNT = "signer@ours.iam.gserviceaccount.com"
IMPERSONATE = f"https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/{ACCOUNT}"
KEY = rsa.generate_private_key(65537, 2048)
PEM = KEY.private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
).decode()
KEY_FILE = {"type": "service_account", "client_email": ACCOUNT, "private_key": PEM}
KEY_FILE |= {"private_key_id": "1", "token_uri": "https://oauth2.googleapis.com/token"}
PERSON = {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}
FEDERATED = {
    "type": "external_account",
    "audience": "//iam.googleapis.com/locations/global/workloadIdentityPools/p/providers/q",
    "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
    "token_url": "https://sts.googleapis.com/v1/token",
    "credential_source": {"file": __file__},
}
AS_ACCOUNT = {"service_account_impersonation_url": f"{IMPERSONATE}:generateAccessToken"}
IMPERSONATED = {"type": "impersonated_service_account", "source_credentials": PERSON} | AS_ACCOUNT
DELEGATION_KEY = """<?xml version="1.0" encoding="utf-8"?><UserDelegationKey>
<SignedOid>person</SignedOid><SignedTid>tenant</SignedTid><SignedStart>2026-01-01T00:00:00Z</SignedStart>
<SignedExpiry>2099-01-01T00:00:00Z</SignedExpiry><SignedService>b</SignedService>
<SignedVersion>2023-11-03</SignedVersion><Value>a2V5</Value></UserDelegationKey>"""


def bucket_of(folder, store, **pool):
    pools = {"home": {"engine": "local"}, "far": pool | {"store": store, "max_gpus": 1}}
    return Stores(Config.model_validate({"pools": pools}), AppFolder(str(folder))).of_pool("far")


@pytest.fixture
def storage():
    """Yields a storage service's address, and the Authorization header of each request to it."""
    seen = []

    class Service(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append(self.headers["Authorization"])
            self.send_response_only(200)
            self.send_header("ETag", "1")
            self.end_headers()
            self.wfile.write(DELEGATION_KEY.encode() if "userdelegationkey" in self.path else b"")

        do_PUT = do_POST = answer

    with listening(Service) as url:
        yield url, seen


@pytest.fixture
def google_login(tmp_path, monkeypatch):
    """Return a function that makes a credentials file the SDK's default."""

    def answer(_adapter, request, **_):
        reply = requests.Response()
        body = {"access_token": "from-sign-in", "expires_in": 3600}
        if request.url == f"{IMPERSONATE}:generateAccessToken":
            body = {"accessToken": "as-account", "expireTime": "2099-01-01T00:00:00Z"}
        elif request.url.startswith(f"{IMPERSONATE}:signBlob"):
            text = base64.b64decode(json.loads(request.body)["payload"])
            signature = KEY.sign(text, padding.PKCS1v15(), hashes.SHA256())
            body = {"keyId": "1", "signedBlob": base64.b64encode(signature).decode()}
        reply.status_code = 403 if "signBlob" in request.url and "keyId" not in body else 200
        reply._content, reply.request = json.dumps(body).encode(), request
        return reply

    def use(credentials):
        (tmp_path / "login.json").write_text(json.dumps(credentials))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", answer)
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "ours")
    return use


@pytest.mark.parametrize(
    ("login", "signer", "token"),
    [
        (PERSON, ACCOUNT, "from-sign-in"),
        (IMPERSONATED, None, "as-account"),
        (FEDERATED | AS_ACCOUNT, None, "as-account"),
        (FEDERATED, ACCOUNT, "from-sign-in"),
        (KEY_FILE, None, "from-sign-in"),
    ],
    ids=["person", "impersonated", "federated as an account", "federated", "key"],
)
def test_google_logins_open_the_bucket_and_sign_as_a_key_would(
    tmp_path, monkeypatch, google_login, storage, login, signer, token
):
    endpoint, seen = storage
    with_key = GCSStore("ours", service_account_key=json.dumps(KEY_FILE))
    expected = urlsplit(obstore.sign(with_key, "PUT", "a/logs/1.0", timedelta(seconds=900)))
    signed_at = datetime.strptime(parse_qs(expected.query)["X-Goog-Date"][0], "%Y%m%dT%H%M%S%z")
    monkeypatch.setattr(google, "datetime", SimpleNamespace(now=lambda zone: signed_at))
    google_login(login)
    store = {"url": "gs://ours/a", "endpoint": endpoint, "signer": signer}
    pool = {"cloud": "gcp", "region": "us-east1"}

    bucket_of(tmp_path, store, **pool).put("logs/1.0", b"line")
    bucket = bucket_of(tmp_path, store | {"endpoint": None}, **pool)  # Signing never calls it.
    url = urlsplit(bucket.sign("PUT", "logs/1.0", 900)[0])
    fields = sign_permit(bucket, "outbox/w.0.1/0", 600)["form"]["fields"]

    assert seen == [f"Bearer {token}"]
    assert (url.path, parse_qs(url.query)) == (expected.path, parse_qs(expected.query))
    signature, policy = bytes.fromhex(fields["x-goog-signature"]), fields["policy"].encode()
    KEY.public_key().verify(signature, policy, padding.PKCS1v15(), hashes.SHA256())
    conditions = json.loads(base64.b64decode(policy))["conditions"]
    assert ["starts-with", "$key", "a/outbox/w.0.1/0/"] in conditions


@pytest.mark.parametrize("signer", [None, "another@ours.iam.gserviceaccount.com"])
def test_a_google_login_that_can_not_sign_is_told_what_it_lacks(tmp_path, google_login, signer):
    google_login(PERSON)
    store = {"url": "gs://ours", "endpoint": "http://127.0.0.1:9", "signer": signer}

    with pytest.raises(StorageError, match=r"`signer`.*serviceAccountTokenCreator"):
        bucket_of(tmp_path, store, cloud="gcp", region="us-east1").sign("GET", "a", 60)


def program(folder, name, prints):
    """Write a stand-in for a cloud's command line, which prints a Python expression as JSON."""
    (folder / name).write_text(f"#!{sys.executable}\nimport json, os\nprint(json.dumps({prints}))")
    (folder / name).chmod(0o755)
    return folder / name


def test_az_login_opens_the_container_and_signs_by_delegation(tmp_path, monkeypatch, storage):
    endpoint, seen = storage
    program(tmp_path, "az", {"accessToken": "from-az", "expires_on": 4_000_000_000})
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")  # And no metadata service.
    store = {"url": "az://ours/a", "account": "account", "endpoint": endpoint}
    bucket = bucket_of(tmp_path, store, cloud="azure", region="uksouth")

    bucket.put("logs/1.0", b"line")
    urls = sign_permit(bucket, "outbox/w.0.1/0", 600)["urls"]

    assert seen == ["Bearer from-az"] * 2  # One write, and one key for all the URLs.
    url = urlsplit(f"{urls['start']}77{urls['middle']}{urls['ends'][77]}")
    query = parse_qs(url.query)
    assert url.path == "/ours/a/outbox/w.0.1/0/77"
    assert (query["skoid"], query["sr"], query["sp"]) == (["person"], ["b"], ["w"])


@pytest.mark.parametrize(("signer", "lasts"), [(None, False), ("lasting", True)])
def test_aws_permits_are_signed_with_fresh_credentials_or_the_signers(
    tmp_path, monkeypatch, storage, signer, lasts
):
    session = "{'Version': 1, 'AccessKeyId': 'brief', 'SecretAccessKey': 's', 'SessionToken': "
    session += "os.urandom(4).hex(), 'Expiration': '2099-01-01T00:00:00Z'}"
    (tmp_path / "config").write_text(
        f"[profile sso]\ncredential_process = {program(tmp_path, 'sso', session)}\n"
        "[profile lasting]\naws_access_key_id = lasting\naws_secret_access_key = s\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(bucket_login, "_FRESH_S", 0)
    store = {"url": "s3://ours", "endpoint": storage[0], "signer": signer}
    bucket = bucket_of(tmp_path, store, cloud="aws", region="us-east-1", aws={"profile": "sso"})

    assert "X-Amz-Security-Token" in bucket.sign("GET", "a", 60)[0]
    forms = [sign_permit(bucket, "outbox/w.0.1/0", 600)["form"]["fields"] for _ in range(2)]

    tokens = {fields.get("x-amz-security-token") for fields in forms}
    assert tokens == {None} if lasts else len(tokens - {None}) == 2
    assert forms[0]["x-amz-credential"].startswith("lasting/" if lasts else "brief/")
