"""These records describe data outside burstlane: a prefix of a bucket, or a repository on a hub.

They use only the standard library, because supervisors read them too.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from burstlane.model.errors import InputError

MAX_INPUTS = 32
MAX_INPUT_FILES = 200_000
_MAX_URL_LENGTH = 800

HUB_SCHEME = "hf"
# A supervisor finds the team's keys in this variable, as JSON. The job's commands do not get it.
TEAM_KEYS = "BURSTLANE_TEAM_KEYS"
# These are the team's secrets that open each kind of place.
KEY_NAMES = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    "gs": ("GOOGLE_SERVICE_ACCOUNT_KEY",),
    "az": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_KEY"),
    HUB_SCHEME: ("HF_TOKEN",),
}

_BUCKET = re.compile(r"(s3|gs|az)://([A-Za-z0-9][A-Za-z0-9._-]{1,221})(?:/(.*))?")
_HUB = re.compile(
    r"hf://(?:models/)?((?:datasets/)?\w[\w.-]{0,95}/\w[\w.-]{0,95})"
    r"(?:@(refs/(?:pr/\d+|convert/\w+)|\w[\w.%-]{0,199}))?(?:/(.*))?",
    re.ASCII,
)


class RemoteUrl(NamedTuple):
    """This is a URL in its parts. On a hub, `root` is `OWNER/NAME` or `datasets/OWNER/NAME`."""

    scheme: str
    root: str
    path: str = ""
    revision: str | None = None

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{self.scheme}://{self.root}{revision}/{self.path}".removesuffix("/")

    @property
    def is_on_hub(self) -> bool:
        return self.scheme == HUB_SCHEME

    def holds(self, other: "RemoteUrl") -> bool:
        """Return whether the other URL is this one or lies below it, at any revision."""
        is_same_root = (self.scheme, self.root.lower()) == (other.scheme, other.root.lower())
        return is_same_root and (not self.path or f"{other.path}/".startswith(f"{self.path}/"))

    def overlaps(self, other: "RemoteUrl") -> bool:
        return self.holds(other) or other.holds(self)


def parse_remote_url(text: str) -> RemoteUrl:
    """Split a bucket's or a hub's URL, or raise an InputError that shows how to write one."""
    url, bare = None, text.strip().rstrip("/")
    if len(bare) <= _MAX_URL_LENGTH and bare.isprintable():
        if found := _BUCKET.fullmatch(bare):
            url = RemoteUrl(found[1], found[2], found[3] or "")
        elif (found := _HUB.fullmatch(bare)) and not re.fullmatch(r"datasets/[^/]+", found[1]):
            url = RemoteUrl(HUB_SCHEME, found[1], found[3] or "", found[2])
    if url is None:
        # The text is not quoted, since a URL that is pasted here may hold a password.
        raise InputError(
            "this is not a bucket's or a hub's URL. Write one like s3://bucket/prefix, gs://..., "
            "az://container/prefix, hf://OWNER/MODEL or hf://datasets/OWNER/NAME@REVISION, in at "
            f"most {_MAX_URL_LENGTH} characters."
        )
    if url.path and not {"", ".", ".."}.isdisjoint(url.path.split("/")):
        raise InputError("this URL has `.`, `..` or `//` in its path. Write the path plainly.")
    if re.search(r"[*?]", url.path):
        raise InputError("a URL names a folder or one file, with no pattern or query. Shorten it.")
    return url


def remote_url_or_none(text: str) -> RemoteUrl | None:
    """Return where a path or a URL from the config lies, if that is in a bucket or on a hub."""
    text = re.sub(r"^s3[an]:", "s3:", text)
    # Of a pattern, the folder above it counts.
    text = re.sub(r"/[^/]*[*?{\[].*", "", text)
    try:
        return parse_remote_url(text)
    except InputError:
        return None


@dataclass(frozen=True, slots=True)
class RemotePlace:
    """A place is a URL, with how to reach it and where it lay when a workload was accepted."""

    url: str
    # Only the config can name an endpoint. Without one, the cloud's usual address is meant.
    endpoint: str | None = None
    account: str | None = None
    region: str = ""
    country: str | None = None
    on_prem: bool = False

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0]

    @property
    def address(self) -> str:
        """Return the URL of the server that has it."""
        usual = {
            "s3": f"https://s3.{self.region or 'us-east-1'}.amazonaws.com",
            "gs": "https://storage.googleapis.com",
            "az": f"https://{self.account}.blob.core.windows.net",
        }
        return self.endpoint or usual[self.scheme]


@dataclass(frozen=True, slots=True)
class ResolvedInput:
    """This is one of a workload's `inputs`, or a dataset in a bucket, as the server found it."""

    name: str
    place: RemotePlace
    size: int
    # On a hub this is the commit that every attempt gets. In a bucket it is a digest of the
    # listing, which tells only whether a node is likely to have these files already.
    version: str
    # Whether `name` is that of a dataset in the config.
    is_dataset: bool = False
    # Whether the team has keys to it. A public bucket's owner pays for what leaves it.
    has_keys: bool = False
