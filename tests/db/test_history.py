"""These tests cover how the GPUs in use over time are worked out from the ledger."""

from contextlib import closing

import pytest

from burstlane.db import tables
from burstlane.db.books.gpu_history import gpus_in_use
from burstlane.db.database import Database

NOW = 1_800_000_000


def test_the_means_are_worked_back_from_the_changes(location):
    def row(kind, ago, gpus, market="owned", team="vision", attempt="a"):
        given = {"kind": kind, "at": NOW - ago, "gpus": gpus, "market": market, "team": team}
        return given | {"attempt": attempt, "month": "2027-01", "pool": "any"}

    rows = [
        # It began before the chart does.
        *(row("allocate", 100, 4), row("release", 22.5, 4)),
        # Within one period, and past its middle, where rounding would give another.
        *(row("allocate", 19, 2), row("release", 16, 2)),
        # Its end was booked after the page had read the clock.
        *(row("allocate", 15, 8, "spot", "speech"), row("release", -12, 8, "spot", "speech")),
        # A node's own rows, and money, are no use of GPUs.
        *(row("release", 5, 8, "spot", attempt=None), row("rental", 5, 8, "spot")),
    ]
    with closing(Database(location)) as database:
        with database.writing() as connection:
            connection.execute(tables.ledger.insert(), rows)
        with database.reading() as connection:
            every, own = (
                gpus_in_use(connection, NOW, 40, 4, teams) for teams in (None, ["speech"])
            )
    assert every == {"owned": pytest.approx([4, 3, 0.6, 0, 0]), "spot": [0, 0, 4, 8, 0]}
    assert own == {"spot": every["spot"]}
