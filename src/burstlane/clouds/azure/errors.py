"""This module turns Azure's errors into ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError

from burstlane.clouds.cloud import CloudError, CredentialsError, LaunchRefusedError, ThrottledError
from burstlane.model.fleet import Offer

_SOLD_OUT = {
    "SkuNotAvailable",
    "AllocationFailed",
    "ZonalAllocationFailed",
    "OverconstrainedAllocationRequest",
    "OverconstrainedZonalAllocationRequest",
    "AvailabilityZoneNotSupported",
    "LocationNotSupportAvailabilityZones",
    "OperationPreempted",
    "InternalExecutionError",
}
_QUOTA = {"QuotaExceeded", "PublicIPCountLimitReached", "ResourceCountExceedsLimitDueToTemplate"}
_FORBIDDEN = {"AuthorizationFailed", "LinkedAuthorizationFailed"}
_BUSY = {"AnotherOperationInProgress", "RetryableError", "ReferencedResourceNotProvisioned"}
_LOG_IN = (
    "Give the server a managed identity, set AZURE_CLIENT_ID and its kin, or run `az login`, "
    "for a principal with the role that `burstlane export terraform` writes."
)


class AzureRejectedError(CloudError):
    """Azure understood the call and did not carry it out."""

    def __init__(self, status: int, code: str, message: str) -> None:
        self.status, self.code = status, code
        self.said = " ".join(message.split())[:500].rstrip(".")
        super().__init__(f"Azure answered {code}: {self.said}.")


class AzureForbiddenError(CredentialsError):
    """The credentials are good, and lack a permission."""


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except ClientAuthenticationError as error:
        cause = " ".join(str(error.message).split())[:300].rstrip(".")
        raise CredentialsError(f"No good Azure credentials: {cause}. {_LOG_IN}") from None
    except HttpResponseError as error:
        raise _translate(error) from None
    except (AzureError, OSError) as error:
        raise CloudError(f"Azure can't be reached: {str(error)[:300]}") from None


def refusal(error: AzureRejectedError, offer: Offer) -> LaunchRefusedError:
    """Return the refusal that says why a machine, or a part of it, was not made."""
    code, said, what = error.code, error.said, f"{offer.market} {offer.type}"
    if code in _SOLD_OUT:
        return LaunchRefusedError(
            "no-capacity", f"{what} is sold out in zone {offer.zone} ({code})"
        )
    if code == "SpotPriceGreaterThanProvidedMaxPrice":
        return LaunchRefusedError("no-capacity", f"{what} now costs more than its listed price")
    # OperationNotAllowed stands for much else too.
    if code in _QUOTA or (code == "OperationNotAllowed" and "quota" in said.lower()):
        fix = "Ask for more under Subscriptions, Usage + quotas"
        return LaunchRefusedError("quota", f"the quota for {what} is used up: {said}. {fix}")
    if code == "RequestDisallowedByPolicy":
        return LaunchRefusedError("error", f"an Azure policy forbids this launch: {said}")
    keys = "`subnets`, `image`, `identity`, `disk_key` and `azure.resource_group`"
    return LaunchRefusedError("error", f"Azure refused {what} ({code}): {said}. Check {keys}")


def _translate(error: HttpResponseError) -> CloudError:
    """Return our error for one of the SDK's."""
    status, body = error.status_code or 500, error.error
    code, message = (body.code, body.message) if body else (str(status), error.reason)
    rejected = AzureRejectedError(status, code or str(status), message or "")
    if code in _BUSY or status >= 500 or status in (200, 201, 408):
        return CloudError(str(rejected))
    if status == 429:
        return ThrottledError("Azure is throttling this subscription's calls.")
    if status == 401:
        return CredentialsError(f"Azure refuses the credentials: {rejected.said}. {_LOG_IN}")
    if code in _FORBIDDEN:
        return AzureForbiddenError(f"Azure forbids the call: {rejected.said}. {_LOG_IN}")
    return rejected
