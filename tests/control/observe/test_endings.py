"""These tests cover whose word counts for how a member ended: its supervisor's or the engine's."""

import json

import pytest

from burstlane.control.observe.endings import endings
from burstlane.model.survey import MemberState
from burstlane.storage.backends.folder import FolderStore
from burstlane.supervisor.attempt.results import result_key

SIGNALLED = {"code": 143, "stopped": "preempted"}


def ended(store, told, seen, stop_reason=None):
    for rank, report in enumerate(told):
        if report is not None:
            result = {"reports": [{"number": 1, "at": 5 - rank, "kind": "exit"} | report]}
            store.put(result_key("w.0.1", rank), json.dumps(result).encode())
    members = [MemberState("ended", "n", **fields) for fields in seen]
    events = endings(store, "w.0.1", members, (), stop_reason, 10)
    return [(event.rank, event.stopped or event.error or event.code) for event in events]


@pytest.mark.parametrize(
    ("told", "seen", "stop_reason", "expected"),
    [
        ([{"code": 0}], [{"stopped": "lost"}], None, [(0, 0)]),
        ([SIGNALLED], [{"code": 143}], None, [(0, "preempted")]),
        ([SIGNALLED], [{"stopped": "cancelled"}], None, [(0, "cancelled")]),
        ([SIGNALLED], [{"stopped": "cancelled"}], "moved", [(0, "preempted")]),
        ([None], [{}], None, [(0, "lost")]),
        ([None], [{"stopped": "cancelled"}], "moved", [(0, "moved")]),
        ([None], [{"stopped": "cancelled"}], "peer", [(0, "lost")]),
        ([{"kind": "nonsense"}], [{"code": 0}], None, [(0, "lost")]),
        ([SIGNALLED, None], [{}, {"error": "bad image"}], None, [(0, "peer"), (1, "bad image")]),
        (
            [None, None],
            [{"code": 143}, {"error": "no memory"}],
            None,
            [(0, "peer"), (1, "no memory")],
        ),
        ([SIGNALLED, {"code": 3}], [{}, {}], None, [(1, 3), (0, "preempted")]),
    ],
)
def test_whose_word_counts(tmp_path, told, seen, stop_reason, expected):
    assert ended(FolderStore(tmp_path), told, seen, stop_reason) == expected


def test_a_supervisor_that_cannot_start_fails_the_job_instead_of_restarting_it(tmp_path):
    [(_, words)] = ended(FolderStore(tmp_path), [None], [{"code": 127}])
    assert words.startswith("its supervisor could not run on n (exit code 127)")


def test_an_adopted_job_that_finishes_instead_of_moving_ends_with_its_own_code():
    [event] = endings(None, "w.0.1", [MemberState("ended", "n", code=0)], (), "moved", 10)
    assert (event.code, event.stopped) == (0, None)


def test_a_member_that_began_and_never_answered_the_stop_was_lost():
    began, silent = {"kind": "started"}, {"kind": "exit", "stopped": "peer"}
    members = [
        MemberState(
            "ended", "n", reports=tuple({"number": 1, "at": 1} | report for report in reports)
        )
        for reports in ([began, silent], [silent], [began, silent | {"code": 143}])
    ]
    events = endings(FolderStore("unused"), "w.0.1", members, (), "peer", 10)
    assert [event.stopped for event in events if hasattr(event, "stopped")] == [
        "lost",
        "peer",
        "peer",
    ]
