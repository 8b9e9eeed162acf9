"""This is a model hub on loopback, with Hugging Face's HTTP API and a second host for large files.

A test has the hub's own client library download from it, which keeps it close to the real one.
"""

import hashlib
import json
import re
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.support.buckets import listening

_PAGE = 2
_LARGE_BYTES = 1000
_REPOSITORY = r"(?:models/)?((?:datasets/)?[^/]+/[^/]+)"


class Hub:
    """This keeps repositories' commits, and the requests that both hosts have had."""

    def __init__(self):
        self.url = self.files_url = None
        self.requests, self.tokens, self.renamed = [], {}, {}
        # The next so many downloads of large files break off halfway.
        self.broken_downloads = 0
        self.commits, self.large_files = {}, {}

    def push(self, repository, files, token=None):
        """Make a commit on `main`, and return its id. With a `token`, the repository is gated."""
        commit = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        for revision in ("main", commit):
            self.commits[repository, revision] = commit, files
        self.large_files |= {hashlib.sha256(data).hexdigest(): data for data in files.values()}
        self.tokens[repository] = token
        return commit


@contextmanager
def running_hub():
    hub = Hub()
    with ExitStack() as stack:
        hub.url, hub.files_url = (stack.enter_context(listening(_handler(hub))) for _ in range(2))
        yield hub


# A real hub hashes a file once, and not for each listing.
@lru_cache(maxsize=64)
def _entry(path, data):
    oid = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
    entry = {"type": "file", "oid": oid, "size": len(data), "path": path}
    large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return entry | ({"lfs": large} if len(data) >= _LARGE_BYTES else {})


def _handler(hub):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hub.requests.append((self.command, self.path, self.headers.get("Authorization")))
            path = urlsplit(self.path).path
            if path.startswith("/large/"):
                return self.send_large_file(hub.large_files[path.removeprefix("/large/")])
            found = re.match(
                rf"(?:/api)?/{_REPOSITORY}/(revision|tree|resolve)/([^/]+)/?(.*)", path
            )
            if found and found[1] in hub.renamed:
                moved = self.path.replace(found[1], hub.renamed[found[1]])
                return self.reply(307, headers={"Location": moved})
            if not found or (key := (found[1], unquote(found[3]))) not in hub.commits:
                return self.reply(404)
            return getattr(self, found[2])(found[1], *hub.commits[key], unquote(found[4]))

        do_HEAD = do_GET

        def revision(self, repository, commit, files, _):
            about = {"id": repository.removeprefix("datasets/"), "sha": commit}
            self.reply(
                200, json.dumps(about | {"siblings": [{"rfilename": name} for name in files]})
            )

        def tree(self, _, commit, files, folder):
            query, start = parse_qs(urlsplit(self.path).query), f"{folder}/" if folder else ""
            recursive = query.get("recursive", ["false"])[0].lower()
            below = [name for name in sorted(files) if name.startswith(start)]
            names = [name for name in below if recursive == "true" or "/" not in name[len(start) :]]
            first, headers = int(query.get("cursor", [0])[0]), {}
            if first + _PAGE < len(names):
                following = (
                    f"{urlsplit(self.path).path}?recursive={recursive}&cursor={first + _PAGE}"
                )
                headers["Link"] = f'<{hub.url}{following}>; rel="next"'
            page = [_entry(name, files[name]) for name in names[first : first + _PAGE]]
            self.reply(200 if below else 404, json.dumps(page), headers)

        def resolve(self, repository, commit, files, name):
            token = hub.tokens[repository]
            if token and self.headers.get("Authorization") != f"Bearer {token}":
                return self.reply(401)
            if name not in files:
                return self.reply(404)
            entry = _entry(name, files[name])
            headers = {"X-Repo-Commit": commit, "ETag": f'"{entry["oid"]}"'}
            if large := entry.get("lfs"):
                headers |= {"X-Linked-Etag": f'"{large["oid"]}"', "X-Linked-Size": large["size"]}
                location = f"{hub.files_url}/large/{large['oid']}?name={quote(name)}"
                return self.reply(302, headers=headers | {"Location": location})
            return self.reply(200, files[name], headers)

        def send_large_file(self, data):
            part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            data = data[int(part[1]) : int(part[2]) + 1] if part else data
            is_broken = self.command == "GET" and hub.broken_downloads > 0
            hub.broken_downloads -= is_broken
            self.reply(206 if part else 200, data, sent=len(data) // 2 if is_broken else None)

        def reply(self, status, body=b"", headers=None, sent=None):
            body = body.encode() if isinstance(body, str) else body
            self.send_response(status)
            for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[:sent])

        def log_message(self, *_):
            pass

    return Handler
