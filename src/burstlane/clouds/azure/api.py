"""This module holds the SDK's clients, made on first use.

Bodies go in and come out as ARM's own JSON.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from azure.core import PipelineClient
from azure.core.exceptions import HttpResponseError
from azure.core.rest import HttpRequest

from burstlane.clouds.azure.errors import AzureRejectedError, translated
from burstlane.clouds.cloud import CloudError, CredentialsError
from burstlane.clouds.resource_names import pool_slug
from burstlane.model.providers.azure import AzurePool

Resource = Mapping[str, Any]

NETWORK_VERSION = "2024-05-01"

_PAUSES_S = (0, 0.05, 0.5, 1, 2)
# One try each: the controller does the retrying.
_LIMITS: dict[str, Any] = {"retry_total": 0, "connection_timeout": 10, "read_timeout": 30}


class AzureApi:
    """This calls Azure for one pool, and turns its errors into ours."""

    def __init__(self, name: str, pool: AzurePool) -> None:
        self._pool = pool
        self.group = pool.azure.resource_group or f"burstlane-{pool_slug(name)}"

    @property
    def subscription(self) -> str:
        if found := self._pool.azure.subscription or os.environ.get("AZURE_SUBSCRIPTION_ID"):
            return found
        raise CredentialsError("No Azure subscription is named. Add `azure: {subscription: ID}`.")

    def id_of(self, kind: str, reference: str) -> str:
        """Return a resource's id. A bare name is of something in the pool's resource group."""
        if reference.startswith("/"):
            return reference
        scope = f"/subscriptions/{self.subscription}/resourceGroups/{self.group}"
        return f"{scope}/providers/{kind}/{reference}"

    @cached_property
    def compute(self) -> Any:
        from azure.mgmt.compute import ComputeManagementClient

        return self._client(ComputeManagementClient)

    @cached_property
    def network(self) -> Any:
        from azure.mgmt.network import NetworkManagementClient

        return self._client(NetworkManagementClient)

    def find(self, get: Callable[..., Any], name: str, **options: Any) -> Resource | None:
        try:
            with translated():
                return dict(get(self.group, name, **options).as_dict())
        except AzureRejectedError as error:
            if error.status != 404:
                raise
            return None

    def each(self, listing: Callable[..., Any], *words: str, **options: Any) -> Iterator[Resource]:
        with translated():
            yield from (item.as_dict() for item in listing(*words, **options))

    def begin(
        self, method: Callable[..., Any], name: str, *body: Any, **options: Any
    ) -> str | None:
        """Start a long operation without waiting for it, and return where to ask how it went."""

        def link(answer: Any, *_: object) -> str | None:
            return answer.http_response.headers.get("Azure-AsyncOperation") or None

        with translated():
            started = method(self.group, name, *body, polling=False, cls=link, **options)
            found: str | None = started.result()
        return found

    def is_done(self, link: str | None) -> bool:
        """Return whether an operation has finished. Raise AzureRejectedError if it failed."""
        if link is None:
            return True
        # The token goes only to the pool's own endpoint, whichever host the link names.
        operation = self.send("GET", f"{urlsplit(link).path}?{urlsplit(link).query}")
        if operation.get("status") in ("Failed", "Canceled"):
            error = operation.get("error") or {}
            raise AzureRejectedError(409, error.get("code", "Canceled"), error.get("message", ""))
        return operation.get("status") == "Succeeded"

    def settles(self, link: str | None) -> bool:
        """Wait a few seconds for a short operation, and return whether it is done."""
        for pause_s in _PAUSES_S:
            time.sleep(pause_s)
            if self.is_done(link):
                return True
        return False

    def send(self, method: str, path: str, body: object = None) -> Resource:
        """Send one of the few requests that belong to neither SDK."""
        answer = _answer(self.compute, HttpRequest(method, path, json=body))
        found = answer.json() if answer.content else {}
        return {"value": found} if isinstance(found, list) else dict(found)

    def change(self, method: str, path: str, body: object = None) -> None:
        """Send a call that starts a short operation, and wait for that."""
        answer = _answer(self.compute, HttpRequest(method, path, json=body))
        if not self.settles(answer.headers.get("Azure-AsyncOperation")):
            raise CloudError(f"Azure is still changing {urlsplit(path).path.rpartition('/')[2]}.")

    def download(self, signed_url: str) -> bytes:
        """Fetch a URL that carries its own signature, without the pool's token."""
        with PipelineClient[HttpRequest, Any](signed_url, **_LIMITS) as client:
            return bytes(_answer(client, HttpRequest("GET", signed_url)).content)

    def token(self) -> str:
        """Return an access token for Azure Resource Manager."""
        with translated():
            return str(self._credential.get_token("https://management.azure.com/.default").token)

    def _client(self, kind: Any) -> Any:
        return kind(self._credential, self.subscription, self._pool.endpoint, **_LIMITS)

    @cached_property
    def _credential(self) -> Any:
        from azure.identity import DefaultAzureCredential

        try:
            return DefaultAzureCredential()
        except ValueError as error:
            raise CredentialsError(f"The AZURE_ variables are wrong: {error}") from None


def _answer(client: Any, request: HttpRequest) -> Any:
    with translated():
        answer = client.send_request(request)
        if answer.status_code >= 400:
            raise HttpResponseError(response=answer)
        return answer
