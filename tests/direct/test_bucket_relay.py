"""A sealed node's way to its buckets."""

import http.client

import pytest

from burstlane.direct.node.bucket_relay import lies_in, start_bucket_relay
from tests.support.metadata import metadata_service

BUCKET = "https://s3.eu-west-2.amazonaws.com/ours"


@pytest.mark.parametrize(
    ("url", "passes"),
    [
        (f"{BUCKET}/logs/a?signature=1", True),
        (BUCKET, True),
        (f"{BUCKET}-too/a", False),
        (f"{BUCKET}/../theirs/a", False),
        (f"{BUCKET}/%2e%2e/theirs/a", False),
        (f"https://example.org/?{BUCKET}/a", False),
    ],
)
def test_only_urls_in_the_bucket_pass(url, passes):
    assert lies_in(url, [BUCKET]) is passes


@pytest.mark.bridge
def test_a_request_reaches_the_bucket_under_the_buckets_own_name():
    heard = []

    def answer(method, path, headers):
        heard.append((method, path, headers["Host"], headers["Range"]))
        return 206, "part"

    with metadata_service(answer) as url:
        relay = start_bucket_relay([f"{url}/ours"], port=0)

        def get(path):
            connection = http.client.HTTPConnection(relay)
            connection.request("GET", url + path, headers={"Host": "theirs", "Range": "bytes=0-3"})
            reply = connection.getresponse()
            return reply.status, reply.read()

        assert get("/ours/a?signature=1") == (206, b"part")
        assert get("/theirs/a")[0] == 403
    assert heard == [("GET", "/ours/a?signature=1", url.removeprefix("http://"), "bytes=0-3")]
