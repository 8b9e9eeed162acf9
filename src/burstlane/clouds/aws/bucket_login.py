"""This module opens and signs for a bucket with an AWS pool's credentials."""

import hmac
import threading
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from burstlane.clouds.aws.access import Access
from burstlane.clouds.upload_forms import STAMP, upload_policy
from burstlane.model.errors import BurstlaneError
from burstlane.model.providers.aws import AwsPool
from burstlane.storage.backends.bucket import LoginError, Method
from burstlane.storage.outbox.permits import Form

_FRESH_S = 60


class AwsLogin:
    """This opens a bucket with an AWS pool's credentials, and signs upload forms for it."""

    def __init__(self, pool: AwsPool, profile: str | None, bucket_url: str, region: str) -> None:
        self.credentials = Access(pool).credentials
        self._bucket_url, self._region = bucket_url, region
        own = pool.aws.model_copy(update={"profile": profile, "role": None})
        self._signing_pool = pool.model_copy(update={"aws": own}) if profile else pool
        self._lock = threading.Lock()
        self._fresh: tuple[float, dict[str, Any]] | None = None

    def urls(self, method: Method, paths: Sequence[str], life_s: float) -> None:
        """Return None, so that obstore signs the URLs itself. They are used at once."""

    def form(self, prefix: str, life_s: float) -> Form:
        """Return a signed form with which a node can upload any object under `prefix`."""
        keys, now = self._fresh_credentials(), datetime.now(UTC)
        scope = (f"{now:%Y%m%d}", self._region, "s3", "aws4_request")
        fields = {
            "x-amz-algorithm": "AWS4-HMAC-SHA256",
            "x-amz-credential": "/".join([keys["access_key_id"], *scope]),
            "x-amz-date": now.strftime(STAMP),
        }
        if keys["token"]:
            fields["x-amz-security-token"] = keys["token"]
        policy = upload_policy(self._bucket_url.rpartition("/")[2], prefix, fields, now, life_s)
        digest = f"AWS4{keys['secret_access_key']}".encode()
        for text in (*scope, policy):
            digest = hmac.digest(digest, text.encode(), "sha256")
        fields |= {"policy": policy, "x-amz-signature": digest.hex()}
        return Form(url=self._bucket_url, fields=fields, prefix=prefix)

    def _fresh_credentials(self) -> dict[str, Any]:
        """Sign in anew: a form dies with its credentials, and those in use may have ten minutes."""
        with self._lock:
            if self._fresh is None or time.time() > self._fresh[0] + _FRESH_S:
                try:
                    self._fresh = time.time(), Access(self._signing_pool).credentials()
                except BurstlaneError as error:
                    raise LoginError(str(error)) from None
            return self._fresh[1]
