"""This module describes the server's versions and cloud pools, as a bug report may show them."""

import platform
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from burstlane import __version__
from burstlane.clouds.registry import real_providers
from burstlane.model.api.doctor import SetupView
from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool

# Beside these only numbers and switches are shown, so that a new key is private until listed.
_PUBLIC_KEYS = {"cloud", "region", "zones", "country", "joins", "types", "markets", "ssh.via"}
_PRIVATE_KEYS = {"store.account", "store.signer", "identity", "disk_key", "ssh.proxy_command"}
_SHORTEST_PRIVATE_WORD = 6  # A shorter one would be replaced inside ordinary words.


def describe_setup(config: Config) -> SetupView:
    """Return the versions, the settings that are safe to show, and the words to hide elsewhere."""
    pools = config.pools_of(CloudPool)
    settings = {name: dict(_settings_of(pool)) for name, pool in pools.items()}
    private = {str(Path.home()): "~"} if len(Path.home().parts) > 2 else {}
    for name, keys in settings.items():
        private_keys = {*_PRIVATE_KEYS, *pools[name].provider.private_keys}
        private |= {str(keys[key]): f"<{key}>" for key in private_keys & keys.keys()}
        if store := pools[name].store:
            private[f"://{urlsplit(store.url).netloc}"] = "://<bucket>"
    return SetupView(
        versions=_versions(),
        pools={
            name: {key: _shown(pools[name], key, value) for key, value in keys.items()}
            for name, keys in settings.items()
        },
        private={
            word: hint for word, hint in private.items() if len(word) >= _SHORTEST_PRIVATE_WORD
        },
    )


def _settings_of(pool: CloudPool) -> Iterator[tuple[str, Any]]:
    for key, value in pool.model_dump(exclude_defaults=True).items():
        # The keys of a mapping such as `tags` are the operator's words too.
        if isinstance(value, Mapping) and not isinstance(getattr(pool, key), Mapping):
            yield from ((f"{key}.{inner}", setting) for inner, setting in value.items())
        else:
            yield key, value


def _shown(pool: CloudPool, key: str, value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:g}"
    if key not in _PUBLIC_KEYS and key not in pool.provider.public_keys:
        return "(set)"
    return ",".join(value) if isinstance(value, tuple) else str(value)


def _versions() -> dict[str, str]:
    found = {"burstlane": __version__, "Python": platform.python_version()}
    found["system"] = f"{platform.system()} {platform.release()} {platform.machine()}"
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run(["ssh", "-V"], capture_output=True, text=True, timeout=10).stderr
        found["ssh"] = said.partition(",")[0].strip()
    sdks = [library for provider in real_providers().values() for library in provider.libraries]
    for library in (*sdks, "obstore"):
        with suppress(PackageNotFoundError):
            found[library] = version(library)
    return found
