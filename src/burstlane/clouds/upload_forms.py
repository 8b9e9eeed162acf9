"""This module writes the policy of an upload by POST, which S3 and Google Cloud Storage define
alike.
"""

import base64
import json
from collections.abc import Mapping
from datetime import datetime, timedelta

MAX_OBJECT_BYTES = 5 * 2**30
STAMP = "%Y%m%dT%H%M%SZ"


def upload_policy(
    bucket: str, prefix: str, fields: Mapping[str, str], now: datetime, life_s: float
) -> str:
    """Return the text to sign. It admits these fields, and any name that starts with `prefix`."""
    conditions = [
        ["starts-with", "$key", prefix],
        ["content-length-range", 0, MAX_OBJECT_BYTES],
        *({name: value} for name, value in {"bucket": bucket, **fields}.items()),
    ]
    expiration = f"{now + timedelta(seconds=life_s):%Y-%m-%dT%H:%M:%SZ}"
    policy = {"conditions": conditions, "expiration": expiration}
    return base64.b64encode(json.dumps(policy, separators=(",", ":")).encode()).decode()
