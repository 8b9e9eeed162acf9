"""This module turns Google's errors into ours."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from google.api_core.exceptions import GoogleAPICallError, GoogleAPIError
from google.auth import exceptions as auth
from google.protobuf.json_format import ParseError  # type: ignore[import-untyped]

from burstlane.clouds.cloud import CloudError, CredentialsError, LaunchRefusedError, ThrottledError
from burstlane.model.fleet import Offer

_THROTTLED = ("ratelimitexceeded", "userratelimitexceeded", "resourceoperationrateexceeded")
_LOG_IN = (
    "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`, "
    "for an account with the role that `burstlane export terraform` writes."
)


class GcpRejectedError(CloudError):
    """Google Cloud understood the call and did not carry it out."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        self.status, self.reason = status, reason.replace("_", "").lower()
        self.said = " ".join(message.split())[:400].rstrip(".")
        super().__init__(f"Google Cloud answered {status} {reason}: {self.said}.")


class GcpForbiddenError(CredentialsError):
    """The credentials are good, and lack a permission."""


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except GoogleAPICallError as error:
        raise _translate(error) from None
    except (auth.DefaultCredentialsError, auth.RefreshError, auth.OAuthError) as error:
        if error.retryable:
            raise CloudError(f"Google's token service failed: {error}") from None
        cause = str(error)[:300].rstrip(".")
        raise CredentialsError(f"No good Google Cloud credentials: {cause}. {_LOG_IN}") from None
    except (GoogleAPIError, auth.GoogleAuthError, OSError, ParseError) as error:
        raise CloudError(f"Google Cloud can't be reached: {str(error)[:300]}") from None


def refusal(error: GcpRejectedError, offer: Offer) -> LaunchRefusedError:
    """Return the refusal that says why an insert made nothing."""
    reason, said, what = error.reason, error.said, f"{offer.market} {offer.type}"
    if "resourcepoolexhausted" in reason or re.search(r"(?i)machine type .* does not exist", said):
        return LaunchRefusedError("no-capacity", f"{what} is sold out in {offer.zone}")
    if "quota" in reason:
        fix = "Ask for more under IAM & Admin, Quotas"
        return LaunchRefusedError("quota", f"the quota for {what} is used up: {said}. {fix}")
    if reason == "conditionnotmet":
        return LaunchRefusedError("error", f"an organisation policy forbids this launch: {said}")
    if error.status >= 500 or reason in _THROTTLED or "unknown zone" in said.lower():
        # The fault is this zone's or this moment's, so the other offers are worth a try.
        return LaunchRefusedError("no-capacity", f"{offer.zone} could not make {what}: {said}")
    if error.status in (401, 403) or reason == "serviceaccountaccessdenied":
        return LaunchRefusedError("credentials", f"{said}. {_LOG_IN}")
    keys = "`subnets`, `image`, `identity` and `disk_key`"
    return LaunchRefusedError("error", f"Google Cloud refused {what}: {said}. Check the {keys}")


def _translate(error: GoogleAPICallError) -> CloudError:
    """Return our error for one of the SDK's."""
    first = next((detail for detail in error.errors if isinstance(detail, dict)), {})
    said = first.get("message") or re.sub(r"^[A-Z]+ http\S+: ", "", error.message)
    rejected = GcpRejectedError(int(error.code or 500), first.get("reason", "error"), said)
    # Throttling and quota both come as 403, like a missing permission.
    if rejected.status == 429 or rejected.reason in _THROTTLED:
        return ThrottledError("Google Cloud is throttling this project's calls.")
    if rejected.status == 401:
        return CredentialsError(f"Google Cloud refuses the credentials: {rejected.said}. {_LOG_IN}")
    if rejected.status == 403 and "quota" not in rejected.reason:
        return GcpForbiddenError(f"Google Cloud forbids the call: {rejected.said}. {_LOG_IN}")
    if rejected.status >= 500 and "resourcepoolexhausted" not in rejected.reason:
        return CloudError(str(rejected))
    return rejected
