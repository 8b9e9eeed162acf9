"""The journal holds every change, and every index equals a rebuild, whatever happens."""

from contextlib import closing
from dataclasses import fields
from typing import get_type_hints

import pytest

from burstlane.policy.state import editors
from burstlane.policy.state.records import Attempt, Node, Task, Workload
from burstlane.policy.state.replica_records import Scaling
from tests.simulation.world import Bench, scratch
from tests.support.policy import Rehearsal
from tests.support.state import check_every_journal


@pytest.mark.simulation
def test_they_hold_after_every_turn_of_the_simulation(monkeypatch):
    checks = check_every_journal(monkeypatch.setattr)
    with scratch() as folder, closing(Bench(folder)) as bench:
        for seed in range(25):
            bench.run(seed)
    assert checks["journals"] > 500


def test_a_change_behind_the_journals_back_is_caught(monkeypatch):
    check_every_journal(monkeypatch.setattr)
    rehearsal = Rehearsal()
    rehearsal.submit("a")
    rehearsal.state.tasks["a.0"].moves += 1
    with pytest.raises(AssertionError, match=r"misses a change to \[\('tasks', 'a.0'\)\]"):
        rehearsal.state.take_journal()


def test_an_index_that_is_out_of_step_is_caught(monkeypatch):
    check_every_journal(monkeypatch.setattr)
    rehearsal = Rehearsal()
    rehearsal.submit("a")
    rehearsal.state.attempts.gpus_by_team["default"] += 1
    with pytest.raises(AssertionError, match=r"differ from a rebuild: \{'attempts\.gpus_by_team'"):
        rehearsal.state.take_journal()


@pytest.mark.parametrize("record", [Workload, Scaling, Task, Attempt, Node])
def test_an_editor_opens_only_fields_that_its_record_has(record):
    opened = get_type_hints(getattr(editors, f"{record.__name__}Editor")).keys()
    assert opened <= {field.name for field in fields(record)}
    assert opened.isdisjoint({"phase", "state"})
