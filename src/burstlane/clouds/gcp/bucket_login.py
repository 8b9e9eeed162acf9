"""This module opens and signs for a bucket with any login that Google's SDK finds.

Only a service account can sign. One with a key does so here. For any other, the IAM Credentials
API does, which needs the role Service Account Token Creator on that account.
"""

import hashlib
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import google.auth
from google.auth import iam
from google.auth.credentials import Signing
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request
from google.oauth2 import service_account

from burstlane.clouds.upload_forms import STAMP, upload_policy
from burstlane.storage.backends.bucket import LoginError, Method
from burstlane.storage.outbox.permits import Form

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_ALGORITHM = "GOOG4-RSA-SHA256"
_SIGNING_THREADS = 10  # As many connections as a session of `requests` keeps.
_SIGN_IN = "Run `gcloud auth application-default login`"
_LET_IT_SIGN = (
    "Name a service account that can use the bucket in the store's `signer`, give the server's "
    "login roles/iam.serviceAccountTokenCreator on it, and enable iamcredentials.googleapis.com"
)


class GoogleLogin:
    """This opens a bucket with Google's login, and signs URLs and upload forms for it."""

    def __init__(
        self, bucket: str, endpoint: str | None, signer: str | None, key: str | None
    ) -> None:
        """`key` is a service account's, or the path of one, to use in place of the SDK's login."""
        self._bucket, self._signer, self._key = bucket, signer, key
        self._bucket_url = f"{(endpoint or 'https://storage.googleapis.com').rstrip('/')}/{bucket}"
        self._lock, self._request = threading.Lock(), Request()

    def token(self) -> dict[str, Any]:
        """Return a bearer token, as obstore asks for it."""
        login = self._signed_in()
        expiry = login.expiry and login.expiry.replace(tzinfo=UTC)
        return {"token": login.token, "expires_at": expiry}

    def urls(self, method: Method, paths: Sequence[str], life_s: float) -> Sequence[str]:
        """Return a signed URL for each path."""
        account, sign = self._account
        now = datetime.now(UTC)
        parameters = {
            "X-Goog-Algorithm": _ALGORITHM,
            "X-Goog-Credential": f"{account}/{_scope(now)}",
            "X-Goog-Date": now.strftime(STAMP),
            "X-Goog-Expires": round(life_s),
            "X-Goog-SignedHeaders": "host",
        }
        query = urlencode(parameters, quote_via=quote)

        def signed(path: str) -> str:
            url = f"{self._bucket_url}/{quote(path)}"
            to = urlsplit(url)
            request = (method, to.path, query, f"host:{to.netloc}\n", "host", "UNSIGNED-PAYLOAD")
            digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
            text = "\n".join([_ALGORITHM, now.strftime(STAMP), _scope(now), digest])
            return f"{url}?{query}&X-Goog-Signature={sign(text.encode()).hex()}"

        with _explained(_LET_IT_SIGN), ThreadPoolExecutor(_SIGNING_THREADS) as threads:
            return list(threads.map(signed, paths))

    def form(self, prefix: str, life_s: float) -> Form:
        account, sign = self._account
        now = datetime.now(UTC)
        fields = {
            "x-goog-date": now.strftime(STAMP),
            "x-goog-credential": f"{account}/{_scope(now)}",
            "x-goog-algorithm": _ALGORITHM,
        }
        policy = upload_policy(self._bucket, prefix, fields, now, life_s)
        with _explained(_LET_IT_SIGN):
            fields |= {"policy": policy, "x-goog-signature": sign(policy.encode()).hex()}
        return Form(url=f"{self._bucket_url}/", fields=fields, prefix=prefix)

    @cached_property
    def _account(self) -> tuple[str, Callable[[bytes], bytes]]:
        """Return the service account that signs, and the function by which it does."""
        if isinstance(self._login, Signing) and not self._signer:  # A key, or an impersonation.
            return self._login.signer_email, self._login.sign_bytes
        # A machine's identity learns its own address only when it signs in.
        login = self._signed_in()
        account = self._signer or getattr(login, "service_account_email", None)
        if not account:
            raise LoginError(f"this Google login is no service account's. {_LET_IT_SIGN}")
        return account, iam.Signer(self._request, login, account).sign  # type: ignore[no-untyped-call]

    @cached_property
    def _login(self) -> Any:
        with _explained(_SIGN_IN):
            if self._key is None:
                return google.auth.default(_SCOPES)[0]
            text = self._key if self._key.lstrip().startswith("{") else Path(self._key).read_text()
            key = {"token_uri": "https://oauth2.googleapis.com/token"} | json.loads(text)
            return service_account.Credentials.from_service_account_info(key, scopes=_SCOPES)  # type: ignore[no-untyped-call]

    def _signed_in(self) -> Any:
        with self._lock, _explained(_SIGN_IN):
            if not self._login.valid:
                self._login.refresh(self._request)
            return self._login


def _scope(now: datetime) -> str:
    return f"{now:%Y%m%d}/auto/storage/goog4_request"


@contextmanager
def _explained(fix: str) -> Iterator[None]:
    try:
        yield
    except (GoogleAuthError, ValueError) as error:
        raise LoginError(f"Google refuses the login ({str(error)[:300]}). {fix}") from None
