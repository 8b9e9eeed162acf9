"""These are the fixtures that the simulation's tests share."""

from contextlib import closing

import pytest

from tests.simulation.world import Bench, scratch


@pytest.fixture(scope="module")
def bench():
    with scratch() as folder, closing(Bench(folder)) as bench:
        yield bench
