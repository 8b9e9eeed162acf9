"""In some jobs burstlane's library needs clients, which are lent from its installation."""

import shutil
from importlib.util import find_spec
from pathlib import Path

# By what they are for: a type of queue, or a bucket that the job reaches with its own keys.
SPARES = {
    "redis": ("async_timeout", "redis"),
    "sqs": ("boto3", "botocore", "dateutil", "jmespath", "s3transfer", "six", "urllib3"),
    "bucket": ("obstore", "typing_extensions"),
}
# botocore describes hundreds of services. These are a queue's, and those that find credentials.
_SERVICES = ("sqs", "sts", "sso", "sso-oidc", "signin")


def location_of(module: str) -> Path | None:
    """Return an installed package's folder, or a module's file."""
    spec = find_spec(module)
    if spec is None or spec.origin is None or not Path(spec.origin).exists():
        return None
    return Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)


def lend(purpose: str, folder: Path, *, by_link: bool) -> None:
    """Put those of the packages for this purpose that are installed here in `folder`."""
    for source in filter(None, map(location_of, SPARES[purpose])):
        if by_link:
            (folder / source.name).symlink_to(source)
        elif source.is_dir():
            shutil.copytree(source, folder / source.name, ignore=_not_needed)
        else:
            shutil.copy(source, folder)


def _not_needed(folder: str, names: list[str]) -> list[str]:
    if folder.endswith("/botocore/data"):
        return [name for name in names if "." not in name and name not in _SERVICES]
    return [name for name in names if name == "__pycache__"]
