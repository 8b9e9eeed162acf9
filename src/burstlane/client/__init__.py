"""The Python client.

from burstlane.client import Client

client = Client()
job = client.submit("train.yaml")
print(client.wait(job["id"])["state"])
"""

from burstlane.client._client import Client, LogChunk
from burstlane.client._transport import NotRunningError, ServerAwayError
from burstlane.model.errors import BurstlaneError, InputError, NotFoundError

__all__ = [
    "BurstlaneError",
    "Client",
    "InputError",
    "LogChunk",
    "NotFoundError",
    "NotRunningError",
    "ServerAwayError",
]
