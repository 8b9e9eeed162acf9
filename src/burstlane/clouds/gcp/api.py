"""This module holds the SDK's clients, made on first use, since finding credentials may itself
be a call.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import google.auth
from google.api_core.exceptions import from_http_response
from google.auth.transport.requests import AuthorizedSession

from burstlane.clouds.cloud import CredentialsError
from burstlane.clouds.gcp.errors import GcpRejectedError, translated
from burstlane.model.providers.gcp import GcpPool

TIMEOUT_S = 30


class GcpApi:
    """This calls Google Cloud for one pool, and turns its errors into ours."""

    def __init__(self, pool: GcpPool) -> None:
        self._pool = pool
        self._clients: dict[str, Any] = {}

    @property
    def project(self) -> str:
        if project := self._pool.gcp.project or self._found[1]:
            return project
        raise CredentialsError("The Google credentials name no project. Add `gcp: {project: ID}`.")

    @property
    def service_account(self) -> str | None:
        """Return the address of the service account that the credentials are, or impersonate."""
        address = getattr(self._found[0], "service_account_email", None) or ""
        return address if "@" in address else None

    def project_of(self, path: str) -> str:
        """Return the project that a resource's path names, or else the pool's."""
        named = re.search(r"(?:^|/)projects/([^/]+)", path)
        return named[1] if named else self.project

    def call(self, client: str, method: str, **request: Any) -> Any:
        """Call a method of Compute Engine once. The controller does the retrying."""
        with translated():
            return self._send(client, method, request)

    def find(self, client: str, method: str, **request: Any) -> Any:
        """Do as `call` does, but return None where there is no such thing."""
        try:
            return self.call(client, method, **request)
        except GcpRejectedError as error:
            if error.status != 404:
                raise
            return None

    def each(self, client: str, fields: str, **request: Any) -> Iterator[Any]:
        """Yield every item of a list with only these fields, because a boot script is 15 kB."""
        mask = [("x-goog-fieldmask", f"nextPageToken,items({fields})")]
        with translated():
            yield from self._send(client, "list", request, metadata=mask)

    def read(self, service: str, path: str) -> Mapping[str, Any]:
        """Get a resource from a service other than Compute Engine."""
        return self.request("GET", service, path)

    def request(self, method: str, service: str, path: str, body: object = None) -> dict[str, Any]:
        """Call one of Google's REST APIs, for which no SDK is installed."""
        url = f"{self._pool.endpoint or f'https://{service}.googleapis.com'}/{path}"
        with translated(), AuthorizedSession(self._found[0]) as session:  # type: ignore[no-untyped-call]
            answer = session.request(method, url, json=body, timeout=TIMEOUT_S)  # type: ignore[no-untyped-call]
            if not answer.ok:
                raise from_http_response(answer)  # type: ignore[no-untyped-call]
            return dict(answer.json()) if answer.content else {}

    def _send(self, client: str, method: str, request: dict[str, Any], **options: Any) -> Any:
        if client not in self._clients:
            # It takes seconds and over 100 MB, so only a pool that is used pays for it.
            from google.cloud import compute_v1

            self._clients[client] = getattr(compute_v1, f"{client}Client")(
                credentials=self._found[0], client_options={"api_endpoint": self._pool.endpoint}
            )
        send = getattr(self._clients[client], method)
        return send({"project": self.project} | request, retry=None, timeout=TIMEOUT_S, **options)

    @cached_property
    def _found(self) -> tuple[Any, str | None]:
        with translated():
            return google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
