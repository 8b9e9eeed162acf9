"""This script describes the Python that runs it: `python describe_python.py FILE [--packages]`.

It runs in a job's own Python, which may be as old as 3.8 and have nothing installed.
"""

from __future__ import annotations

import configparser
import json
import os
import platform
import site
import sys
from contextlib import suppress
from pathlib import Path


def pip_settings() -> dict[str, str]:
    """Return what pip's config files and variables say, by the names of pip's options."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises for a nameless user)
    user = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    folders = [Path("/etc/xdg/pip"), Path("/etc"), home / ".pip", user / "pip", Path(sys.prefix)]
    files = [str(folder / "pip.conf") for folder in folders]
    named = os.environ.get("PIP_CONFIG_FILE", "")
    parser = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error, UnicodeError):
        parser.read([] if named == os.devnull else [*files, named])
    given = [
        pair for name in ("global", "install") if name in parser for pair in parser.items(name)
    ]
    given += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in given if value}


def site_folders() -> list[str]:
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in own + site.getsitepackages() if Path(folder).is_dir()]


def packages() -> list[dict[str, object]]:
    """Describe each installed package: its version, its needs and its commands."""
    from importlib.metadata import distributions

    return [
        {
            "name": package.metadata["Name"],
            "version": package.version,
            "requires": package.requires or [],
            "extras": package.metadata.get_all("Provides-Extra") or [],
            "scripts": {
                entry.name: entry.value
                for entry in package.entry_points
                if entry.group == "console_scripts"
            },
        }
        for folder in site_folders()
        for package in distributions(path=[folder])
        if package.read_text("METADATA") or package.read_text("PKG-INFO")
    ]


if __name__ == "__main__":
    with_packages = "--packages" in sys.argv
    description = {
        "executable": sys.executable,
        "version": platform.python_version(),
        "build": sys.version,
        "pip": pip_settings(),
        "site": site_folders() if with_packages else [],
        "packages": packages() if with_packages else [],
    }
    Path(sys.argv[1]).write_text(json.dumps(description))
