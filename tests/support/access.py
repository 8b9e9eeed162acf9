"""These helpers call a live server as somebody in particular."""

import http.client
import json
from typing import NamedTuple
from urllib.parse import urlsplit

from burstlane.client import Client
from burstlane.client._api import Api


class Reply(NamedTuple):
    """This is an HTTP reply, read whole."""

    status: int
    text: str
    headers: http.client.HTTPMessage

    def json(self):
        return json.loads(self.text)


def call(url, method="GET", token=None, body=None, source="127.0.0.1", **headers):
    """Make a request from the loopback address `source`. Headers are named with `_` for `-`.

    Redirects are not followed.
    """
    parts = urlsplit(url)
    assert parts.hostname == "127.0.0.1"
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    if body is not None and not isinstance(body, str):
        body, headers["Content-Type"] = json.dumps(body), "application/json"
    connection = http.client.HTTPConnection(parts.netloc, timeout=60, source_address=(source, 0))
    try:
        connection.request(method, f"{parts.path}?{parts.query}", body, headers)
        reply = connection.getresponse()
        return Reply(reply.status, reply.read().decode(errors="replace"), reply.headers)
    finally:
        connection.close()


def new_token(client, name="test", **roles):
    """Return a token with these roles, as in `new_token(client, vision="member")`."""
    return Api(client).post("/tokens", {"name": name, "roles": roles})["token"]


def client_with(live, **roles):
    return Client(live.client.server()["url"], new_token(live.client, **roles))
