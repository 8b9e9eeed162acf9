"""The books' tests share this fixture, which receives webhooks."""

from tests.support.webhooks import receiver  # noqa: F401
