"""This is an OpenID Connect provider on loopback, as strict with its client as the standard
allows.
"""

import base64
import hashlib
import json
import secrets
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jwt
from joserfc.jwk import KeySet, RSAKey

CLIENT_ID, CLIENT_SECRET = "burstlane", "the-clients-secret"


class Provider(ThreadingHTTPServer):
    """POST `sub=NAME` to the authorization URL to sign in, or nothing to say no."""

    def __init__(self, people, redirect_uri):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.issuer = f"http://127.0.0.1:{self.server_port}"
        self.people, self.redirect_uri = people, redirect_uri
        self.groups_in_id_token = True
        self._codes, self._access = {}, {}
        self.change_key()

    def change_key(self):
        self._key = RSAKey.generate_key(auto_kid=True)

    def answer(self, path, given, authorization):
        match path:
            case "/.well-known/openid-configuration":
                names = ("authorization", "token", "userinfo")
                endpoints = {f"{name}_endpoint": f"{self.issuer}/{name}" for name in names}
                return 200, endpoints | {"issuer": self.issuer, "jwks_uri": f"{self.issuer}/keys"}
            case "/keys":
                return 200, KeySet([self._key]).as_dict(private=False)
            case "/authorization":
                return self._authorize(given)
            case "/token":
                return self._trade(given, authorization)
            case "/userinfo" if person := self._access.get(authorization.removeprefix("Bearer ")):
                return 200, person
        return 404, {}

    def _authorize(self, asked):
        wanted = {"client_id": CLIENT_ID, "redirect_uri": self.redirect_uri}
        wanted |= {"response_type": "code", "code_challenge_method": "S256"}
        if not wanted.items() <= asked.items() or "openid" not in asked["scope"].split():
            return 400, {"error": "invalid_request"}
        outcome = {"error": "access_denied"}
        if "sub" in asked:
            outcome = {"code": secrets.token_hex()}
            self._codes[outcome["code"]] = asked
        return 303, f"{self.redirect_uri}?{urlencode(outcome | {'state': asked['state']})}"

    def _trade(self, given, authorization):
        if (
            authorization
            != "Basic " + base64.b64encode(f"{CLIENT_ID}:{CLIENT_SECRET}".encode()).decode()
        ):
            return 401, {"error": "invalid_client"}
        asked = self._codes.pop(given["code"], {})
        proof = base64.urlsafe_b64encode(hashlib.sha256(given["code_verifier"].encode()).digest())
        shown = {
            "code_challenge": proof.decode().rstrip("="),
            "redirect_uri": given["redirect_uri"],
        }
        if given["grant_type"] != "authorization_code" or not shown.items() <= asked.items():
            return 400, {"error": "invalid_grant"}
        name, access, now = asked["sub"], secrets.token_hex(), int(time.time())
        person = {"sub": name, "email": f"{name}@example.test"}
        self._access[access] = whole = person | {"groups": self.people[name]}
        claims = {"iss": self.issuer, "aud": CLIENT_ID, "iat": now, "exp": now + 300}
        claims |= (whole if self.groups_in_id_token else person) | {"nonce": asked["nonce"]}
        signed = jwt.encode({"alg": "RS256", "kid": self._key.kid}, claims, self._key)
        return 200, {"id_token": signed, "access_token": access, "token_type": "Bearer"}


class _Handler(BaseHTTPRequestHandler):
    """This handler passes each request to the `Provider`."""

    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        given = dict(parse_qsl(f"{url.query}&{body.decode()}"))
        status, reply = self.server.answer(url.path, given, self.headers["Authorization"] or "")
        self.send_response(status)
        self.send_header(
            *("Location", reply) if status == 303 else ("Content-Type", "application/json")
        )
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def running_provider(people, redirect_uri):
    with Provider(people, redirect_uri) as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        try:
            yield provider
        finally:
            provider.shutdown()
