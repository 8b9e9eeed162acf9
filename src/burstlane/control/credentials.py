"""This module makes supervisors' tokens, and reads the secrets that the server itself holds."""

import hmac
import os

from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import InputError
from burstlane.model.yaml.fields import MAX_TEXT


def scoped_token(secret: str, scope: str) -> str:
    """Return a token that is good for one scope alone, such as `node/london-1`."""
    return hmac.new(secret.encode(), scope.encode(errors="replace"), "sha256").hexdigest()


def read_secret(home: AppFolder, name: str) -> str:
    """Return a secret from its `BURSTLANE_SECRET_` variable or its file, or raise InputError.

    Plain variables are never read, since they may hold the server's own cloud credentials.
    """
    if (value := os.environ.get(f"BURSTLANE_SECRET_{name}")) is not None:
        return value
    try:
        with (home.secrets / name).open("rb") as file:
            content = file.read(MAX_TEXT + 1)
    except FileNotFoundError:
        raise InputError(
            f"the server holds no secret {name}. Put its value in the file {home.secrets / name}, "
            f"or start the server with BURSTLANE_SECRET_{name} set."
        ) from None
    except OSError as error:
        raise InputError(f"the server can't read the secret {name}: {error.strerror}.") from None
    if b"\0" in content or len(content) > MAX_TEXT:
        raise InputError(
            f"the secret {name} can't be a variable: it has a NUL byte, or is over "
            f"{MAX_TEXT:,} bytes. Store it as base64."
        )
    return os.fsdecode(content).removesuffix("\n").removesuffix("\r")
