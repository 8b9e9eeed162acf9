"""This module holds the calls that `connect` makes to a Google Cloud project, repeated while
Google catches up.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlsplit

from burstlane.clouds.cloud import CloudError, CredentialsError
from burstlane.clouds.connector import Answer, patiently, wait_until, with_fix
from burstlane.clouds.gcp.api import GcpApi
from burstlane.clouds.gcp.errors import GcpForbiddenError, GcpRejectedError
from burstlane.model.providers.gcp import GcpPool

Resource = dict[str, Any]

ASK_FOR_RIGHTS = "Ask the project's owner for the roles that docs/tasks/clouds/gcp.md lists."
# How Google says that an API is off, which it goes on saying for a while after it is turned on.
_API_IS_OFF = "has not been used in project"
# How it says that it has yet to learn of a new service account, or to let go of something.
_NOT_YET = ("does not exist", "is not ready", "concurrent policy changes", "is already being used")


class Project:
    """This makes the calls with which `connect` creates and finds things in a project."""

    def __init__(self, pool: GcpPool) -> None:
        self.api, self.region, self.mark = GcpApi(pool), pool.region or "", pool.connected or ""
        self.apis_are_new = False

    @property
    def id(self) -> str:
        return self.api.project

    @cached_property
    def caller(self) -> str:
        """Return whoever the credentials belong to, as IAM names a member."""
        try:
            address = self.api.request("POST", "oauth2", "tokeninfo").get("email")
        except GcpRejectedError:  # It knows no federated token.
            address = None
        if not (address := self.api.service_account or address):
            raise CredentialsError(
                "The Google credentials name no user or service account. Run `gcloud auth "
                "application-default login`, or have them impersonate a service account."
            )
        return (
            f"{'serviceAccount' if address.endswith('.gserviceaccount.com') else 'user'}:{address}"
        )

    def call(self, method: str, service: str, path: str, body: object = None) -> Resource:
        return self._patiently(lambda: self.api.request(method, service, path, body))

    def find(self, service: str, path: str) -> Resource | None:
        """Return None if there is no such thing, or if its API has never been turned on."""
        try:
            return self.call("GET", service, path)
        except CloudError as error:
            if _status_of(error) != 404 and _API_IS_OFF not in str(error):
                raise
            return None

    def each(self, service: str, path: str, key: str = "items") -> Iterator[Resource]:
        page = self.find(service, path) or {}
        yield from page.get(key, ())
        while token := page.get("nextPageToken"):
            paged = f"{path}{'&' if '?' in path else '?'}pageToken={quote(token, safe='')}"
            page = self.call("GET", service, paged)
            yield from page.get(key, ())

    def create(self, service: str, path: str, body: Resource) -> None:
        """Post something new, and wait until it is there. One that exists already will do."""
        self._change("POST", service, path, body, harmless=409)

    def delete(self, service: str, path: str) -> None:
        if self.find(service, path) is not None:
            self._change("DELETE", service, path, None, harmless=404)

    def service_account(self, purpose: str) -> str:
        domain, _, project = self.id.rpartition(":")  # An old project's id begins with a domain.
        host = f"{project}.{domain}" if domain else project
        return f"bl-{purpose}-{self.mark}@{host}.iam.gserviceaccount.com"

    def service_account_path(self, address: str) -> str:
        return f"v1/projects/{self.id}/serviceAccounts/{address}"

    def create_service_account(self, address: str) -> None:
        named = {"displayName": f"burstlane in {self.region}"}
        body = {"accountId": address.partition("@")[0], "serviceAccount": named}
        self.create("iam", f"v1/projects/{self.id}/serviceAccounts", body)
        wait_until(lambda: self.has_service_account(address), address)

    def has_service_account(self, address: str) -> bool:
        return self.find("iam", self.service_account_path(address)) is not None

    def edit_policy(
        self, service: str, path: str, edit: Callable[[list[Resource]], list[Resource]]
    ) -> None:
        """Change a resource's IAM bindings. The policy's etag keeps others' changes safe."""

        def attempt() -> None:
            # Below version 3, Google would hide the conditions of others' bindings.
            if service == "storage":
                policy = self.api.request(
                    "GET", service, f"{path}/iam?optionsRequestedPolicyVersion=3"
                )
            elif service == "iam":
                asked = f"{path}:getIamPolicy?options.requestedPolicyVersion=3"
                policy = self.api.request("POST", service, asked)
            else:
                options = {"options": {"requestedPolicyVersion": 3}}
                policy = self.api.request("POST", service, f"{path}:getIamPolicy", options)
            bindings = policy.get("bindings", [])
            if (edited := edit(bindings)) == bindings:
                return
            policy |= {"bindings": edited, "version": 3}
            if service == "storage":
                self.api.request("PUT", service, f"{path}/iam", policy)
            else:
                self.api.request("POST", service, f"{path}:setIamPolicy", {"policy": policy})

        self._patiently(attempt, statuses=(404, 409, 412))

    def grant(self, service: str, path: str, wanted: list[Resource]) -> None:
        def add(bindings: list[Resource]) -> list[Resource]:
            held = {(one["role"], member) for one in bindings for member in one["members"]}
            return bindings + [
                one for one in wanted if (one["role"], one["members"][0]) not in held
            ]

        self.edit_policy(service, path, add)

    def _change(self, method: str, service: str, path: str, body: object, harmless: int) -> None:
        def attempt() -> None:
            self._finish(service, self.api.request(method, service, path, body), path)

        try:
            self._patiently(attempt)
        except GcpRejectedError as error:
            if error.status != harmless:
                raise

    def _finish(self, service: str, answer: Resource, what: str) -> None:
        """Wait for the operation, if the answer is one, and raise its error."""
        if answer.get("kind") == "compute#operation":
            path = urlsplit(answer["selfLink"]).path.lstrip("/")
        elif "operations/" in answer.get("name", ""):
            path = f"{what.partition('/')[0]}/{answer['name']}"
        else:
            return

        def is_done() -> bool:
            if not (answer.get("done") or answer.get("status") == "DONE"):
                answer.update(self.api.request("GET", service, path))
            return bool(answer.get("done") or answer.get("status") == "DONE")

        wait_until(is_done, what.partition("?")[0])
        if error := answer.get("error"):
            first = error.get("errors", [error])[0]
            status = answer.get("httpErrorStatusCode", 400)
            raise GcpRejectedError(status, str(first.get("code")), first.get("message", ""))

    def _patiently(self, call: Callable[[], Answer], statuses: tuple[int, ...] = ()) -> Answer:
        def is_temporary(error: CloudError) -> bool:
            if _API_IS_OFF in str(error):
                return self.apis_are_new
            not_yet = _status_of(error) == 400 and any(words in str(error) for words in _NOT_YET)
            return not_yet or _status_of(error) in statuses

        try:
            return patiently(call, is_temporary)
        except GcpForbiddenError as error:
            raise GcpForbiddenError(with_fix(error, ASK_FOR_RIGHTS)) from None


def _status_of(error: CloudError) -> int | None:
    return error.status if isinstance(error, GcpRejectedError) else None
