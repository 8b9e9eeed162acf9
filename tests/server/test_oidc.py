"""These tests sign in against an identity provider on loopback."""

import json
import subprocess
import sys
import time
from http.cookies import SimpleCookie
from urllib.parse import urlencode

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet, OctKey

from burstlane.client import BurstlaneError, Client
from burstlane.client._api import Api
from burstlane.model.config.config import parse_config
from burstlane.model.config.oidc import Oidc
from burstlane.model.errors import InputError
from burstlane.model.roles import NotSignedInError
from burstlane.model.wire.gateway import token_digest
from burstlane.server.auth.oidc import checked_claims, person_in
from tests.support.access import call
from tests.support.live import Live
from tests.support.oidc import CLIENT_ID, CLIENT_SECRET, running_provider
from tests.support.policy import home

GROUPS = {"ml": {"vision": "member"}, "leads": {"vision": "admin", "speech": "viewer"}}
PEOPLE = {"ada": ["ml", "leads", "chess"], "bo": ["ml"], "visitor": ["chess"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    live = Live(tmp_path_factory.mktemp("oidc"))
    live.env["BURSTLANE_SECRET_OIDC"] = CLIENT_SECRET
    live.env["BURSTLANE_SECRET_WRONG"] = "something-else"
    try:
        live.url = live.up(pools={"home": home()}).client.server()["url"]
        with running_provider(PEOPLE, f"{live.url}/v1/sign-in/callback") as live.provider:
            configure(live)
            yield live
    finally:
        live.close()


def configure(server, **changes):
    config = {"pools": {"home": home()}, "teams": {"vision": {}, "speech": {}}}
    client = {"issuer": server.provider.issuer, "client_id": CLIENT_ID, "client_secret": "OIDC"}
    config["oidc"] = client | {"groups": GROUPS} | changes
    (server.folder / "burstlane.yaml").write_text(json.dumps(config))
    server.client.reload()


def cookies_in(reply):
    jar = SimpleCookie()
    for header in reply.headers.get_all("Set-Cookie", []):
        jar.load(header)
    return "; ".join(f"{name}={morsel.value}" for name, morsel in jar.items() if morsel.value)


def at_provider(start, **form):
    """Returns where the provider sends the browser, and the cookie that it has by then."""
    leaving = call(start)
    assert leaving.status == 303, leaving.text
    kind = "application/x-www-form-urlencoded"
    answer = call(leaving.headers["Location"], "POST", body=urlencode(form), Content_Type=kind)
    return answer.headers["Location"], cookies_in(leaving)


def sign_in(start, person):
    callback, cookie = at_provider(start, sub=person)
    return call(callback, Cookie=cookie)


@pytest.mark.slow
def test_a_browser_gets_the_roles_of_its_groups_as_the_config_has_them_now(server):
    reply = sign_in(f"{server.url}/v1/sign-in/oidc?next=/costs", "ada")
    assert (reply.status, reply.headers["Location"]) == (303, "/costs"), reply.text
    session = call(f"{server.url}/v1/session", Cookie=cookies_in(reply)).json()
    assert session["roles"] == {"vision": "admin", "speech": "viewer"}
    signed_in = [row["actor"] for row in server.client.audit() if row["action"] == "sign-in"]
    assert signed_in[-1] == session["actor"] == "user:ada@example.test"

    configure(server, groups={"ml": {"vision": "viewer"}})
    session = call(f"{server.url}/v1/session", Cookie=cookies_in(reply)).json()
    configure(server)
    assert session["roles"] == {"vision": "viewer"}


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--no-browser"]])
def test_login_and_logout(server, tmp_path, flags):
    env = server.env | {"BURSTLANE_HOME": str(tmp_path), "BURSTLANE_URL": server.url}
    command, pipes = (
        [sys.executable, "-m", "burstlane"],
        dict.fromkeys(("stdin", "stdout", "stderr"), -1),
    )
    with subprocess.Popen(
        [*command, "login", *flags], env=env | {"BROWSER": "true"}, text=True, **pipes
    ) as login:
        try:
            reply = sign_in([login.stderr.readline() for _ in range(2)][1].strip(), "bo")
            if not flags:
                assert call(reply.headers["Location"]).status == 200
            said, _ = login.communicate(reply.text.strip().rpartition("\n")[2], timeout=60)
        finally:
            login.kill()
    assert said.startswith("You are user:bo@example.test: member in vision")
    assert (tmp_path / "logins.json").stat().st_mode & 0o077 == 0
    token = json.loads((tmp_path / "logins.json").read_text())[server.url]
    assert Client(server.url, home=tmp_path).workloads() == []

    subprocess.run([*command, "logout"], env=env, check=True)
    with pytest.raises(BurstlaneError, match="sign-in was revoked"):
        Client(server.url, token).workloads()


@pytest.mark.slow
def test_a_code_is_good_once_and_only_for_the_command_that_asked(server):
    start = f"{server.url}/v1/sign-in/oidc?challenge={token_digest('mine')}"
    code, url = sign_in(start, "bo").text.split()[-1], f"{server.url}/v1/sign-in/token"
    assert call(f"{server.url}/v1/session", token=code).status == 401
    tries = [
        call(url, "POST", body={"code": code, "verifier": whose})
        for whose in ("other", "mine", "mine")
    ]
    assert [tried.status for tried in tries] == [401, 200, 401]

    Api(server.client).delete("/tokens/bo@example.test")
    assert call(f"{server.url}/v1/session", token=tries[1].json()["token"]).status == 401


@pytest.mark.slow
def test_sign_ins_that_are_refused(server):
    start = f"{server.url}/v1/sign-in/oidc"
    callback, cookie = at_provider(start, sub="ada")
    denied, its_cookie = at_provider(start)
    replies = {
        "did not begin in this browser": [call(callback), call(callback, Cookie=its_cookie)],
        "access_denied": [call(denied, Cookie=its_cookie)],
        "None of the groups of visitor@example.test": [sign_in(start, "visitor")],
    }
    assert call(callback, Cookie=cookie).status == 303
    replies["The provider refused"] = [call(callback, Cookie=cookie)]
    logged = [row["message"] for row in server.client.audit() if row["action"] == "sign-in-refused"]
    for words, refused in replies.items():
        assert all(
            entry.status == 401 and words in entry.text and not cookies_in(entry)
            for entry in refused
        )
        assert any(words in entry for entry in logged)


@pytest.mark.slow
def test_a_provider_that_changes_its_key_and_keeps_groups_out_of_the_token(server, monkeypatch):
    server.provider.change_key()
    monkeypatch.setattr(server.provider, "groups_in_id_token", False)
    cookie = cookies_in(sign_in(f"{server.url}/v1/sign-in/oidc", "bo"))
    assert call(f"{server.url}/v1/session", Cookie=cookie).json()["roles"] == {"vision": "member"}


@pytest.mark.slow
def test_a_wrong_secret_or_issuer_is_explained(server):
    configure(server, client_secret="WRONG")
    assert "`oidc.client_secret`" in sign_in(f"{server.url}/v1/sign-in/oidc", "bo").text
    configure(server, issuer=f"{server.provider.issuer}/realm")
    reply = call(f"{server.url}/v1/sign-in/oidc")
    configure(server)
    assert reply.status == 503 and "Check `oidc.issuer`" in reply.text


SETTINGS = Oidc(issuer="https://id.example.test", client_id="us", groups=GROUPS)
KEY = ECKey.generate_key(parameters={"kid": "1"})


def checked(key=KEY, algorithm="ES256", **changes):
    now = int(time.time())
    claims = {"iss": SETTINGS.issuer, "sub": "1", "aud": "us", "iat": now, "exp": now + 60}
    claims = {name: value for name, value in (claims | {"nonce": "n"} | changes).items() if value}
    answer = {"id_token": jwt.encode({"alg": algorithm, "kid": "1"}, claims, key)}
    return checked_claims(SETTINGS, answer, KeySet([KEY]).as_dict(private=False), "n")


@pytest.mark.parametrize(
    "flaw",
    [
        {"iss": "https://other.example.test"},
        {"aud": "them"},
        {"aud": ["us", "them"], "azp": "them"},
        {"exp": 1000},
        {"exp": None},
        {"nonce": "other"},
        {"nonce": None},
        {"key": ECKey.generate_key()},
        {"key": OctKey.import_key("a-shared-secret" * 3), "algorithm": "HS256"},
    ],
)
def test_an_id_token_with_one_flaw_is_refused(flaw):
    assert checked()["sub"] == "1"
    with pytest.raises(NotSignedInError):
        checked(**flaw)


def test_claims_as_providers_send_them():
    nested = SETTINGS.model_copy(update={"groups_claim": "realm_access.roles"})
    assert person_in(nested, {"email": "a@b", "realm_access": {"roles": ["ml", 1]}}).groups == [
        "ml"
    ]
    assert person_in(SETTINGS, {"email": "a@b", "groups": "ml"}).groups == ["ml"]
    for claims in ({}, {"email": "a\nb"}, {"email": "a@b", "email_verified": False}):
        with pytest.raises(NotSignedInError):
            person_in(SETTINGS, claims)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"issuer": "http://id.example.test"}, "has to be https"),
        ({"groups": {"ml": {"defualt": "member"}}}, "Did you mean `default`"),
        ({"groups": {"ml": {"*": "owner"}}}, "not a choice"),
        ({"session": "90d"}, "session"),
    ],
)
def test_a_bad_section_is_refused(changes, words):
    good = {"issuer": SETTINGS.issuer, "client_id": "us", "groups": {"ml": {"*": "Viewer"}}}
    assert parse_config(json.dumps({"oidc": good}), "f").oidc.roles_of(["ml"]) == {"*": "viewer"}
    with pytest.raises(InputError, match=words):
        parse_config(json.dumps({"oidc": good | changes}), "f")
