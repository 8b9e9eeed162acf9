"""A phase changes only as the table allows."""

from typing import get_args

import pytest

from burstlane.policy.state import phases
from tests.support.policy import Rehearsal


@pytest.mark.parametrize(
    ("lifecycle", "names"),
    [
        (phases.ATTEMPT_LIFECYCLE, get_args(phases.AttemptPhase)),
        (phases.NODE_LIFECYCLE, get_args(phases.NodePhase)),
        (phases.WORKLOAD_LIFECYCLE, sum(map(get_args, get_args(phases.WorkloadState)), ())),
    ],
)
def test_every_phase_has_a_row(lifecycle, names):
    assert set(lifecycle.next_phases) == set(names)


def test_an_illegal_change_is_refused_and_changes_nothing():
    rehearsal = Rehearsal()
    rehearsal.submit("a")
    attempt = rehearsal.state.attempts["a.0.1"]

    with pytest.raises(
        phases.IllegalPhaseChangeError, match=r"a\.0\.1 can't go from running to waiting"
    ):
        rehearsal.state.attempts.set_phase(attempt, "waiting")

    assert attempt.phase == "running"
