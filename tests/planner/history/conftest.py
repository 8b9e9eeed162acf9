"""Fixtures for reading histories."""

import pytest

from tests.support.histories import Reader


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)
