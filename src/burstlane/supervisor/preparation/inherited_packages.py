"""A virtual environment can use the packages of the image or environment that it was made in.

uv counts only the environment's own packages as installed, and would fetch another PyTorch for
anything that depends on it. So while uv runs, each inherited package has a placeholder there.
"""

import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypedDict

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

_PLACEHOLDER = "burstlane-placeholder"
_ENTRY_POINT = re.compile(r"\s*([\w.]+)\s*:\s*(\w+)([\w.]*)")


class Package(TypedDict):
    """Describes an installed package, as `describe_python.py` reports it."""

    name: str
    version: str
    requires: list[str]
    extras: list[str]
    scripts: dict[str, str]


def site_packages(prefix: Path) -> Path:
    return next(prefix.glob("lib/*/site-packages"))


@contextmanager
def inheriting(prefix: Path, folders: Sequence[str], packages: Sequence[Package]) -> Iterator[None]:
    """Count `packages` as installed in `prefix` meanwhile, and then make them usable from it."""
    own, placed = site_packages(prefix), dict[str, tuple[Path, Package]]()
    for package in packages:
        # Some of a distribution's own packages have versions that no installer accepts.
        with suppress(ValueError, TypeError, AttributeError):
            if (name := canonicalize_name(package["name"], validate=True)) not in placed:
                placed[name] = _write_placeholder(own, name, package), package
    yield
    for placeholder, package in placed.values():
        if (placeholder / _PLACEHOLDER).exists():  # Otherwise uv installed another version.
            shutil.rmtree(placeholder)
            _write_scripts(prefix, package["scripts"])
    # Python reads these files in order of name, and the environment's own packages go first.
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in folders]
    (own / "zz_inherited.pth").write_text("".join(lines))


def _write_placeholder(own: Path, name: str, package: Package) -> Path:
    """Write metadata that makes uv count a package as installed, and return its folder."""
    version = Version(package["version"])
    fields = [("Metadata-Version", "2.1"), ("Name", name), ("Version", str(version))]
    fields += [("Provides-Extra", extra) for extra in package["extras"]]
    for line in package["requires"]:
        with suppress(ValueError):
            fields.append(("Requires-Dist", str(Requirement(line))))
    folder = own / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("".join(f"{key}: {value}\n" for key, value in fields))
    (folder / _PLACEHOLDER).touch()
    files = ("METADATA", _PLACEHOLDER, "RECORD")
    (folder / "RECORD").write_text("".join(f"{folder.name}/{file},,\n" for file in files))
    return folder


def _write_scripts(prefix: Path, scripts: dict[str, str]) -> None:
    """Write the package's commands again: its own `torchrun` would not see our packages."""
    python = shlex.quote(str(prefix / "bin/python"))
    for name, target in scripts.items():
        script, entry = prefix / "bin" / Path(name).name, _ENTRY_POINT.match(target)
        if entry and not script.exists():
            # A shell starts it, since a path may be too long for a `#!` line or hold a space.
            script.write_text(
                f"#!/bin/sh\n'''exec' {python} \"$0\" \"$@\"\n' '''\n"
                f"import sys\nfrom {entry[1]} import {entry[2]}\n"
                f"if __name__ == '__main__':\n    sys.exit({entry[2]}{entry[3]}())\n"
            )
            script.chmod(0o755)
