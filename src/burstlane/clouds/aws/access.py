"""This module calls AWS, with credentials and time limits, and turns its errors into ours."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from botocore import exceptions
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from botocore.session import Session

from burstlane import __version__
from burstlane.clouds.cloud import CloudError, CredentialsError, ThrottledError
from burstlane.model.providers.aws import AwsPool

# The controller does the retrying. botocore would send a sold-out launch three times, since
# InsufficientInstanceCapacity is an HTTP 500.
_LIMITS = Config(
    connect_timeout=5,
    read_timeout=30,
    retries={"total_max_attempts": 1},
    user_agent_extra=f"burstlane/{__version__}",
)
# One for all pools: it keeps EC2's description, which is slow to read and takes tens of MB.
_MODELS = create_loader()
_RENEW_ROLE_S = 1800  # It lasts an hour.
_MAX_MESSAGE = 400

_THROTTLED = {"RequestLimitExceeded", "Throttling", "ThrottlingException", "RequestThrottled"}
_THROTTLED |= {"TooManyRequestsException", "EC2ThrottledException"}
_BAD_CREDENTIALS = {"AuthFailure", "InvalidClientTokenId", "SignatureDoesNotMatch", "ExpiredToken"}
_BAD_CREDENTIALS |= {"ExpiredTokenException", "UnrecognizedClientException", "RequestExpired"}
_BAD_CREDENTIALS |= {"InvalidSignatureException", "MissingAuthenticationToken"}
_NOT_PERMITTED = {"UnauthorizedOperation", "AccessDenied", "AccessDeniedException"}
_NOT_ENABLED = {"OptInRequired", "PendingVerification", "Blocked"}
_NO_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.ProfileNotFound,
    exceptions.ConfigParseError,
)
_SIGN_IN_EXPIRED = (exceptions.SSOError, exceptions.TokenRetrievalError)
_SIGN_IN = (
    "Sign in with `aws login`, `aws sso login` or `aws configure`, or set AWS_PROFILE: "
    "`aws sts get-caller-identity` tests the result."
)


class AwsError(CloudError):
    """An answer from AWS that is about neither credentials nor pace."""

    def __init__(self, message: str, code: str, status: int) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class AwsForbiddenError(CredentialsError):
    """The credentials are good, and lack a permission."""


class Access:
    """The SDK's clients for one pool. They are made on first use."""

    def __init__(self, pool: AwsPool) -> None:
        self.region = pool.region or ""
        self._pool = pool
        self._profile_option = f" --profile {pool.aws.profile}" if pool.aws.profile else ""
        self._lock = threading.Lock()
        self._session: Any = None
        self._clients: dict[tuple[str, str], Any] = {}
        self._keys: dict[str, str] = {}
        self._assumed_at = 0.0

    def client(self, service: str, region: str | None = None) -> Any:
        with self._lock:
            if self._pool.aws.role and time.time() > self._assumed_at + _RENEW_ROLE_S:
                self._assume_role()
            key = (service, region or self.region)
            if key not in self._clients:
                self._clients[key] = self._new_client(*key, **self._keys)
            return self._clients[key]

    def credentials(self) -> dict[str, Any]:
        """Return the pool's credentials in obstore's form. It asks again in a few minutes."""
        with self._translated("get_credentials"):
            self.client("sts")
            keys = [*self._keys.values()]
            if not keys and (found := self._session.get_credentials()):
                keys = [*found.get_frozen_credentials()][:3]
            if not keys:
                raise exceptions.NoCredentialsError
        named = dict(zip(("access_key_id", "secret_access_key", "token"), keys, strict=True))
        return named | {"expires_at": datetime.now(UTC) + timedelta(minutes=10)}

    def call(self, service: str, method: str, **parameters: Any) -> dict[str, Any]:
        with self._translated(method):
            reply: dict[str, Any] = getattr(self.client(service), method)(**parameters)
            return reply

    def listing(self, service: str, method: str, path: str, **parameters: Any) -> list[Any]:
        """Return what `path` picks from every page. Raise if any page fails."""
        with self._translated(method):
            pages = self.client(service).get_paginator(method).paginate(**parameters)
            return [item for item in pages.search(path) if item is not None]

    def _new_client(self, service: str, region: str, **keys: str) -> Any:
        if self._session is None:
            self._session = Session(profile=self._pool.aws.profile)
            self._session.register_component("data_loader", _MODELS)
        where = {"region_name": region, "endpoint_url": self._pool.endpoint}
        return self._session.create_client(service, config=_LIMITS, **where, **keys)

    def _assume_role(self) -> None:
        sts = self._new_client("sts", self.region)
        given = sts.assume_role(RoleArn=self._pool.aws.role, RoleSessionName="burstlane")
        self._keys = {
            "aws_access_key_id": given["Credentials"]["AccessKeyId"],
            "aws_secret_access_key": given["Credentials"]["SecretAccessKey"],
            "aws_session_token": given["Credentials"]["SessionToken"],
        }
        self._clients, self._assumed_at = {}, time.time()

    def _sign_out(self) -> None:
        """Make the next call read the credentials again, because they may have been replaced."""
        with self._lock:
            self._session, self._clients, self._assumed_at = None, {}, 0

    @contextmanager
    def _translated(self, method: str) -> Iterator[None]:
        """Turn the SDK's errors inside the block into ours."""
        try:
            yield
        except exceptions.ClientError as error:
            raise self._translate(error) from None
        except _SIGN_IN_EXPIRED as error:
            self._sign_out()
            problem = f"The AWS single sign-on has expired ({str(error).rstrip('.')})"
            fix = f"Run `aws sso login{self._profile_option}`."
            raise CredentialsError(f"{problem}. {fix}") from None
        except exceptions.LoginError as error:
            self._sign_out()
            problem = f"The AWS login can't be used ({str(error).rstrip('.').replace('. ', '; ')})"
            raise CredentialsError(f"{problem}. Run `aws login{self._profile_option}`.") from None
        except exceptions.MissingDependencyException:
            self._sign_out()
            fix = "In burstlane's source folder, run `pip install '.[aws]'`."
            raise CredentialsError(f"These AWS credentials need the module awscrt. {fix}") from None
        except _NO_CREDENTIALS as error:
            self._sign_out()
            raise CredentialsError(f"There are no AWS credentials ({error}). {_SIGN_IN}") from None
        except exceptions.ParamValidationError as error:
            raise AwsError(" ".join(str(error).split()), "ParamValidation", 400) from None
        except (exceptions.BotoCoreError, ResponseParserError) as error:
            problem = f"AWS in {self.region} did not answer {method}: {str(error)[:_MAX_MESSAGE]}"
            raise CloudError(f"{problem}. Check the server's way to AWS.") from None

    def _translate(self, error: Any) -> CloudError:
        """Return our error for one that AWS answered with, by its code."""
        said, call = error.response.get("Error", {}), error.operation_name
        code, status = said.get("Code", ""), error.response["ResponseMetadata"]["HTTPStatusCode"]
        message = str(said.get("Message", "")).partition(" Encoded authorization")[0]
        # As one sentence, so that the one after it is the fix.
        words = f"{code}: {message[:_MAX_MESSAGE].rstrip('.').replace('. ', '; ')}"
        if code in _THROTTLED or status == 429:
            return ThrottledError(
                f"AWS is throttling {call} in {self.region} ({code}). If it lasts, raise "
                "`poll_interval` or ask AWS for a higher request rate."
            )
        if code in _BAD_CREDENTIALS:
            self._sign_out()
            return CredentialsError(f"AWS rejects the credentials ({words}). {_SIGN_IN}")
        if code in _NOT_PERMITTED:
            return AwsForbiddenError(
                f"The AWS credentials do not permit {call} in {self.region} ({words}). "
                "`burstlane export terraform` writes the policy that is needed."
            )
        if code in _NOT_ENABLED:
            fix = "Enable the region or the image for the account, or ask AWS support."
            return CredentialsError(f"The AWS account can't use {self.region} ({words}). {fix}")
        return AwsError(f"AWS refused {call} in {self.region} ({words}).", code, status)
