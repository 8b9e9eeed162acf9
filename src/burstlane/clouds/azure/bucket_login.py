"""This module opens a container with any login that Azure's SDK finds, `az login` included.

With a token, obstore signs by a user delegation key, so the account needs no shared key.
"""

from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from azure.core.exceptions import AzureError
from azure.identity import DefaultAzureCredential

from burstlane.storage.backends.bucket import LoginError


class AzureLogin:
    """This gets tokens for Blob Storage with whatever login Azure's SDK finds."""

    def token(self) -> dict[str, Any]:
        """Return a bearer token, as obstore asks for it."""
        try:
            token = self._credential.get_token("https://storage.azure.com/.default")
        except (AzureError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise LoginError(f"there are no Azure credentials ({cause}). Run `az login`") from None
        return {"token": token.token, "expires_at": datetime.fromtimestamp(token.expires_on, UTC)}

    @cached_property
    def _credential(self) -> DefaultAzureCredential:
        return DefaultAzureCredential()
