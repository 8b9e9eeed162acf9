"""This module keeps the tokens of `burstlane login`. Each goes only to the URL that it is for."""

import json
import os

from burstlane.model.app_folder import AppFolder

_FILE = "logins.json"


def token_for(home: AppFolder, url: str) -> str | None:
    return _read(home).get(url)


def keep(home: AppFolder, urls: list[str], token: str | None) -> None:
    """Save a token for these URLs, or forget theirs if `token` is None."""
    kept = {url: saved for url, saved in _read(home).items() if url not in urls}
    kept |= dict.fromkeys(urls, token) if token else {}
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    unfinished = home.path / f".{_FILE}.{os.urandom(4).hex()}"
    with os.fdopen(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        json.dump(kept, file, indent=2)
    unfinished.replace(home.path / _FILE)


def _read(home: AppFolder) -> dict[str, str]:
    """Return the saved tokens. A damaged file counts as empty: signing in again replaces it."""
    try:
        found = dict(json.loads((home.path / _FILE).read_text()))
    except (OSError, ValueError, TypeError):
        return {}
    return {url: token for url, token in found.items() if isinstance(token, str)}
