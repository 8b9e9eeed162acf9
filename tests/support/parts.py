"""These helpers find what tests need from outside the repository."""

import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("BURSTLANE_SHARED", REPOSITORY.parent / "shared"))


def missing(what):
    """Skip on a contributor's machine; fail where everything is meant to be there."""
    if os.environ.get("CI") or os.environ.get("BURSTLANE_TEST_ALL"):
        pytest.fail(f"{what} is missing")
    pytest.skip(f"{what} is missing")


def shared(relative):
    """Return a path in the public data that lies beside the checkout, such as `data/spot`."""
    path = SHARED / relative
    if not path.exists():
        if os.environ.get("CI"):
            pytest.fail(f"the public data at {path} is missing")
        pytest.skip(f"the public data at {path} is missing")
    return path
